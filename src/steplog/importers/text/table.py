"""Rows of named cells to points: which cell is the step, which the time, and what the rest mean."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog._base.python310 import from_iso_format
from steplog.importers.points import POINT, SourcePoints
from steplog.importers.source import SourceError, shown
from steplog.store.format.schema import StoredObject
from steplog.values.text import TextRecord

# In order of preference, as `plain` spells them.
STEP_NAMES = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "step", "steps", "currentsteps"),
    *("trainstep", "trainingstep", "numupdates", "iteration", "iter", "epoch"),
)
_TIME_NAMES = ("walltime", "timestamp", "time", "datetime")
_LABEL_NAMES = ("name", "tag", "metric", "key")
_SPLIT_NAMES = ("split", "phase", "mode", "stage")


@dataclass(slots=True)
class Cells:
    """The cells that are not empty: numbers or text, and the row of each."""

    rows: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)


@dataclass
class Sheet:
    path: Path
    lines: list[int] = field(default_factory=list)  # Of each row.
    columns: dict[str, Cells] = field(default_factory=dict)


def plain(name: str) -> str:
    """A name without case, spaces or punctuation, so that `Global Step` is `global_step`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def step_names(names: Iterable[str], wanted: str | None = None) -> list[str]:
    """Those of `names` that may be the step, the likeliest first."""
    choices = STEP_NAMES if wanted is None else (plain(wanted),)
    found = [name for name in names if plain(name) in choices]
    return sorted(found, key=lambda n: (n != wanted, choices.index(plain(n)), n.startswith("_")))


def no_step(path: Path, line: int, names: Iterable[str], wanted: str | None) -> SourceError:
    listed = ", ".join(map(shown, list(names)[:12])) or "nothing"
    sought = "step, global_step, iteration or epoch" if wanted is None else shown(wanted)
    problem = f"nothing is called {sought}; found {listed}. Name the step with --step."
    return SourceError.at(path, line, problem)


def add_table(table: Sheet, points: SourcePoints, wanted: str | None) -> None:
    if not table.lines:
        return
    steps, stepped = _take_steps(table, points, wanted)
    times = _take_times(table, points)
    parts, size = [], 0
    objects: dict[int, TextRecord] = {}
    owners: list[np.ndarray] = []
    for name, column in _series(table, points):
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
            i = next(i for i, value in enumerate(values) if isinstance(value, str))
            problem = f"{shown(name)} holds numbers, but here {shown(values[i])}."
            raise SourceError.at(
                table.path, table.lines[rows[i]], f"{problem} Make it a number, or leave it empty."
            )
        else:
            part["value"] = values
        parts.append(part)
        owners.append(rows)
        size += len(rows)
    if parts:
        rows = np.concatenate(owners)
        order = np.argsort(rows, kind="stable")
        places = np.empty_like(order)
        places[order] = np.arange(size)
        moved: dict[int, StoredObject] = {int(places[i]): text for i, text in objects.items()}
        points.extend(np.concatenate(parts)[order], moved)
        points.lines.frombytes(np.array(table.lines, np.int64)[rows[order]].tobytes())


