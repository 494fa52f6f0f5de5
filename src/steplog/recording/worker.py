"""The one thread that serves all of a process's sessions. It runs only while one is open."""

from __future__ import annotations

import contextlib
import queue
import threading
import time

from steplog import ranks
from steplog.recording import signals
from steplog.recording.engine import Engine

#: Seconds between rounds: a kill loses little more than this.
TICK = 0.04
_FASTEST = 0.0005


class Lookout:
    """Stands in for the engine of a session that has yet to learn its rank.

    The process group may come and go before the session's next call, and only it tells the rank.
    """

    urgent = False

    def __init__(self) -> None:
        self.done = threading.Event()
        #: The rank, the world size and the link of the first process group.
        self.seen: tuple[int, int, ranks.Link] | None = None

    def tick(self) -> bool:
        with contextlib.suppress(RuntimeError):  # The group is being destroyed.
            if (link := ranks.find_link()) is not None:
                seen = ranks.get_rank(), ranks.get_world_size(), link
                if ranks.find_link() is link:
                    self.seen = seen
                    self.done.set()
        return False


class Worker:
    def __init__(self) -> None:
        self._engines: list[Engine | Lookout] = []
        self._lock = threading.Lock()
        # Not an Event, whose `set` would deadlock in a signal handler that interrupts it.
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, engine: Engine | Lookout) -> None:
        with self._lock:
            self._engines = [*self._engines, engine]
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="steplog", daemon=True)
                self._thread.start()
        self.wake()

    def wake(self) -> None:
        if self._wake.empty():
            self._wake.put(None)

    def join(self, timeout: float) -> None:
        """Wait for the thread if it has no more to do.

        A daemon thread that is inside a store call when the interpreter ends would abort it.
        """
        thread = self._thread
        if thread is not None and all(engine.done.is_set() for engine in self._engines):
            self.wake()
            thread.join(timeout)

    def _run(self) -> None:
        pause = TICK
        while True:
            start = time.monotonic()
            if (state := self._round()) is None:
                return
            more, urgent = state
            if more:
                continue
            # While a call waits, poll quickly at first, and then ever more slowly.
            pause = min(pause * 1.5, TICK) if urgent else TICK
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=max(start + pause - time.monotonic(), pause / 2))
                pause = _FASTEST

    def _round(self) -> tuple[bool, bool] | None:
        """Tick every engine; say whether work is left and whether a call waits, or None to end."""
        signals.look_for_changes()
        more = [engine.tick() for engine in self._engines]
        with self._lock:
            self._engines = [engine for engine in self._engines if not engine.done.is_set()]
            if not self._engines:
                self._thread = None
                return None
            return any(more), any(engine.urgent for engine in self._engines)
