"""Work that no request is waiting for, done by one thread, the smallest first."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

_LONGEST_REST = 1.0


class Chores:
    """The thread lives while there is work. It rests half of the time, unless someone waits."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[Callable[[], None], int] = {}  # With their sizes.
        self._thread: threading.Thread | None = None
        self._since = 0.0  # When the work began.
        self._waiters = 0
        self.closed = False

    def add(self, work: Callable[[], None], size: int) -> None:
        """`work` raises nothing. Adding it again before its turn changes nothing."""
        with self._changed:
            self._waiting[work] = size

    def start(self) -> None:
        with self._changed:
            if self._waiting and self._thread is None and not self.closed:
                self._since = time.monotonic()
                self._thread = threading.Thread(target=self._run, name="steplog-logs", daemon=True)
                self._thread.start()

    def wait(self, seconds: float) -> None:
        """Until all is done, or has been going on for `seconds`."""
        with self._changed:
            if (left := self._since + seconds - time.monotonic()) > 0:
                self._waiters += 1
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._thread is None, left)
                self._waiters -= 1

    def close(self) -> None:
        with self._changed:
            self.closed, thread = True, self._thread
            self._changed.notify_all()
        if thread is not None:
            thread.join(5)

    def _run(self) -> None:
        rest = 0.0
        while work := self._next(rest):
            start = time.monotonic()
            work()
            rest = min(time.monotonic() - start, _LONGEST_REST)

    def _next(self, rest: float) -> Callable[[], None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiters or self.closed or not self._waiting, rest)
            if self.closed or not self._waiting:
                self._thread = None
                self._changed.notify_all()
                return None
            work = min(self._waiting, key=self._waiting.__getitem__)
            del self._waiting[work]
            return work
