"""The one thread that serves all of a process's sessions. It runs only while one is open."""

from __future__ import annotations

import threading
import time
from typing import Protocol

from steplog._base.process import at_fork
from steplog._base.threads import Bell, Flag
from steplog.runtime.shutdown import signals

#: Seconds between rounds: a kill loses little more than this.
TICK = 0.04
_FASTEST = 0.0005


class Served(Protocol):
    """An engine, as far as the worker knows it."""

    #: Once set, the worker lets go of it.
    done: Flag

    @property
    def urgent(self) -> bool: ...

    def tick(self) -> bool: ...


class Worker:
    """Callers take no lock, so one that a signal handler has interrupted holds up nothing."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._engines: list[Served] = []
        #: Held by the thread that serves. One that is started meanwhile ends at once.
        self._serving = threading.Lock()
        self._bell = Bell()
        self._thread: threading.Thread | None = None

    def add(self, engine: Served) -> None:
        self._engines.append(engine)
        if not self._serving.locked():
            threading.Thread(target=self._run, name="steplog", daemon=True).start()
        self.wake()

    def wake(self) -> None:
        self._bell.ring()

    def join(self, timeout: float) -> None:
        """Wait for the thread if it has no more to do.

        A daemon thread that is inside a store call when the interpreter ends would abort it.
        """
        thread = self._thread
        if thread is not None and all(engine.done.is_set() for engine in list(self._engines)):
            self.wake()
            thread.join(timeout)

    def _run(self) -> None:
        while self._engines and self._serving.acquire(blocking=False):
            self._thread = threading.current_thread()
            try:
                self._serve()
            finally:
                self._serving.release()

    def _serve(self) -> None:
        pause = TICK
        while self._engines:
            start = time.monotonic()
            if self._round() or not self._engines:
                continue
            # While a call waits, poll quickly at first, and then ever more slowly.
            urgent = any(engine.urgent for engine in self._engines)
            pause = min(pause * 1.5, TICK) if urgent else TICK
            if self._bell.wait(max(start + pause - time.monotonic(), pause / 2)):
                pause = _FASTEST

    def _round(self) -> bool:
        """Tick every engine; say whether work is left."""
        signals.look_for_changes()
        more = False
        for engine in list(self._engines):
            more |= engine.tick()
            if engine.done.is_set():
                self._engines.remove(engine)
        return more


worker = Worker()
at_fork(after_in_child=worker.start_afresh)
