"""One rank's part in a run, or in the groups that are entered without a run.

This is the training thread's side. It appends to the stream, and waits only in `ask` and `close`.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from steplog import devices, ranks
from steplog._base import threads
from steplog.merging.ledger import Ledger
from steplog.merging.messages import Answer, Ask, Closed, GroupId, Restart, Text, Topic
from steplog.merging.outputs import PATIENCE, name_ranks
from steplog.recording import process, scope
from steplog.recording.books import Book
from steplog.recording.engine import Engine
from steplog.recording.extensions import Factory
from steplog.recording.follower import Follower
from steplog.recording.leader import Leader
from steplog.recording.names import Claims
from steplog.recording.notices import Notices
from steplog.recording.sink import Sink
from steplog.recording.stream import END, Stream
from steplog.recording.waiting import Waiter, Waiters
from steplog.recording.wire import as_text
from steplog.recording.worker import Lookout

#: Of the 5 s that `close` may take after an exception, those spent waiting for other ranks.
_FAILING_PATIENCE = 2.5

#: Called with the rank and world size once they are known. It returns rank 0's sink, and a function
#: to call when the session is ready for use.
OnBound = Callable[[int, int], tuple[Sink | None, Callable[[], None]]]


class Entry(Protocol):
    """One entry into a group, as its session needs to know it."""

    def settle(self, failed: bool) -> None:
        """The session is closing: leave, or request the result while rank 0 still answers."""


class Session:
    """Which rank this is, how far it has come, and the stream to its engine."""

    def __init__(self, *, is_run: bool, local: bool, log_every: int, timeout: float) -> None:
        self.is_run = is_run
        self.local = local
        self.log_every = log_every
        self.timeout = timeout
        self.notices = Notices()
        self.stream = Stream(self.notices.say)
        self.waiters = Waiters()
        self.book = Book(0, "", self.stream, Claims())
        self.lock = threading.RLock()
        self.engine: Engine | None = None
        #: Called once the rank is known.
        self.extension_factories: list[Factory] = []
        self.step = 0
        #: Changes when a step ends, and with it the meter objects that `log_meter` keeps.
        self.serial = 0
        self.stepped = False
        self.has_jumped = False
        #: Set when `before_step` has work to do.
        self.attention = True
        #: By name, a lazy call that was skipped, in case this step jumps to a window's end.
        self.skipped: dict[str, Callable[[], None]] = {}
        self.entries: weakref.WeakSet[Entry] = weakref.WeakSet()
        self.book_numbers = itertools.count(1)
        self.group_counts: Counter[tuple[str, bool]] = Counter()
        #: How this rank closed, and on other ranks than 0 the run's values as of then.
        self.outcome = Closed("finished")
        self.final: Answer | None = None
        #: Whether it closed after an exception, and whether SIGTERM or SIGINT has arrived.
        self.hurried = False
        self.signalled = False
        #: The last finished step when a signal handler began that has not returned.
        self.handled_at: int | None = None
        self._on_bound: OnBound | None = None
        self._opening = threading.Lock()
        self._ready: list[Callable[[], None]] = []
        self._final_request: Waiter | None = None
        self._has_told = False
        self._lookout: Lookout | None = None
        self._closed = False
        self._generation = process.generation
        self._restarts = 0
        #: Calls that gave up. Their late answers must not be taken for those of later calls.
        self._abandoned = 0

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave the run alone."""
        return self._generation != process.generation

    @property
    def closed(self) -> bool:
        return self._closed or self.inherited

    def start(self, on_bound: OnBound | None = None) -> None:
        self._on_bound = on_bound
        if self.local or not ranks.identity_may_change():
            self.bind()
        else:
            self._lookout = Lookout()
            process.worker.add(self._lookout)

    def bind(self) -> Engine:
        """Settle the rank if that is still open, and hold on to the process group's store."""
        with self.lock:
            while (engine := self.engine) is None:
                threads.uninterrupted("open", self._start_engine)
            while self._ready:
                self._ready.pop()()
            if engine.link is None and engine.world_size > 1 and not engine.done.is_set():
                engine.link = ranks.find_link()
            return engine

    def _identity(self) -> tuple[int, int, ranks.Link | None]:
        lookout, self._lookout = self._lookout, None
        if lookout is not None:
            lookout.done.set()
            if lookout.seen is not None and ranks.identity_may_change():
                return lookout.seen
        return (0, 1, None) if self.local else (ranks.get_rank(), ranks.get_world_size(), None)

    def _start_engine(self) -> None:
        with self._opening:
            if self.engine is not None:
                return
            rank, size, link = self._identity()
            channel = process.next_channel("run" if self.is_run else "groups") if size > 1 else ""
            self.notices.rank = rank
            sink, ready = self._on_bound(rank, size) if self._on_bound else (None, lambda: None)
            self._on_bound = None
            self._ready.append(ready)
            engine = (Follower if rank else Leader)(
                rank, size, channel, self.log_every, self.stream, self.waiters, self.notices
            )
            engine.link = link if size > 1 else None
            if isinstance(engine, Leader):
                engine.lead(Ledger(size, self.log_every, self.timeout, self.notices.say), sink)
            self.engine = engine
            if self.is_run:
                self.notices.keep = lambda message: self.add_text("WARNING", "steplog", message)
            for make in self.extension_factories:
                engine.extensions.add(make(self))
            process.worker.add(engine)

    @property
    def sink(self) -> Sink | None:
        return self.engine.sink if isinstance(self.engine, Leader) else None

    def to_sink(self, call: Callable[[Sink], object]) -> None:
        """On rank 0, have the worker make a call on the sink. Any thread may ask."""
        if isinstance(self.engine, Leader):
            self.engine.to_sink(call)

    def add_text(self, level: str, logger: str, message: str) -> None:
        self.store_text(Text(time.time(), self.step, level, logger, as_text(message)))

    def store_text(self, text: Text) -> None:
        if self.sink is not None:
            self.to_sink(lambda sink: sink.add_text(0, text))
        elif not self.stream.abandoned:
            self.stream.push(text)

    def samples(self) -> bool:
        """Say whether the unfinished step is sure to end a window."""
        return (self.step + 1) % self.log_every == 0

    def skip(self, name: str, call: Callable[[], None]) -> None:
        """Pass over a lazy call. It is kept only where steps may jump, as it can hold memory."""
        if (self.has_jumped or not self.stepped) and isinstance(name, str):
            self.skipped[name] = call
            self.attention = True

    def before_step(self, step: int) -> None:
        """The rarer duties of ending a step."""
        engine = self.bind()
        skipped, self.skipped = self.skipped, {}
        if step // self.log_every > self.step // self.log_every:
            for call in skipped.values():
                call()
        self.stepped = True
        self.attention = engine.link is None and engine.world_size > 1

    def restart(self, step: int, meters: str | None) -> None:
        self.ship()
        with self.lock:
            book, rank = self.book, self.engine.rank if self.engine else 0
            self.attention = True
            self._restarts += 1
            self.skipped.clear()
            book.timers.clear()
            entry = self.stream.entry(Restart(step, None if rank else meters))
            new = step, False, self.serial + self.stepped, book.zero + book.clock(), entry
            self.step, self.stepped, self.serial, book.zero, self.stream.entries[END] = new

    def ship(self) -> None:
        """Start the devices' copies. A device in trouble will tell the training code itself."""
        if devices.unshipped:
            try:
                devices.ship()
            except Exception as error:
                self.notices.say("ship", f"Values cannot be copied from a device: {error}")

    def request(self, topic: Topic, group: GroupId | None = None) -> tuple[str, Waiter]:
        """Send a request, without waiting for its answer."""
        self.bind()
        token = f"{topic} {tuple(group) if group else (self._restarts, self.step, self._abandoned)}"
        self.ship()
        waiters, entry = self.waiters, self.stream.entry(Ask(token, topic, group))
        # A signal handler may ask what the call that it has interrupted is waiting for.
        waiter = waiters.by_token.get(token) or Waiter()
        waiters.by_token[token], self.stream.entries[END] = waiter, entry
        if waiters.failure is not None:
            waiters.fail(waiters.failure)
        process.worker.wake()
        return token, waiter

    def wait(self, call: str, token: str, waiter: Waiter, cure: str = "Run") -> Answer:
        """Return rank 0's answer. `cure` names the call that may be missing `local=True`."""
        rank = self.bind().rank

        def awaited() -> tuple[int, ...]:
            return waiter.awaited or ((0,) if rank else ())

        try:
            self._wait(call, waiter.done, self.timeout, awaited, cure)
        finally:
            if not waiter.done.is_set():
                self.waiters.abandon(token)
                self._abandoned += 1
        return self.answer_of(call, waiter)

    def answer_of(self, call: str, waiter: Waiter) -> Answer:
        if waiter.answer is None:
            raise TimeoutError(f"{call} has no answer: {self.waiters.failure}.")
        if waiter.answer.error:
            raise RuntimeError(f"{call} has no result: {waiter.answer.error}.")
        return waiter.answer

    def _wait(
        self,
        call: str,
        done: threads.Flag,
        timeout: float,
        awaited: Callable[[], tuple[int, ...]],
        cure: str,
    ) -> None:
        start = time.monotonic()
        spoken = False
        while not done.wait(0.05):
            self.bind()
            self.ship()  # what other threads have logged since, and now stands before the request
            waited = time.monotonic() - start
            if waited >= timeout:
                raise TimeoutError(
                    self._waiting(call, f"gave up after {timeout:g} s", awaited(), cure)
                )
            if waited >= PATIENCE and not spoken:
                spoken = True
                self.notices.tell(self._waiting(call, f"has spent {PATIENCE:g} s", awaited(), cure))

    def _waiting(self, call: str, how_long: str, awaited: tuple[int, ...], cure: str) -> str:
        if not awaited:
            return f"{call} {how_long} waiting for this process's device or disk."
        message = f"{call} {how_long} waiting for {name_ranks(awaited)}."
        if self.engine is not None and self.engine.link is None:
            message += " There is no process group: call initialize_distributed_training()."
        if cure == "group":
            return f"{message} If only some ranks enter the group, pass local=True to group()."
        return (
            f"{message} If only some ranks open the run, pass local=True to Run(); if a rank takes "
            "fewer steps than the others, have it call run.step(to=...)."
        )

    def close(self, error: BaseException | None, *, wait: bool = True) -> None:
        """End this rank's part. After an `error`, take a few seconds at most and do not raise.

        Safe to repeat, wherever Ctrl-C has stopped an earlier call.
        """
        engine = self.bind()
        self._stop_logging(engine, error)
        self._tell_rank_0(engine)
        final = self._final_request

        def awaited() -> tuple[int, ...]:
            return (final and final.awaited) or engine.awaited()

        try:
            if self.hurried:
                engine.done.wait(_FAILING_PATIENCE)
            elif wait:
                call, cure = ("run.close()", "Run") if self.is_run else ("Exiting", "group")
                self._wait(call, engine.done, self.timeout, awaited, cure)
        finally:
            engine.giving_up = True
            process.worker.wake()
            engine.done.wait(1.0 if self.hurried else PATIENCE)
            process.worker.join(0.2 if self.hurried else 2.0)
            self.final = final.answer if final else None
            engine.let_go()
            engine.extensions.call("closed")

    def _stop_logging(self, engine: Engine, error: BaseException | None) -> None:
        if self._closed:
            return
        self.outcome = _outcome(error, self.step)
        failed = self.hurried = self.outcome.status != "finished"
        if self.signalled and (not failed or isinstance(error, SystemExit)):
            self.outcome = Closed("interrupted")
        self.outcome.elapsed, self.outcome.time = self.book.clock(), time.time()
        self.outcome.cut_short = (
            failed or self.handled_at == self.step or (self.signalled and error is not None)
        )
        for entry in list(self.entries):
            entry.settle(failed)
        engine.extensions.call("closing")
        self._closed = self.attention = True

    def _tell_rank_0(self, engine: Engine) -> None:
        if not self._has_told:
            scope.close(self)
            self.ship()
            # Asked first, so that rank 0 cannot have gone by the time the request arrives.
            if engine.rank and not self.hurried and self._final_request is None:
                self._final_request = self.request("final")[1]
            self._has_told, self.stream.entries[END] = True, self.stream.entry(self.outcome)
        engine.closing = True
        process.worker.wake()


def _outcome(error: BaseException | None, step: int) -> Closed:
    if error is None or isinstance(error, GeneratorExit):
        return Closed("finished")
    if isinstance(error, SystemExit):
        if not error.code:
            return Closed("finished")
        error = error.__context__ or error
    # Under `asyncio.run`, Ctrl-C arrives as the main task's cancellation.
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
    if isinstance(error, (KeyboardInterrupt, cancelled)):
        return Closed("interrupted")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Closed("failed", Text(time.time(), step, "ERROR", "steplog", as_text(trace)))
