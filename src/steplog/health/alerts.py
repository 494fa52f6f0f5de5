"""`Run(on_event=f)`: rank 0 calls `f` with each finding, and with the run's failure."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from itertools import groupby, islice
from operator import attrgetter

from steplog._base import threads
from steplog.merging.protocol.messages import Closed
from steplog.runtime.session import Session
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension
from steplog.runtime.worker.leader import Leader
from steplog.runtime.worker.placing import placing_of
from steplog.store.format.schema import Event

#: Findings that may wait for a slow `f`, and of the names that fail together, those that it gets.
_MAX_WAITING, _MOST_AT_ONCE = 1000, 10


class Alerts(Extension):
    """`f` has a thread to itself, from the start, since none can be started at exit."""

    topic = "alerts"

    def __init__(
        self, on_event: Callable[[Event], object], session: Session, engine: Engine
    ) -> None:
        super().__init__(session.stream)
        self._on_event, self._notices = on_event, session.notices
        self._leader = engine if isinstance(engine, Leader) else None
        assert session.plan.target is not None
        self._placing = placing_of(session.plan.target.attached)
        #: Each stays here until its call is over. None ends the thread.
        self._waiting: deque[Event | None] = deque()
        self._bell, self._done = threads.Bell(), threads.Flag()
        self._own: Closed | None = None
        self._has_failed = False
        if self._leader is not None:
            threading.Thread(target=self._serve, name="steplog-events", daemon=True).start()

    def put(self, events: list[Event]) -> None:
        """Queue the findings of one moment, most telling first."""
        if len(self._waiting) >= _MAX_WAITING:
            self._notices.tell(
                f"on_event is {_MAX_WAITING:,} findings behind, so it misses some. The run's "
                "events have them all."
            )
            return
        for _, alike in groupby(events, attrgetter("kind", "step")):
            self._waiting += map(self._placing.event, islice(alike, _MOST_AT_ONCE))
        self._bell.ring()

    def tick(self, now: float) -> None:
        """Another rank's failure is told at once, since this one may be about to hang or die."""
        if self._leader is not None:
            for rank, outcome in list(self._leader.ledger.closed.items()):
                self._note(rank, outcome)

    def finish(self, now: float) -> None:
        self.tick(now)

    def closing(self, outcome: Closed) -> None:
        self._own = outcome

    def ended(self, patience: float) -> None:
        self.tick(0.0)
        if self._own is not None:  # A worker that is stuck has not passed it on.
            self._note(0, self._own)
        self._waiting.append(None)
        self._bell.ring()
        if not self._done.wait(patience) and (left := len(self._waiting) - 1) > 0:
            self._notices.tell(
                f"The run has closed before on_event was done with {left:,} of its events. It "
                "gets them only if the process lives on."
            )

    def _note(self, rank: int, outcome: Closed) -> None:
        """Only the first failure is told. It is usually the cause of the others."""
        if (error := outcome.error) is None or self._has_failed:
            return
        from steplog.analysis.failure import exception_in

        self._has_failed, step = True, error.step + 1
        message = f"The run failed in step {step:,} on rank {rank}: {exception_in(error.message)}"
        stacks = {rank: error.message}
        self._waiting.append(Event(error.time, step, "failure", message, (rank,), stacks=stacks))
        self._bell.ring()

    def _serve(self) -> None:
        while True:
            while not self._waiting:
                self._bell.wait()
            if (event := self._waiting[0]) is None:
                self._done.set()
                return
            try:
                self._on_event(event)
            except BaseException as error:  # `sys.exit` would end only this thread.
                self._notices.say(
                    "on_event",
                    f"on_event raised {error!r} for the {event.kind} at step {event.step:,}. It is "
                    "still called for later events, and its further errors are not shown.",
                )
            self._waiting.popleft()
