"""The line that is drawn through a series' buckets, and the spikes that stand off it.

Smoothing takes out noise and nothing else:

- A spike is left out of the line, which it would lift into a hill, and is drawn at its own step.
- Where a series has no noise, the line goes through stored points.
- Neighbours count in pairs, one to each side, so the line does not lag and keeps a slope.
- A pair counts only if it agrees with the level here, to within the noise. So the window narrows at
  a jump or a bend, as it does at the ends and at a gap.

Each result depends only on the buckets nearby, so a live line changes only towards its end.
"""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steplog.viewer.tracks.buckets import Buckets, Vector
from steplog.viewer.tracks.track import Track

#: A series of evaluations is drawn point for point, up to this many.
MOST_EVALUATIONS = 2000
_EVALUATION = re.compile(r"(?<![a-z])(?:val|valid|validation|eval|evaluation|dev|test)(?![a-z])")
_SPARSE = 100  # Steps between points.

# How many buckets to each side tell the level beside a bucket, its wobble, and the noise.
_LEVEL, _WOBBLE, _NOISE = 5, 12, 20
#: With the radius of smoothing: about how far back a new bucket can change the line.
ECHO = _LEVEL + _WOBBLE + 2 * _NOISE
_SPIKE = 5  # Times the wobble.
_STEEP = 30  # At the start: times the fall that follows.
_OFTEN = 4  # What happens this often within `_NOISE` is the series' own noise.
_AGREEMENT = 3.5  # Times the noise. For normal noise, that is two standard deviations.


class DrawnLine(NamedTuple):
    y: Vector  # For each bucket; NaN if it has no finite value.
    spikes: list[tuple[int, str]]  # A bucket's index, and "low" or "high".
    as_logged: bool  # The line goes through every stored point, spikes too.


def is_evaluation(track: Track) -> bool:
    """Whether each point is a result by itself, which a mean with its neighbours would falsify."""
    t, name = track.buckets.table, track.name.lower()
    count = int(t.n.sum())
    if not 0 < count <= MOST_EVALUATIONS:
        return False
    if _EVALUATION.search(name):
        return True
    spacing = (int(t.last_step[-1]) - int(t.step[0])) / max(count - 1, 1)
    is_sparse = spacing >= max(_SPARSE, 2 * track.longest_window)
    return (track.from_group or is_sparse) and "train" not in name


def radius_for(buckets: int, amount: float) -> int:
    """At an `amount` of 1, the window spans a fifteenth of the line."""
    return int(amount * buckets / 30)


def shape_of(buckets: Buckets, amount: float) -> DrawnLine:
    t, y = buckets.table, buckets.means()
    radius, kept = radius_for(len(y), amount), np.flatnonzero(t.finite)
    as_logged = not radius and bool((t.n == 1).all())
    y[t.finite == 0] = np.nan
    if len(kept) < 2:
        return DrawnLine(y, [], as_logged)
    with np.errstate(all="ignore"):  # Values near the largest float overflow, and stay as they are.
        means, first, last = y[kept], t.first[kept], t.last[kept]
        far = _spikes(means, t.low[kept], t.high[kept])
        if not as_logged:
            is_spike = far["low"] | far["high"]
            calm = _bridged(_filled(means, t.finite[kept], kept, is_spike), is_spike, first)
            noise = _noise(calm)
            # On a ramp a bucket's mean lies ahead of its x, and on a cliff halfway down.
            one_way = np.abs(last - first) == t.most[kept] - t.least[kept]
            is_steady = one_way & _median(_around(one_way, 2, "edge")) & (noise == 0) & ~is_spike
            y[kept] = calm
            y[kept] = np.where(is_steady, first, _smoothed(y, kept, noise, radius))
    spikes = [(i, side) for side, found in far.items() for i in kept[found].tolist()]
    return DrawnLine(y, sorted(spikes), as_logged)


def _around(values: Vector, reach: int, mode: str) -> Vector:
    """A row for each value, with it in the middle of its neighbours."""
    padded = np.pad(values, reach, mode)  # type: ignore[call-overload]
    rows: Vector = sliding_window_view(padded, 2 * reach + 1)
    return rows


