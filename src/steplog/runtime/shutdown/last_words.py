"""A failing rank's last lines, for its crash file.

The rank cannot learn whether rank 0 has stored its error, so it always writes the file, and the
reader leaves out what it has twice.
"""

from __future__ import annotations

import threading
from collections import deque
from pathlib import Path

from steplog.merging.protocol.messages import Text
from steplog.runtime.session import Session
from steplog.runtime.waiting import FOLDER_TOKEN
from steplog.store.format.schema import LogRecord

#: Of a rank's last errors, and of its last warnings, how many go into its crash file.
_KEPT = 50
_FOLDER_PATIENCE, _DISK_PATIENCE = 2.5, 0.7


class LastWords:
    def __init__(self, session: Session) -> None:
        self.errors: deque[Text] = deque(maxlen=_KEPT)
        self.warnings: deque[Text] = deque(maxlen=_KEPT)
        self._session = session
        self._writer: threading.Thread | None = None
        self._written = False

    def write(self, error: Text | None) -> None:
        """On a thread of its own: a disk that hangs must not keep a failing rank alive."""
        session, target, waiters = self._session, self._session.plan.target, self._session.waiters
        if not (rank := session.rank) or not target or self._written or not (error or self.errors):
            return
        texts = sorted([*self.warnings, *self.errors], key=lambda text: text.time)
        records = [
            LogRecord(text.time, text.step, rank, text.level, text.logger, text.message)
            for text in ([*texts, error] if error else texts)
        ]
        told = waiters.expect(FOLDER_TOKEN).done if target.chosen and not waiters.folder else None

        def write() -> None:
            from steplog.store.format import crashes

            if told is not None and not waiters.folder:
                told.wait(_FOLDER_PATIENCE)
            waiters.abandon(FOLDER_TOKEN)
            folder = Path(waiters.folder or target.dir)
            try:
                crashes.write(folder, rank, records, error.message if error else None)
            except OSError as fault:
                session.notices.tell(
                    f"Cannot write a crash file in {folder} ({fault}). This rank's error is "
                    "stored only if rank 0 has taken it."
                )

        writer = threading.Thread(target=write, name="steplog-crash", daemon=True)
        try:
            writer.start()
            self._writer, self._written = writer, True
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            told = None
            if session.closed or waiters.folder or not target.chosen:  # Else, at the next call.
                write()
                self._written = True

    def wait(self) -> None:
        if self._writer is not None:
            self._writer.join(_DISK_PATIENCE)
