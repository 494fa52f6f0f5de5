"""Between logging and a run: stores lines, gathers warnings, and keeps a rank's last words.

A warning is handed to rank 0 only once that has answered; otherwise its own rank prints it. A
failing rank cannot learn whether rank 0 has stored its error, so it always writes its crash file,
and the reader leaves out what it has twice.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

from steplog.merging.messages import Text
from steplog.merging.outputs import name_ranks
from steplog.ranks import Spoke
from steplog.recording import process, scope
from steplog.recording.extensions import Extension
from steplog.recording.follower import Follower
from steplog.recording.session import Session
from steplog.recording.waiting import FOLDER_TOKEN
from steplog.store.schema import LogRecord
from steplog.text import router, uncaught
from steplog.text.gathering import Gathering
from steplog.text.lines import Line

#: Seconds that a warning waits for rank 0's first answer, and is remembered after being sent.
_PATIENCE = 3.0
_MAX_WAITING = 1000
#: Of a rank's last errors, and of its last warnings, how many go into its crash file.
_LAST_WORDS = 50
_FOLDER_PATIENCE, _DISK_PATIENCE = 2.5, 0.7

T = TypeVar("T")
_open: dict[Session, Texts] = {}


def open_session() -> Session | None:
    """Return this thread's run, or else the newest."""
    frames = scope.frames()
    return frames[0].session if frames and frames[0].session.is_run else scope.newest_run()


def _find_sink() -> router.Sink | None:
    session = open_session()
    if session is not None and not session.closed:
        return _open.get(session) or _Unbound(session)
    # A default run is never current.
    return next((texts for texts in reversed([*_open.values()]) if not texts.session.closed), None)


router.find_sink = _find_sink


class _Unbound:
    """The sink of a run that has yet to learn its rank."""

    def __init__(self, session: Session) -> None:
        self._session, self.local = session, session.local

    def store(self, line: Line) -> None:
        self._session.add_text(line.level_name, line.logger, line.message)

    def gather(self, line: Line) -> bool:
        return False


def _drain(queue: deque[T]) -> Iterator[T]:
    with contextlib.suppress(IndexError):
        while True:
            yield queue.popleft()


class Texts(Extension):
    """Only deques are shared between threads, so a signal handler may log too."""

    topic = "text"

    def __init__(self, session: Session, folder: Path, chosen: bool) -> None:
        """If the run's folder is `chosen` by rank 0, `folder` is only this rank's own choice."""
        super().__init__(session)
        assert session.engine is not None
        self.local = session.local
        self._engine, self._folder, self._chosen = session.engine, folder, chosen
        self._gathering = Gathering(self._engine.world_size)
        self._spoke: Spoke | None = None
        self._closing = False
        #: Warnings with their steps and monotonic times: not yet sent, and lately sent.
        self._waiting: deque[tuple[Line, int, float]] = deque()
        self._sent: deque[tuple[Line, int, float]] = deque(maxlen=_MAX_WAITING)
        self._errors: deque[Text] = deque(maxlen=_LAST_WORDS)
        self._warnings: deque[Text] = deque(maxlen=_LAST_WORDS)
        self._crash_writer: threading.Thread | None = None
        self._crash_written = False
        _open[session] = self
        if self._engine.world_size > 1:
            uncaught.install()

    def store(self, line: Line) -> None:
        self._store(line, self.session.step)

    def gather(self, line: Line) -> bool:
        if self._engine.done.is_set():
            self._print_undelivered()
            return False
        if self._engine.world_size == 1 or self._closing or len(self._waiting) >= _MAX_WAITING:
            return False
        self._warnings.append(_text(line, self.session.step))
        self._waiting.append((line, self.session.step, time.monotonic()))
        process.worker.wake()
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
                    self._store(line, step)
                    router.show(line)
        self._release(now)

    def receive(self, rank: int, payload: bytes, now: float) -> None:
        line, step = msgspec.msgpack.decode(payload, type=tuple[Line, int])
        self._gathering.add(rank, line, step, now)
        if self._gathering.full:
            self._release(now)

    def finish(self, now: float) -> None:
        self._release(math.inf)

    def closing(self) -> None:
        router.report_repeats(everything=True)
        self._closing = True
        self._send_waiting()
        if self.session.outcome.status != "finished":
            self._write_crash_file()

    def closed(self) -> None:
        self._closing = True
        _open.pop(self.session, None)
        if self.session.final is None:
            self._write_crash_file()
        else:
            self._sent.clear()
        self._print_undelivered()
        if self._engine.done.is_set():  # A worker that has failed never got to `finish`.
            self._release(math.inf)
        self._spoke = None  # It keeps the process group's store alive.
        if self._crash_writer is not None:
            self._crash_writer.join(_DISK_PATIENCE)

    def _store(self, line: Line, step: int) -> None:
        self.session.store_text(text := _text(line, step))
        if self._engine.rank and line.level >= logging.ERROR:
            self._errors.append(text)
            process.worker.wake()

    def _send_waiting(self) -> None:
        for line, step, _ in _drain(self._waiting):
            self.send(msgspec.msgpack.encode((line, step)))
            if self._engine.rank:
                self._sent.append((line, step, time.monotonic()))

    def _posted(self) -> bool:
        return self._spoke is not None and self._spoke.joined and not self._spoke.backlog

    def _print_undelivered(self) -> None:
        if self._posted() and "cannot be reached" not in str(self.session.waiters.failure):
            self._sent.clear()
        for line, _, _ in (*_drain(self._sent), *_drain(self._waiting)):
            router.show(line)

    def _release(self, now: float) -> None:
        for held in self._gathering.release(now):
            line, ranks = held.line, tuple(sorted(held.ranks))
            if (sink := self.session.sink) is not None:
                fields = line.time, held.step, ranks[0], line.level_name, line.logger, line.message
                sink.writer.add_log(*fields, ranks if len(ranks) > 1 else ())
            router.show(line._replace(who=name_ranks(ranks)))

    def _write_crash_file(self) -> None:
        """On a thread of its own: a disk that hangs must not keep a failing rank alive."""
        error, rank = self.session.outcome.error, self._engine.rank
        if not rank or self._crash_written or not (error or self._errors):
            return
        texts = sorted([*self._warnings, *self._errors], key=lambda text: text.time)
        records = [
            LogRecord(text.time, text.step, rank, text.level, text.logger, text.message)
            for text in ([*texts, error] if error else texts)
        ]
        waiters = self.session.waiters
        told = waiters.expect(FOLDER_TOKEN).done if self._chosen and not waiters.folder else None

        def write() -> None:
            from steplog.store import crashes

            if told is not None and not waiters.folder:
                told.wait(_FOLDER_PATIENCE)
            waiters.abandon(FOLDER_TOKEN)
            folder = Path(waiters.folder or self._folder)
            try:
                crashes.write(folder, rank, records, error.message if error else None)
            except OSError as fault:
                self.session.notices.tell(
                    f"Cannot write a crash file in {folder} ({fault}). This rank's error is "
                    "stored only if rank 0 has taken it."
                )

        writer = threading.Thread(target=write, name="steplog-crash", daemon=True)
        try:
            writer.start()
            self._crash_writer, self._crash_written = writer, True
        except RuntimeError:  # Python 3.12 starts no thread at exit.
            told = None
            if self.session.closed or waiters.folder or not self._chosen:  # Else, in `closed`.
                write()
                self._crash_written = True


def _text(line: Line, step: int) -> Text:
    return Text(line.time, step, line.level_name, line.logger, line.message)
