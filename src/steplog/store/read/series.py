"""One name over steps, and how to thin it without losing a spike."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import is_
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from steplog.store.format.schema import CLOSING, PROVISIONAL, first_point

if TYPE_CHECKING:
    import pyarrow
    from numpy.typing import NDArray

    from steplog.store.format.hiding import Horizon

_WIDE_BUCKET = 1024  # From this many points on, a call for each bucket beats passes over all.
_ENDLESS = 2**40
_NOTHING = np.broadcast_to(np.array(None), _ENDLESS)
_NO_FLAGS = np.broadcast_to(np.uint8(0), _ENDLESS)
_RANKS = {rank: np.broadcast_to(np.int32(rank), _ENDLESS) for rank in (0, -1)}


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """The points of one name, in order of step. All arrays have one entry for each point."""

    name: str
    steps: NDArray[np.int64]
    values: NDArray[Any]  # float64; objects if any value is no number
    times: NDArray[np.float64]  # Unix seconds
    low: NDArray[np.float64]  # an average's extremes over its steps and ranks; else the value
    high: NDArray[np.float64]
    high_rank: NDArray[np.int32]  # the rank that logged `high`; -1 if not known
    provisional: NDArray[np.bool_]
    missing: dict[int, tuple[int, ...]]  # step -> the ranks that its point lacks

    def __len__(self) -> int:
        return len(self.steps)

    def __repr__(self) -> str:
        span = f", steps {self.steps[0]} to {self.steps[-1]}" if len(self) else ""
        return f"Series({self.name!r}, {len(self)} point{'s' * (len(self) != 1)}{span})"


class StoredPoints(NamedTuple):
    """Points as parallel columns, in any order. Nobody changes a column in place.

    Most columns of most series say nothing, and take neither memory nor time: such a column is one
    value broadcast, or for `low` and `high` the very array that `numbers` is.
    """

    steps: np.ndarray
    times: np.ndarray
    numbers: np.ndarray  # NaN where the value is no number
    low: np.ndarray
    high: np.ndarray
    high_rank: np.ndarray
    flags: np.ndarray
    others: np.ndarray  # objects; None where the value is a number
    missing: np.ndarray  # objects; None where no rank is missing

    @classmethod
    def plain(
        cls, steps: np.ndarray, times: np.ndarray, numbers: np.ndarray, rank: int
    ) -> StoredPoints:
        size = len(steps)
        ranks, flags, nothing = (column[:size] for column in (_RANKS[rank], _NO_FLAGS, _NOTHING))
        return cls(steps, times, numbers, numbers, numbers, ranks, flags, nothing, nothing)

    @classmethod
    def empty(cls) -> StoredPoints:
        return cls.plain(np.empty(0, np.int64), np.empty(0), np.empty(0), -1)

    @classmethod
    def joined(cls, parts: Sequence[StoredPoints]) -> StoredPoints:
        parts = [part for part in parts if len(part.steps)]
        if len(parts) <= 1:
            return parts[0] if parts else cls.empty()
        steps, times, numbers, low, high, *rest = zip(*parts, strict=True)
        values = np.concatenate(numbers)
        bounds = (values if all(map(is_, b, numbers)) else np.concatenate(b) for b in (low, high))
        return cls(np.concatenate(steps), np.concatenate(times), values, *bounds, *map(_join, rest))

    @classmethod
    def gathered(cls, parts: Iterable[StoredPoints], most: int) -> StoredPoints:
        """As `joined`, for at most `most` points that are read as they are asked for.

        Each part is copied and let go at once. Fresh memory costs more than decoding does.
        """
        main = np.empty(most, np.int64), np.empty(most), np.empty(most)
        size, rest = 0, []
        for part in parts:
            span = slice(size, size := size + len(part.steps))
            for column, values in zip(main, part, strict=False):
                column[span] = values
            if span.start < size:
                bounds = (None if b is part.numbers else b for b in (part.low, part.high))
                rest.append((span, *bounds, *part[5:]))
        if not rest:
            return cls.empty()
        steps, times, numbers = (column[:size] for column in main)
        spans, lows, highs, *others = zip(*rest, strict=True)
        low, high = (_laid_over(numbers, spans, bounds) for bounds in (lows, highs))
        return cls(steps, times, numbers, low, high, *map(_join, others))

    def take(self, which: np.ndarray | slice) -> StoredPoints:
        """`which` names no point twice."""
        if isinstance(which, slice):
            numbers = self.numbers[which]
            return StoredPoints(*[numbers if c is self.numbers else c[which] for c in self])
        if which.dtype == bool and which.all():
            return self
        numbers = self.numbers[which]
        columns = (
            numbers if c is self.numbers else c[: len(numbers)] if _is_constant(c) else c[which]
            for c in self
        )
        return StoredPoints(*columns)

    def flagged(self, flag: int) -> np.ndarray | None:
        """Which points have the flag; None if none has."""
        flags = self.flags[:1] if _is_constant(self.flags) else self.flags
        return self.flags & flag > 0 if (flags & flag).any() else None

    def first(self) -> tuple[int, int]:
        return first_point(self.steps, self.flags, np.zeros(1, np.intp))[0]

    def without_replaced(self) -> StoredPoints:
        """Drop provisional points that a later committed one, at that step or beyond, replaces.

        For the points of one attempt, in the order written.
        """
        if (provisional := self.flagged(PROVISIONAL)) is None:
            return self
        committed = np.where(provisional, np.iinfo(np.int64).min, self.steps)
        furthest_later = np.maximum.accumulate(committed[::-1])[::-1]
        return self.take(~provisional | (self.steps > furthest_later))

    def within(self, horizon: Horizon) -> StoredPoints:
        if not len(self.steps) or self.steps.max() <= horizon.safe_step:
            return self
        return self.take(~horizon.hides(self.steps, self.flags & CLOSING > 0, self.times))

    def between(self, start: int | None, stop: int | None) -> StoredPoints:
        """For points in order of step."""
        ends = (None if s is None else bisect_left(self.steps, s) for s in (start, stop))
        return self.take(slice(*ends))

    def last_by_step(self) -> StoredPoints:
        """Sort by step, and keep the last point of each."""
        if (self.steps[1:] > self.steps[:-1]).all():
            return self
        order = np.argsort(self.steps, kind="stable")
        steps = self.steps[order]
        return self.take(order[np.append(steps[1:] != steps[:-1], True)])

    def is_other(self) -> np.ndarray:
        if _is_constant(self.others):
            return np.zeros(len(self.steps), bool)
        other: np.ndarray = np.isnan(self.numbers)
        other[other] = [value is not None for value in self.others[other]]
        return other

    def is_lacking(self) -> np.ndarray:
        """Which points lack some rank."""
        if _is_constant(self.missing):
            return np.zeros(len(self.steps), bool)
        return self.missing.astype(bool)

    def thinned(self, limit: int) -> StoredPoints:
        """At most `limit` real points: the ends, and each bucket's extremes and non-finites."""
        size = len(self.steps)
        if size <= limit:
            return self
        if self.is_other().any():
            return self.take(np.unique(np.linspace(size - 1, 0, limit).round().astype(np.intp)))
        scores = self._scores()[:limit]
        chosen = [np.array([size - 1, 0][: limit - len(scores)], dtype=np.intp)]
        buckets = (limit - len(chosen[0])) // len(scores)
        starts = np.arange(buckets) * size // buckets
        for score, sign in scores:
            hits = first_highest(score, sign, starts)
            chosen.append(hits[np.isfinite(score[hits])])
        return self.take(np.array(sorted(set(np.concatenate(chosen).tolist())), np.intp))

    def _scores(self) -> list[tuple[np.ndarray, int]]:
        """For each reason to keep a point, an array and a sign: see `first_highest`."""
        numbers, finite = self.numbers, np.isfinite(self.numbers)
        marks = [] if finite.all() else [np.isnan(numbers), numbers == np.inf, numbers == -np.inf]
        extremes = [(numbers, finite, 1), (numbers, finite, -1)]
        for column, sign in ((self.high, 1), (self.low, -1)):
            if column is not numbers and not np.array_equal(column, numbers, equal_nan=True):
                bounded = np.isfinite(column)
                extremes.append((column, bounded, sign))
                marks.append(~bounded & finite)
        scores = [(np.where(mark, np.float32(0), -np.inf), 1) for mark in marks if mark.any()]
        for column, usable, sign in extremes:
            score = column if usable.all() else np.where(usable, column, -sign * np.inf)
            scores.append((score, sign))
        return scores

    def as_series(self, name: str) -> Series:
        """With arrays of its own."""
        values, other = _own(self.numbers), self.is_other()
        if other.any():
            values = np.where(other, self.others, values.astype(object))
        missing = {}
        if not _is_constant(self.missing):
            lacking = self.is_lacking()
            missing = dict(zip(self.steps[lacking].tolist(), self.missing[lacking], strict=True))
        return Series(
            name=name,
            steps=_own(self.steps),
            values=values,
            times=_own(self.times),
            low=self.low.copy(),
            high=self.high.copy(),
            high_rank=self.high_rank.copy(),
            provisional=self.flags & PROVISIONAL > 0,
            missing=missing,
        )


