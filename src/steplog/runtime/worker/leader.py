"""Rank 0's engine: merges all ranks' messages, stores the rows, and answers."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import groupby, repeat, starmap
from typing import Any, NamedTuple

from steplog._base.escaping import encodable
from steplog._base.notices import Notices
from steplog.merging.direct import DirectRows
from steplog.merging.ledger.ledger import Ledger
from steplog.merging.protocol.messages import Answer, Text
from steplog.merging.protocol.outputs import AddressedAnswer, Noted, Output, Restarted, Stepped
from steplog.ranks import Hub, LinkError, find_link, get_world_size, ranks_started_here
from steplog.runtime.plan import Plan
from steplog.runtime.stream import Stream
from steplog.runtime.waiting import FOLDER_TOKEN, Waiters
from steplog.runtime.worker import wire
from steplog.runtime.worker.engine import Engine, Identity
from steplog.runtime.worker.extensions import CALL
from steplog.runtime.worker.outlet import Outlet
from steplog.runtime.worker.thread import TICK, worker

#: Seconds that a checkpoint waits for its rows to be written, so that a kill leaves no gap.
_STATE_PATIENCE = 5.0
#: Seconds that rank 0, which may host the store, stays for the others to read its last answers.
_LINGER = 5.0
#: Calls on the outlet that may wait for the worker. Beyond them the caller makes them itself.
_MAX_CALLS = 100_000
#: Seconds between looks for other ranks' messages.
_QUICKEST_POLL, _SLOWEST_POLL = 0.002, 0.3


class _HeldAnswer(NamedTuple):
    """An answer that waits for events, each until its deadline."""

    reply: AddressedAnswer
    gates: list[tuple[threading.Event, float]]


class Leader(Engine):
    """Also the engine of a single process, and of a local run."""

    def __init__(
        self,
        plan: Plan,
        who: Identity,
        stream: Stream,
        waiters: Waiters,
        notices: Notices,
        outlet: Outlet | None,
    ) -> None:
        """Groups without a run have no outlet."""
        super().__init__(plan, who, stream, waiters, notices)
        self.ledger = Ledger(
            who.world_size, plan.log_every, plan.timeout, notices.say, plan.settings
        )
        self.outlet = outlet
        self._hub: Hub | None = None
        self._broken = False
        self._merged_at = self._answered_at = -math.inf
        self._held: list[_HeldAnswer] = []
        self._finished_at: float | None = None
        self._awaited: tuple[int, ...] = ()
        self._for_outlet: deque[Text | Callable[[Outlet], object]] = deque()
        self._direct = DirectRows(self._reducer, self.ledger)
        #: When the chores were last done, the stream last had entries, and the ledger had work.
        self._chores_at = self._logged_at = -math.inf
        self._stirred_at = time.monotonic()

    @property
    def urgent(self) -> bool:
        return super().urgent or bool(self._held)

    def awaited(self) -> tuple[int, ...]:
        return self._awaited

    def call_all(self, topic: str) -> None:
        """From the worker: have every open rank's extension `called`, within about two seconds."""
        if self._hub is not None:
            others = [rank for rank in self.ledger.heard if rank and rank not in self.ledger.closed]
            self._hub.send(others, wire.encode(Answer(CALL + topic)))
        self.extensions.call("called", topic=topic)

    def to_outlet(self, call: Text | Callable[[Outlet], object]) -> None:
        """Store a line or make a call, for a thread that must not take the store's lock.

        A signal handler that found its thread holding that lock could not wait for the worker.
        """
        if self.outlet is not None:
            self._for_outlet.append(call)
            worker.nudge()
            if self.done.is_set() or len(self._for_outlet) > _MAX_CALLS:
                self.call_outlet()

    def call_outlet(self) -> None:
        """Make the calls that are waiting now."""
        if (outlet := self.outlet) is None or not self._for_outlet:
            return
        waiting: list[Any] = []
        with contextlib.suppress(IndexError):  # Another thread is at it too.
            waiting += starmap(self._for_outlet.popleft, repeat((), len(self._for_outlet)))
        for kind, calls in groupby(waiting, type):
            if kind is Text:
                outlet.add_own_texts(calls)
            else:
                for call in calls:
                    call(outlet)

    def _look_for_ranks(self) -> None:
        """A lone process may become one of several ranks after it has opened its run."""
        if (size := ranks_started_here()) > 1 and self.outlet is not None:
            self.world_size = size
            self._channel = self._next_channel()
            self.ledger.grow(size)
            self.outlet.grow(size)
            self.extensions.call("grown")
        elif self.ledger.timeline.top and find_link() and (size := get_world_size()) > 1:
            self._notices.say(
                "late ranks",
                f"This run opened as a single process, which is now one of {size} ranks, so it "
                "holds only this rank's values. Open it after init_process_group, or pass "
                "local=True to Run() if only this rank opens it.",
            )

    def _tick(self, now: float) -> float:
        if self.world_size == 1 and self.outlet is not None and self._finished_at is None:
            return self._tick_alone(self.outlet, now)
        # In a large world a round costs milliseconds, however little has come.
        interval = min(self.world_size / 4096, 0.2)
        if not self.urgent and now < self._merged_at + interval:
            return self._merged_at + interval - now
        self._do_chores(now)
        more = self._finished_at is None and self._fold()
        self._merged_at = -math.inf if more else now
        self._merge(now)
        if more:
            return 0
        if self.world_size == 1:
            return self._plan.settings.rest
        timeline, rest = self.ledger.timeline, TICK
        if self.link is not None and timeline.top == timeline.committed and not self._stream.size:
            # The longer it has been quiet, the less likely it is that some rank is waiting.
            rest = min(max(TICK, now - self._stirred_at, 2 * interval), _SLOWEST_POLL)
        # What one rank has just been told, another may be about to ask.
        return max(min(rest, now - self._answered_at + _QUICKEST_POLL), interval)

    def _tick_alone(self, outlet: Outlet, now: float) -> float:
        """Most of a lone rank's rounds only store plain steps. The others do everything."""
        rest = self._plan.settings.rest
        has_chores = now - self._chores_at >= rest or self._stirred_at == self._chores_at
        more, is_done = self._store_directly(outlet, now, has_chores)
        if has_chores or not is_done or self.urgent:
            self._chores_at = now
            self._do_chores(now)
            if not self._plan.local:
                self._look_for_ranks()
            self._merge(now)
        # What has gone through the ledger may have findings, which the next chores report.
        return 0 if more else TICK if self._stirred_at == now else rest

    def _store_directly(self, outlet: Outlet, now: float, has_chores: bool) -> tuple[bool, bool]:
        """Store a lone rank's plain steps, and fold the rest of a slice of the stream.

        Say whether the slice was a full one, and whether that was all there is to do.
        """
        every, reducer = self._plan.log_every, self._reducer
        # The stall check takes the pace of slow steps from when it sees them.
        is_slow = now - self._logged_at >= self._plan.settings.rest / 2
        until = 0 if has_chores or is_slow else (reducer.passed // every + 1) * every
        if self._stream.entries:
            self._logged_at = now
        with self._folding:
            entries, events, more = self._drain(until=until)
            batches, taken = self._direct.take(entries) if every == 1 else ([], 0)
            reducer.feed(entries[taken:], events)
            is_done = not reducer.has_messages and not (is_slow and taken)
        self.call_outlet()
        if batches:
            outlet.add_plain(batches)
            self.extensions.call("stored_plain", batches)
        return more, is_done

    def _merge(self, now: float) -> None:
        self.call_outlet()  # What was logged before a flush stands before its barrier.
        if self._finished_at is None:
            for message in self._take():
                self._stirred_at = now
                self.ledger.receive(0, message, now)
            self._listen(now)
            self._hand_on(self.ledger.advance(now), now)
            if 0 in self.ledger.closed:
                self._try_to_finish(now)
        try:
            self._send_replies(now)
            if self._finished_at is not None and not self._held:
                self._hang_up(now - self._finished_at)
        except LinkError as error:
            self._lose_link(error)

    def _listen(self, now: float) -> None:
        if self._hub is None:
            if self.link is None or self._broken:
                return
            self._hub = self.link.hub(self._channel, self.world_size)
            if (target := self._plan.target) is not None and target.chosen:
                answer = Answer(FOLDER_TOKEN, encodable(str(target.dir)))
                self._hub.send(range(1, self.world_size), wire.encode(answer))
        try:
            posts = self._hub.poll()
        except LinkError as error:
            self._lose_link(error)
            return
        receive, decode = self.ledger.receive, wire.decode_messages
        for rank, post in posts:
            self._stirred_at = now
            for message in decode(post):
                receive(rank, message, now)

    def _lose_link(self, error: LinkError) -> None:
        self._hub, self._broken = None, True
        self.ledger.drop(list(range(1, self.world_size)), str(error))

    def _try_to_finish(self, now: float) -> None:
        awaited = self.ledger.awaited("close")
        if self.outlet is None:
            # Without a run, a rank that has not used a group has nothing to close.
            needed = self.ledger.heard.union(self.ledger.awaited("groups"))
            awaited = [rank for rank in awaited if rank in needed]
        if awaited and not self.giving_up:
            self._awaited = tuple(awaited)
            return
        self.ledger.drop(awaited, "the run is closing")
        self._hand_on(self.ledger.finish(now, time.time()), now)
        self.extensions.call("finish", now)
        self._hand_on([], now)
        self._finished_at = now

    def _hand_on(self, outputs: list[Output], now: float) -> None:
        for output in outputs:
            if isinstance(output, Restarted):
                self.extensions.call("restarting", now)
            if isinstance(output, AddressedAnswer):
                self._note_step()  # before the barrier of a flush
                self._held.append(_HeldAnswer(output, self._gates(output, now)))
            elif isinstance(output, Noted):
                topic, payload = output.note.topic, output.note.payload
                self.extensions.call("receive", output.rank, payload, now, topic=topic)
            elif isinstance(output, Stepped):
                self.extensions.call("stepped", output)
            elif self.outlet is not None and (rows := self.outlet.take(output)) is not None:
                self.extensions.call("stored", rows)
        self._note_step()
        if self.outlet is not None:
            self.outlet.pass_on()

    def _note_step(self) -> None:
        if self.outlet is not None:
            self.outlet.note_step(self.ledger.timeline.committed)
            self.outlet.writer.note_timings(self.ledger.timings)

    def _gates(self, reply: AddressedAnswer, now: float) -> list[tuple[threading.Event, float]]:
        if self.outlet is None or reply.answer.awaited:
            return []
        writer = self.outlet.writer
        if reply.topic in ("flush", "state", "save"):
            self.outlet.note_checkpoint()
        if reply.topic == "flush":
            deadline = now + self._plan.settings.patience
            loggers = [(event, deadline) for event in self.outlet.flush_loggers()]
            return [*((event, math.inf) for event in self.outlet.sync()), *loggers]
        if reply.topic in ("state", "save") and not writer.failing:
            return [(writer.barrier(fsync=False), now + _STATE_PATIENCE)]
        if reply.topic == "final":
            history = [(event, now + self._plan.timeout / 2) for event in self.outlet.history()]
            return [(writer.barrier(fsync=False), now + 1), *history]
        return []

    def _send_replies(self, now: float) -> None:
        held, self._held = self._held, []
        for item in held:
            if not all(event.is_set() or now >= deadline for event, deadline in item.gates):
                if not self.giving_up:
                    self._held.append(item)
                continue
            if item.reply.topic == "flush" and item.gates and self.outlet is not None:
                answer = item.reply.answer
                answer.error = answer.error or self.outlet.loss(item.reply.ranks)
            self._answered_at = now
            if 0 in item.reply.ranks:
                self._waiters.deliver(item.reply.answer)
            if self._hub is not None and (others := [rank for rank in item.reply.ranks if rank]):
                self._hub.send(others, wire.encode(item.reply.answer))
        if self._hub is not None:
            self._hub.flush()

    def _hang_up(self, lingered: float) -> None:
        if self._hub is not None:
            troubled = self.giving_up or self.ledger.dropped or self.ledger.failure()
            if lingered < (0.5 if troubled else _LINGER) and not self._hub.all_read():
                return
            hub, self._hub = self._hub, None
            hub.close()
        self._waiters.fail("the run is closed")
        self.done.set()
