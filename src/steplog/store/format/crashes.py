"""A failing rank's own file, for the case that rank 0 could not store its error."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec

from steplog._base.files import write_whole
from steplog.store.format.files import Folder
from steplog.store.format.loose import LooseFiles
from steplog.store.format.schema import LogRecord

_NAME = re.compile(r"crash-[0-9]+-[0-9a-f]+\.json")


class Crash(msgspec.Struct):
    time: float
    rank: int
    error: str | None
    logs: list[LogRecord]


def crashes_in(names: Iterable[str]) -> list[str]:
    return list(filter(_NAME.fullmatch, names))


def write(run: Path, rank: int, logs: list[LogRecord], error: str | None) -> None:
    """`logs` are the rank's last lines, at least one, and `error` its traceback."""
    run.mkdir(parents=True, exist_ok=True)
    path = run / f"crash-{rank:04d}-{os.urandom(4).hex()}.json"
    write_whole(path, msgspec.json.encode(Crash(logs[-1].time, rank, error, logs)))


class Crashes(LooseFiles[Crash]):
    """The crash files of one run folder."""

    def __init__(self, folder: Folder, report: Callable[[str, str], None]) -> None:
        super().__init__(folder, report, _NAME, Crash)

    def all(self) -> list[Crash]:
        """Oldest first."""
        return sorted(self.records(), key=lambda crash: crash.time)

    def merged_into(self, records: list[LogRecord]) -> list[LogRecord]:
        """Add the lines that `records` lack, each before the first record that is later."""
        lines = [line for crash in self.all() for line in crash.logs]
        if not lines:
            return records
        left, merged = lacking(lines, records)[::-1], []
        for record in records:
            while left and left[-1].time < record.time:
                merged.append(left.pop())
            merged.append(record)
        return merged + left[::-1]


def lacking(lines: list[LogRecord], records: list[LogRecord]) -> list[LogRecord]:
    """Return the lines of crash files that are not among the stored `records`, in order of time."""
    wanted = {line.message for line in lines}
    known = {
        (rank, record.message, None if record.ranks else record.time)
        for record in records
        if record.message in wanted
        for rank in record.ranks or (record.rank,)
    }
    # A line that stands for several ranks has the time of only one of them.
    found = [
        line
        for line in lines
        if known.isdisjoint((line.rank, line.message, time) for time in (line.time, None))
    ]
    return sorted(found, key=lambda line: line.time)
