"""The built-in statistics as columns of numbers, so that NumPy merges many at once.

A *cell* is the state of one meter over some span of steps and ranks. `Cells` is an array with one
column per cell and these rows:

| Kernel       | A                 | B              | C                     | HIGH               |
|--------------|-------------------|----------------|-----------------------|--------------------|
| MEAN, LAST   | sum of value x w  | sum of w       |                       | worst step and rank|
| SPREAD       | sum of value x w  | sum of w       | squared deviations    |                    |
| SUM, RATE    | sum (low limbs)   | floats seen    | high limbs of integers|                    |
| PEAK         |                   |                |                       | value              |
| PEAK_OF_SUMS | sum               |                |                       | largest step's A   |
| PEAK_OF_MEANS| sum of value^2 x w| sum of w       |                       | see below          |

A, B and C add; LOW takes the minimum and HIGH the maximum, where NaN is highest. RANK is the rank
that HIGH came from. Sums run in column order, so a result depends on that order alone.

For PEAK_OF_MEANS, HIGH is the rank's own figure until a step's ranks are merged, so that RANK is
the rank that stands out. From then on it is the step's root mean square, and steps compete by it.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from steplog.meters import Kernel, Kind

Floats: TypeAlias = NDArray[np.float64]
Indices: TypeAlias = NDArray[np.intp]
Cells: TypeAlias = Floats

ID, KIND, STEP, RANK, A, B, C, LOW, HIGH = range(9)
FIELDS = 9
NO_CELLS: Cells = np.empty((FIELDS, 0))

#: Integers are summed as two float64 limbs, which keeps a window's sum exact up to 2**79.
LIMB = 2**26

_KERNELS = np.array([kind.kernel for kind in Kind], np.int8)
_BEFORE = [(int(kind), kind.before) for kind in Kind if kind.before]
_AFTER = [(int(kind), kind.after) for kind in Kind if kind.after]


def kernels(kinds: Floats) -> NDArray[np.int8]:
    return _KERNELS.take(kinds.astype(np.intp))


def is_peak(kernel: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Mark the cells whose value is their HIGH, and whose RANK is the rank behind it."""
    peak: NDArray[np.bool_] = (kernel == Kernel.PEAK) | (kernel == Kernel.PEAK_OF_MEANS)
    return peak


def addend(value: int | float) -> tuple[float, float]:
    """Return the two numbers that stand for `value` in an entry of a sum or a rate."""
    if isinstance(value, float):
        return value, math.nan
    high, low = divmod(abs(value), LIMB)
    return (float(low), float(high)) if value >= 0 else (-float(low), -float(high))


def from_entries(
    ids: Floats, kinds: Floats, steps: Indices, values: Floats, weights: Floats
) -> Cells:
    """Make one cell of each logged value that has any weight."""
    cells = np.zeros((FIELDS, len(ids)))
    cells[ID], cells[KIND], cells[STEP], cells[B] = ids, kinds, steps, weights
    own = values
    if kinds.any():  # Not all are plain averages.
        values, kernel = values.copy(), kernels(kinds)
        for kind, before in _BEFORE:
            before(values, out=values, where=kinds == kind)
        summed = (kernel == Kernel.SUM) | (kernel == Kernel.RATE)
        floats = np.isnan(weights)
        own = values
        if (squared := kernel == Kernel.PEAK_OF_MEANS).any():
            norms = kinds == Kind.PEAK_NORM
            own, weights = np.where(norms, weights, values), np.where(norms, 1, weights)
            np.square(values, out=values, where=squared)
        cells[B] = np.where(summed, floats, weights)
        cells[C] = np.where(summed & ~floats, weights, 0)
        weights = np.where(summed, 1, weights)
    cells[A] = values * weights
    cells[LOW] = cells[HIGH] = own
    return cells if weights.all() else cells.compress(weights != 0, axis=1)


def end_step(cells: Cells) -> Cells:
    """Finish cells that each hold one whole step of one rank, in place."""
    kernel = kernels(cells[KIND])
    means = kernel <= Kernel.LAST
    np.divide(cells[A], cells[B], out=cells[HIGH], where=means)
    np.copyto(cells[LOW], cells[HIGH], where=means)
    np.copyto(cells[HIGH], cells[A], where=kernel == Kernel.PEAK_OF_SUMS)
    return cells


def square_up(cells: Cells) -> Cells:
    """Once a step's ranks are merged, record the figure that later steps compete with, in place."""
    kernel = kernels(cells[KIND])
    np.copyto(cells[HIGH], cells[A], where=kernel == Kernel.PEAK_OF_SUMS)
    if (means := kernel == Kernel.PEAK_OF_MEANS).any():
        cells[HIGH, means] = np.sqrt(cells[A, means] / cells[B, means])
    return cells


def compact(bins: NDArray[Any]) -> tuple[Indices, int]:
    """Renumber non-negative `bins` as 0, 1, 2... in ascending order; return them and the count."""
    top = int(bins.max(initial=-1)) + 1
    if top > 4 * len(bins) + 1024:
        distinct, into = np.unique(bins, return_inverse=True)
        return into, len(distinct)
    bins = bins.astype(np.intp, copy=False)
    present = np.zeros(top, np.intp)
    present[bins] = 1
    return (present.cumsum() - 1)[bins], int(present.sum())


