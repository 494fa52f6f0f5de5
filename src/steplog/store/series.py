"""One name over steps, and how to thin it without losing a spike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """The points of one name, in order of step. All arrays have one entry for each point."""

    name: str
    steps: NDArray[np.int64]
    values: NDArray[Any]  # float64; objects if any value is text, a Histogram or an Image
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


class Points(NamedTuple):
    """Points as parallel columns, in any order."""

    steps: np.ndarray
    times: np.ndarray
    numbers: np.ndarray  # NaN where the value is no number
    others: np.ndarray  # objects; None where the value is a number
    low: np.ndarray
    high: np.ndarray
    high_rank: np.ndarray
    provisional: np.ndarray
    closing: np.ndarray  # of a closing window row
    missing: np.ndarray  # objects; None where no rank is missing

    @classmethod
    def joined(cls, parts: Sequence[Points]) -> Points:
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, which: np.ndarray) -> Points:
        if which.dtype == bool and which.all():
            return self
        return Points(*(column[which] for column in self))

    def without_replaced(self) -> Points:
        """Drop provisional points that a later committed one, at that step or beyond, replaces.

        For the points of one attempt, in the order written.
        """
        if not self.provisional.any():
            return self
        committed = np.where(self.provisional, np.iinfo(np.int64).min, self.steps)
        furthest_later = np.maximum.accumulate(committed[::-1])[::-1]
        return self.take(~self.provisional | (self.steps > furthest_later))

    def last_by_step(self) -> Points:
        """Sort by step, and keep the last point of each."""
        if (self.steps[1:] > self.steps[:-1]).all():
            return self
        order = np.argsort(self.steps, kind="stable")
        steps = self.steps[order]
        return self.take(order[np.append(steps[1:] != steps[:-1], True)])

    def is_other(self) -> np.ndarray:
        other: np.ndarray = np.isnan(self.numbers)
        other[other] = [value is not None for value in self.others[other]]
        return other

    def thinned(self, limit: int) -> Points:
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
        widths = np.diff(starts, append=size)
        for score in scores:
            best = np.repeat(np.maximum.reduceat(score, starts), widths)
            hits = np.flatnonzero((score == best) & (score > -np.inf))
            _, first = np.unique(np.searchsorted(starts, hits, side="right"), return_index=True)
            chosen.append(hits[first])
        return self.take(np.unique(np.concatenate(chosen)))

    def _scores(self) -> list[np.ndarray]:
        """One array for each reason to keep a point: the highest wins, and -inf never does."""
        numbers = self.numbers
        marks = [np.isnan(numbers), numbers == np.inf, numbers == -np.inf]
        extremes = [numbers, -numbers]
        for column, sign in ((self.high, 1), (self.low, -1)):
            if not np.array_equal(column, numbers, equal_nan=True):
                extremes.append(sign * column)
                marks.append(~np.isfinite(column) & np.isfinite(numbers))
        scores = [np.where(mark, 0.0, -np.inf) for mark in marks if mark.any()]
        return scores + [np.where(np.isfinite(e), e, -np.inf) for e in extremes]

    def as_series(self, name: str) -> Series:
        values, other = self.numbers, self.is_other()
        if other.any():
            values = np.where(other, self.others, values.astype(object))
        lacking = self.missing.astype(bool)
        return Series(
            name=name,
            steps=self.steps,
            values=values,
            times=self.times,
            low=self.low,
            high=self.high,
            high_rank=self.high_rank,
            provisional=self.provisional,
            missing=dict(zip(self.steps[lacking].tolist(), self.missing[lacking], strict=True)),
        )