def _median(rows: Vector) -> Vector:
    """`np.median` would import `numpy.ma`, which holds up the first chart."""
    return np.sort(rows, axis=1)[:, rows.shape[1] // 2]


def _higher_side(rows: Vector) -> Vector:
    """The higher of the medians before and after each value."""
    reach = rows.shape[1] // 2
    higher: Vector = np.maximum(_median(rows[:, :reach]), _median(rows[:, reach + 1 :]))
    return higher


def _spikes(means: Vector, low: Vector, high: Vector) -> dict[str, Vector]:
    """Which extremes lie far beyond those on both sides. A jump to a new level passes one side."""
    moves = np.abs(np.diff(means))
    wobble = np.maximum(np.append(moves, moves[-1]), (high - low) / 3)
    usual = _higher_side(_around(wobble, _WOBBLE, "reflect"))
    found = {}
    for side, edge in ("low", -low), ("high", high):
        level = _higher_side(_around(edge, _LEVEL, "edge"))
        for end, inner in (0, slice(1, _LEVEL + 1)), (-1, slice(-2, -_LEVEL - 2, -1)):
            level[end] = edge[inner].max()  # It has only one side.
        least = np.maximum(_SPIKE * usual, np.abs(level) * 1e-9)
        # A loss is steepest at its start, so the top of a fall that goes on is no spike.
        onward = means[1 : _WOBBLE + 1] * (1 if side == "high" else -1)
        least[0] = max(least[0], _STEEP * (onward[0] - _median(onward[None])[0]))
        far = edge - level > least
        # Zeros and ones have no wobble, but the ones are spikes only while they are rare.
        found[side] = far & ((usual > 0) | (_around(far, _NOISE, "constant").sum(axis=1) < _OFTEN))
    return found


def _filled(means: Vector, counts: Vector, kept: Vector, is_spike: Vector) -> Vector:
    """A part-filled bucket at an end or a gap is noisier, and borrows from the one beside it."""
    joined, filled = np.diff(kept) == 1, means.copy()
    before, after = np.append(False, joined), np.append(joined, False)
    ends = np.flatnonzero(before != after)
    inner = ends + np.where(after[ends], 1, -1)
    borrows = (counts[ends] < counts[inner]) & ~is_spike[inner]
    ends, inner = ends[borrows], inner[borrows]
    share = counts[ends] / counts[inner]
    filled[ends] = share * means[ends] + (1 - share) * means[inner]
    return filled


def _bridged(means: Vector, is_spike: Vector, first: Vector) -> Vector:
    """With a straight line under each spike. The line still starts at the first point."""
    calm = np.flatnonzero(~is_spike)
    if not len(calm):
        return means
    line = np.interp(np.arange(len(means)), calm, means[calm])
    if is_spike[0] and np.isfinite(first[0]):
        line[0] = first[0]
    return np.where(is_spike, line, means)


def _noise(values: Vector) -> Vector:
    """By how much the values zigzag nearby, on average. Zero for a schedule, whatever its shape."""
    zigzag = _around(np.abs(values - _median(_around(values, 1, "edge"))), _NOISE, "reflect")
    noise: Vector = zigzag.mean(axis=1) * (np.count_nonzero(zigzag, axis=1) >= _OFTEN)
    return noise


def _smoothed(y: Vector, kept: Vector, noise: Vector, radius: int) -> Vector:
    """At the finite values, `kept`: a triangular mean over the pairs that agree."""
    own: Vector = y[kept]
    if not radius:
        return own
    level = np.full(len(y), np.nan)
    level[kept] = _median(_around(own, 2, "edge"))

    def pairs(values: Vector) -> Vector:
        """How far the middle of each pair of neighbours lies from the value between them."""
        rows = sliding_window_view(np.pad(values, radius, constant_values=np.nan), 2 * radius + 1)
        halves = rows[kept] / 2
        off: Vector = halves[:, radius - 1 :: -1] + halves[:, radius + 1 :] - values[kept, None]
        return off

    agrees = np.abs(pairs(level)) < _AGREEMENT * noise[:, None]
    weights = agrees * np.arange(2 * radius, 0, -2)
    moved = (np.where(agrees, pairs(y), 0) * weights).sum(1) / (weights.sum(1) + radius + 1)
    smoothed: Vector = np.where(np.isfinite(moved), own + moved, own)
    return smoothed
