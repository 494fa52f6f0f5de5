"""One series as a bounded summary that follows its run.

An update reads only the points that were added, one file at a time, so neither a long series nor
a live one is ever in memory whole. Where new points do not simply follow the old (a resume, a
commit, a step logged again), the store's own rules decide: that range is read again.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steplog._base.settings import Settings
from steplog.store.format.hiding import Horizon, may_hold
from steplog.store.format.schema import CLOSING, GROUP, PROVISIONAL, WRITE, Start
from steplog.store.read.attempt import Attempt
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot, View
from steplog.viewer.tracks.buckets import Buckets, Vector, shift_for

LOWEST, HIGHEST = -(2**63), 2**63 - 1
_MOST_BUCKETS = 32768  # From `Settings.fewest_buckets` up to this, one for 256 points.
_REREADS = 4  # In one update. Any more are put off and done as one.
_REVISIONS = 256


class _Written(NamedTuple):
    """How one attempt wrote a series, from its point at `first` on."""

    first: int
    window: int  # The steps that a row covers.
    earliest: int  # The first step that any row can cover.


class Track:
    def __init__(self, name: str, settings: Settings, hidden_by: Horizon | None = None) -> None:
        """With `hidden_by`, it is for a snapshot of one attempt, and has only what that hides."""
        self.name, self._fewest, self._hidden_by = name, settings.fewest_buckets, hidden_by
        self.from_group = False  # Whether a group wrote any of it.
        self.buckets = Buckets.of(StoredPoints.empty())
        self.shift = 0
        self._id, self._revision = os.urandom(4).hex(), 0
        self._changes: deque[int] = deque(maxlen=_REVISIONS)  # The first step that each changed.
        self._horizons: dict[int, Horizon] = {}  # By attempt, as are the next three.
        self._rows: dict[int, _Written] = {}
        self._read: dict[int, tuple[int, int]] = {}  # A part, and how many points of it.
        self._provisional: dict[int, np.ndarray] = {}  # Steps that a commit may replace.

    @property
    def version(self) -> str:
        return f"{self._id}-{self._revision}"

    @property
    def longest_window(self) -> int:
        return max((rows.window for rows in self._rows.values()), default=1)

    def window_starts(self, steps: Vector) -> Vector:
        """The first step that the row at each of these covers: its own, where that is not known."""
        starts = steps
        for _, (first, window, earliest) in sorted(self._rows.items()):
            own = np.maximum((steps - 1) // window * window + 1, earliest) if window > 1 else steps
            starts = np.where(steps >= first, np.minimum(own, steps), starts)
        return starts

    def changed_since(self, version: str) -> int | None:
        """The first step that may differ, or None if none does."""
        track, _, revision = version.partition("-")
        behind = self._revision - int(revision) if revision.isdecimal() else -1
        if track != self._id or not 0 <= behind <= len(self._changes):
            return LOWEST
        return min(list(self._changes)[-behind:]) if behind else None

    def exact(self, run: Snapshot, first: int, last: int) -> Buckets:
        """The stored points from `first` to `last`, one in each bucket."""
        if not self.shift:
            return self.buckets.between(first, last)
        return Buckets.of(self._own(run.points(self.name, first, last + 1)))

    def update(self, run: Snapshot) -> None:
        """If this raises, the track is of no more use."""
        pieces, changed, rereads = [self.buckets], [], 0
        last = int(self.buckets.table.last_step[-1]) if len(self.buckets.table.step) else LOWEST
        put_off = self._newly_hidden(views := run.views(), last)
        for attempt, horizon in views:
            for points in self._added(attempt, horizon):
                first = self._replaced(attempt.number, points)
                points = self._own(points.without_replaced().within(horizon).last_by_step())
                if len(points.steps):
                    self._note_source(points, attempt)
                    if last == LOWEST:
                        self._widen(points, attempt)
                    first = min(int(points.steps[0]), HIGHEST if first is None else first)
                if first is None:
                    continue
                changed.append(first)
                before, last = last, max([last, *points.steps[-1:].tolist()])
                if put_off is not None or (first <= before and rereads == _REREADS):
                    put_off = first if put_off is None else min(put_off, first)
                elif first <= before:
                    rereads += 1
                    pieces = self._reread(run, pieces, first, last + 1)
                else:
                    pieces.append(Buckets.of(points).merged(self.shift))
        if put_off is not None:
            changed.append(put_off)
            pieces = self._reread(run, pieces, put_off, None)
        if changed:
            self._settle(pieces)
            self._revision += 1
            self._changes.append(min(changed))

    def _own(self, points: StoredPoints) -> StoredPoints:
        if self._hidden_by is None:
            return points
        closing = points.flags & CLOSING > 0
        return points.take(self._hidden_by.hides(points.steps, closing, points.times))

    def _note_source(self, points: StoredPoints, attempt: Attempt) -> None:
        self.from_group |= points.flagged(GROUP) is not None
        manifest = attempt.manifest
        window = min(manifest.log_every or 1, HIGHEST)
        start = manifest.start or Start()
        before = start.step if start.window_start is None else start.window_start
        new = _Written(int(points.steps[0]), window, min((before or 0) + 1, HIGHEST))
        rows = self._rows.setdefault(attempt.number, new)
        if points.flagged(GROUP | WRITE) is not None:
            self._rows[attempt.number] = rows._replace(window=1)

    def _newly_hidden(self, views: list[View], last: int) -> int | None:
        """The first step that a new attempt may have hidden."""
        moved = [h for a, h in views if self._horizons.get(a.number, h) != h]
        self._horizons = {attempt.number: horizon for attempt, horizon in views}
        first = min((horizon.safe_step for horizon in moved), default=last)
        return None if first >= last else first + (first > LOWEST)

    def _added(self, attempt: Attempt, horizon: Horizon) -> Iterator[StoredPoints]:
        if horizon.hides_all_from(None) or not may_hold(attempt.manifest, self.name):
            return
        at, count = self._read.get(attempt.number, (0, 0))
        parts = attempt.parts
        for i in range(at, len(parts)):
            points = parts[i].after(self.name, count)
            count += len(points.steps) if points else 0
            self._read[attempt.number] = i, count
            if points and len(points.steps):
                yield points
            count = 0
        # A segment never grows: do not read it again just to find that out.
        if parts and parts[-1].sealed:
            self._read[attempt.number] = len(parts), 0

    def _replaced(self, attempt: int, points: StoredPoints) -> int | None:
        """The first provisional step that `points` replace."""
        waiting, flagged = self._provisional.pop(attempt, None), points.flagged(PROVISIONAL)
        if waiting is None and flagged is None:
            return None
        committed = points.steps if flagged is None else points.steps[~flagged]
        waiting = committed[:0] if waiting is None else waiting
        gone = waiting <= committed.max(initial=LOWEST)
        kept = points.without_replaced()
        if len(left := np.append(waiting[~gone], kept.steps[kept.flags & PROVISIONAL > 0])):
            self._provisional[attempt] = np.unique(left)
        return int(waiting[gone].min()) if gone.any() else None

    def _widen(self, points: StoredPoints, attempt: Attempt) -> None:
        """Guess the final width from the first points, to spare merging them again and again."""
        if len(points.steps) > self._fewest:
            total = sum(part.most(self.name, None, None) for part in attempt.parts)
            spacing = int(np.diff(points.steps[:65]).min())
            self.shift = shift_for(0, min(total * spacing, 2**62), 2 * self._limit(total))

    def _reread(
        self, run: Snapshot, pieces: list[Buckets], first: int, stop: int | None
    ) -> list[Buckets]:
        first = first >> self.shift << self.shift
        kept = [piece.between(None, first - 1) for piece in pieces] if first > LOWEST else []
        points = self._own(run.points(self.name, first, stop))
        return [*kept, Buckets.of(points).merged(self.shift)]

    def _settle(self, pieces: list[Buckets]) -> None:
        old = pieces[0]
        if len(old.table.step) > 1:  # Only its last bucket can be shared with the next piece.
            seam = int(old.table.step[-1])
            rest = Buckets.joined([old.between(seam, None), *pieces[1:]]).merged(self.shift)
            buckets = Buckets.joined([old.between(None, seam - 1), rest])
        else:
            buckets = Buckets.joined(pieces).merged(self.shift)
        while len(buckets.table.step) > self._limit(int(buckets.table.n.sum())):
            self.shift += 1
            buckets = buckets.merged(self.shift)
        self.buckets = buckets

    def _limit(self, points: int) -> int:
        return min(max(points // 256, self._fewest), _MOST_BUCKETS)