def combine(cells: Cells, bins: NDArray[Any], *, over_time: bool) -> Cells:
    """Merge the cells that share a bin; the result is in bin order.

    With `over_time`, a bin's cells stand oldest first; otherwise they come from different ranks.
    """
    if (bins[1:] > bins[:-1]).all():
        return cells
    into, size = compact(bins)
    position = np.arange(len(into))
    newest = np.zeros(size, np.intp)
    np.maximum.at(newest, into, position)
    merged = cells.take(newest, axis=1)
    if size == len(into):
        return merged
    kernel = kernels(merged[KIND])
    if over_time and (last := kernel == Kernel.LAST).any():
        keep = ~last[into] | (newest[into] == position)
        cells, into = cells.compress(keep, axis=1), into[keep]

    for field in (A, B, C):
        merged[field] = np.bincount(into, cells[field], size)
    if (spreads := kernel == Kernel.SPREAD).any():
        # Chan's update: each part adds its weight times its mean's squared distance from the whole.
        distance = cells[A] / cells[B] - (merged[A] / merged[B])[into]
        spread = np.where(spreads[into], cells[B] * distance * distance, 0)
        merged[C] += np.bincount(into, spread, size)

    np.fmin.at(merged[LOW], into, cells[LOW])
    np.maximum.at(merged[HIGH], into, cells[HIGH])
    worst = (cells[HIGH] == merged[HIGH][into]) | np.isnan(cells[HIGH])
    merged[RANK] = np.inf
    np.minimum.at(merged[RANK], into[worst], cells[RANK][worst])
    return merged


def widen(cells: Cells, ends: Floats) -> Cells:
    """Merge each rank's steps into spans that stop at `ends`; later steps stay as they are."""
    cells = cells.take(cells[STEP].argsort(kind="stable"), axis=1)
    span = ends.searchsorted(cells[STEP])
    inside = span < len(ends)
    cells[STEP, inside] = ends[span[inside]]
    steps, step_count = compact(cells[STEP])
    ids, id_count = compact(cells[ID])
    bins = (cells[RANK].astype(np.intp) * step_count + steps) * id_count + ids
    # A span keeps its worst step's mean square, which LOW carries through, negated.
    np.divide(
        -cells[A], cells[B], out=cells[LOW], where=kernels(cells[KIND]) == Kernel.PEAK_OF_MEANS
    )
    cells = combine(cells, bins, over_time=True)
    kernel = kernels(cells[KIND])
    np.copyto(cells[A], cells[HIGH], where=kernel == Kernel.PEAK_OF_SUMS)
    means = (kernel == Kernel.PEAK_OF_MEANS) & ~np.isnan(cells[A])
    np.multiply(-cells[LOW], cells[B], out=cells[A], where=means)
    return cells


def evaluate(cells: Cells, seconds: Floats) -> tuple[Floats, Floats, Floats, NDArray[np.int32]]:
    """Return each cell's value, low, high and high rank (-1 where extremes mean nothing).

    `seconds` is the time that each cell spans, for rates.
    """
    kinds = cells[KIND]
    values, low, high = cells[A] / cells[B], cells[LOW].copy(), cells[HIGH].copy()
    ranks = cells[RANK].astype(np.int32)
    if not kinds.any():
        return values, low, high, ranks
    kernel, total = kernels(kinds), cells[A] + cells[C] * LIMB
    for which, value in (
        (Kernel.SPREAD, cells[C] / cells[B] + 0 * cells[A]),  # 0 * A: a lone NaN shows too
        (Kernel.SUM, total),
        (Kernel.RATE, total / seconds),
        (Kernel.PEAK, cells[HIGH]),
        (Kernel.PEAK_OF_SUMS, cells[HIGH]),
        (Kernel.PEAK_OF_MEANS, cells[HIGH]),
    ):
        np.copyto(values, value, where=kernel == which)
    others = kernel > Kernel.LAST
    np.copyto(low, values, where=others)
    np.copyto(high, values, where=others)
    ranks[others & ~is_peak(kernel)] = -1
    for kind, after in _AFTER:
        if (mine := kinds == kind).any():
            for column in (values, low, high):
                after(column, out=column, where=mine)
            ranks[mine & others] = -1
    return values, low, high, ranks


def exact_sum(cell: list[float]) -> int | float:
    """Return the total of a SUM or RATE cell: an integer if only integers went into it."""
    if cell[B] or not math.isfinite(cell[C]):
        return cell[A] + cell[C] * LIMB
    return int(cell[A]) + int(cell[C]) * LIMB


def as_state(kind: Kind, cell: list[float], seconds: float) -> dict[str, Any]:
    """Return the cell as a state of the meter class that stands for its kind."""
    match kind.kernel:
        case Kernel.MEAN if kind is Kind.EXPONENT:
            return {"internal": {"sum": cell[A], "count": cell[B]}}
        case Kernel.SPREAD:
            return {"count": cell[B], "mean": cell[A] / cell[B], "m2": cell[C] + 0 * cell[A]}
        case Kernel.SUM:
            return {"sum": exact_sum(cell)}
        case Kernel.RATE:
            return {"sum": exact_sum(cell), "elapsed": round(seconds * 1e9)}
        case Kernel.PEAK | Kernel.PEAK_OF_MEANS:
            return {"value": cell[HIGH]}
        case Kernel.PEAK_OF_SUMS:
            return {"squares": 0.0, "peak": cell[HIGH]}
    return {"sum": cell[A], "count": cell[B]}
