"""Putting computed values together as rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steplog.merging.catalog import Catalog
from steplog.merging.cells import Floats
from steplog.merging.outputs import Binned, Merged


class Extra(NamedTuple):
    """What a meter object computed for a window."""

    window: int
    meter: int
    value: Any


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)


def _storable(extras: list[Extra], catalog: Catalog) -> Iterator[Extra]:
    """Yield the values that can be points of a series; a dict of numbers gives one per item."""
    for extra in extras:
        value = extra.value
        if _is_number(value) or isinstance(value, str | Binned):
            yield extra._replace(value=int(value)) if isinstance(value, bool) else extra
        elif isinstance(value, dict) and all(map(_is_number, value.values())):
            for key, number in value.items():
                if (index := catalog.part(extra.meter, str(key))) is not None:
                    yield Extra(extra.window, index, float(number))
        else:
            name = catalog.names[extra.meter]
            catalog.warn(
                f"no series {name}",
                f'"{name}" is returned by compute() but not stored: its meter computes a '
                f"{type(value).__name__}, and a series holds numbers, dicts of numbers, or text.",
            )


def assemble(
    catalog: Catalog,
    ends: Floats,
    times: Floats,
    columns: tuple[NDArray[Any], ...],
    shown: list[Any],
    keep: NDArray[np.bool_],
    extras: list[Extra],
) -> Merged | None:
    """Return a row for each window that has a value.

    `columns` are each point's window, meter, number, low, high and high rank, in row order;
    `shown` are the same numbers as Python values.
    """
    if not keep.all():
        columns = tuple(column[keep] for column in columns)
        shown = [value for value, kept in zip(shown, keep, strict=True) if kept]
    numeric = None
    if extras := list(_storable(extras, catalog)):
        windows, indices, values = zip(*extras, strict=True)
        numbers = [float(value) if _is_number(value) else 0.0 for value in values]
        added: tuple[Any, ...] = (
            windows,
            indices,
            numbers,
            numbers,
            numbers,
            np.full(len(extras), -1, np.int32),
        )
        columns = tuple(np.concatenate(pair) for pair in zip(columns, added, strict=True))
        order = np.lexsort((catalog.tables.places[columns[1]], columns[0]))
        columns = tuple(column[order] for column in columns)
        numeric = np.append(np.ones(len(shown), np.bool_), list(map(_is_number, values)))[order]
        shown = list(map([*shown, *values].__getitem__, order.tolist()))
    if not shown:
        return None

    counts = np.bincount(columns[0], minlength=len(ends))
    filled = np.flatnonzero(counts)
    rows = _as_dicts(catalog.names, columns[1], counts[filled], shown)
    binned = []
    if numeric is not None:
        for at in np.flatnonzero(~numeric).tolist():
            if isinstance(shown[at], Binned):
                row = int(filled.searchsorted(columns[0][at]))
                binned.append((row, catalog.names[columns[1][at]]))
        columns = tuple(column[numeric] for column in columns)
        counts = np.bincount(columns[0], minlength=len(ends))
    _, indices_, numbers_, low, high, ranks = columns
    return Merged(
        steps=ends[filled].astype(np.int64),
        times=times[filled],
        values=rows,
        names=catalog.names,
        offsets=np.append(0, counts[filled].cumsum()),
        ids=indices_,
        numbers=numbers_,
        low=low,
        high=high,
        high_rank=ranks,
        binned=binned,
    )


def _as_dicts(
    names: list[str], indices: NDArray[Any], counts: NDArray[Any], shown: list[Any]
) -> list[dict[str, Any]]:
    width = int(counts[0])
    if (counts == width).all() and (indices.reshape(-1, width) == indices[:width]).all():
        # The usual case: every row has the same names. zip stops at their end, value by value.
        shared = [names[index] for index in indices[:width].tolist()]
        return list(map(dict, map(zip, repeat(shared, len(counts)), repeat(iter(shown)))))
    pairs = zip(map(names.__getitem__, indices.tolist()), shown, strict=True)
    return [dict(islice(pairs, count)) for count in counts.tolist()]
