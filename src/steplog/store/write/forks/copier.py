"""Copies a fork's history on a thread of its own, and tries again after a fault."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steplog._base.backoff import backoff
from steplog._base.imports import holding_forks
from steplog._base.notices import Notices
from steplog._base.settings import Settings
from steplog.store.format.files import without_password
from steplog.store.format.schema import HISTORY, Origin, attempt_name
from steplog.store.write.forks import parents
from steplog.store.write.sealing import import_pyarrow

_TRIES = 3  # Before a fault is reported. A parent's journal may just have been sealed.
_LONGEST_PAUSE = 30.0
_STOP_PATIENCE = 1.0  # For the row group that it is at: a thread in pyarrow can abort the exit.


class _Stopped(Exception):
    """The run has closed."""


class HistoryCopier:
    """Any thread may call it. Only `close` waits."""

    def __init__(
        self,
        dir: Path,
        origin: Origin,
        where: str,
        *,
        mirror: str | None,
        after: threading.Event,
        warn: Callable[[str], None],
        settings: Settings,
    ) -> None:
        """`where` leads to the parent now. `after` is set once the run's folder is there."""
        self._dir, self._origin, self._where, self._mirror = dir, origin, where, mirror
        self._notices, self._settings = Notices(warn), settings
        #: Why the history is not there, if the copy keeps failing.
        self.fault = ""
        self._is_whole = self._stopped = False
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._settled = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[after], name="steplog-fork", daemon=True
        )
        self._thread.start()

    def barrier(self) -> threading.Event:
        """An event set once the history is whole on disk, or another try at it has failed."""
        with self._lock:
            if self._settled.is_set() and not (self._is_whole or self._stopped):
                self._settled = threading.Event()
                self._woken.set()
            return self._settled

    def close(self, timeout: float) -> None:
        try:
            self.barrier().wait(timeout)
        finally:
            self._stopped = True
            self._woken.set()
        self._thread.join(_STOP_PATIENCE)
        if not self._is_whole:
            self._notices.say(
                "left",
                f"{self._dir} does not yet have its parent's history. Keep {self._origin.path}: "
                "the next Run on this folder finishes the copy.",
            )

    def _run(self, after: threading.Event) -> None:
        after.wait(self._settings.patience)
        failures = 0
        while not (self._is_whole or self._stopped):
            try:
                self._copy()
                self._is_whole, self.fault = True, ""
            except _Stopped:
                break
            except Exception as error:  # Each file system has errors of its own.
                if (failures := failures + 1) >= _TRIES:
                    self._report(error)
                self._woken.wait(backoff(failures, self._settings.write_retry / 4, _LONGEST_PAUSE))
                self._woken.clear()
        with self._lock:
            self._settled.set()

    def _copy(self) -> None:
        import_pyarrow()
        with holding_forks():
            from steplog.store.write.forks.draft import Draft

        draft = Draft(self._dir, self._origin, self._settings, self._check)
        if not os.path.exists(self._dir / attempt_name(HISTORY)):
            try:
                damage = draft.write(self._where)
            except FileNotFoundError:
                if self._mirror_has_it():
                    return
                raise
            if damage:
                self._notices.say(
                    "damage",
                    f"The parent is damaged, and its history in {self._dir} lacks the same: "
                    f"{without_password(damage[0])}.",
                )
        draft.tidy()

    def _mirror_has_it(self) -> bool:
        """If so, it is fetched with the other attempts."""
        with suppress(Exception):
            return bool(self._mirror and (run := parents.look(self._mirror)) and run.has_history)
        return False

    def _report(self, error: Exception) -> None:
        self.fault = without_password(str(error) or type(error).__name__)
        self._notices.say(
            "fault",
            f"Cannot copy the parent's history into {self._dir} ({self.fault}). Training goes on, "
            f"and the copy is tried again. Until it works, the run lacks the steps up to "
            f"{self._origin.step:,}. If the parent has moved, pass its new place as parent=.",
        )
        with self._lock:
            self._settled.set()

    def _check(self) -> None:
        if self._stopped:
            raise _Stopped
