"""Pages of a run's text log. Nothing is kept between requests.

The trainer's attempts follow one another, and side jobs are merged into them by time. Any number of
attempts may grow at once, so a cursor holds a position in each: every line is on one side of it.
"""

from __future__ import annotations

import heapq
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import msgspec

from steplog._base.python310 import level_names
from steplog.analysis.messages import Placer, beginning
from steplog.store.format.schema import LogRecord
from steplog.store.read.attempt import Attempt
from steplog.store.read.logfile import lines_in
from steplog.store.read.logstream import END, FIRST_CRASH, START, LogStream, Position, streams_of
from steplog.store.read.messages import level_number, ranks_of
from steplog.store.read.snapshot import Snapshot

SCAN_BYTES = 2**24  # For one request.
_PAGE_BYTES = 2**22
# `attempt.file.offset`, or `first-last` for attempts that are read to their final end.
_PART = r"[0-9]{1,19}(?:-[0-9]{1,19}|(?:\.[0-9]{1,19}){2})"
CURSOR = f"{_PART}(?:_{_PART})*"

Json = dict[str, Any]
Positions = dict[LogStream, Position]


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


class _Stride(NamedTuple):
    """A move along a stream: over a line that is wanted, or else over bytes that are not."""

    time: float
    stream: LogStream
    to: Position | None = None
    size: int = 0
    line: tuple[str, LogRecord] | None = None  # With its id.


class _Scanned(NamedTuple):
    lines: list[Json]
    stop: Positions
    more: bool


