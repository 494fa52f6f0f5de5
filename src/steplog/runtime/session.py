"""One rank's part in a run, or in the groups that are entered without a run.

This is the training thread's side. It appends to the stream, and waits only for an answer.
"""

from __future__ import annotations

import itertools
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from steplog import devices, ranks
from steplog._base import threads
from steplog._base.escaping import encodable
from steplog._base.notices import Notices, warn
from steplog.loggers.base import call_hook
from steplog.merging.protocol.messages import Answer, Ask, GroupId, Restart, Text, Topic
from steplog.runtime import opening, process, waiting
from steplog.runtime.books import Book
from steplog.runtime.names import Claims
from steplog.runtime.plan import Config, Plan
from steplog.runtime.stream import END, Stream
from steplog.runtime.waiting import Waiter, Waiters
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension
from steplog.runtime.worker.leader import Leader
from steplog.runtime.worker.outlet import Outlet
from steplog.runtime.worker.thread import worker

if TYPE_CHECKING:
    from steplog.runtime.forking import Fork


class Visit(Protocol):
    """One time in a group, as closing needs to know it."""

    is_open: bool

    def settle(self, failed: bool) -> None:
        """The session is closing: leave, or request the result while rank 0 still answers."""


class Visits:
    """A session's times in groups."""

    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Visit] = weakref.WeakSet()
        self.book_numbers = itertools.count(1)
        #: By path, and whether the group is local.
        self.counts: Counter[tuple[str, bool]] = Counter()


