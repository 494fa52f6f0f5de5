"""A source's run folder, which after each update reads as a fresh import would.

Only the new bytes of the source are read. But a new point can change what the earlier ones mean, as
a restart does, so all points are kept and are shared out among attempts anew. If every old point
stays where it was, the new ones are appended. Otherwise a new folder is written from those kept.
"""

from __future__ import annotations

import pickle
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from steplog.importers.converting import finish_config
from steplog.importers.following.lines import GrowingText
from steplog.importers.following.pulse import Pulse
from steplog.importers.formats import FORMATS
from steplog.importers.points import AttemptPlan, SourcePoints
from steplog.importers.restarts.jobs import split_jobs
from steplog.importers.source import ReadOptions, Source
from steplog.importers.tensorboard.events import EventFiles
from steplog.importers.writing import RunCopy


@dataclass
class _Kept:
    """What has been read, and how it was written. It grows with the log."""

    points: SourcePoints
    tail: EventFiles | GrowingText | None  # None: the format is always read whole.
    written: AttemptPlan = field(default_factory=lambda: AttemptPlan(np.zeros(0, np.int16), []))


class LiveCopy:
    """For one thread at a time. Its files are below `scratch`."""

    def __init__(self, scratch: Path, options: ReadOptions, presumes_life: bool = False) -> None:
        self._scratch, self._options = scratch, options
        self.pulse = Pulse(options.settings.lost_after, presumes_life)
        self.damage: list[str] = []
        self.is_dated = False  # Whether the source itself says when its run started.
        self._kept: _Kept | Path | None = None  # On the disk while the log is at rest.
        self._copy: RunCopy | None = None
        self._folders: list[Path] = []  # Of the runs written, oldest first.

    def update(self, source: Source) -> Path:
        """The run's folder, which is a new one unless the last has only grown."""
        try:
            return self._update(source)
        except BaseException:
            self.forget()
            raise

    def forget(self) -> None:
        """Free the memory and the disk. The next update reads everything."""
        self._kept, self._copy, self._folders = None, None, []
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _update(self, source: Source) -> Path:
        source.check()
        kept = self._read(source)
        points = kept.points
        attempts = split_jobs(points, quiet=True)
        new = _only_added(points, kept.written, attempts)
        is_cut = isinstance(kept.tail, GrowingText) and kept.tail.holds_back
        self.pulse.note(source, points, attempts, is_cut)
        status = self.pulse.status()
        self.damage = points.damage(with_torn_ends=status != "running")
        if self._copy is None or new is None:
            while len(self._folders) > 1:  # A request may still be reading the newest.
                shutil.rmtree(self._folders.pop(0), ignore_errors=True)
            self._folders.append(Path(tempfile.mkdtemp(dir=self._scratch)))
            self._copy, new = RunCopy(self._folders[-1], grows=True), None
        own = points.config
        points.config = dict(own)
        finish_config(source, points)
        self._copy.write(source.name, points, attempts, status, new)
        points.config, points.notes, points.arrivals, kept.written = own, [], [], attempts
        self.is_dated = points.started is not None
        self._kept = kept if kept.tail else None
        if kept.tail and status != "running":
            self._kept = self._scratch / "kept"
            with self._kept.open("wb") as file:
                pickle.dump(kept, file, pickle.HIGHEST_PROTOCOL)
        return self._copy.run

    def _read(self, source: Source) -> _Kept:
        kept, self._kept = self._kept, None
        if isinstance(kept, Path):
            with kept.open("rb") as file:
                kept = pickle.load(file)  # Our own, from a folder that only this user can open.
        cuts_lines = False
        if isinstance(kept, _Kept):
            if self._read_on(source, kept):
                return kept
            cuts_lines = isinstance(kept.tail, GrowingText) and kept.tail.cuts_lines
        del kept
        shutil.rmtree(pictures := self._scratch / "pictures", ignore_errors=True)
        pictures.mkdir(parents=True)
        self._copy = None
        kept = _Kept(SourcePoints(source.path, pictures), _tail(source, cuts_lines))
        if not self._read_on(source, kept):
            kept.tail = None
            FORMATS[source.kind].read(source, kept.points, self._options)
        return kept

    def _read_on(self, source: Source, kept: _Kept) -> bool:
        if isinstance(kept.tail, GrowingText):
            kept.tail.is_written = self.pulse.may_be_writing(source)
        return kept.tail is not None and kept.tail.read(source, kept.points, self._options)


def _tail(source: Source, cuts_lines: bool) -> EventFiles | GrowingText | None:
    if source.kind == "tensorboard":
        return EventFiles()
    is_one_file = source.part is None and source.files() == [source.path]
    return GrowingText(cuts_lines) if is_one_file and source.kind in ("csv", "jsonl") else None


def _only_added(points: SourcePoints, before: AttemptPlan, now: AttemptPlan) -> np.ndarray | None:
    """The places of the new points, or None if appending them would not give the run `now`."""
    if not len(before.of) or now.starts[: len(before.starts)] != before.starts:
        return None
    is_new = np.zeros(len(before.of), bool)
    for place, count in points.arrivals:
        is_new = np.concatenate([is_new[:place], np.ones(count, bool), is_new[place:]])
    new, is_old = np.flatnonzero(is_new), ~is_new
    if not np.array_equal(now.of[is_old], before.of):
        return None
    ids, steps = points.all()["id"], points.all()["step"]
    if before.steps is not None or now.steps is not None:
        was = steps[is_old] if before.steps is None else before.steps
        steps = steps if now.steps is None else now.steps
        if not np.array_equal(steps[is_old], was):
            return None
    if not len(new) or new[0] == len(before.of):
        return new
    # An earlier file has grown. At one step of a series, a later file's point must still win.
    rivals = new[0] + np.flatnonzero(is_old[new[0] :] & (steps[new[0] :] >= steps[new].min()))
    rivals = rivals[np.isin(ids[rivals], ids[new]) & np.isin(steps[rivals], steps[new])]
    lasts = {(ids[place], steps[place]): place for place in rivals.tolist()}
    is_covered = lasts and any(lasts.get((ids[i], steps[i]), -1) > i for i in new.tolist())
    return None if is_covered else new
