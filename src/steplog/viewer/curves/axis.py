"""Where a run's points lie along x."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from steplog.store.read.snapshot import Snapshot
from steplog.viewer.tracks.buckets import Vector
from steplog.viewer.tracks.track import HIGHEST, LOWEST, Track

_EXACT_X = 50_000  # Past this many points in range, an x series is read from its summary.


@dataclass(frozen=True)
class Axis:
    """Steps, or times from `origin` on, or the values of `track`, of which some are finite."""

    run: Snapshot
    origin: float | None = None
    track: Track | None = None

    @property
    def span(self) -> tuple[int, int]:
        """The first and last step that have an x. A series says nothing beyond its own ends."""
        if self.track is None:
            return LOWEST, HIGHEST
        table = self.track.buckets.table
        known = np.flatnonzero(table.finite)
        return int(table.step[known[0]]), int(table.last_step[known[-1]])

    def at(self, steps: Vector, times: Vector) -> Vector:
        """For steps within `span`. Any other gets the x of the nearer end."""
        if self.track is None or not len(steps):
            return steps if self.origin is None else times - self.origin
        whole = self.track.buckets.table
        i = max(int(np.searchsorted(whole.step, steps.min())) - 1, 0)
        j = min(int(np.searchsorted(whole.step, steps.max())), len(whole.step) - 1)
        t = whole
        if self.track.shift and whole.n[i : j + 1].sum() <= _EXACT_X:
            t = self.track.exact(self.run, int(t.step[i]), int(t.last_step[j])).table
        if not np.isfinite(t.first).any():
            t = whole
        knots = np.column_stack([t.step, t.last_step]).ravel()
        values = np.column_stack([t.first, t.last]).ravel()
        if not (usable := np.isfinite(values)).any():
            knots, values, usable = t.most_step, t.most, np.isfinite(t.most)
        xs: Vector = np.interp(steps, knots[usable], values[usable])
        return xs

    def places(self, steps: list[int], times: list[float]) -> list[float | None]:
        """As `at`, with None outside `span`."""
        (first, last), xs = self.span, self.at(np.array(steps), np.array(times)).tolist()
        return [x if first <= step <= last else None for step, x in zip(steps, xs, strict=True)]

    def changed_since(self, version: str) -> int | None:
        """A point moves as soon as the next value after it changes."""
        if self.track is None or (step := self.track.changed_since(version)) is None:
            return None
        table = self.track.buckets.table
        earlier = np.flatnonzero((table.last_step < step) & np.isfinite(table.last))
        return int(table.last_step[earlier[-1]]) if len(earlier) else LOWEST