class Session:
    """How far this rank has come, and the stream to its engine."""

    def __init__(
        self, plan: Plan, extensions: Sequence[Callable[[Session, Engine], Extension]] = ()
    ) -> None:
        """The `extensions` are made once the rank is known."""
        self.plan = plan
        self.config = Config({}, {})
        self.notices = Notices(self._warn)
        self.fork: Fork | None = None
        if plan.target is not None and plan.target.parent is not None:
            from steplog.runtime import forking

            self.fork = forking.Fork(plan, self.notices.tell)
        self.stream = Stream(self.notices.say)
        self.waiters = Waiters()
        self.book = Book(0, "", self.stream, Claims())
        self.visits = Visits()
        self.lock = threading.RLock()
        self.engine: Engine | None = None
        self.step = 0
        #: Changes when a step ends, and with it the meter objects that `log_meter` keeps.
        self.serial = 0
        self.stepped = False
        self.has_jumped = False
        #: Set when `before_step` has work to do.
        self.attention = True
        #: By name, a lazy call that was skipped, in case this step jumps to a window's end.
        self.skipped: dict[str, Callable[[], None]] = {}
        self._extensions = extensions
        self._watch: opening.RankWatch | None = None
        self._opening = threading.Lock()
        self._is_set_up = self._closed = False
        self._generation = process.generation

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must leave the run alone."""
        return self._generation != process.generation

    @property
    def closed(self) -> bool:
        return self._closed or self.inherited

    @property
    def is_attach(self) -> bool:
        return self.plan.target is not None and self.plan.target.attached is not None

    @property
    def rank(self) -> int:
        """0 until it is known."""
        return self.engine.rank if self.engine else 0

    @property
    def is_first(self) -> bool:
        """Whether this process is known to be rank 0, without a look at the environment."""
        if (rank := ranks.group_rank()) is not None:
            return not rank
        return self.engine is not None and not self.engine.rank and not self.plan.local

    @property
    def outlet(self) -> Outlet | None:
        return self.engine.outlet if isinstance(self.engine, Leader) else None

    def start(self) -> None:
        if self.plan.local or not ranks.identity_may_change():
            self.bind()
        else:
            self._watch = opening.RankWatch()
            worker.add(self._watch)

    def bind(self) -> Engine:
        """Settle the rank if that is still open, and hold on to the process group's store."""
        with self.lock:
            while (engine := self.engine) is None:
                threads.uninterrupted("open", self._open)
            if not self._is_set_up and (target := self.plan.target) and (outlet := self.outlet):
                try:
                    self._is_set_up = True
                    call_hook(target.callbacks, "setup", self.notices, target.run)
                finally:
                    outlet.loggers_ready.set()
            engine.hold_link()
            return engine

    def _open(self) -> None:
        with self._opening:
            if self.engine is not None:
                return
            who, self._watch = opening.identify(self.plan, self._watch), None
            self.engine = engine = opening.open_engine(
                self.plan, who, self.config, self.stream, self.waiters, self.notices, self.fork
            )
            for make in self._extensions:
                engine.extensions.add(make(self, engine))
            worker.add(engine)

    def stop_logging(self) -> None:
        self._closed = self.attention = True

    def to_outlet(self, call: Callable[[Outlet], object]) -> None:
        """On rank 0, have the worker make a call on the outlet. Any thread may ask."""
        if isinstance(self.engine, Leader):
            self.engine.to_outlet(call)

    def configure(self, config: Config) -> None:
        self.config = config
        self.to_outlet(lambda outlet: outlet.set_config(self.config))

    def _warn(self, message: str) -> None:
        warn(message, self.rank)
        # A closed store would answer each warning with another.
        if self.plan.target is not None and not (self.outlet and self.outlet.is_closing):
            self.add_text("WARNING", "steplog", message)

    def add_text(self, level: str, logger: str, message: str) -> None:
        self.store_text(Text(time.time(), self.step, level, logger, encodable(message)))

    def store_text(self, text: Text) -> None:
        if self.serial:  # A load before any step hides no line, so none need wait for it.
            text.era = self.waiters.era
        if isinstance(engine := self.engine, Leader) and engine.outlet is not None:
            engine.to_outlet(text)
        elif not self.stream.abandoned:
            self.stream.push(text)

    def samples(self) -> bool:
        """Say whether the unfinished step is sure to end a window."""
        return (self.step + 1) % self.plan.log_every == 0

    def skip(self, name: str, call: Callable[[], None]) -> None:
        """Pass over a lazy call. It is kept only where steps may jump, as it can hold memory."""
        if (self.has_jumped or not self.stepped) and isinstance(name, str):
            self.skipped[name] = call
            self.attention = True

    def before_step(self, step: int) -> None:
        """The rarer duties of ending a step."""
        if self.fork is not None:
            self.fork.before_step()
        engine = self.bind()
        skipped, self.skipped = self.skipped, {}
        if step // self.plan.log_every > self.step // self.plan.log_every:
            for call in skipped.values():
                call()
        process.tell_listeners(self, step)
        self.stepped = True
        is_unlinked = engine.link is None and engine.world_size > 1
        self.attention = is_unlinked or bool(process.step_listeners)

    def restart(self, step: int, meters: str | None) -> None:
        if self.fork is not None:
            self.fork.load(step)
            self.to_outlet(self.fork.tell)
        process.tell_listeners(self, step, goes_back=True)
        self.ship()
        with self.lock:
            book = self.book
            self.attention = True
            self.waiters.era += 1
            self.skipped.clear()
            book.timers.clear()
            entry = self.stream.entry(Restart(step, None if self.rank else meters))
            new = step, False, self.serial + self.stepped, book.zero + book.clock(), entry
            self.step, self.stepped, self.serial, book.zero, self.stream.entries[END] = new
        worker.nudge()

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
        about = tuple(group) if group else (self.waiters.era, self.step, self.waiters.given_up)
        token = f"{topic} {about}"
        self.ship()
        waiters, entry = self.waiters, self.stream.entry(Ask(token, topic, group))
        # A signal handler may ask what the call that it has interrupted is waiting for.
        waiter = waiters.by_token.get(token) or Waiter()
        waiters.by_token[token], self.stream.entries[END] = waiter, entry
        if waiters.failure is not None:
            waiters.fail(waiters.failure)
        worker.wake()
        return token, waiter

    def answer(self, call: str, token: str, waiter: Waiter, cure: str = "Run") -> Answer:
        """Wait for rank 0's answer. `cure` names the call that may be missing `local=True`."""
        default = (0,) if self.bind().rank else ()
        try:
            self.wait(call, waiter.done, lambda: waiter.awaited or default, cure)
        finally:
            if not waiter.done.is_set():
                self.waiters.abandon(token)
                self.waiters.given_up += 1
        if waiter.answer is None:
            raise TimeoutError(f"{call} has no answer: {self.waiters.failure}.")
        if waiter.answer.error:
            raise RuntimeError(f"{call} has no result: {waiter.answer.error}.")
        return waiter.answer

    def wait(
        self, call: str, done: threads.Flag, awaited: Callable[[], tuple[int, ...]], cure: str
    ) -> None:
        """Wait for `done`: speak up after a while, and raise after the timeout."""
        start, timeout, patience = time.monotonic(), self.plan.timeout, self.plan.settings.patience
        spoken = False
        while not done.wait(0.05):
            linked = self.bind().link is not None
            self.ship()  # what other threads have logged since, and now stands before the request
            waited = time.monotonic() - start
            if waited >= timeout:
                why = waiting.explain(awaited(), linked, cure)
                raise TimeoutError(f"{call} gave up after {timeout:g} s {why}")
            if waited >= patience and not spoken:
                spoken, why = True, waiting.explain(awaited(), linked, cure)
                self.notices.tell(f"{call} has spent {patience:g} s {why}")
