"""A track's answer to one request: its buckets, the line through them, and what is new."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from steplog._base.escaping import spell
from steplog.store.read.snapshot import Snapshot
from steplog.viewer.curves import smoothing
from steplog.viewer.curves.axis import Axis
from steplog.viewer.curves.excerpt import Query, excerpt, in_range, unplaced
from steplog.viewer.tracks.buckets import Buckets, Vector
from steplog.viewer.tracks.track import LOWEST, Track

Json = dict[str, Any]


class _Held(NamedTuple):
    """What the page holds of a line. It travels as the cursor, so the server remembers nothing."""

    asked: str = ""
    version: str = ""
    x_version: str = ""
    smooth: str = ""
    shift: int = 0
    points: int = 0
    settled: int = 0  # How much of the drawn line is unlikely to change, and that part's checksum.
    checksum: int = 0

    @classmethod
    def read(cls, cursor: str, asked: str) -> _Held:
        """Nothing, unless the cursor answered the same question."""
        try:
            same, version, x_version, smooth, *numbers = cursor.split("~")
            shift, points, settled, checksum = map(int, numbers)
        except ValueError:
            return cls()
        if same != asked or not 0 <= shift < 64 or settled < 0:
            return cls()
        return cls(same, version, x_version, smooth, shift, points, settled, checksum)


@dataclass(frozen=True)
class AskedLine:
    """One run's series as a chart asks for it. Without `smooth`, it has no shape."""

    track: Track
    run: Snapshot
    axis: Axis
    query: Query
    smooth: float | None = None

    def answer(self, cursor: str = "", least_level: int = 0) -> Json:
        track, axis, query, smooth = self.track, self.axis, self.query, self.smooth
        if smooth is not None and smoothing.is_evaluation(track):
            query, smooth = replace(query, points=max(query.points, smoothing.MOST_EVALUATIONS)), 0
        asked = f"{zlib.crc32(ascii((query, axis.origin)).encode()):x}"
        held = _Held.read(cursor, asked)
        buckets = in_range(track, self.run, axis, query)
        changed = self._changed(held, buckets)
        x_version = "" if axis.track is None else axis.track.version
        now = _Held(asked, track.version, x_version, str(smooth), *held[4:])
        more: Json = {}
        if changed is not None or now.smooth != held.smooth:
            buckets, coarseness = excerpt(track, self.run, axis, query, buckets, least_level)
            shift = max(
                (coarseness.shift_at(s) for s in buckets.table.step[-1:].tolist()), default=0
            )
            now = now._replace(shift=shift, points=int(buckets.table.n.sum()))
            more["level"] = coarseness.level
        if changed is None:
            start: int | None = int(buckets.table.last_step.max(initial=-1)) + 1
        elif changed > LOWEST and now.shift == held.shift and not query.log_x:
            start = changed >> now.shift << now.shift
        else:
            start = None
        if smooth is not None and more:
            more["shape"], now = _shape(buckets, axis, track, smooth, now)
        return {
            "cursor": "~".join(map(str, now)),
            "from": start,
            "count": now.points,
            "width": 2**now.shift,
            "exact": not now.shift,
            "unplaced": unplaced(track, axis),
            **_columns(buckets.between(start, None), axis, track),
            **more,
        }

    def _changed(self, held: _Held, buckets: Buckets) -> int | None:
        """The first step from which the page needs the buckets again, if it needs any."""
        if not held.asked:
            return LOWEST
        steps = self.track.changed_since(held.version), self.axis.changed_since(held.x_version)
        changed = min((step for step in steps if step is not None), default=None)
        if changed is None or not self.query.zoomed:
            return changed
        t, end = buckets.table, self.query.x_max
        closed = self.query.x == "step" and end is not None and len(t.step) and t.step[-1] > end
        return None if closed and changed > t.last_step[-1] else LOWEST


def summary(track: Track) -> Json | None:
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


def _shape(
    buckets: Buckets, axis: Axis, track: Track, smooth: float, held: _Held
) -> tuple[Json, _Held]:
    """The drawn line, without the start that the page already has."""
    y, spikes, as_logged = smoothing.shape_of(buckets, smooth)
    keep = held.settled if zlib.crc32(y[: held.settled].tobytes()) == held.checksum else 0
    settled = max(0, len(y) - smoothing.radius_for(len(y), smooth) - smoothing.ECHO)
    values, steps, times = (
        np.array([getattr(buckets.table, side + column)[i] for i, side in spikes])
        for column in ("", "_step", "_time")
    )
    ranks = [int(buckets.table.rank[i]) if side == "high" else -1 for i, side in spikes]
    places = _points(steps, axis.at(steps, times).tolist(), track)
    listed = [
        place | {"index": i, "side": side, "y": value, "rank": rank}
        for place, (i, side), value, rank in zip(
            places, spikes, values.tolist(), ranks, strict=True
        )
    ]
    shape = {"keep": keep, "y": y[keep:].tolist(), "spikes": listed, "as_logged": as_logged}
    return shape, held._replace(settled=settled, checksum=zlib.crc32(y[:settled].tobytes()))


def _points(steps: Vector, xs: list[float], track: Track) -> list[Json]:
    places = zip(track.window_starts(steps).tolist(), steps.tolist(), xs, strict=True)
    return [{"since": since, "step": step, "x": x} for since, step, x in places]


def _columns(buckets: Buckets, axis: Axis, track: Track) -> Json:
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
    nonfinite = zip(
        _points(bad.step, bad_x, track), bad.value.tolist(), bad.rank.tolist(), strict=True
    )
    provisional = zip(early.step.tolist(), early_x, early.value, strict=True)
    return {
        # The encoder writes the infinite band of a bucket without finite values as null.
        **{name: getattr(t, name).tolist() for name in plain},
        "since": track.window_starts(t.step).tolist(),
        "x": x,
        "low_x": low_x,
        "high_x": high_x,
        "value": values if np.isfinite(means).all() else list(map(spell, values)),
        "nonfinite": [place | {"value": spell(v), "rank": r} for place, v, r in nonfinite],
        "provisional": [{"step": s, "x": x, "missing": m or ()} for s, x, m in provisional],
    }
