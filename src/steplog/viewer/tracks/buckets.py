"""Points summarized in buckets of 2**shift steps, which merge into wider ones without loss.

A bucket starts at a multiple of its width, so the buckets of two runs line up, and new points
change only the last ones. Merging in any order of widths gives the same extremes and marks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from steplog.store.format.schema import PROVISIONAL
from steplog.store.read.series import StoredPoints, first_highest

Vector = np.ndarray


class BucketColumns(NamedTuple):
    """One entry for each bucket. Columns that say the same are one array; none is changed."""

    step: Vector  # of the first point, as are `time` and `first`
    time: Vector
    first: Vector
    last_step: Vector
    last: Vector
    n: Vector
    finite: Vector  # how many values are, and their `total`
    total: Vector
    least: Vector  # of the finite values; inf if there is none
    least_step: Vector
    most: Vector
    most_step: Vector
    low: Vector  # as `least`, with the stored extremes
    low_step: Vector
    low_time: Vector
    high: Vector
    high_step: Vector
    high_time: Vector
    rank: Vector


class Marks(NamedTuple):
    """The first point of some sort in each bucket."""

    step: Vector
    time: Vector
    value: Vector  # for a provisional point, the missing ranks
    rank: Vector


T = TypeVar("T", BucketColumns, Marks)


class Buckets(NamedTuple):
    table: BucketColumns
    nonfinite: Marks
    provisional: Marks

    @classmethod
    def of(cls, points: StoredPoints) -> Buckets:
        """One for each number among `points`, which are in order of step."""
        if points.others.strides != (0,):
            points = points.take(~points.is_other())
        steps, times, values, low, high, rank = points[:6]
        ones = np.broadcast_to(np.int64(1), len(steps))
        finite, total, least, most = ones, values, values, values
        worst, bad = values, np.empty(0, np.intp)
        if not all(np.isfinite(c).all() for c in {id(c): c for c in (values, low, high)}.values()):
            good, good_low, good_high = np.isfinite(values), np.isfinite(low), np.isfinite(high)
            bad = np.flatnonzero(~(good & good_low & good_high))
            worst = np.where(good, np.where(good_high, low, high), values)
            finite, total = good.astype(np.int64), np.where(good, values, 0)
            least, most = np.where(good, values, np.inf), np.where(good, values, -np.inf)
            low, high = np.where(good_low, low, least), np.where(good_high, high, most)
            # A finite low beside a NaN is still a point of the band.
            low, high = (
                np.where(np.isinf(low) & good_high, high, low),
                np.where(np.isinf(high) & good_low, low, high),
            )
        low = least if low is values else np.minimum(low, least)
        high = most if high is values else np.maximum(high, most)
        flagged = points.flagged(PROVISIONAL)
        early = bad[:0] if flagged is None else np.flatnonzero(flagged)
        ends = steps, times, values, steps, values
        band = low, steps, times, high, steps, times, rank
        return cls(
            BucketColumns(*ends, ones, finite, total, least, steps, most, steps, *band),
            Marks(steps[bad], times[bad], worst[bad], rank[bad]),
            Marks(steps[early], times[early], points.missing[early], rank[early]),
        )

    @classmethod
    def joined(cls, parts: Sequence[Buckets]) -> Buckets:
        """A copy. A bucket that two parts share stays in two until `merged`."""
        tables, nonfinite, provisional = zip(*parts, strict=True)
        return cls(*(_each(np.concatenate, p) for p in (tables, nonfinite, provisional)))

    def between(self, start: int | None, last: int | None) -> Buckets:
        """The buckets and marks that begin from `start` to `last`."""

        def cut(part: T) -> T:
            i = None if start is None else np.searchsorted(part.step, start)
            j = None if last is None else np.searchsorted(part.step, last, "right")
            return _each(lambda columns: columns[0][i:j], [part])

        return Buckets(cut(self.table), cut(self.nonfinite), cut(self.provisional))

    def merged(self, shift: int) -> Buckets:
        t, starts = self.table, _starts(self.table.step, shift)
        if len(starts) == len(t.step):
            return self
        ends = np.append(starts[1:], len(t.step))
        least, most = first_highest(t.least, -1, starts), first_highest(t.most, 1, starts)
        low = least if t.low is t.least else first_highest(t.low, -1, starts)
        high = most if t.high is t.most else first_highest(t.high, 1, starts)
        n = ends - starts if t.n.strides == (0,) else np.add.reduceat(t.n, starts)
        with np.errstate(over="ignore", invalid="ignore"):
            total = np.add.reduceat(t.total, starts)
        columns = (
            *(column[starts] for column in (t.step, t.time, t.first)),
            *(column[ends - 1] for column in (t.last_step, t.last)),
            *(n, n if t.finite is t.n else np.add.reduceat(t.finite, starts), total),
            *(column[least] for column in (t.least, t.least_step)),
            *(column[most] for column in (t.most, t.most_step)),
            *(column[low] for column in (t.low, t.low_step, t.low_time)),
            *(column[high] for column in (t.high, t.high_step, t.high_time, t.rank)),
        )
        marks = _firsts(self.nonfinite, shift), _firsts(self.provisional, shift)
        return Buckets(BucketColumns._make(columns), *marks)

    def means(self) -> Vector:
        """Of the finite values, or else the last value."""
        t = self.table
        # Clipping keeps a constant exact, and a total that overflowed within the band.
        means = np.nan_to_num(t.total / np.maximum(t.finite, 1)).clip(t.least, t.most)
        return np.where(t.finite > 0, means, t.last)

    def size(self) -> int:
        columns = {id(column): column for part in self for column in part}
        return sum(200 + column.nbytes for column in columns.values())


def shift_for(first: int, last: int, limit: int) -> int:
    """The least shift at which these steps span at most `limit` buckets, for a limit over 1."""
    shift = 0
    while (last >> shift) - (first >> shift) >= limit:
        shift += 1
    return shift


def _each(make: Callable[[Sequence[Vector]], Vector], parts: Sequence[T]) -> T:
    made: dict[tuple[int, ...], Vector] = {}
    result = []
    for columns in zip(*parts, strict=True):
        if (key := tuple(map(id, columns))) not in made:
            made[key] = make(columns)
        result.append(made[key])
    return type(parts[0])(*result)


def _firsts(marks: Marks, shift: int) -> Marks:
    starts = _starts(marks.step, shift)
    return Marks(*(column[starts] for column in marks))


def _starts(steps: Vector, shift: int) -> Vector:
    if not len(steps):
        return np.empty(0, np.intp)
    first, last = int(steps[0]) >> shift, int(steps[-1]) >> shift
    if 16 * (last - first) < len(steps):
        starts = np.searchsorted(steps, (first + np.arange(last - first + 1)) << shift)
        return starts[np.diff(starts, prepend=-1) > 0]
    keys = steps >> shift
    return np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
