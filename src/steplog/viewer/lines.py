"""A track's answer to one request: a range, a point budget, an x axis, and what is new."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from steplog._base.escaping import spell
from steplog.store.read.snapshot import Snapshot
from steplog.viewer.tracks.buckets import Buckets, Vector, shift_for
from steplog.viewer.tracks.track import LOWEST, Track

_EXACT_X = 50_000  # Past this many points in range, an x series is read from its summary.


@dataclass(frozen=True)
class Query:
    points: int
    x: str
    x_min: float | None
    x_max: float | None

    @property
    def zoomed(self) -> bool:
        return self.x_min is not None or self.x_max is not None


@dataclass(frozen=True)
class Axis:
    """Steps, or times from `origin` on, or the values of `track`."""

    run: Snapshot
    origin: float | None = None
    track: Track | None = None

    def at(self, steps: Vector, times: Vector) -> Vector:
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

    def changed_since(self, version: str) -> int | None:
        """A point moves as soon as the next value after it changes."""
        if self.track is None or (step := self.track.changed_since(version)) is None:
            return None
        table = self.track.buckets.table
        earlier = np.flatnonzero((table.last_step < step) & np.isfinite(table.last))
        return int(table.last_step[earlier[-1]]) if len(earlier) else LOWEST


def line(track: Track, run: Snapshot, axis: Axis, query: Query, cursor: str) -> dict[str, Any]:
    asked = f"{zlib.crc32(ascii((query, axis.origin)).encode()):x}"
    changed, old_shift, old_count = _news(track, axis, asked, cursor)
    buckets = _in_range(track.buckets, axis, query)
    steps, lasts = buckets.table.step, buckets.table.last_step
    if query.zoomed and changed is not None:
        closed = query.x == "step" and query.x_max is not None and len(steps) > 0
        beyond = closed and steps[-1] > query.x_max and changed > lasts[-1]
        changed = None if beyond else LOWEST

    start: int | None = None
    if changed is None:
        shift, count, start = old_shift, old_count, int(lasts[-1]) + 1 if len(steps) else 0
        buckets = buckets.between(0, -1)
    else:
        shift, count = _shift(buckets, query)
        if shift < track.shift and count:
            buckets = _in_range(track.exact(run, int(steps[0]), int(lasts[-1])), axis, query)
            shift, count = _shift(buckets, query)
        if changed > LOWEST and shift == old_shift:
            start = changed >> shift << shift
        buckets = buckets.between(start, None).merged(shift)
    version = "" if axis.track is None else axis.track.version
    return {
        "cursor": f"{asked}.{track.version}.{version}.{shift}.{count}",
        "from": start,
        "count": count,
        "width": 2**shift,
        "exact": not shift,
        **_columns(buckets, axis),
    }


def summary(track: Track) -> dict[str, Any] | None:
    t = track.buckets.table
    if not len(t.step):
        return None
    result = {"last": spell(float(t.last[-1])), "step": int(t.last_step[-1])}
    for key, values, steps, i in (
        ("min", t.least, t.least_step, t.least.argmin()),
        ("max", t.most, t.most_step, t.most.argmax()),
    ):
        found = (float(values[i]), int(steps[i])) if t.finite[i] else (None, None)
        result.update(zip((key, f"{key}_step"), found, strict=True))  # type: ignore[arg-type]
    return result


def _news(track: Track, axis: Axis, asked: str, cursor: str) -> tuple[int | None, int, int]:
    """The first step that changed since `cursor`, and the shift and count at that time."""
    try:
        same, version, x_version, shift, count = cursor.split(".")
        if same == asked and 0 <= int(shift) < 64:
            steps = track.changed_since(version), axis.changed_since(x_version)
            return min((s for s in steps if s is not None), default=None), int(shift), int(count)
    except ValueError:
        pass
    return LOWEST, 0, 0


def _in_range(buckets: Buckets, axis: Axis, query: Query) -> Buckets:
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


def _shift(buckets: Buckets, query: Query) -> tuple[int, int]:
    t, spare = buckets.table, int(query.zoomed)
    count = int(t.n.sum())
    if count <= query.points + 2 * spare or len(t.step) <= 2 * spare:
        return 0, count
    return shift_for(int(t.step[spare]), int(t.last_step[-1 - spare]), query.points), count


def _columns(buckets: Buckets, axis: Axis) -> dict[str, Any]:
    t, bad, early = buckets
    steps = t.step, t.low_step, t.high_step, bad.step, early.step
    xs = axis.at(
        np.concatenate(steps),
        np.concatenate([t.time, t.low_time, t.high_time, bad.time, early.time]),
    )
    x, low_x, high_x, bad_x, early_x = (
        part.tolist() for part in np.split(xs, np.cumsum([len(s) for s in steps[:-1]]))
    )
    means = buckets.means()
    values = means.tolist()
    plain = "step", "time", "last_step", "n", "low", "high", "low_step", "high_step", "rank"
    nonfinite = zip(bad.step.tolist(), bad_x, bad.value.tolist(), bad.rank.tolist(), strict=True)
    provisional = zip(early.step.tolist(), early_x, early.value, strict=True)
    return {
        # The encoder writes the infinite band of a bucket without finite values as null.
        **{name: getattr(t, name).tolist() for name in plain},
        "x": x,
        "low_x": low_x,
        "high_x": high_x,
        "value": values if np.isfinite(means).all() else list(map(spell, values)),
        "nonfinite": [
            {"step": s, "x": x, "value": spell(v), "rank": r} for s, x, v, r in nonfinite
        ],
        "provisional": [{"step": s, "x": x, "missing": m or ()} for s, x, m in provisional],
    }
