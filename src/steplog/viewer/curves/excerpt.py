"""The part of a track that a chart asks for, in as many buckets as it has room for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steplog.store.read.snapshot import Snapshot
from steplog.viewer.curves.axis import Axis
from steplog.viewer.tracks.buckets import Buckets, shift_for
from steplog.viewer.tracks.track import HIGHEST, LOWEST, Track

_OCTAVES = 63  # Of positive steps.


@dataclass(frozen=True)
class Query:
    points: int
    x: str
    x_min: float | None
    x_max: float | None
    log_x: bool = False

    @property
    def zoomed(self) -> bool:
        return self.x_min is not None or self.x_max is not None


class Coarseness(NamedTuple):
    """How wide the buckets are. At level 0 each is one step, and a higher level is coarser.

    They are 2**level steps wide. For a log scale they double in width wherever the step does, so
    that they look alike on the screen, and the level is that of the highest steps there can be.
    """

    level: int
    log: bool

    @classmethod
    def fitting(cls, buckets: Buckets, query: Query) -> Coarseness:
        t, spare = buckets.table, int(query.zoomed)
        if t.n.sum() <= query.points + 2 * spare or len(t.step) <= 2 * spare:
            return cls(0, query.log_x)
        first, last = int(t.step[spare]), int(t.last_step[-1 - spare])
        if not query.log_x:
            return cls(shift_for(first, last, query.points), False)
        for level in range(_OCTAVES - 1, 0, -1):
            spans = cls(level - 1, True).spans(first, last)
            if sum((b >> shift) - (a >> shift) + 1 for a, b, shift in spans) > query.points:
                return cls(level, True)
        return cls(0, True)

    def shift_at(self, step: int) -> int:
        if not self.log:
            return self.level
        return max(0, self.level - _OCTAVES + step.bit_length()) if step >= 0 else self.level

    def spans(self, first: int, last: int) -> list[tuple[int, int, int]]:
        """The stretches of one width among these steps: first step, last step and shift."""
        edges = (0, *(2**octave for octave in range(_OCTAVES))) if self.log else ()
        starts = [first, *(edge for edge in edges if first < edge <= last)]
        ends = [*(start - 1 for start in starts[1:]), last]
        return [(a, b, self.shift_at(a)) for a, b in zip(starts, ends, strict=True)]


def excerpt(
    track: Track, run: Snapshot, axis: Axis, query: Query, buckets: Buckets, least_level: int
) -> tuple[Buckets, Coarseness]:
    """From the `buckets` that are `in_range`. Where they are too wide, their points are read."""

    def fitting(buckets: Buckets) -> Coarseness:
        return max(Coarseness.fitting(buckets, query), Coarseness(least_level, query.log_x))

    coarseness = fitting(buckets)
    if not len(buckets.table.step):
        return buckets, coarseness
    first, last = _ends(buckets)
    if fine := [end for _, end, shift in coarseness.spans(first, last) if shift < track.shift]:
        rest = buckets.between(min(fine[-1] + 1, HIGHEST), None)
        buckets = _zoomed(Buckets.joined([track.exact(run, first, fine[-1]), rest]), axis, query)
        if not len(buckets.table.step):  # A resume has hidden them since the track's last update.
            return buckets, coarseness
        coarseness = fitting(buckets)
    pieces = [
        buckets.between(a, b).merged(shift) for a, b, shift in coarseness.spans(*_ends(buckets))
    ]
    return Buckets.joined(pieces), coarseness


def in_range(track: Track, run: Snapshot, axis: Axis, query: Query) -> Buckets:
    """The track's own buckets, of the points that have an x and that the zoom shows."""
    return _zoomed(_clipped(track, run, *axis.span), axis, query)


def unplaced(track: Track, axis: Axis) -> tuple[int, int] | None:
    """The axis's span, if the track has points outside it."""
    (first, last), (start, end) = axis.span, _ends(track.buckets)
    return (first, last) if start < first or end > last else None


def _ends(buckets: Buckets) -> tuple[int, int]:
    return int(buckets.table.step[0]), int(buckets.table.last_step[-1])


def _clipped(track: Track, run: Snapshot, first: int, last: int) -> Buckets:
    """The points from `first` to `last`. A bucket that lies across either end is read again."""
    if (first, last) == (LOWEST, HIGHEST):
        return track.buckets
    t = track.buckets.table
    whole = np.flatnonzero((t.step >= first) & (t.last_step <= last))
    if not len(whole):
        return track.exact(run, first, last)
    i, j = whole[0], whole[-1]
    parts = [track.buckets.between(int(t.step[i]), int(t.last_step[j]))]
    if i > 0 and t.last_step[i - 1] >= first:
        parts.insert(0, track.exact(run, first, int(t.last_step[i - 1])).merged(track.shift))
    if j + 1 < len(t.step) and t.step[j + 1] <= last:
        parts.append(track.exact(run, int(t.step[j + 1]), last).merged(track.shift))
    return Buckets.joined(parts)


def _zoomed(buckets: Buckets, axis: Axis, query: Query) -> Buckets:
    """With one bucket more at each end. The one before may hold points that are in range."""
    t = buckets.table
    if not query.zoomed or not len(t.step):
        return buckets
    xs = axis.at(t.step, t.time)
    low = -np.inf if query.x_min is None else query.x_min
    high = np.inf if query.x_max is None else query.x_max
    if len(inside := np.flatnonzero((xs >= low) & (xs <= high))):
        i, j = inside[0] - 1, inside[-1] + 1
    else:  # Where the line crosses the range, or its nearer end.
        crossing = np.flatnonzero((xs[1:] < low) != (xs[:-1] < low))
        i = crossing[0] if len(crossing) else np.abs(xs - max(low, min(high, xs[0]))).argmin()
        j = i + 1
    return buckets.between(int(t.step[max(i, 0)]), int(t.last_step[min(j, len(xs) - 1)]))
