"""For `steplog export`: the rows of logged tables, one step's after another's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from steplog.analysis.tables import Defuse, RunColumns
from steplog.store.format.arrow import pa
from steplog.store.read.snapshot import Snapshot
from steplog.values import Table, cells


class LoggedTable(NamedTuple):
    run: int
    step: int
    time: float
    name: str
    table: Table


def only_tables(runs: Sequence[tuple[Snapshot, list[str]]], names: list[str]) -> list[LoggedTable]:
    """The values of `names` by run and step, or none unless all of them are tables."""
    found, chosen = [], set(names)
    for i, (run, own) in enumerate(runs):
        for name in filter(chosen.__contains__, own):
            points = run.read(lambda again: again.points(name))  # noqa: B023 (it is called at once)
            if not all(isinstance(value, Table) for value in points.others):
                return []
            each = zip(points.steps.tolist(), points.times.tolist(), points.others, strict=True)
            found += [LoggedTable(i, step, time, name, table) for step, time, table in each]
    return sorted(found, key=lambda logged: logged[:2])


def table_rows(
    tables: list[LoggedTable],
    beside: RunColumns | None,
    guard: Defuse,
    rename: Callable[[list[str]], list[str]],
    is_flat: bool,
) -> Iterator[Any]:
    """Batches of one schema. Each table is read twice, so that only one is in memory at a time.

    `rename` gives the headers of `step`, `time` and the tables' columns. If `is_flat`, a cell is a
    number, a bool or a text.
    """
    seen: dict[str, set[Any]] = {}
    for logged in tables:
        for field in logged.table.to_arrow().schema:
            seen.setdefault(field.name, set()).add(field.type)
    types = {name: _common(each - {pa.null()}, is_flat) for name, each in seen.items()}
    step, time, *headers = rename(list(map(guard, types)))
    for logged in tables:
        table = logged.table.to_arrow()
        batch = {
            step: np.full(len(table), logged.step, np.int64),
            time: np.full(len(table), logged.time),
            "name": pa.repeat(guard(logged.name), len(table)),
        }
        for header, (name, type) in zip(headers, types.items(), strict=True):
            column = table[name] if name in table.column_names else pa.nulls(len(table))
            batch[header] = _converted(column, type, guard)
        yield beside.around(pa.table(batch), logged.run) if beside else pa.table(batch)


def _common(types: set[Any], is_flat: bool) -> Any:
    """What holds a column that has had these types."""
    if len(types) == 1 and (not is_flat or types == {pa.bool_()} or all(map(_is_number, types))):
        [only] = types
        return pa.large_string() if only == pa.string() else only
    if types and all(map(_is_number, types)):
        return pa.int64() if all(map(pa.types.is_signed_integer, types)) else pa.float64()
    return pa.large_string()


def _is_number(type: Any) -> bool:
    return bool(pa.types.is_integer(type) or pa.types.is_floating(type))


def _converted(column: Any, type: Any, guard: Defuse) -> Any:
    if column.null_count == len(column):
        return pa.nulls(len(column), type)
    if type != pa.large_string():
        return column.cast(type, safe=False)
    pairs = zip(cells.as_texts(column), column.is_valid().to_pylist(), strict=True)
    return pa.array([guard(text) if is_there else None for text, is_there in pairs], type)
