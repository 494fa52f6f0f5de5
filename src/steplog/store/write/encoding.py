"""Rows and messages to lines of JSON.

The usual batch, of finite numbers only, goes to msgspec as it is: no Python code runs per point.
NumPy finds the rows that need more.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice, repeat
from typing import Any

import msgspec
import numpy as np

from steplog._base.escaping import spell
from steplog.store.format.rows import Rows
from steplog.store.format.schema import RowRecord, StoredObject, StoredValue
from steplog.store.write.columns import Columns, Packer
from steplog.values import Record, Value, ValueType, type_of

#: Gives the record of a value that is no number, or None if there is no room for it.
Keep = Callable[[ValueType[Any, Any], Value], Record | None]

encode_lines = msgspec.json.Encoder(enc_hook=float).encode_lines  # The hook is for NumPy.


def encode_rows(rows: Rows, world_size: int, keep: Keep, packer: Packer) -> tuple[bytes, Columns]:
    """The lines, and the same points as columns for sealing."""
    values: list[Any] = rows.values
    objects: list[tuple[int, str, StoredObject]] = []
    unusual = _unusual_rows(rows)
    if unusual:
        values = list(values)
        for i in sorted(unusual):
            values[i] = _stored_values(values[i], keep)
            objects += [(i, k, v) for k, v in values[i].items() if isinstance(v, Record)]
    telling = _telling(rows, world_size)
    records = map(
        RowRecord,
        rows.steps.tolist(),
        rows.times.tolist(),
        values,
        _extremes(rows, telling) if telling.any() else repeat(None),
        repeat(rows.source),
        repeat(bool(rows.closing)),
        repeat(bool(rows.provisional)),
        repeat(tuple(map(int, rows.missing))),
    )
    return encode_lines(list(records)), packer.pack(rows, telling, objects)


def _unusual_rows(rows: Rows) -> set[int]:
    """The rows that hold anything but finite numbers."""
    found: set[int] = set()
    finite = np.isfinite(rows.numbers)
    if not finite.all():
        owners = np.searchsorted(rows.offsets, np.flatnonzero(~finite), side="right") - 1
        found.update(owners.tolist())
    if sum(map(len, rows.values)) != len(rows.numbers):
        sizes = np.fromiter(map(len, rows.values), np.int64)
        found.update(np.flatnonzero(sizes != np.diff(rows.offsets)).tolist())
    return found


def _stored_values(values: dict[str, Value], keep: Keep) -> dict[str, StoredValue]:
    stored: dict[str, StoredValue] = {}
    for name, value in values.items():
        if (kind := type_of(value)) is None:
            stored[name] = value if isinstance(value, int) else spell(float(value))
        elif (record := keep(kind, value)) is not None:
            stored[name] = record
    return stored


def _telling(rows: Rows, world_size: int) -> np.ndarray:
    """The points whose extremes say something."""
    telling = rows.high_rank >= 0
    if world_size == 1:
        telling &= rows.low != rows.high
        if telling.any():
            telling &= ~(np.isnan(rows.low) & np.isnan(rows.high))
    return telling


def _extremes(rows: Rows, telling: np.ndarray) -> list[dict[str, Any] | None]:
    points = np.flatnonzero(telling)
    names = map(rows.names.__getitem__, rows.ids[points].tolist())
    low, high = _spelled(rows.low[points]), _spelled(rows.high[points])
    items = zip(names, zip(low, high, rows.high_rank[points].tolist(), strict=True), strict=True)
    sizes = np.diff(np.searchsorted(points, rows.offsets)).tolist()
    return [dict(islice(items, size)) if size else None for size in sizes]


def _spelled(numbers: np.ndarray) -> list[Any]:
    spelled: list[Any] = numbers.tolist()
    for i in np.flatnonzero(~np.isfinite(numbers)).tolist():
        spelled[i] = spell(spelled[i])
    return spelled
