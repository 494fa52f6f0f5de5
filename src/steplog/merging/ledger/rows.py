"""Putting computed values together as rows."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from steplog._base.escaping import encodable
from steplog.merging.kernels.cells import Floats
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.protocol.outputs import Binned, Merged
from steplog.values.text import MAX_TEXT

_MAX_NAME = 1024


class Extra(NamedTuple):
    """What a meter object computed for a window."""

    window: int
    meter: int
    value: Any


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1024)


def _storable(extras: list[Extra], catalog: Catalog) -> Iterator[Extra]:
    """Yield the values that can be points of a series; a dict gives one per number in it."""
    taken: set[tuple[int, int]] = set()
    for extra in extras:
        value, name = extra.value, catalog.names[extra.meter]
        if _is_number(value) or isinstance(value, Binned):
            yield extra._replace(value=int(value)) if isinstance(value, bool) else extra
        elif isinstance(value, str) and len(value) <= MAX_TEXT:
            yield extra._replace(value=encodable(value))
        elif isinstance(value, dict):
            yield from _items(extra, catalog, taken)
        else:
            catalog.warn(
                f"no series {name}",
                f'"{name}" is returned by compute() but not stored: its meter computes '
                f"{_described(value)}, and a series holds numbers, dicts of numbers, or text of up "
                f"to {MAX_TEXT:,} characters.",
            )


def _items(extra: Extra, catalog: Catalog, taken: set[tuple[int, int]]) -> Iterator[Extra]:
    """Yield the points of a dict. `taken` holds the window and the series of each so far."""
    name = catalog.names[extra.meter]
    for key, number in extra.value.items():
        try:
            part = encodable(str(key))
        except ValueError:  # an integer of thousands of digits
            part = None
        if part is None or len(name) + 1 + len(part) > _MAX_NAME:
            problem = f"a name may have {_MAX_NAME:,} characters. Use a shorter key"
        elif not _is_number(number):
            problem = f"it is {_described(number)}, and only a dict's numbers become series"
        elif (index := catalog.part(extra.meter, part)) is None:
            continue
        elif (extra.window, index) in taken:
            problem = "another item has its name"
        else:
            taken.add((extra.window, index))
            yield Extra(extra.window, index, float(number))
            continue
        catalog.warn(
            f"no item {name} {problem}",
            f'The item "{part or "...":.60}" of "{name}" is returned by compute() but not stored: '
            f"{problem}.",
        )


def _described(value: Any) -> str:
    if isinstance(value, int):
        return "an integer too large for a float64"
    if isinstance(value, str) and len(value) > MAX_TEXT:
        return "too long a text"
    return "None or a masked value" if value is None else f"a {type(value).__name__}"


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
