"""`steplog tail`. Following outlasts the end of an attempt, since another may begin."""

from __future__ import annotations

import logging
import select
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from steplog._base.python310 import level_names
from steplog.analysis.failure import failure
from steplog.analysis.health.verdicts import status_of
from steplog.analysis.messages import Placed, Placer
from steplog.analysis.overview import hidden_steps
from steplog.cli.arguments import find_run
from steplog.cli.errors import say
from steplog.cli.screen import Printer, as_json
from steplog.store.format.schema import LogRecord
from steplog.store.read.messages import Heard, LogCursor, level_number, ranks_of
from steplog.store.read.snapshot import Snapshot

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 2.0
_LEVELS = level_names()


def tail_run(
    path: str, follow: bool, last: int | None, level: str | None, ranks: list[int], json: bool
) -> None:
    least = _least(level, _LEVELS)
    run = find_run(path, or_newest=True)

    def wanted(record: LogRecord) -> bool:
        is_heard = not ranks or not set(ranks).isdisjoint(ranks_of(record))
        return is_heard and level_number(record.level, _LEVELS) >= least

    cursor = LogCursor(run, wanted)
    out = _Narrator(cursor, json)
    count = out.write(cursor.advance() if last is None else cursor.last(last))
    if follow:
        with suppress(KeyboardInterrupt):
            _follow(cursor, out)
    elif last != 0:
        if not count:
            say("no message matches" if level or ranks else "this run has no messages")
        out.tell_failure()


class _Narrator:
    """Prints messages, and on stderr what has become of the run."""

    def __init__(self, cursor: LogCursor, json: bool) -> None:
        self._cursor, self._json = cursor, json
        self._screen = Printer()
        self._printed_error = self._told_failure = ""

    def write(self, messages: Iterable[Heard]) -> int:
        count, placer = 0, None
        for attempt, record in messages:
            count += 1
            placer = placer or Placer(self._cursor.run)  # Which has looked anew by now.
            placed = placer.place(attempt, record)
            if self._json:
                print(as_json(msgspec.structs.asdict(record) | placed._asdict()))
            else:
                print(log_line(self._screen, record, placed))
            if record.level == "ERROR" and record.message == self._cursor.run.error:
                self._printed_error = record.message
        sys.stdout.flush()
        return count

    def tell_failure(self) -> None:
        """Last, where it stays in sight: other ranks' lines may have pushed the traceback out."""
        if (failed := failure(self._cursor.run)) is None or repr(failed) == self._told_failure:
            return
        self._told_failure = repr(failed)
        say(f"error {failed.brief}")
        if failed.traceback != self._printed_error and failed.traceback != failed.summary:
            print("    " + _indented(self._screen, failed.traceback), file=sys.stderr, flush=True)


def _follow(cursor: LogCursor, out: _Narrator) -> None:
    told = _state(cursor.run) if cursor.run.status == "running" else ""
    while True:
        try:
            messages = list(cursor.advance())
            state = _state(cursor.run)
        except OSError as error:
            messages, state = [], f"cannot read the run, and will keep trying: {error}"
        out.write(messages)
        if state != told:
            say(told := state)
            with suppress(OSError):  # The next look says so.
                out.tell_failure()
        _pause(_REMOTE_POLL_SECONDS if "://" in cursor.run.path else _POLL_SECONDS)


def _least(level: str | None, levels: dict[str, int]) -> int:
    if level is None or level.isdecimal():
        return int(level or 0)
    if level.upper() not in levels:
        raise ValueError(
            f"Unknown level {level!r}. Pass debug, info, warning, error, critical or a number."
        )
    return levels[level.upper()]


def _state(run: Snapshot) -> str:
    if (status := status_of(run)) != "running":
        return f"the run's status is {status}; waiting for another attempt (Ctrl-C ends)"
    state = f"attempt {run.speaker.number} is running"
    # Lines that are printed cannot be marked any more.
    for steps in hidden_steps(run):
        if steps.by == run.speaker.number:
            which = "" if steps.after is None else f" after step {steps.after:,}"
            state += f"; the lines of attempt {steps.attempt}{which} are abandoned"
    return state


def _pause(seconds: float) -> None:
    """Sleep, but notice a closed pipe even if the run says nothing more."""
    if not hasattr(select, "poll"):
        time.sleep(seconds)
        return
    watcher = select.poll()
    watcher.register(sys.stdout, 0)
    if events := watcher.poll(1000 * seconds):
        if not events[0][1] & select.POLLNVAL:  # macOS cannot poll a terminal.
            raise BrokenPipeError
        time.sleep(seconds)


def log_line(screen: Printer, record: LogRecord, placed: Placed) -> str:
    level = level_number(record.level, _LEVELS)
    style = "red" if level >= logging.ERROR else "yellow" if level >= logging.WARNING else "dim"
    clock = "--:--:--"
    with suppress(OverflowError, OSError, ValueError):
        clock = time.strftime("%H:%M:%S", time.localtime(record.time))
    step = "-" if placed.shown_step is None else placed.shown_step
    who = f"r{record.rank}" + (f"+{len(record.ranks) - 1}" if record.ranks[1:] else "")
    marks = [f"[{placed.side_job}]"] * bool(placed.side_job) + ["[abandoned]"] * placed.abandoned
    parts = [
        screen.paint(f"{clock} {step:>7} {who:<4}", "dim"),
        screen.paint(f"{placed.kind:<7}", style),
        *(screen.paint(mark, "dim") for mark in marks),
    ]
    return " ".join([*parts, _indented(screen, record.message)])


def _indented(screen: Printer, text: str) -> str:
    """Later lines are indented, so that none can pass for a message of its own."""
    lines = text.rstrip("\n").replace("\r\n", "\n").split("\n")
    return "\n    ".join(screen.clean(line.expandtabs()) for line in lines)
