"""The first step at which two runs' series differ.

Only steps that both have count, and a NaN equals a NaN. A row of ten steps is not the value at its
tenth, so runs with different windows are compared over the stretches between their common steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from steplog._base.escaping import spell
from steplog.analysis.best import words_of
from steplog.store.format import roles
from steplog.store.format.schema import GROUP, PROVISIONAL, WRITE
from steplog.store.read.parts import Deferred, type_name
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot

_CLOCK_WORDS = (
    "time times timer timers timing runtime walltime wallclock timestamp elapsed duration eta "
    "latency second seconds sec secs ms millis minutes hours per_s it_s speed throughput fps "
    "sps tps mfu tflops perf"
)
_MODEL_WORDS = "loss error norm rms ratio ssim reward"  # As in "grad_norm/time_embedding".
_AT_ONCE = 2**22  # Points of one run.
_ROUNDING = 1e-6  # Relative. Sums over other windows round otherwise, and may be of float32.


class Parting(NamedTuple):
    """How one name compares."""

    name: str
    first_difference: int | None = None
    #: The runs' values at that step, if they are numbers or text.
    a: float | str | None = None
    b: float | str | None = None
    #: How many steps could be compared, and the last of them.
    compared: int = 0
    last_compared: int | None = None
    #: Whether the runs' rows cover different steps, so that `a` and `b` do too.
    merged: bool = False
    #: Whether it measures the machine or the clock, and so differs between any two runs.
    timing: bool = False


def compare_series(a: Snapshot, b: Snapshot, names: list[str]) -> list[Parting]:
    """The earliest difference first, then the timings, then the rest. Ties keep their order."""
    periods = [{m.log_every for m in roles.owners(run.manifests)} for run in (a, b)]
    same_windows = periods[0] == periods[1] and None not in periods[0]
    # An import has no process. TensorBoard keeps only 32 bits of a number.
    imported = any(m.pid is None for run in (a, b) for m in roles.owners(run.manifests))
    timings = _timings(a) | _timings(b)
    pairs = zip(names, _points_of(a, names), _points_of(b, names), strict=True)
    found = (_parting(*each, same_windows, imported) for each in pairs)
    marked = (one._replace(timing=one.timing or _is_timing(one.name, timings)) for one in found)
    return sorted(marked, key=_order)


def _points_of(run: Snapshot, names: list[str]) -> Iterator[StoredPoints]:
    """In one pass if they are few, and else one series at a time, which bounds the memory."""
    rows = (run.step or 0) // min(m.log_every or 1 for m in roles.owners(run.manifests))
    if 0 < rows * len(names) <= _AT_ONCE:
        return (_whole(points) for _, points in run.read(lambda _: list(run.everything(names))))
    return (_whole(run.points(name)) for name in names)


def _timings(run: Snapshot) -> set[str]:
    below = ((m.attached and m.attached.name, m.timings) for m in run.manifests)
    return {f"{prefix}/{name}" if prefix else name for prefix, names in below for name in names}


def _is_timing(name: str, timings: set[str]) -> bool:
    return name in timings or "system" in name.split("/")[:-1]


def _sounds_like_timing(name: str) -> bool:
    words = words_of(name)
    return not words.isdisjoint(_CLOCK_WORDS.split()) and words.isdisjoint(_MODEL_WORDS.split())


def _order(one: Parting) -> tuple[bool, bool, int]:
    same = one.first_difference is None
    return same, one.timing and not same, one.first_difference or 0


def _whole(points: StoredPoints) -> StoredPoints:
    """Without those that some ranks have yet to add to."""
    early = points.flagged(PROVISIONAL)
    return points if early is None else points.take(~early)


def _parting(
    name: str, a: StoredPoints, b: StoredPoints, same_windows: bool, imported: bool
) -> Parting:
    found = Parting(name)
    if not (len(a.steps) and len(b.steps)):
        return found
    places = np.searchsorted(b.steps, a.steps).clip(max=len(b.steps) - 1)
    in_a = np.flatnonzero(b.steps[places] == a.steps)
    in_b, steps = places[in_a], a.steps[in_a]
    if not len(steps):
        return found
    values: list[Any]
    if a.is_other().any() or b.is_other().any():
        values = [_values(points.take(at)) for points, at in ((a, in_a), (b, in_b))]
        if any(value is None for each in values for value in each):
            return found
        first = _first(np.array([x == y for x, y in zip(*values, strict=True)]))
    else:
        values = [a.numbers[in_a], b.numbers[in_b]]
        windows = all(points.flagged(GROUP | WRITE) is None for points in (a, b))
        uneven = in_a[-1] >= len(steps) or in_b[-1] >= len(steps)
        found = found._replace(merged=bool(windows and uneven and not same_windows))
        first = _first(_equal(*values) | (imported and _equal_in_32_bits(*values)))
        if found.merged:
            first = max(first, _first_of_windows(a, in_a, b, in_b))
    found = found._replace(compared=len(steps), last_compared=int(steps[-1]))
    if first == len(steps):
        return found
    one, other = (_shown(each[first]) for each in values)
    timing = first < 2 and _sounds_like_timing(name)  # Two clocks may both begin at 0.
    return found._replace(first_difference=int(steps[first]), a=one, b=other, timing=timing)


def _first(same: np.ndarray) -> int:
    """The place of the first that is false, or else their number."""
    return len(same) if same.all() else int(same.argmin())


def _equal(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    same: np.ndarray = (a == b) | (np.isnan(a) & np.isnan(b))
    return same


def _equal_in_32_bits(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        same: np.ndarray = (a.astype(np.float32) == b) | (b.astype(np.float32) == a)
    return same


def _first_of_windows(a: StoredPoints, in_a: np.ndarray, b: StoredPoints, in_b: np.ndarray) -> int:
    """The first stretch by which no way of merging has made the runs agree throughout.

    The store does not say whether a series is a mean, a sum or an extreme.
    """
    with np.errstate(all="ignore"):
        own = list(_merged(a, in_a))
        pairs = zip(own, _merged(b, in_b), strict=True)
        mean, *others, low, high = (np.isclose(x, y, _ROUNDING, 0, True) for x, y in pairs)
    first = max(map(_first, (mean, *others)))
    # A weighted mean cannot be merged without its weights, but its extremes can.
    varied = _first(_equal(*own[-2:]))
    return first if _first(mean) > varied else max(first, _first(low & high))


def _merged(points: StoredPoints, ends: np.ndarray) -> Iterator[np.ndarray]:
    """Up to each of `ends`: the mean, the sum, the least, the most, and the two extremes."""
    points, starts = points.take(slice(ends[-1] + 1)), np.append(0, ends[:-1] + 1)
    total = np.add.reduceat(points.numbers, starts)
    yield from (total / (ends + 1 - starts), total)
    for low, high in ((points.numbers, points.numbers), (points.low, points.high)):
        yield from (np.minimum.reduceat(low, starts), np.maximum.reduceat(high, starts))


def _values(points: StoredPoints) -> list[Any]:
    return list(map(_comparable, points.numbers.tolist(), points.others))


def _comparable(number: float, value: Any) -> Any:
    """In a form that `==` compares, or None for a value that is in a file."""
    value = value.record if isinstance(value, Deferred) else value
    if value is None:
        return spell(number)
    if type_name(value) == "histogram":
        return tuple(value.edges), tuple(value.counts), value.nonfinite
    return value if isinstance(value, str) else None


def _shown(value: Any) -> float | str | None:
    return float(value) if isinstance(value, float) else value if isinstance(value, str) else None
