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
from steplog.cli.arguments import find_run
from steplog.cli.errors import say
from steplog.cli.screen import Printer, as_json
from steplog.store.format.schema import LogRecord
from steplog.store.read.messages import LogCursor, level_number, ranks_of
from steplog.store.read.snapshot import Snapshot

_POLL_SECONDS, _REMOTE_POLL_SECONDS = 0.25, 2.0


def tail_run(
    path: str, follow: bool, last: int | None, level: str | None, ranks: list[int], json: bool
) -> None:
    levels, screen = level_names(), Printer()
    least = _least(level, levels)
    run = find_run(path, or_newest=True)

    def wanted(record: LogRecord) -> bool:
        is_heard = not ranks or not set(ranks).isdisjoint(ranks_of(record))
        return is_heard and level_number(record.level, levels) >= least

    def write(records: Iterable[LogRecord]) -> int:
        count = 0
        for record in records:
            count += 1
            if json:
                print(as_json(msgspec.structs.asdict(record)))
            else:
                print(_line(screen, record, level_number(record.level, levels)))
        sys.stdout.flush()
        return count

    cursor = LogCursor(run, wanted)
    count = write(cursor.advance() if last is None else cursor.last(last))
    if not follow:
        if not count and last != 0:
            say("no message matches" if level or ranks else "this run has no messages")
        return
    told = _running(run)
    with suppress(KeyboardInterrupt):
        while True:
            records = []
            try:
                records = list(cursor.advance())
                state = _state(cursor.run)
            except OSError as error:
                state = f"cannot read the run, and will keep trying: {error}"
            write(records)
            if state != told:
                say(told := state)
            _pause(_REMOTE_POLL_SECONDS if "://" in run.path else _POLL_SECONDS)


def _least(level: str | None, levels: dict[str, int]) -> int:
    if level is None or level.isdecimal():
        return int(level or 0)
    if level.upper() not in levels:
        raise ValueError(
            f"Unknown level {level!r}. Pass debug, info, warning, error, critical or a number."
        )
    return levels[level.upper()]


def _running(run: Snapshot) -> str:
    return f"attempt {run.speaker.number} is running"


def _state(run: Snapshot) -> str:
    if (status := run.status) == "running":
        return _running(run)
    return f"the run's status is {status}; waiting for another attempt (Ctrl-C ends)"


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


def _line(screen: Printer, record: LogRecord, level: int) -> str:
    style = "red" if level >= logging.ERROR else "yellow" if level >= logging.WARNING else "dim"
    clock = "--:--:--"
    with suppress(OverflowError, OSError, ValueError):
        clock = time.strftime("%H:%M:%S", time.localtime(record.time))
    who = f"r{record.rank}" + (f"+{len(record.ranks) - 1}" if record.ranks[1:] else "")
    lead = screen.paint(f"{clock} {record.step:>7} {who:<4}", "dim")
    lines = record.message.rstrip("\n").replace("\r\n", "\n").split("\n")
    # Later lines are indented, so that none can pass for a message of its own.
    message = "\n    ".join(screen.clean(line.expandtabs()) for line in lines)
    return f"{lead} {screen.paint(f'{record.level:<7}', style)} {message}"
