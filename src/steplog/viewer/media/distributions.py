"""All histograms of a series as a few columns on one grid.

Every histogram counts in its column, so no NaN and no outlier falls between two of them. The grid
spans the usual values: those far outside are counted at its ends, and their extremes are named.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from steplog.store.format.schema import spelled
from steplog.store.read.series import StoredPoints
from steplog.values.histogram import HistogramRecord

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)
#: The core leaves out this share of a histogram's values, and of the steps, at each end.
_RARE_VALUES, _RARE_STEPS = 0.01, 0.05
#: How many times the core's height a value may lie outside of it, and still be on the grid.
_REACH = 2


class _Column:
    """Neighbouring histograms, as one list of their bins that hold anything."""

    def __init__(self, steps: np.ndarray, records: Sequence[HistogramRecord]) -> None:
        self.steps, self.records = steps, records
        lengths = [len(record.counts) for record in records]
        counts = np.fromiter(chain.from_iterable(r.counts for r in records), float, sum(lengths))
        edges = np.fromiter(chain.from_iterable(r.edges or (0,) for r in records), float)
        owners = np.repeat(np.arange(len(records)), lengths)
        filled = np.flatnonzero(counts)
        self.counts, self.owners = counts[filled], owners[filled]
        self.low = edges[filled + self.owners]
        self.high = np.maximum(self.low, edges[filled + self.owners + 1])
        # For each histogram that holds a value: its first and last bin, and its total.
        self._first = np.flatnonzero(np.diff(self.owners, prepend=-1))
        self._last = np.append(self._first, len(filled))[1:] - 1
        totals = np.bincount(self.owners, self.counts, len(records))
        self.totals, self._shares = totals[totals > 0], self.counts / totals[self.owners]
        self._below = self._shares.cumsum() - self._shares

    def _ranked(self, k: np.ndarray) -> np.ndarray:
        """Each histogram's `k`th lowest value, taking values as evenly spread in their bins."""
        below = self._below
        share = below[self._first] + (k + 0.5) / self.totals
        i = (np.searchsorted(below, share) - 1).clip(self._first, self._last)
        return _between(self.low[i], self.high[i], (share - below[i]) / self._shares[i])

    def quantile(self, q: float) -> float:
        """The median of the histograms' own."""
        k = q * (self.totals - 1)
        each = _between(self._ranked(np.floor(k)), self._ranked(np.ceil(k)), k % 1)
        return float(np.median(each / 2) * 2) if len(each) else math.nan

    def cores(self) -> tuple[np.ndarray, np.ndarray]:
        rare = np.where(self.totals < 10, 0, np.ceil(self.totals * _RARE_VALUES))
        return self._ranked(rare), self._ranked(self.totals - 1 - rare)

    def mean(self) -> float:
        if not (total := self.counts.sum()):
            return math.nan
        middles = (self.low / 2 + self.high / 2) * (self.counts / total)
        guesses = np.bincount(self.owners, middles, len(self.records)).tolist()
        pairs = zip(self.records, guesses, strict=True)
        return float(sum(guess if r.sum is None else float(r.sum) / total for r, guess in pairs))

    def extreme(self, values: np.ndarray, sign: int) -> tuple[float, int | None]:
        if not len(values):
            return math.nan, None
        i = np.argmax(sign * values)
        return float(values[i]), int(self.steps[self.owners[i]])

    def on_grid(self, edges: np.ndarray) -> np.ndarray:
        """Counts: below the grid, in each of its bins, and above it. Their total stays."""
        cuts = np.concatenate([[-np.inf], edges / 2, [np.inf]])  # Halves cannot overflow.
        low, high = self.low / 2, self.high / 2
        first = np.searchsorted(cuts, low, "right") - 1
        first[(low == high) & (low == cuts[-2])] = len(edges) - 1  # The last edge is in the grid.
        spans = np.maximum(np.searchsorted(cuts, high) - first, 1)
        i = np.repeat(np.arange(len(low)), spans)
        cell = first[i] + np.arange(len(i)) - (spans.cumsum() - spans)[i]
        overlap = np.minimum(high[i], cuts[cell + 1]) - np.maximum(low[i], cuts[cell])
        share = np.divide(overlap, (high - low)[i], np.ones(len(i)), where=spans[i] > 1)
        return np.bincount(cell, self.counts[i] * share, len(edges) + 1).astype(float)

    def described(self, edges: np.ndarray) -> dict[str, Any]:
        below, *counts, above = self.on_grid(edges).tolist()
        counts[0] += below
        counts[-1] += above
        (low, low_step), (high, high_step) = self.extreme(self.low, -1), self.extreme(self.high, 1)
        bad = [
            step for step, r in zip(self.steps.tolist(), self.records, strict=True) if r.nonfinite
        ]
        return {
            "first_steps": int(self.steps[0]),
            "steps": int(self.steps[-1]),
            "counts": counts,
            "below": below,
            "above": above,
            "total": int(self.counts.sum()),
            "nonfinite": sum(record.nonfinite for record in self.records),
            "nonfinite_steps": bad[0] if bad else None,
            "min": low,
            "min_steps": low_step,
            "max": high,
            "max_steps": high_step,
            "mean": self.mean(),
        }


