"""Turns finished journals into segments, beside the thread that writes the journals.

- A journal is removed only after its segment is whole, renamed and synced, so a kill at any moment
  leaves one or both. Readers prefer the segment.
- Sealing is never needed: a journal that could not be sealed stays, and reads the same.
- The writer's thread calls all but `stop_soon`, and only `finish` makes it wait.
"""

from __future__ import annotations

import functools
import importlib
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from steplog._base.imports import holding_forks
from steplog._base.libraries import check_pyarrow
from steplog._base.notices import Notices
from steplog._base.settings import Settings
from steplog.store.write.columns import Columns, from_journal
from steplog.store.write.disk import AttemptFiles


class _EndedJournal(NamedTuple):
    files: AttemptFiles
    number: int
    columns: Columns | None


class Sealer:
    def __init__(self, names: list[str], settings: Settings, notices: Notices) -> None:
        self.names, self._settings, self._say = names, settings, notices.say
        self._columns, self._number, self._size, self._since = Columns(), 0, 0, 0.0
        self._waiting: deque[_EndedJournal] = deque()
        self._thread: threading.Thread | None = None
        self._working = False
        self._lock = threading.Lock()  # for `_working` together with `_waiting`
        self._encoding = threading.Lock()
        self._cancelled = threading.Event()
        try:
            check_pyarrow()
        except ImportError as error:  # Said now, and not hours into the run.
            self._say("seal", f"{error} Until then no number is lost, but runs take more space.")

    def written(self, files: AttemptFiles, columns: Columns, size: int) -> None:
        """Take note of rows that have just been appended."""
        if self._size and files.journal != self._number:
            self._queue(files)
            self._start()
        if not self._size:
            self._number, self._since = files.journal, time.monotonic()
        self._columns.extend(columns)
        self._size += size

    def end_if_old(self, files: AttemptFiles) -> None:
        is_old = time.monotonic() - self._since >= self._settings.journal_age
        if is_old and self._size >= self._settings.worth_sealing:
            files.end_journal()
            self._queue(files)
            self._start()

    @property
    def has_work(self) -> bool:
        """Whether `finish` would take any time."""
        return bool(self._waiting) or self._is_worth_it

    @property
    def _is_worth_it(self) -> bool:
        # Once there are segments, they should hold all points, for those who read only Parquet.
        return self._size >= self._settings.worth_sealing or (self._size > 0 and self._number > 1)

    def finish(self, files: AttemptFiles) -> None:
        """Seal what is left, on this thread: at exit, Python starts no new one."""
        if self._thread is not None:
            self._thread.join()
        if self._is_worth_it:
            self._queue(files)
        self._work()

    def stop_soon(self) -> None:
        """Have `finish` return after the row group that it is at. Any thread may call this."""
        self._cancelled.set()

    def cancel(self) -> None:
        """Give up. Waits for one row group at most: a thread in pyarrow can abort the exit."""
        self.stop_soon()
        with self._encoding:
            pass

    def _queue(self, files: AttemptFiles) -> None:
        with self._lock:
            held = sum(each.columns is not None for each in self._waiting)
            columns = self._columns if held < self._settings.seal_backlog else None
            self._waiting.append(_EndedJournal(files, self._number, columns))
        self._columns, self._size = Columns(), 0

    def _start(self) -> None:
        with self._lock:
            if self._working:
                return
            thread = threading.Thread(target=self._work, name="steplog-seal", daemon=True)
            with suppress(RuntimeError):  # No thread now: the next journal or `finish` sees to it.
                thread.start()
                self._thread, self._working = thread, True

    def _work(self) -> None:
        blocked = False
        while True:
            with self._lock:
                if blocked or not self._waiting or self._cancelled.is_set():
                    self._working = False
                    return
                finished = self._waiting[0]
            try:
                self._seal(finished)
            except FileNotFoundError:  # Somebody has removed it. The later ones must not wait.
                pass
            except OSError:  # The journals' writer reports the disk. Try again after the next one.
                blocked = True
                continue
            except Exception as error:
                self._say(
                    "seal",
                    f"Cannot seal a journal into Parquet ({error!r}). Nothing is lost, but the "
                    "run takes more space and is slower to read.",
                )
            with self._lock:
                self._waiting.popleft()

    def _seal(self, finished: _EndedJournal) -> None:
        files, number, columns = finished
        import_pyarrow()
        from steplog.store.write.segment_writing import encode_segment

        if columns is None:
            columns = from_journal(files.read_journal(number), self.names[:])
        cancelled, group_points = self._cancelled.is_set, self._settings.group_points
        with self._encoding:
            if cancelled():
                return
            data = encode_segment(columns, self.names, files.number, cancelled, group_points)
        if data is not None:
            files.replace_journal(number, data, cancelled)


@functools.cache
def import_pyarrow() -> None:
    """For a background thread: a child forked meanwhile would hang on its own import of it."""
    with holding_forks():
        importlib.import_module("steplog.store.format.arrow")
        importlib.import_module("steplog.store.write.segment_writing")
        importlib.import_module("steplog.store.read.segment")