def _take_steps(
    table: Sheet, points: SourcePoints, wanted: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's step, and whether it has one."""
    names = step_names(table.columns, wanted)
    if not names:
        raise no_step(table.path, table.lines[0], table.columns, wanted)
    name, column = names[0], table.columns.pop(names[0])
    rivals = [other for other in names[1:] if plain(other) != "epoch"]
    if wanted is None and (rivals or plain(name) == "epoch"):
        points.notes.append(f"The step is {shown(name)}. To use another, pass --step.")
    for other in rivals:  # One key spelled in two ways, such as "Step" on some lines.
        twin = table.columns[other]
        if plain(other) == plain(name) and set(twin.rows).isdisjoint(column.rows):
            column = Cells(column.rows + twin.rows, column.values + twin.values)
            del table.columns[other]
    for row, value in zip(column.rows, column.values, strict=True):
        if isinstance(value, str | bool) or not -(2**63) <= value < 2**63 or value % 1:
            raise SourceError.at(
                table.path,
                table.lines[row],
                f"{shown(name)} is {shown(value)}, and a step must be a whole number of 64 bits. "
                "Correct or remove the line, or name another step with --step.",
            )
    steps, stepped = np.zeros(len(table.lines), np.int64), np.zeros(len(table.lines), bool)
    steps[column.rows], stepped[column.rows] = list(map(int, column.values)), True
    if len(lacking := np.flatnonzero(~stepped)):
        points.skip(f"A row with no {shown(name)}", f"line {table.lines[lacking[0]]}", len(lacking))
    return steps, stepped


def _take_times(table: Sheet, points: SourcePoints) -> np.ndarray:
    """Each row's time. A row without one takes that of the row before."""
    for name in [n for choice in _TIME_NAMES for n in table.columns if plain(n) == choice]:
        column = table.columns[name]
        if (found := _unix_seconds(name, column.values, points)) is not None:
            del table.columns[name]
            before = np.searchsorted(column.rows, np.arange(len(table.lines)), side="right") - 1
            return found.take(before, mode="clip")
        if column.values and isinstance(column.values[0], str):
            points.notes.append(f"{shown(name)} is not all ISO 8601 times, so it is kept as text.")
    return np.full(len(table.lines), table.path.stat().st_mtime)


def _unix_seconds(name: str, values: list[Any], points: SourcePoints) -> np.ndarray | None:
    """None if these are no dates: a column called `time` often holds durations."""
    if not values:
        return None
    try:
        if isinstance(values[0], str):
            dates = list(map(from_iso_format, values))
            seconds = np.array([date.timestamp() for date in dates])
            if any(date.tzinfo is None for date in dates):
                points.notes.append(f"{shown(name)} has no time zone: read as local time.")
            return seconds
        numbers = np.array(values, np.float64)
    except (ValueError, TypeError, OverflowError, OSError):
        return None
    for unit in (1, 1e3, 1e6, 1e9):
        if ((numbers >= 1e9 * unit) & (numbers < 5e9 * unit)).all():
            return numbers / unit
    return None


def _series(table: Sheet, points: SourcePoints) -> list[tuple[str, Cells]]:
    """The columns, split up where a cell of the row says which series it belongs to."""
    columns = dict(table.columns)
    texts = {
        plain(name): name
        for name, column in columns.items()
        if plain(name) in _LABEL_NAMES + _SPLIT_NAMES and set(map(type, column.values)) == {str}
    }
    label = next((texts[name] for name in _LABEL_NAMES if name in texts), None)
    value = next((name for name in columns if plain(name) == "value"), None)
    if label and value:
        labels, cells = columns.pop(label), columns.pop(value)
        _regroup(cells, dict(zip(labels.rows, labels.values, strict=True)), value, columns)
    split = next((texts[name] for name in _SPLIT_NAMES if name in texts), None)
    if split in columns and len(set(columns[split].values)) > 1:
        points.notes.append(f"Names start with the row's {shown(split)}, as in train/loss.")
        splits, whole, columns = columns.pop(split), columns, {}
        prefixes = dict(zip(splits.rows, splits.values, strict=True))
        for name, column in whole.items():
            names = {row: f"{prefixes[row]}/{name}" for row in column.rows if row in prefixes}
            _regroup(column, {} if plain(name) == "epoch" else names, name, columns)
    return list(columns.items())


def _regroup(column: Cells, names: dict[int, str], default: str, into: dict[str, Cells]) -> None:
    for row, value in zip(column.rows, column.values, strict=True):
        name = names.get(row, default)
        target = into.get(name) or into.setdefault(name, Cells())
        target.rows.append(row)
        target.values.append(value)
