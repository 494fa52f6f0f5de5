"""The one thread that serves all of a process's sessions. It runs only while one is open.

Waking a thread costs as much as storing a row, so the worker wakes as seldom as it can. While work
keeps coming it takes a round every `TICK`, and nobody wakes it. Otherwise it dozes, and the next
`nudge` has it store that work at once.
"""

from __future__ import annotations

import math
import threading
import time
from typing import Protocol

from steplog._base.process import at_fork
from steplog._base.threads import Bell, Flag
from steplog._base.turns import Turn

#: Seconds between rounds while there is work: a kill loses little more than this.
TICK = 0.08
_FASTEST = 0.0005


class Served(Protocol):
    """An engine, as far as the worker knows it."""

    #: Once set, the worker lets go of it.
    done: Flag

    @property
    def urgent(self) -> bool: ...

    def tick(self) -> float:
        """Do a round of work; return the seconds for which it can rest unless nudged."""


class Worker:
    """Callers take no lock, so one that a signal handler has interrupted holds up nothing."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self._engines: list[Served] = []
        #: Held by the thread that serves. One that is started meanwhile ends at once.
        self._serving = threading.Lock()
        self._bell, self._turn = Bell(), Turn()
        self._nudged = self._dozing = False
        self._thread: threading.Thread | None = None

    def add(self, engine: Served) -> None:
        self._engines.append(engine)
        if not self._serving.locked():
            threading.Thread(target=self._run, name="steplog", daemon=True).start()
        self.wake()

    def wake(self) -> None:
        self._bell.ring()

    def nudge(self) -> None:
        """Ask for a round within `TICK`. Call it after the work has been queued."""
        self._nudged = True
        if self._dozing:
            self._dozing = False
            self._turn.expect(time.monotonic())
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
        poll, nudged_at = TICK, -math.inf
        while self._engines:
            start, nudged, self._nudged = time.monotonic(), self._nudged, False
            rest, urgent = self._round()
            if nudged:
                if start - nudged_at < 1.5 * TICK:
                    rest = min(rest, TICK)
                nudged_at = start
            if not rest or not self._engines:
                continue
            if urgent:  # While a call waits, poll quickly at first, and then ever more slowly.
                rest = poll = min(poll * 1.5, TICK / 2)
            self._dozing = rest > TICK
            if self._nudged:  # during the round
                rest = min(rest, TICK)
            now = time.monotonic()
            pause = max(start + rest - now, rest / 2)
            if rest <= TICK:
                self._turn.expect(now + pause)
            if self._bell.wait(pause):
                poll = _FASTEST
            self._dozing = False
            self._turn.take()

    def _round(self) -> tuple[float, bool]:
        """Tick every engine. Return the shortest rest, and whether a call is waiting."""
        rest, urgent = math.inf, False
        for engine in self._engines[:]:
            rest = min(rest, engine.tick())
            if engine.done.is_set():
                self._engines.remove(engine)
            else:
                urgent |= engine.urgent
        return rest, urgent


worker = Worker()
at_fork(after_in_child=worker.start_afresh)
