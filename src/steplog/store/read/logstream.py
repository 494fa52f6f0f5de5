"""An attempt's messages as a stream with positions, which can be read either way and searched.

Files are listed only when they are needed, since a run may have thousands of attempts.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import msgspec

from steplog.store.format.crashes import Crash, lacking
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import LogRecord
from steplog.store.read.attempt import Attempt
from steplog.store.read.logfile import LogFile, crashes_by_attempt, files_of, lines_in
from steplog.store.read.snapshot import Snapshot

Position = tuple[int, int]  # A file's number, and an offset.

START: Position = 0, 0
END: Position = 2**63, 0  # Only a stream that can no longer grow is read this far.
FIRST_CRASH = 10**9  # The number of an attempt's first crash file.
_COMPARED_BYTES = 2**22  # Of the log's end, in which a crash file's lines are looked for.


class LogStream:
    """The attempt's own log; or with `crashes`, the lines that only those files have."""

    def __init__(self, run: Snapshot, attempt: Attempt, crashes: list[Crash] | None = None) -> None:
        self.attempt, self._crashes, self._lock = attempt, crashes, run.run.lock
        self.key = attempt.number, crashes is not None
        #: The end, if it is known without reading.
        self.known_end: Position | None = END if attempt.manifest.ended else None
        if crashes is not None:
            self.known_end = FIRST_CRASH + len(crashes), 0

    @functools.cached_property
    def _files(self) -> list[LogFile]:
        with self._lock:
            own = files_of(self.attempt)
        if self._crashes is None:
            return own
        tails = (file.read(max(0, file.size - _COMPARED_BYTES), file.size) for file in own[-1:])
        said = {line.message for crash in self._crashes for line in crash.logs}
        stored = [r for tail in tails for _, _, r in lines_in(0, tail) if r.message in said]
        left = set(lacking([line for crash in self._crashes for line in crash.logs], stored))
        encode = msgspec.json.Encoder().encode_lines
        texts = (encode([line for line in crash.logs if line in left]) for crash in self._crashes)
        return [LogFile(self.attempt, n, "", len(t), t) for n, t in enumerate(texts, FIRST_CRASH)]

    def end(self) -> Position:
        if self.known_end:
            return self.known_end
        return (self._files[-1].number, self._files[-1].end()) if self._files else START

    def blocks(self, at: Position, forward: bool) -> Iterator[tuple[LogFile, int, bytes]]:
        """Each block of whole lines from `at` on, or before it, with its file and its start."""
        if at == (self.known_end if forward else START):
            return
        for file in self._files if forward else reversed(self._files):
            if file.number == at[0]:
                offset = min(at[1], file.size)
            elif (file.number > at[0]) == forward:
                offset = 0 if forward else file.size
            else:
                continue
            for start, block in file.blocks(offset, forward):
                yield file, start, block

    def seek(self, is_reached: Callable[[LogRecord], bool]) -> tuple[Position, float | None]:
        """Find the first line that is reached. Also gives its time, else the last line's.

        Only rank 0's own lines are stored in order, so the search goes by those where it can.
        """
        at, time, is_found = self._bisect(is_reached), None, False
        for file, start, block in self.blocks(at, True):
            lines = list(lines_in(start, block))
            for offset, end, record in lines:
                if is_reached(record):
                    if not is_found:
                        at, time, is_found = (file.number, offset), record.time, True
                    if _is_in_order(record):
                        return at, time
                elif _is_in_order(record) or not is_found:
                    at, time, is_found = (file.number, end), record.time, False
            if is_found and not any(_is_in_order(record) for _, _, record in lines):
                break
        return at, time

    def _bisect(self, is_reached: Callable[[LogRecord], bool]) -> Position:
        """A position about a block before the first line that is reached."""

        def reached(file: LogFile, offset: int) -> bool:
            records = [record for _, _, record in lines_in(*file.lines_from(offset))]
            return not records or is_reached(next(filter(_is_in_order, records), records[0]))

        if (file := next((f for f in reversed(self._files) if not reached(f, 0)), None)) is None:
            return START
        low, high = 0, file.size
        while high - low > self.attempt.place.settings.log_block:
            middle = (low + high) // 2
            low, high = (low, middle) if reached(file, middle) else (middle, high)
        return file.number, low


def _is_in_order(record: LogRecord) -> bool:
    return record.rank == 0 and not record.ranks


def streams_of(run: Snapshot) -> list[LogStream]:
    """In order of attempt. Crash files wait while their attempt may yet store the same lines."""
    streams, crashes = [], crashes_by_attempt(run)
    for attempt, horizon in run.horizons():
        streams.append(LogStream(run, attempt))
        if attempt.number in crashes and (attempt.status != "running" or horizon != Horizon()):
            streams.append(LogStream(run, attempt, crashes[attempt.number]))
    return streams
