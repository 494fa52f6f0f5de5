"""A run's event files to points: file after file, in the order in which they were opened."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, reading
from steplog.importers.tensorboard.chunks import Chunk, Events
from steplog.importers.tensorboard.folders import series_name
from steplog.importers.tensorboard.frames import Records, at_byte
from steplog.importers.tensorboard.summaries import Summaries

_TIME_KEY = 0x09
_WRITER = re.compile(r"tfevents\.[0-9]+\.(.+\.[0-9]+)\.[0-9]+")  # A host and a process id.


def read_events(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    EventFiles().read(source, points, options)


class _EventFile:
    def __init__(self, path: Path, series: str | None, holds_results: bool) -> None:
        self.records = Records(path)
        self.series = series  # The name of all its points, if `add_scalars` wrote it.
        self.holds_results = holds_results  # Whether `add_hparams` did.
        self.opened = math.inf
        self.count = 0  # Of its points.
        self.declared: dict[int, int] = {}  # As in `SourcePoints`, by place in this file.


class EventFiles:
    """Reads them, and later what was added to any, to the points that one reading would give."""

    def __init__(self) -> None:
        self._files: dict[Path, _EventFile] = {}
        self._summaries: Summaries | None = None
        self._curves: set[str] = set()
        self._results: set[str] = set()  # Those that kept their names.

    def read(self, source: Source, points: SourcePoints, options: ReadOptions) -> bool:
        """Add what is new to `points`. False if they must all be read again."""
        with reading(source.path):
            sizes = {path: path.stat().st_size for path in source.files()}
        if not self._list(source, list(sizes)):
            return False
        summaries = self._summaries = self._summaries or Summaries(points)
        points.file_starts, points.declared, points.torn_ends = [], {}, []
        first, done, total = 0, 0, sum(sizes.values())
        for path, one in self._files.items():
            with reading(path), path.open("rb") as file:
                if (size := one.records.mark.look(file)) is None:
                    return False
                chunks = one.records.read(file, size, points, options.settings.event_chunk)
                for frames in chunks:
                    self._take(Chunk(frames, path, summaries, points).read(), one, first, points)
                    options.progress(min(total, done + frames.offset + len(frames.data)), total)
            if one.records.is_torn:
                points.torn_ends.append(at_byte(path, one.records.mark.offset))
            points.file_starts.append(first)
            for place, step in one.declared.items():
                points.declared[first + place] = min(step, points.declared.get(first + place, step))
            first, done = first + one.count, done + sizes[path]
        points.jobs = _jobs(list(self._files.values()))
        options.progress(total, total)
        return self._results.isdisjoint(self._curves)

    def _list(self, source: Source, paths: list[Path]) -> bool:
        """Put the files in order. False if one that was read is gone."""
        if self._files.keys() - set(paths):
            return False
        parts = {folder: series_name(folder, source.path) for folder in source.members[1:]}
        files = []
        for path in paths:
            if (one := self._files.get(path)) is None or not one.records.mark.offset:
                series = parts.get(path.parent)
                one = _EventFile(path, series, path.parent in parts and series is None)
                one.opened = opened_at(path)
            files.append(one)
        files.sort(key=lambda one: (one.holds_results, one.opened))
        self._files = {one.records.path: one for one in files}
        return True

    def _take(self, events: Events, one: _EventFile, first: int, points: SourcePoints) -> None:
        names = [one.series or name for name in events.names]
        if one.holds_results:  # Most are at step 0, where they would spoil a curve of their name.
            names = [f"hparam/{name}" if name in self._curves else name for name in names]
            self._results.update(set(names) - self._curves)
        else:
            self._curves.update(names)
        events.points["id"] = points.ids_of(names)[events.points["id"]]
        for place, step in events.restarts:
            one.declared[one.count + place] = min(step, one.declared.get(one.count + place, step))
        points.extend(events.points, events.objects, at=first + one.count)
        one.count += len(events.points)


def _jobs(files: list[_EventFile]) -> list[int]:
    """A file of `add_scalars` goes with the last one that its process opened above it."""
    jobs: list[int] = []
    latest: dict[str | None, int] = {}
    for i, one in enumerate(files):
        found = _WRITER.search(one.records.path.name)
        writer = found[1] if found else None
        if one.series is None:
            latest[writer] = latest[None] = i
        jobs.append(latest.get(writer, latest.get(None, i)))
    return jobs


def opened_at(path: Path) -> float:
    """The time of the first event. Names tell it only to the second, and then sort by host."""
    with reading(path), open(path, "rb") as file:
        start = file.read(21)
    if len(start) < 21 or start[12] != _TIME_KEY:
        return math.inf
    return float(np.frombuffer(start, "<f8", 1, 13)[0])
