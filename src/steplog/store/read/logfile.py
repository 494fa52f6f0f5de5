"""A file of text messages, read in blocks of whole lines from either end. Nothing is cached."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from steplog.store.format.crashes import Crash
from steplog.store.format.schema import LOGS, LogRecord, stream_in
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot

_decode = msgspec.json.Decoder(LogRecord).decode


class LogFile(NamedTuple):
    """Up to its listed size. With `data`, that stands for the file."""

    attempt: Attempt
    number: int
    name: str
    size: int
    data: bytes | None = None

    def read(self, start: int, stop: int) -> bytes:
        if self.data is not None:
            return self.data[start:stop]
        return self.attempt.place.folder.read(self.name, start, min(stop, self.size))

    def lines_from(self, start: int) -> tuple[int, bytes]:
        """A block of whole lines, and where it starts. Empty at the end, or at a torn tail."""
        length = self.attempt.place.settings.log_block
        while not (end := (data := self.read(start, start + length)).rfind(b"\n") + 1):
            if start + length >= self.size:
                break
            length *= 4
        return start, data[:end]

    def lines_before(self, stop: int) -> tuple[int, bytes]:
        length = self.attempt.place.settings.log_block
        while True:
            data = self.read(start := max(0, stop - length), stop)
            first, end = data.find(b"\n") + 1 if start else 0, data.rfind(b"\n") + 1
            if first < end or not start:
                return start + first, data[first:end]
            length *= 4

    def blocks(self, offset: int, forward: bool) -> Iterator[tuple[int, bytes]]:
        """Each block from `offset` on, or before it, and where it starts."""
        while True:
            start, block = self.lines_from(offset) if forward else self.lines_before(offset)
            if not block:
                return
            yield start, block
            offset = start + len(block) * forward

    def end(self) -> int:
        """Where its last whole line ends."""
        start, block = self.lines_before(self.size)
        return start + len(block)

    def parsed(self, start: int, block: bytes) -> list[tuple[int, int, LogRecord]]:
        """As `lines_in`, for a block of whole lines. Reports those that are damaged."""
        lines = list(lines_in(start, block))
        if len(lines) < block.count(b"\n") and len(lines) < sum(map(bool, block.split(b"\n"))):
            self.attempt.place.damaged(self.name, "some lines are damaged")
        return lines


def files_of(attempt: Attempt) -> list[LogFile]:
    attempt.check_stream(LOGS)
    sizes = attempt.files()
    return [LogFile(attempt, number, name, sizes[name]) for number, name in stream_in(LOGS, sizes)]


def crashes_by_attempt(run: Snapshot) -> dict[int, list[Crash]]:
    """A crash file names no attempt. It is of the newest unfinished one that had that rank."""
    found: dict[int, list[Crash]] = {}
    with run.run.lock:
        crashes = run.run.crashes.all()
    for crash in crashes:
        begun = [a for a in run.attempts if a.manifest.created <= crash.time] or run.attempts[:1]
        fitting = [
            a for a in begun if a.manifest.world_size > crash.rank and a.status != "finished"
        ]
        found.setdefault((fitting or begun)[-1].number, []).append(crash)
    return found


def lines_in(start: int, block: bytes) -> Iterator[tuple[int, int, LogRecord]]:
    """Those that parse, with their start and end. A block may begin within a line."""
    for line in block.split(b"\n")[:-1]:
        offset, start = start, start + len(line) + 1
        try:
            yield offset, start, _decode(line)
        except (ValueError, RecursionError):
            continue