def histograms(points: StoredPoints, limit: int, bins: int) -> dict[str, Any]:
    points = points.take(points.is_other())
    points = points.take(np.array(list(map(_is_histogram, points.others)), bool))
    count, records = len(points.steps), [value.record for value in points.others]
    cuts = np.unique(np.linspace(0, count, min(count, limit) + 1).round().astype(np.intp))
    columns = [_Column(points.steps[a:b], records[a:b]) for a, b in pairwise(cuts)]
    edges = _between(*_usual_range(columns), np.linspace(0, 1, bins + 1))
    edges = np.maximum.accumulate(edges)
    described = [column.described(edges) for column in columns]
    keys = _Column(np.zeros(1), [HistogramRecord((), ())]).described(edges)
    answer = {key: [each[key] for each in described] for key in keys}
    quantiles = {str(q): [column.quantile(q) for column in columns] for q in QUANTILES}
    times = points.times[cuts[1:] - 1].tolist()
    whole = {"count": count, "edges": edges.tolist(), "times": times, "quantiles": quantiles}
    return dict(spelled(answer | whole))


def _is_histogram(value: Any) -> bool:
    record = getattr(value, "record", None)
    return isinstance(record, HistogramRecord) and len(record.counts) == len(record.edges[1:])


@np.errstate(over="ignore")
def _usual_range(columns: list[_Column]) -> tuple[float, float]:
    """That of all values, without those that are rare and lie far from the rest."""
    columns = [column for column in columns if len(column.counts)]
    if not columns:
        return 0.0, 1.0
    lows, highs = (
        np.sort(np.concatenate(x)) for x in zip(*(c.cores() for c in columns), strict=True)
    )
    rare = math.ceil(len(lows) * _RARE_STEPS) if len(lows) > 2 else 0
    low, high = lows[rare], highs[-1 - rare]
    # A core of one value, as that of a mask or a sparse gradient, gives no scale.
    reach = _REACH * (high - low) if high - low > np.finfo(np.float32).tiny else np.inf
    floor, ceiling = low - reach, high + reach
    low = min(column.low.min(initial=low, where=column.low >= floor) for column in columns)
    high = max(column.high.max(initial=high, where=column.high <= ceiling) for column in columns)
    margin = 0 if low < high else max(abs(low) / 2**20, 0.5)
    return float(low - margin), float(high + margin)


def _between(low: Any, high: Any, fraction: np.ndarray) -> np.ndarray:
    # Not low + (high - low) * fraction, whose difference can overflow.
    return np.asarray(np.clip(low * (1 - fraction) + high * fraction, low, high))
