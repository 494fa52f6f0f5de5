"""Choosing among a run's text messages, and following them."""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Iterator
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from steplog.store.format import crashes
from steplog.store.format.schema import LogRecord
from steplog.store.read.attempt import Attempt
from steplog.store.read.logfile import LogFile, crashes_by_attempt, files_of
from steplog.store.read.snapshot import Snapshot

#: A message is put in its place if it was stored at most this many lines too late.
_DISORDER = 10_000
_TIME = attrgetter("record.time")


def level_number(name: str, levels: dict[str, int]) -> int:
    if name in levels:
        return levels[name]
    number = name.removeprefix("Level ")  # How `logging` names a level that has no name.
    return int(number) if number.isdecimal() else logging.INFO


def ranks_of(record: LogRecord) -> tuple[int, ...]:
    return record.ranks or (record.rank,)


class Heard(NamedTuple):
    """A message, and the attempt that it is of."""

    attempt: Attempt
    record: LogRecord


class LogCursor:
    """Gives each wanted message of a run once, whichever attempt or crash file it appears in.

    They come in order of time, since attempts may overlap and other ranks' lines are stored late.
    Memory does not grow with the log. After an OSError, the same call can be made again.
    """

    def __init__(self, run: Snapshot, wanted: Callable[[LogRecord], bool]) -> None:
        self._wanted: Callable[[Heard], bool] = lambda heard: wanted(heard.record)
        self._begin(run)

    def _begin(self, run: Snapshot) -> None:
        self.run = run  # As of the last look.
        self._given: dict[tuple[int, int], int] = {}  # Bytes, by attempt and file.
        self._crash_lines: set[LogRecord] = set()  # That have been looked at.
        self._early: set[LogRecord] = set()  # Of those, given; rank 0 may yet store them too.

    def last(self, count: int) -> list[Heard]:
        """The newest messages. All before them count as given."""
        logs, found = self._look(), list[Heard]()
        for records in map(_backward, logs) if count else ():
            newest = [*islice(filter(self._wanted, records), count)]
            newest += filter(self._wanted, islice(records, _DISORDER))
            found = sorted(found + newest[::-1], key=_TIME)[-count:]
        crash_lines = self._new_crash_lines()
        since = -math.inf if len(found) < count else _TIME(found[0]) if count else math.inf
        lacking = _lacking([line for line in crash_lines if _TIME(line) >= since], logs)
        self._given = {_key(file): file.end() for files in logs for file in files[-1:]}
        self._given |= {_key(file): file.size for files in logs for file in files[:-1]}
        self._note(crash_lines, lacking)
        return sorted([*found, *filter(self._wanted, lacking)], key=_TIME)[-count:]

    def advance(self) -> Iterator[Heard]:
        """The messages that have not been given."""
        logs, given = self._look(), dict(self._given)
        crash_lines = self._new_crash_lines()
        lacking = _lacking(crash_lines, logs)

        def stored(files: list[LogFile]) -> Iterator[Heard]:
            for file in files:
                if (offset := given.get(_key(file), 0)) < file.size:
                    for start, block in file.blocks(offset, True):
                        given[_key(file)] = start + len(block)
                        yield from (Heard(file.attempt, r) for _, _, r in file.parsed(start, block))

        parts = [_sorted(filter(self._wanted, stored(files))) for files in logs]
        if self._early:
            parts = [(each for each in part if each.record not in self._early) for part in parts]
        yield from heapq.merge(*parts, filter(self._wanted, lacking), key=_TIME)
        self._given = given
        self._note(crash_lines, lacking)

    def _note(self, crash_lines: list[Heard], given: list[Heard]) -> None:
        self._crash_lines.update(record for _, record in crash_lines)
        self._early.update(record for _, record in given)

    def _look(self) -> list[list[LogFile]]:
        """Return each attempt's files, as they are now."""
        if (now := self.run.again()).run is self.run.run:
            self.run = now
        else:
            self._begin(now)
        return list(map(files_of, self.run.attempts))

    def _new_crash_lines(self) -> list[Heard]:
        found = crashes_by_attempt(self.run)
        return [
            Heard(attempt, line)
            for attempt in self.run.attempts
            for crash in found.get(attempt.number, ())
            for line in crash.logs
            if line not in self._crash_lines
        ]


def _key(file: LogFile) -> tuple[int, int]:
    return file.attempt.number, file.number


def _backward(files: list[LogFile]) -> Iterator[Heard]:
    for file in reversed(files):
        for start, block in file.blocks(file.size, False):
            yield from (Heard(file.attempt, r) for _, _, r in reversed(file.parsed(start, block)))


def _sorted(records: Iterator[Heard]) -> Iterator[Heard]:
    held: list[Heard] = []
    while more := list(islice(records, _DISORDER)):
        held = sorted(held + more, key=_TIME)
        yield from held[:-_DISORDER]
        del held[:-_DISORDER]
    yield from held


def _lacking(crash_lines: list[Heard], logs: list[list[LogFile]]) -> list[Heard]:
    """Return the lines that no attempt has stored, in order of time."""
    if not crash_lines:
        return []
    since, texts = min(map(_TIME, crash_lines)), {line.message for _, line in crash_lines}
    alike: list[LogRecord] = []
    for records in map(_backward, logs):
        older = 0
        for _, record in records:
            if record.message in texts:
                alike.append(record)
            if (older := older + 1 if record.time < since else 0) > _DISORDER:
                break
    left = set(crashes.lacking([line for _, line in crash_lines], alike))
    return sorted((each for each in crash_lines if each.record in left), key=_TIME)
