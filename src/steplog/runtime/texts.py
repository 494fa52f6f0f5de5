"""Between logging and a run: stores lines, and gathers the ranks' warnings.

A warning is handed to rank 0 only once that has answered; otherwise its own rank prints it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from steplog._base.escaping import encodable
from steplog._base.formatting import name_ranks
from steplog.loggers import share_terminal
from steplog.merging.protocol.messages import Closed, Text
from steplog.ranks import Spoke
from steplog.runtime import scope
from steplog.runtime.session import Session
from steplog.runtime.shutdown.last_words import LastWords
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.extensions import Extension
from steplog.runtime.worker.follower import Follower
from steplog.runtime.worker.thread import worker
from steplog.text import router, uncaught
from steplog.text.gathering import WarningPool
from steplog.text.lines import Line

#: Seconds that a warning waits for rank 0's first answer, and is remembered after being sent.
_PATIENCE = 3.0
_MAX_WAITING = 1000

T = TypeVar("T")


class RunLines:
    """A run as the router sees it, from before its rank is known until it has closed."""

    def __init__(self, session: Session) -> None:
        self._session, self.local = session, session.plan.local

    @property
    def is_open(self) -> bool:
        return not self._session.closed

    @property
    def is_current(self) -> bool:
        return scope.current_run() is self._session

    @property
    def is_first(self) -> bool:
        return self._session.is_first

    def _texts(self) -> Texts | None:
        engine = self._session.engine
        return engine.extensions.find(Texts) if engine else None

    def store(self, line: Line) -> None:
        if line.level < logging.ERROR or (texts := self._texts()) is None:
            self._session.store_text(_text(line, self._session.step))
        else:
            texts.store(line, self._session.step)

    def gather(self, line: Line) -> bool:
        return (texts := self._texts()) is not None and texts.gather(line)


def _drain(queue: deque[T]) -> Iterator[T]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


class Texts(Extension):
    """Only deques are shared between threads, so a signal handler may log too."""

    topic = "text"

    def __init__(self, session: Session, engine: Engine) -> None:
        super().__init__(session.stream)
        self._session, self._engine = session, engine
        self._spoke: Spoke | None = None
        self._outcome: Closed | None = None
        #: Warnings with their steps and monotonic times: not yet sent, and lately sent.
        self._waiting: deque[tuple[Line, int, float]] = deque()
        self._sent: deque[tuple[Line, int, float]] = deque(maxlen=_MAX_WAITING)
        self._last_words = LastWords(session)
        self._unshare_terminal = share_terminal() if engine.rank else None
        self.grown()

    def grown(self) -> None:
        hold = self._session.plan.settings.warning_hold
        self._gathering = WarningPool(self._engine.world_size, hold)
        if self._engine.world_size > 1:
            uncaught.install()

    def store(self, line: Line, step: int) -> None:
        self._session.store_text(text := _text(line, step))
        if self._engine.rank and line.level >= logging.ERROR:
            self._last_words.errors.append(text)
            worker.wake()

    def gather(self, line: Line) -> bool:
        if self._engine.done.is_set():
            self._print_undelivered()
            return False
        if self._engine.world_size == 1 or self._outcome or len(self._waiting) >= _MAX_WAITING:
            return False
        self._last_words.warnings.append(_text(line, self._session.step))
        self._waiting.append((line, self._session.step, time.monotonic()))
        worker.wake()
        return True

    def tick(self, now: float) -> None:
        router.report_repeats()
        if isinstance(self._engine, Follower):
            self._spoke = self._engine.spoke or self._spoke
        with contextlib.suppress(IndexError):
            if not self._engine.rank or (self._spoke is not None and self._spoke.joined):
                self._send_waiting()
                while self._posted() and now - self._sent[0][2] > _PATIENCE:
                    self._sent.popleft()
            else:
                while now - self._waiting[0][2] > _PATIENCE:
                    line, step, _ = self._waiting.popleft()
                    self.store(line, step)
                    router.show(line)
        self._release(now)

    def receive(self, rank: int, payload: bytes, now: float) -> None:
        line, step = msgspec.msgpack.decode(payload, type=tuple[Line, int])
        self._gathering.add(rank, line, step, now)
        if self._gathering.full:
            self._release(now)

    def finish(self, now: float) -> None:
        self._release(math.inf)

    def closing(self, outcome: Closed) -> None:
        router.report_repeats(everything=True)
        self._outcome = outcome
        self._send_waiting()
        if outcome.status != "finished":
            self._last_words.write(outcome.error)

    def closed(self, answered: bool) -> None:
        outcome = self._outcome = self._outcome or Closed("finished")
        if answered:
            self._sent.clear()
        else:
            self._last_words.write(outcome.error)
        self._print_undelivered()
        if self._engine.done.is_set():  # A worker that has failed never got to `finish`.
            self._release(math.inf)
        self._spoke = None  # It keeps the process group's store alive.
        self._last_words.wait()
        # After a failure this rank has yet to print its traceback, beside rank 0's display.
        if self._unshare_terminal is not None and not outcome.cut_short:
            self._unshare_terminal()

    def _send_waiting(self) -> None:
        for line, step, _ in _drain(self._waiting):
            self.send(msgspec.msgpack.encode((line, step)))
            if self._engine.rank:
                self._sent.append((line, step, time.monotonic()))

    def _posted(self) -> bool:
        return self._spoke is not None and self._spoke.joined and not self._spoke.backlog

    def _print_undelivered(self) -> None:
        if self._posted() and "cannot be reached" not in str(self._session.waiters.failure):
            self._sent.clear()
        for line, _, _ in (*_drain(self._sent), *_drain(self._waiting)):
            router.show(line)

    def _release(self, now: float) -> None:
        for held in self._gathering.release(now):
            line, ranks = held.line, tuple(sorted(held.ranks))
            if (outlet := self._session.outlet) is not None:
                outlet.add_text(ranks[0], _text(line, held.step), ranks if len(ranks) > 1 else ())
            router.show(line._replace(who=name_ranks(ranks)))


def _text(line: Line, step: int) -> Text:
    return Text(line.time, step, encodable(line.level_name), line.logger, line.message)
