"""Rows of named cells to points: which cell is the step, which the time, and what the rest mean."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import compress, pairwise
from typing import Any
from unicodedata import normalize

import numpy as np

from steplog._base.escaping import encodable
from steplog.importers.points import POINT, SourcePoints
from steplog.importers.source import SourceError, shown
from steplog.importers.text.sheet import EPOCH_NAMES, LABEL_NAMES, SPLIT_NAMES, Cells, Sheet, plain
from steplog.importers.text.steps import take_steps
from steplog.importers.text.times import take_times
from steplog.store.format.schema import StoredObject
from steplog.values.text import TextRecord

_HELD_OUT = re.compile(r"(?<![a-z])(e?val|test|dev)", re.IGNORECASE)


def add_table(table: Sheet, points: SourcePoints, wanted: str | None) -> None:
    for line in table.titles:
        points.skip("Text above the header", f"line {line}")
    for cause, count in table.skips.counts.items():
        points.skip(cause, table.skips.firsts[cause], count, damaged=cause in table.skips.damaged)
    points.notes += table.notes
    points.config |= table.config
    if not table.lines:
        return
    steps, stepped = take_steps(table, points, wanted or table.step)
    times = take_times(table, points.notes)
    bounds: list[np.ndarray] = []
    parts, size = [], 0
    objects: dict[int, TextRecord] = {}
    owners: list[np.ndarray] = []
    for name, column in _series(table, points, steps, stepped):
        rows = np.array(column.rows, np.int64)
        kept, values = stepped[rows], column.values
        if not kept.all():
            rows, values = rows[kept], [values[i] for i in np.flatnonzero(kept).tolist()]
        if not values:
            continue
        part = np.empty(len(rows), POINT)
        part["step"], part["time"], part["id"] = steps[rows], times[rows], points.id(name)
        if (kinds := set(map(type, values))) == {str}:
            objects.update((size + i, TextRecord(encodable(v))) for i, v in enumerate(values))
            part["value"] = np.nan
        elif str in kinds:
            _refuse_text(table, name, rows, values)
        else:
            part["value"] = values
        if table.bounds:
            bounds.append(_bounds(table, name, rows, part["value"]))
        parts.append(part)
        owners.append(rows)
        size += len(rows)
    if parts:
        rows = np.concatenate(owners)
        order = np.argsort(rows, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(size)
        moved: dict[int, StoredObject] = {int(places[i]): text for i, text in objects.items()}
        extremes = np.concatenate(bounds)[order] if bounds else None
        points.extend(np.concatenate(parts)[order], moved, extremes)
        points.lines.frombytes(np.array(table.lines, np.int64)[rows[order]].tobytes())


def _bounds(table: Sheet, name: str, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The low and the high of each point, or NaNs where they say no more than its value."""
    bounds = np.column_stack([values, values])
    for side, column in enumerate(table.bounds.get(name, ())):
        _refuse_text(table, name, column.rows, column.values)
        _, ours, theirs = np.intersect1d(rows, column.rows, return_indices=True)
        bounds[ours, side] = np.array(column.values, np.float64)[theirs]
    bounds[(bounds == values[:, None]).all(axis=1)] = np.nan
    return bounds


def _refuse_text(table: Sheet, name: str, rows: Iterable[int], values: list[Any]) -> None:
    for row, value in zip(rows, values, strict=True):
        if isinstance(value, str):
            problem = f"{shown(name)} holds numbers, but here {shown(value)}."
            cure = "Make it a number, or leave it empty."
            raise SourceError.at(table.path, table.lines[row], f"{problem} {cure}")


def _series(
    table: Sheet, points: SourcePoints, steps: np.ndarray, stepped: np.ndarray
) -> list[tuple[str, Cells]]:
    """The columns, split up where a cell of the row says which series it belongs to."""
    columns = dict(table.columns)
    texts = {
        plain(name): name
        for name, column in columns.items()
        if plain(name) in LABEL_NAMES + SPLIT_NAMES and set(map(type, column.values)) == {str}
    }
    label = next((texts[name] for name in LABEL_NAMES if name in texts), None)
    value = next((name for name in columns if plain(name) == "value"), None)
    if label and value:
        labels, cells = columns.pop(label), columns.pop(value)
        spelled = (normalize("NFC", label) for label in labels.values)
        _regroup(cells, dict(zip(labels.rows, spelled, strict=True)), value, columns)
    choices = (texts[name] for name in SPLIT_NAMES if name in texts)
    if split := next((n for n in choices if _tells_splits(columns[n], steps, stepped)), None):
        points.notes.append(f"Names start with the row's {shown(split)}, as in train/loss.")
        splits, whole, columns = columns.pop(split), columns, {}
        prefixes = dict(zip(splits.rows, splits.values, strict=True))
        for name, column in whole.items():
            names = {row: f"{prefixes[row]}/{name}" for row in column.rows if row in prefixes}
            _regroup(column, {} if plain(name) in EPOCH_NAMES else names, name, columns)
    return list(columns.items())


def _tells_splits(column: Cells, steps: np.ndarray, stepped: np.ndarray) -> bool:
    """Splits are logged over the same steps, or named as such. Phases follow one another."""
    by_value: dict[str, list[int]] = {}
    cells = zip(column.values, steps[column.rows].tolist(), strict=True)
    for value, step in compress(cells, stepped[column.rows]):
        by_value.setdefault(value, []).append(step)
    spans = sorted((min(own), max(own)) for own in by_value.values())
    overlap = any(first <= last for (_, last), (first, _) in pairwise(spans))
    return overlap or (len(spans) > 1 and any(map(_HELD_OUT.search, by_value)))


def _regroup(column: Cells, names: dict[int, str], default: str, into: dict[str, Cells]) -> None:
    for row, value in zip(column.rows, column.values, strict=True):
        name = names.get(row, default)
        target = into.get(name) or into.setdefault(name, Cells())
        target.rows.append(row)
        target.values.append(value)
