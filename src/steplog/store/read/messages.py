"""Choosing among a run's text messages, and following them."""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Iterator
from itertools import filterfalse, islice
from operator import attrgetter

from steplog.store.format import crashes
from steplog.store.format.schema import LogRecord
from steplog.store.read.logfile import LogFile, files_of
from steplog.store.read.snapshot import Snapshot, StoredRun

#: A message is put in its place if it was stored at most this many lines too late.
_DISORDER = 10_000
_TIME = attrgetter("time")


def level_number(name: str, levels: dict[str, int]) -> int:
    if name in levels:
        return levels[name]
    number = name.removeprefix("Level ")  # How `logging` names a level that has no name.
    return int(number) if number.isdecimal() else logging.INFO


def ranks_of(record: LogRecord) -> tuple[int, ...]:
    return record.ranks or (record.rank,)


class LogCursor:
    """Gives each wanted message of a run once, whichever attempt or crash file it appears in.

    They come in order of time, since attempts may overlap and other ranks' lines are stored late.
    Memory does not grow with the log. After an OSError, the same call can be made again.
    """

    def __init__(self, run: Snapshot, wanted: Callable[[LogRecord], bool]) -> None:
        self._wanted = wanted
        self._begin(run)

    def _begin(self, run: Snapshot) -> None:
        self.run = run  # As of the last look.
        self._given: dict[tuple[int, int], int] = {}  # Bytes, by attempt and file.
        self._crash_lines: set[LogRecord] = set()  # That have been looked at.
        self._early: set[LogRecord] = set()  # Of those, given; rank 0 may yet store them too.

    def last(self, count: int) -> list[LogRecord]:
        """The newest messages. All before them count as given."""
        logs, found = self._look(), list[LogRecord]()
        for records in map(_backward, logs) if count else ():
            newest = [*islice(filter(self._wanted, records), count)]
            newest += filter(self._wanted, islice(records, _DISORDER))
            found = sorted(found + newest[::-1], key=_TIME)[-count:]
        crash_lines = self._new_crash_lines()
        since = -math.inf if len(found) < count else found[0].time if count else math.inf
        lacking = _lacking([line for line in crash_lines if line.time >= since], logs)
        self._given = {_key(file): file.end() for files in logs for file in files[-1:]}
        self._given |= {_key(file): file.size for files in logs for file in files[:-1]}
        self._crash_lines.update(crash_lines)
        self._early.update(lacking)
        return sorted([*found, *filter(self._wanted, lacking)], key=_TIME)[-count:]

    def advance(self) -> Iterator[LogRecord]:
        """The messages that have not been given."""
        logs, given = self._look(), dict(self._given)
        crash_lines = self._new_crash_lines()
        lacking = _lacking(crash_lines, logs)

        def stored(files: list[LogFile]) -> Iterator[LogRecord]:
            for file in files:
                if (offset := given.get(_key(file), 0)) < file.size:
                    for start, block in file.blocks(offset, True):
                        given[_key(file)] = start + len(block)
                        yield from (record for _, _, record in file.parsed(start, block))

        parts = [_sorted(filter(self._wanted, stored(files))) for files in logs]
        if self._early:
            parts = [filterfalse(self._early.__contains__, part) for part in parts]
        yield from heapq.merge(*parts, filter(self._wanted, lacking), key=_TIME)
        self._given = given
        self._crash_lines.update(crash_lines)
        self._early.update(lacking)

    def _look(self) -> list[list[LogFile]]:
        """Return each attempt's files, as they are now."""
        # Ended attempts are taken as final, so only a new `StoredRun` sees a folder made anew.
        fresh = StoredRun(self.run.run.folder).snapshot()
        if fresh.manifests[0].created != self.run.manifests[0].created:
            self._begin(fresh)
        else:
            self.run = self.run.run.snapshot()
        return list(map(files_of, self.run.attempts))

    def _new_crash_lines(self) -> list[LogRecord]:
        lines = (line for crash in self.run.run.crashes.all() for line in crash.logs)
        return list(filterfalse(self._crash_lines.__contains__, lines))


def _key(file: LogFile) -> tuple[int, int]:
    return file.attempt.number, file.number


def _backward(files: list[LogFile]) -> Iterator[LogRecord]:
    for file in reversed(files):
        for start, block in file.blocks(file.size, False):
            yield from (record for _, _, record in reversed(file.parsed(start, block)))


def _sorted(records: Iterator[LogRecord]) -> Iterator[LogRecord]:
    held: list[LogRecord] = []
    while more := list(islice(records, _DISORDER)):
        held = sorted(held + more, key=_TIME)
        yield from held[:-_DISORDER]
        del held[:-_DISORDER]
    yield from held


def _lacking(crash_lines: list[LogRecord], logs: list[list[LogFile]]) -> list[LogRecord]:
    """Return the lines that no attempt has stored, in order of time."""
    if not crash_lines:
        return []
    since, texts = min(map(_TIME, crash_lines)), {line.message for line in crash_lines}
    alike: list[LogRecord] = []
    for records in map(_backward, logs):
        older = 0
        for record in records:
            if record.message in texts:
                alike.append(record)
            if (older := older + 1 if record.time < since else 0) > _DISORDER:
                break
    return crashes.lacking(crash_lines, alike)
