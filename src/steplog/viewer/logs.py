"""Pages of a run's text log, read in blocks from a byte position. Nothing is kept between requests.

A position is `attempt.file.offset`. Attempts are in order of their end, so that training which
outlives an evaluation job is still the one to follow.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import msgspec

from steplog._base.python310 import level_names
from steplog.store.format.crashes import lacking
from steplog.store.format.schema import LogRecord
from steplog.store.read.attempt import Attempt
from steplog.store.read.logfile import LogFile, files_of, lines_in
from steplog.store.read.messages import level_number, ranks_of
from steplog.store.read.snapshot import Snapshot
from steplog.viewer.reading import Reader

SCAN_BYTES = 2**24  # For one request.
_PAGE_BYTES = 2**22
_CRASH_FILE = 10**9  # The number under which an attempt's crash files follow its log.

Position = tuple[int, int]  # An index into the files, and an offset.


@dataclass(frozen=True)
class Filter:
    level: int = 0
    rank: int | None = None
    search: str = ""  # in lower case

    def may_match(self, block: bytes) -> bool:
        plain = self.search.isascii() and msgspec.json.encode(self.search)[1:-1]
        return not plain or plain != self.search.encode() or plain in block.lower()

    def matches(self, record: LogRecord, levels: dict[str, int]) -> bool:
        return (
            (not self.level or level_number(record.level, levels) >= self.level)
            and (self.rank is None or self.rank in ranks_of(record))
            and (self.search in record.message.lower() or self.search in record.logger.lower())
        )


class Pages:
    def __init__(self, reader: Reader, wanted: Filter) -> None:
        self._wanted, self._levels = wanted, level_names()
        self._files = reader.look(_files)

    def page(self, limit: int, before: str, after: str, step: int | None) -> dict[str, Any]:
        if not self._files:
            return {"lines": [], "before": None, "after": "0.0.0", "more": False, "focus": None}
        if step is not None:
            at = self._seek(step)
        else:
            at = self._parse(before or after) if before or after else self._end()
        newer: list[dict[str, Any]] = []
        older: list[dict[str, Any]] = []
        stop, more = at, at < self._end()
        if after or step is not None:
            newer, stop, more = self._scan(at, limit if after else limit - limit // 2, True)
        start, earlier = at, at > (0, 0)
        if not after:
            older, start, earlier = self._scan(at, limit - len(newer), False)
        return {
            "lines": _by_time(older[::-1] + newer),
            "before": self._name(start) if earlier else None,
            "after": self._name(stop),
            "more": more,
            "focus": (newer or older)[0]["id"] if step is not None and (newer or older) else None,
        }

    def _scan(
        self, at: Position, limit: int, forward: bool
    ) -> tuple[list[dict[str, Any]], Position, bool]:
        """The lines, where to go on, and whether there may be more."""
        found: list[dict[str, Any]] = []
        scanned = size = 0
        for i, start, block in self._blocks(at, forward):
            if scanned >= SCAN_BYTES:
                return found, at, True
            lines = self._files[i].parsed(start, block) if self._wanted.may_match(block) else []
            scanned += len(block) if lines else len(block) // 8  # Skipping is that much faster.
            for offset, end, record in lines if forward else reversed(lines):
                if self._wanted.matches(record, self._levels):
                    if len(found) == limit or size > _PAGE_BYTES:
                        return found, (i, offset if forward else end), True
                    size += end - offset
                    where = {
                        "id": self._name((i, offset)),
                        "attempt": self._files[i].attempt.number,
                    }
                    found.append(where | msgspec.structs.asdict(record))
            at = i, start + len(block) * forward
        return found, at, False

    def _blocks(self, at: Position, forward: bool) -> Iterator[tuple[int, int, bytes]]:
        for i in range(at[0], len(self._files)) if forward else range(at[0], -1, -1):
            file = self._files[i]
            offset = at[1] if i == at[0] else 0 if forward else file.size
            for start, block in file.blocks(offset, forward):
                yield i, start, block

    def _end(self) -> Position:
        return len(self._files) - 1, self._files[-1].end()

    def _seek(self, step: int) -> Position:
        """The first line at or past `step`, in the newest attempt that trained it."""
        attempts = sorted({file.attempt for file in self._files}, key=lambda a: a.number)
        starts = [(a, a.manifest.start.step) for a in attempts if a.manifest.start]
        owners = [a for a, start in starts if start is None or start < step]
        owner = owners[-1] if owners else attempts[0]
        own = [i for i, file in enumerate(self._files) if file.attempt is owner]

        def reached(i: int, offset: int) -> bool:
            """Whether the first whole line past `offset` is at the step."""
            first = next(lines_in(*self._files[i].lines_from(offset)), None)
            return first is None or first[2].step >= step

        i = next((i for i in reversed(own) if not reached(i, 0)), own[0])
        low, high = 0, self._files[i].size
        while high - low > owner.place.settings.log_block:
            middle = (low + high) // 2
            low, high = (low, middle) if reached(i, middle) else (middle, high)
        at = i, low
        for j, start, block in self._blocks(at, True):
            if j not in own:
                break
            for offset, end, record in lines_in(start, block):
                if record.step >= step:
                    return j, offset
                at = j, end
        return at

    def _name(self, at: Position) -> str:
        file = self._files[at[0]]
        return f"{file.attempt.number}.{file.number}.{at[1]}"

    def _parse(self, cursor: str) -> Position:
        """A file that is not there means the start, as after a run was replaced."""
        attempt, number, offset = map(int, cursor.split("."))
        for i, file in enumerate(self._files):
            if (file.attempt.number, file.number) == (attempt, number) and offset <= file.size:
                return i, offset
        return 0, 0


def _by_time(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Other ranks' lines are stored seconds after rank 0's of the same moment."""
    attempts = groupby(lines, itemgetter("attempt"))
    return [line for _, own in attempts for line in sorted(own, key=itemgetter("time"))]


def _files(run: Snapshot) -> list[LogFile]:
    def end(attempt: Attempt) -> tuple[bool, float]:
        running = attempt.status == "running"
        return running, bool(attempt.manifest.start) if running else attempt.manifest.heartbeat

    files: list[LogFile] = []
    attempts, crash_files = run.attempts, run.run.crashes
    for attempt in sorted(attempts, key=end):
        files += (own := files_of(attempt))
        later = [a.manifest.created for a in attempts if a.number > attempt.number]
        span = (
            attempt.manifest.created if attempt is not attempts[0] else 0,
            min(later, default=1e99),
        )
        crashes = [c for c in crash_files.all() if span[0] <= c.time < span[1]]
        if crashes and attempt.status != "running":
            tails = ((0, f.read(max(0, f.size - _PAGE_BYTES), f.size)) for f in own[-1:])
            stored = [record for tail in tails for _, _, record in lines_in(*tail)]
            lines = [line for crash in crashes for line in crash.logs]
            data = msgspec.json.Encoder().encode_lines(lacking(lines, stored))
            files.append(LogFile(attempt, _CRASH_FILE, "", len(data), data))
    return files
