"""Where a line goes, by its level and this process's rank."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import sys
import threading
import time
from collections.abc import Hashable
from datetime import tzinfo
from functools import partial
from typing import Protocol

from steplog import ranks
from steplog._base import console
from steplog._base.notices import Notices
from steplog._base.process import at_fork
from steplog.text import lines, outputs
from steplog.text.lines import Line
from steplog.text.repeats import Repeats

_NOTICE_PREFIX = re.compile(r"\Asteplog( \(rank \d+\))?: ")


class LineSink(Protocol):
    """A run. Any thread may call it, also from a signal handler."""

    @property
    def is_open(self) -> bool: ...

    @property
    def is_current(self) -> bool:
        """Whether it is this thread's run."""

    @property
    def local(self) -> bool:
        """Whether the run is this rank's alone."""

    @property
    def is_first(self) -> bool:
        """Whether this is known to be rank 0. Quicker than `place`."""

    def store(self, line: Line) -> None: ...

    def gather(self, line: Line) -> bool:
        """Take a warning, to be shown and stored once for all ranks; or say no."""


_sinks: list[LineSink] = []


def add_sink(sink: LineSink) -> None:
    """Send lines to a run, for as long as it is open."""
    find_sink()  # which forgets those that have closed
    _sinks.append(sink)


def find_sink() -> LineSink | None:
    """Return this thread's run, or else the newest."""
    if len(sinks := _sinks[:]) == 1 and sinks[0].is_open:
        return sinks[0]
    for closed in [sink for sink in _sinks if not sink.is_open]:
        with contextlib.suppress(ValueError):
            _sinks.remove(closed)
    sinks = _sinks[::-1]
    return next((s for s in sinks if len(sinks) == 1 or s.is_current), sinks[0] if sinks else None)


def place() -> tuple[int, str]:
    """Return this process's rank, and its name if there are others."""
    try:
        rank = ranks.get_rank()
        return rank, f"rank {rank}" if ranks.get_world_size() > 1 else ""
    except (ValueError, RuntimeError):  # A malformed launcher setting, which `Run` reports.
        return 0, ""


class Router:
    """Nothing here raises for a fault of the console or the file; each is reported once."""

    def __init__(self, file: outputs.AppendedFile | None, tz: tzinfo | None) -> None:
        self._file, self._tz = file, tz
        self._on_stdout = Notices(partial(self._report, "stdout"))
        self._on_stderr = Notices(partial(self._report, "stderr"))
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget the counts, as a forked child must: they are its parent's to report."""
        self._repeats, self._lock = Repeats(), threading.RLock()

    def install(self) -> None:
        global _current
        _current = self

    def uninstall(self) -> None:
        """Report what was held back, and close the file."""
        global _current
        self.report_repeats(everything=True)
        _current, file, self._file = _plain, self._file, None
        if file is not None:
            file.close()

    def take(self, record: logging.LogRecord, *, shown: bool = False) -> None:
        """Route a record. One that is `shown` elsewhere is only filed and stored."""
        sink, is_serious = find_sink(), record.levelno >= logging.WARNING
        if is_serious or sink is None or not sink.is_first:
            rank, who = place()
            if rank and not is_serious and not (sink and sink.local):
                return
        else:
            rank, who = 0, ""
        line = lines.from_record(record)
        if is_serious or rank:
            line = line._replace(who=who)
        if record.name == "steplog":  # These are said once, and stored, by whoever says them.
            message = _NOTICE_PREFIX.sub("", line.message)
            self.show(line._replace(message=message, who=who if rank else ""))
        elif shown:
            self.write(line)
            if sink is not None:
                sink.store(line)
        elif self._admit(line, (record.pathname, record.lineno)):
            self._send(line, sink)

    def report_repeats(self, *, everything: bool = False) -> None:
        """Send the counts of what was held back, for the windows that are over or for all."""
        if self._lock.acquire(timeout=1.0 if everything else 0):
            try:
                counts = self._repeats.expire(math.inf if everything else time.monotonic())
            finally:
                self._lock.release()
            for count in counts:
                self._send(count, find_sink())

    def _admit(self, line: Line, statement: Hashable) -> bool:
        with self._lock:  # No I/O and no other lock inside.
            counts, passes = self._repeats.admit(line, statement, time.monotonic())
        for count in counts:
            self._send(count, find_sink())
        return passes

    def _send(self, line: Line, sink: LineSink | None) -> None:
        if sink is not None:
            if logging.WARNING <= line.level < logging.ERROR and sink.gather(line):
                return
            sink.store(line)
        self.show(line)

    def show(self, line: Line) -> None:
        """Print a line, and append it to the file."""
        self.write(line)
        stream = "stderr" if line.level >= logging.ERROR else "stdout"
        console.say(partial(self._print, line, stream))

    def write(self, line: Line) -> None:
        """Append a line to the file. A logger's own file has the configured time zone too."""
        if (file := self._file) is not None:
            try:
                file.write(lines.for_file(line, _current._tz))
            except (OSError, ValueError) as error:
                if file is self._file:
                    message = f"Cannot write {file.path} ({error}), so it lacks lines."
                    self._on_stderr.say("file", message)

    def _print(self, line: Line, name: str) -> None:
        stream = getattr(sys, name)
        colour = outputs.is_terminal(stream) and not os.environ.get("NO_COLOR")
        try:
            outputs.show(stream, lines.for_console(line, self._tz, colour), guest=bool(line.who))
        except (OSError, ValueError) as error:
            other = self._on_stdout if name == "stderr" else self._on_stderr
            other.say(name, f"Cannot print to {name} ({error}). Files and the run go on.")

    def _report(self, stream: str, message: str) -> None:
        line = Line(time.time(), logging.WARNING, "steplog", lines.fit(message), place()[1])
        self.write(line)
        self._print(line, stream)
        if (sink := find_sink()) is not None:
            sink.store(line)


#: That of the configuration in force, or else one that only prints.
_current = _plain = Router(None, None)
at_fork(after_in_child=lambda: _current.start_afresh())


def show(line: Line) -> None:
    """Print and file a line of any rank, whether or not logging is configured here."""
    _current.show(line)


def write(level: int, logger: str, message: str, who: str = "") -> None:
    """Append to the configured file, if there is one, what was printed in another way."""
    if _current is not _plain:
        _current.write(Line(time.time(), level, logger, lines.fit(message), who))


def report_repeats(*, everything: bool = False) -> None:
    _current.report_repeats(everything=everything)
