"""The kernels of `cells` again, for one meter in one step of a lone rank, on plain floats.

The arithmetic and its order are the same, so that both give the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from steplog.merging.kernels.cells import FIELDS, HIGH, LIMB, A, B, C
from steplog.meters import Kernel, Kind

# Read once, since reading a member of an enum is slow.
_LAST, _SPREAD, _PEAK = Kernel.LAST, Kernel.SPREAD, Kernel.PEAK
_SUM, _RATE, _PEAK_OF_MEANS = Kernel.SUM, Kernel.RATE, Kernel.PEAK_OF_MEANS
#: Results from here on are left to `cells`, so that no total can overflow by one of these.
_LARGE = 1e150


def fold(
    kind: Kind, entries: Iterable[tuple[float, float]], seconds: float
) -> tuple[list[float], float] | None:
    """Return the cell of a step's values and weights, and its value.

    Returns None for what only `cells` deals with: no weight, no time, a NaN, or a huge number.
    """
    kernel, cell = kind.kernel, [0.0] * FIELDS
    if kernel is _PEAK_OF_MEANS:
        entries = [(v * v, 1.0 if kind is Kind.PEAK_NORM else weight) for v, weight in entries]
    elif kind.before is not None:
        entries = [(_apply(kind.before, value), weight) for value, weight in entries]
    a = b = c = 0.0  # Not by `sum`, which from Python 3.12 on rounds otherwise.
    if kind.summed:
        for value, high_limb in entries:
            a += value
            if high_limb != high_limb:  # A float's
                b += 1
            else:
                c += high_limb
        if kernel is _RATE and seconds <= 0:
            return None
        result = (a + c * LIMB) / (1 if kernel is _SUM else seconds)
    else:
        entries = [entry for entry in entries if entry[1]]
        for value, weight in entries:
            a += value * weight
            b += weight
        if not (0 < b < _LARGE and abs(a) < _LARGE):
            return None
        if kernel is _LAST:
            a, b = value * weight, weight
        result = a / b
        if kernel is _SPREAD:
            for value, weight in entries:
                distance = value * weight / weight - result
                c += weight * distance * distance
            result = c / b
        elif kernel is _PEAK_OF_MEANS:
            result = cell[HIGH] = math.sqrt(result)
        elif kernel >= _PEAK:
            result = cell[HIGH] = max(value for value, _ in entries) if kernel is _PEAK else a
    if kind.after is not None:
        result = _apply(kind.after, result)
    cell[A], cell[B], cell[C] = a, float(b), c
    return (cell, result) if abs(result) < _LARGE else None


@np.errstate(all="ignore")
def _apply(function: np.ufunc, value: float) -> float:
    return float(function(value))