class Pages:
    def __init__(self, run: Snapshot, wanted: Filter) -> None:
        self._wanted, self._levels = wanted, level_names()
        self._placer, self._streams = Placer(run), streams_of(run)
        self._trainers = {attempt.number: attempt for attempt in self._placer.trainers}

    def before(self, cursor: str, limit: int) -> Json:
        """Without a cursor, the last lines."""
        ends = {stream: stream.end() for stream in self._streams}
        at = self._parse(cursor) if cursor else ends
        return self._page(self._scan(at, limit, False), _Scanned([], at, at != ends))

    def after(self, cursor: str, limit: int) -> Json:
        at = self._parse(cursor)
        older = _Scanned([], at, any(position != START for position in at.values()))
        return self._page(older, self._scan(at, limit, True))

    def around(self, step: int, limit: int, as_shown: bool, attempt: int | None) -> Json:
        """`step` is one that lines are shown under, or else one that they are stored with."""
        asked = (stream.attempt for stream in self._streams if stream.attempt.number == attempt)
        owner = next(asked, None) or self._placer.trainer_of(step)
        at = self._seek(owner, step - 1 if as_shown else step)
        newer = self._scan(at, limit - limit // 2, True)
        older = self._scan(at, limit - len(newer.lines), False)
        page = self._page(older, newer)
        own = [line for line in page["lines"] if line["attempt"] == owner.number] or page["lines"]
        nearest = _nearest(own, step) if as_shown else next(iter(newer.lines + older.lines), None)
        return page | {"focus": nearest and nearest["id"]}

    def _page(self, older: _Scanned, newer: _Scanned) -> Json:
        # Other ranks' lines are stored seconds after rank 0's of the same moment.
        lines = sorted(older.lines[::-1] + newer.lines, key=itemgetter("time"))
        own = sorted((one for one in lines if not one["side_job"]), key=itemgetter("attempt"))
        others = (one for one in lines if one["side_job"])
        return {
            "lines": list(heapq.merge(own, others, key=itemgetter("time"))),
            "before": _cursor(older.stop) if older.more else None,
            "after": _cursor(newer.stop),
            "more": newer.more,
            "focus": None,
            "beginnings": {
                one["attempt"]: beginning(self._trainers[one["attempt"]]) for one in own
            },
            "basis": f"{zlib.crc32(ascii(self._placer.basis).encode()):x}",
        }

    def _scan(self, at: Positions, limit: int, forward: bool) -> _Scanned:
        strides = {
            s: self._strides(s, at[s], forward) for s in self._streams[:: 1 if forward else -1]
        }
        own = [each for s, each in strides.items() if s.attempt.number in self._trainers]
        others = [each for s, each in strides.items() if s.attempt.number not in self._trainers]
        found: list[Json] = []
        at, scanned, size = dict(at), 0, 0
        for stride in heapq.merge(
            chain(*own), *others, key=attrgetter("time"), reverse=not forward
        ):
            if scanned >= SCAN_BYTES or (
                stride.line and (len(found) == limit or size > _PAGE_BYTES)
            ):
                return _Scanned(found, at, True)
            at[stride.stream] = stride.to or at[stride.stream]
            if stride.line:
                id, record = stride.line
                placed = self._placer.place(stride.stream.attempt, record)
                found.append({"id": id} | msgspec.structs.asdict(record) | placed._asdict())
                size += stride.size
            else:
                scanned += stride.size
        return _Scanned(found, at, False)

    def _strides(self, stream: LogStream, at: Position, forward: bool) -> Iterator[_Stride]:
        at_once = -math.inf if forward else math.inf
        # An attempt is not opened before the page has come to the time in which it ran.
        first, last = _span(stream.attempt)
        yield _Stride(first if forward else last, stream)
        for file, start, block in stream.blocks(at, forward):
            lines = file.parsed(start, block) if self._wanted.may_match(block) else []
            for offset, end, record in lines if forward else reversed(lines):
                if self._wanted.matches(record, self._levels):
                    line = f"{file.attempt.number}.{file.number}.{offset}", record
                    to = file.number, end if forward else offset
                    yield _Stride(record.time, stream, to, end - offset, line)
            edge = block[block.rfind(b"\n", 0, -1) + 1 :] if forward else block
            time = next((record.time for _, _, record in lines_in(0, edge)), at_once)
            cost = len(block) if lines else len(block) // 8  # Skipping is that much faster.
            yield _Stride(time, stream, (file.number, start + len(block) * forward), cost)
        yield _Stride(at_once, stream, stream.known_end if forward else START)

    def _seek(self, owner: Attempt, step: int) -> Positions:
        """Before the owner's first line that is stored at or past `step`."""
        own = next(stream for stream in self._streams if stream.attempt is owner)
        position, time = own.seek(lambda record: record.step >= step)
        moment = owner.manifest.created if time is None else time

        def place(stream: LogStream) -> Position:
            first, last = _span(stream.attempt)
            if stream.attempt is owner:
                return position if stream is own else stream.seek(lambda r: r.step >= step)[0]
            if {stream.attempt.number, owner.number} <= self._trainers.keys():
                return stream.end() if stream.attempt.number < owner.number else START
            if first <= moment <= last:
                return stream.seek(lambda record: record.time >= moment)[0]
            return START if moment < first else stream.end()

        return {stream: place(stream) for stream in self._streams}

    def _parse(self, cursor: str) -> Positions:
        """A stream that the cursor does not name is at its start, as one is that came later."""
        named, spans = {}, []
        for part in cursor.split("_"):
            attempt, *rest = map(int, re.split("[-.]", part))
            if len(rest) == 1:
                spans.append(range(attempt, rest[0] + 1))
            else:
                named[attempt, rest[0] >= FIRST_CRASH] = rest[0], rest[1]

        def place(stream: LogStream) -> Position:
            is_done = stream.known_end == END and any(stream.key[0] in span for span in spans)
            return END if is_done else named.get(stream.key, START)

        return {stream: place(stream) for stream in self._streams}


def _nearest(lines: list[Json], step: int) -> Json | None:
    """The step's first line. Without one, an earlier line: a row holds the steps before it too."""
    if exact := [line for line in lines if line["shown_step"] == step]:
        return exact[0]
    earlier = [line for line in reversed(lines) if (line["shown_step"] or 0) < step]
    return max(earlier, key=lambda line: line["shown_step"] or 0, default=next(iter(lines), None))


def _cursor(at: Positions) -> str:
    parts = [f"{s.key[0]}.{p[0]}.{p[1]}" for s, p in at.items() if p not in (START, END)]
    done = [stream.attempt.number for stream, position in at.items() if position == END]
    for _, pairs in groupby(enumerate(done), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in pairs]
        parts.append(f"{numbers[0]}-{numbers[-1]}")
    return "_".join(parts) or "0.0.0"


def _span(attempt: Attempt) -> tuple[float, float]:
    """The time in which it may have said anything."""
    manifest = attempt.manifest
    return manifest.created, manifest.heartbeat if manifest.ended else math.inf
