"""A family's grid as what the page draws: a heat map, or lines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from steplog.analysis.families import place
from steplog.analysis.labels import shorten
from steplog.store.read.bulk.grid import Grid

# Where cells share a place, a ratio to the row's median beyond these wins over an ordinary one.
# On the absolute scale a small row then stands for a large one, so it must be further off.
_HIGH, _HIGH_ABSOLUTE, _LOW = math.log10(3), math.log10(10), math.log10(1 / 100)
_NEIGHBOURS = 16
_TIER = 1000  # Above any logarithm of a float32.

Json = dict[str, Any]


def peaks(grid: Grid) -> np.ndarray:
    """Each cell's finite value that is furthest from zero."""
    return np.where(grid.high >= -grid.low, grid.high, grid.low)


def medians(grid: Grid) -> np.ndarray:
    """Of the sizes of each row's cells, zeros aside. 1 if there is none."""
    sizes = np.abs(peaks(grid))
    sizes = np.sort(np.where(sizes > 0, sizes, np.inf), axis=1)
    count, rows = np.isfinite(sizes).sum(axis=1), np.arange(len(sizes))
    return np.where(count, sizes[rows, (count - 1) // 2] / 2 + sizes[rows, count // 2] / 2, 1)


def heat_map(
    values: np.ndarray,
    bad: np.ndarray,
    usual: np.ndarray,
    onsets: Sequence[tuple[int, int]],
    most_bands: int,
    relative: bool,
) -> Json:
    """Rows that share a band are shown, in each column, by the one that most needs to be seen.

    That is a NaN, else one of the `onsets`, else a high value, else one near zero.
    """
    rows, columns = values.shape
    with np.errstate(divide="ignore", over="ignore"):
        ratios = np.abs(values) / usual[:, None]
        powers = np.log10(ratios).clip(-99, 99)
        heed = powers.copy() if relative else np.log10(np.abs(values)).clip(-99, 99)
    heed = np.where(powers <= _LOW, _TIER - powers, heed)
    heed = np.where(powers >= (_HIGH if relative else _HIGH_ABSOLUTE), 2 * _TIER + powers, heed)
    for cell in onsets:
        heed[cell] = 3 * _TIER
    heed = np.where(bad, np.inf, np.nan_to_num(heed, nan=-np.inf))
    each = -(-rows // most_bands)
    bands = -(-rows // each)
    padded = np.pad(heed, ((0, bands * each - rows), (0, 0)), constant_values=-np.inf)
    chosen = padded.reshape(bands, each, columns).argmax(axis=1) + each * np.arange(bands)[:, None]
    shown = chosen, np.arange(columns)
    sizes = np.abs(values[shown])
    sizes = sizes[sizes > 0]
    return {
        "each": each,
        "scale": [float(np.quantile(sizes, 0.01)), float(sizes.max())] if len(sizes) else [1, 1],
        "rows": chosen.astype("<i4").tobytes(),
        "values": _packed(values[shown]),
        "ratios": _packed(ratios[shown]),
        "heed": _packed(heed[shown]),
    }


def lines(values: np.ndarray, bad: np.ndarray, foremost: Sequence[int], most: int) -> Json:
    """The `foremost` rows and an even choice of the others, in a band that holds all rows."""
    first = list(dict.fromkeys(foremost))[:most]
    others = np.setdiff1d(np.arange(len(values)), first)
    count = min(len(others), most - len(first))
    chosen = sorted(first + others[np.linspace(0, len(others) - 1, count).astype(int)].tolist())
    order = np.append(first, others).astype(np.intp)
    columns = np.flatnonzero(bad.any(axis=0))
    return {
        "rows": chosen,
        "values": _packed(values[chosen]),
        "low": _packed(np.fmin.reduce(values)),
        "high": _packed(np.fmax.reduce(values)),
        "nonfinite": [
            {"column": i, "row": int(order[bad[order, i].argmax()]), "count": int(bad[:, i].sum())}
            for i in columns.tolist()
        ],
    }


def row_labels(
    names: Sequence[str], pattern: str, foremost: Sequence[int], most: int, width: int
) -> list[tuple[int, str]]:
    """For at most `most` rows, far enough apart to be read: the `foremost`, and then others."""
    apart, rows = math.ceil(len(names) / most), list[int]()
    for row in (*foremost, *range(apart // 2, len(names), apart)):
        if all(abs(row - other) >= apart for other in rows):
            rows.append(row)
    # A label must also differ from its neighbours', or it would not say which of them it means.
    near = (range(max(row - _NEIGHBOURS, 0), min(row + _NEIGHBOURS, len(names))) for row in rows)
    known = sorted(set().union(*near))
    texts = dict(zip(known, shorten([place(names[i], pattern) for i in known], width), strict=True))
    return [(row, texts[row]) for row in rows]


def _packed(values: np.ndarray) -> bytes:
    return values.astype("<f4").tobytes()