def long_table(named: Iterable[tuple[str, StoredPoints]]) -> pyarrow.Table:
    """The numeric points as step, time, name and value, in order of step."""
    from steplog.store.format.arrow import from_numbers, from_texts, pa

    names: list[bytes] = []
    columns = zip(("step", "time", "value"), StoredPoints.empty(), strict=False)
    parts: dict[str, list[np.ndarray]] = {name: [empty] for name, empty in columns}
    for name, points in named:
        if (other := points.is_other()).any():
            points = points.take(~other)
        names.append(name.encode())
        for column, values in zip(parts.values(), points, strict=False):
            column.append(values)
    sizes = list(map(len, parts["step"][1:]))
    order = np.argsort(np.concatenate(parts["step"]), kind="stable")
    # One column at a time, so that each can use the memory of the one before.
    step, time, value = (from_numbers(np.concatenate(parts.pop(c))[order]) for c in [*parts])
    ids = np.repeat(np.arange(len(names), dtype=np.int32), sizes)[order]
    del order
    words = from_texts(names).take(from_numbers(ids))
    return pa.table({"step": step, "time": time, "name": words, "value": value})


def first_highest(score: np.ndarray, sign: int, starts: np.ndarray) -> np.ndarray:
    """Where `sign * score`, which has no NaN, is first at its highest in each bucket."""
    sizes = np.diff(starts, append=len(score))
    find = np.ndarray.argmax if sign > 0 else np.ndarray.argmin
    if len(starts) > 2 and (sizes[1:-1] == sizes[1]).all():  # Several times as fast.
        head, body, tail = np.split(score, [starts[1], starts[-1]])
        found = np.r_[find(head), find(body.reshape(-1, sizes[1]), axis=1), find(tail)]
    elif len(score) >= _WIDE_BUCKET * len(starts):
        found = [find(bucket) for bucket in np.split(score, starts[1:])]
    else:
        best = (np.maximum if sign > 0 else np.minimum).reduceat(score, starts)
        hits = np.flatnonzero(score == np.repeat(best, sizes))
        return hits[np.searchsorted(hits, starts)]
    return np.asarray(starts + found)


def _is_constant(column: np.ndarray) -> bool:
    return column.strides == (0,) and len(column) > 0


def _join(columns: Sequence[np.ndarray]) -> np.ndarray:
    first = columns[0]
    if all(column.strides == (0,) and column[0] == first[0] for column in columns):
        return np.broadcast_to(first[:1], sum(map(len, columns)))
    return np.concatenate(columns)


def _laid_over(
    numbers: np.ndarray, spans: Sequence[slice], bounds: Sequence[np.ndarray | None]
) -> np.ndarray:
    if all(bound is None for bound in bounds):
        return numbers
    pairs = zip(spans, bounds, strict=True)
    return np.concatenate([numbers[span] if bound is None else bound for span, bound in pairs])


def _own(column: np.ndarray) -> np.ndarray:
    """A copy, unless the column is all of an array that the reader has just made."""
    owner = column if column.base is None else column.base
    whole = isinstance(owner, np.ndarray) and owner.flags.owndata and owner.size == column.size
    return column if whole else column.copy()
