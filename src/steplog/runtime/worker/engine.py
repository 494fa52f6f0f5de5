"""What the worker does for one session on any rank: fold its stream, then lead or follow."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from steplog._base import threads
from steplog._base.notices import Notices
from steplog.merging.protocol.messages import Message
from steplog.merging.reducer import Event, Reducer
from steplog.ranks import Link, find_link, next_channel
from steplog.runtime.plan import Plan
from steplog.runtime.shutdown import signals
from steplog.runtime.stream import Stream
from steplog.runtime.waiting import Waiters
from steplog.runtime.worker.extensions import Extensions
from steplog.runtime.worker.thread import TICK

#: Entries folded at a time, which keeps the arrays in cache and the worker's bursts short. The
#: worker takes more when it is behind, since each slice has to win the GIL a fixed number of times.
_SLICE = 1 << 13
_LONGEST_SLICE = 1 << 18
#: Bytes of text, writes and groups above which a worker that takes none is given up.
MAX_WAITING = 2**30
#: The age, in seconds, of a round that is probably short of the GIL and not stuck in I/O.
_STARVED = (0.005, 0.25)
_TURN = 0.001


class Identity(NamedTuple):
    rank: int
    world_size: int
    link: Link | None = None


class Engine(ABC):
    """Only the worker calls `tick`; other threads call `make_room`, set flags and read."""

    def __init__(
        self, plan: Plan, who: Identity, stream: Stream, waiters: Waiters, notices: Notices
    ) -> None:
        self.rank, self.world_size = who.rank, who.world_size
        self.link = who.link if who.world_size > 1 else None
        #: Set when the session has ended on this rank, and the worker has let go of it.
        self.done = threads.Flag()
        self.closing = False
        #: Stop waiting for other ranks and for devices.
        self.giving_up = False
        self.extensions = Extensions(notices.say)
        self._plan = plan
        self._channel = self._next_channel()
        self._stream = stream
        self._waiters = waiters
        self._notices = notices
        self._reducer = Reducer(
            who.rank, plan.log_every, notices.say, who.world_size, self.extensions.observe
        )
        #: Held around any use of the reducer, by steplog's own threads, and never during I/O.
        self._folding = threading.RLock()

    def _next_channel(self) -> str:
        return next_channel("run" if self._plan.target else "groups") if self.world_size > 1 else ""

    def hold_link(self) -> None:
        """Take hold of the process group's store, if there is one by now."""
        if self.link is None and self.world_size > 1 and not self.done.is_set():
            self.link = find_link()

    @property
    def urgent(self) -> bool:
        """Whether some call is waiting for this engine."""
        return self.closing or bool(self._waiters)

    def tick(self) -> float:
        now = self._stream.busy_since = time.monotonic()
        try:
            rest = self._tick(now)
        except Exception as error:
            self._notices.tell(
                f"The worker failed with {error!r}, which is a bug in steplog. Training goes on, "
                "but nothing more of this run is stored."
            )
            self._stop(f"steplog's worker failed with {error!r}")
            return TICK
        finally:
            self._stream.busy_since = 0.0
        return min(rest, TICK) if self._stream.awaits_device else rest

    def _do_chores(self, now: float) -> None:
        signals.look_for_changes()
        if not self.closing:
            self.hold_link()
        self.extensions.call("tick", now)

    def _stop(self, why: str) -> None:
        self._waiters.fail(why)
        with self._folding:
            self._stream.discard()
        self.done.set()

    def make_room(self) -> None:
        """Help a worker that is behind. The training thread calls this; it waits for no I/O."""
        stream = self._stream
        if stream.abandoned:
            stream.discard()
        elif stream.size > self._plan.settings.max_entries:
            threads.uninterrupted("coalesce", self._coalesce)
        elif _STARVED[0] < time.monotonic() - stream.busy_since < _STARVED[1]:
            # A loop of pure Python gives up the GIL only every 5 ms, and a round needs it often.
            time.sleep(_TURN)

    def _coalesce(self) -> None:
        self._notices.say(
            "overload",
            "Steps come faster than they can be stored, so some are coalesced into wider rows. "
            "Totals stay exact. To choose the width yourself, raise log_every.",
        )
        with self._folding:
            # Values that a device has still not delivered by now must not hold up all the rest.
            while self._fold(impatient=self._stream.size > 2 * self._plan.settings.max_entries):
                self._reducer.coalesce(16)
            self._reducer.coalesce(16)
            if self._reducer.waiting > MAX_WAITING:
                self._notices.tell("The worker is stuck, so nothing more of this run is stored.")
                self._stop("steplog's worker is stuck")

    def let_go(self) -> None:
        """Stop keeping the process group's store alive, since a new group may want its port."""
        self.link = None

    def _fold(self, *, impatient: bool = False) -> bool:
        """Fold a slice of the stream; say whether it was a full one."""
        with self._folding:
            entries, events, is_full = self._drain(impatient=impatient)
            self._reducer.feed(entries, events)
        return is_full

    def _drain(
        self, *, impatient: bool = False, until: int = 0
    ) -> tuple[list[Any], list[Event], bool]:
        limit = min(max(_SLICE, self._stream.size // 4), _LONGEST_SLICE)
        return self._stream.drain(limit, impatient=impatient or self.giving_up, until=until)

    def _take(self) -> list[Message]:
        with self._folding:
            return self._reducer.take()

    @abstractmethod
    def _tick(self, now: float) -> float: ...

    @abstractmethod
    def awaited(self) -> tuple[int, ...]:
        """Return the ranks that closing is waiting for."""
