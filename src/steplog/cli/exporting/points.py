"""`steplog export`. A cell with no point is null, which is not NaN; numbers lose no digit."""

from __future__ import annotations

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np

from steplog._base.escaping import printable
from steplog._base.settings import DEFAULT, Settings
from steplog.analysis.filter import choose
from steplog.analysis.survey import survey
from steplog.analysis.tables import Defuse, RunColumns
from steplog.cli.arguments import find_runs, no_runs, none_passes, run_or_runs
from steplog.cli.errors import say
from steplog.cli.exporting.table_rows import only_tables, table_rows
from steplog.cli.output import STDOUT, check_output, opened
from steplog.store.format.arrow import from_numbers, from_texts, pa
from steplog.store.format.schema import spelled
from steplog.store.read.snapshot import Snapshot
from steplog.values import Table

_SUFFIXES = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class _Exported(NamedTuple):
    name: str
    steps: np.ndarray
    times: np.ndarray
    values: np.ndarray  # all float64, or all str

    def emptied(self) -> _Exported:
        return _Exported(self.name, self.steps[:0], self.times[:0], self.values[:0])


def export_runs(
    paths: list[str],
    output: str,
    format: str | None,
    wide: bool,
    patterns: list[str],
    force: bool,
    settings: Settings = DEFAULT,
    where: str = "",
) -> None:
    if format is None:
        format = "csv" if output == STDOUT else _SUFFIXES.get(os.path.splitext(output)[1].lower())
    if format is None:
        raise ValueError(f"The name {output} tells no format. Pass --format csv, jsonl or parquet.")
    terminal = output == STDOUT and sys.stdout.isatty()
    if terminal and format == "parquet":
        raise ValueError("Parquet is not for a terminal. Pass --output FILE.")
    runs = find_runs(paths) if paths[1:] or where else run_or_runs(paths[0])
    if not runs:
        raise ValueError(no_runs(paths))
    check_output(output, runs, force)

    def guard(text: str) -> str:
        if format != "csv":
            return text
        text = f"'{text}" if _FORMULA.match(text) else text
        return printable(text) if terminal else text

    if len(runs) == len(paths) == 1 and not where:
        beside, listed = None, [(runs[0], runs[0].names())]
    elif chosen := survey(runs, where=where):
        beside, listed = RunColumns(chosen, guard), [(one.run, one.names) for one in chosen]
    else:
        raise ValueError(none_passes(runs, where) if where else no_runs(paths))
    names = choose(list(dict.fromkeys(name for _, own in listed for name in own)), patterns)
    if logged := only_tables(listed, names):
        rename = partial(_headers, taken=["name", *(beside.names if beside else ())])
        tables = table_rows(logged, beside, guard, rename, is_flat=format != "parquet")
    else:
        tables = _tables(_read(listed, names), wide, beside, guard, settings.export_cells)
    with opened(output, force) as file:
        rows = _write(file, format, tables)
    if output != STDOUT:
        say(f"wrote {rows:,} row{'s' * (rows != 1)} to {output}")


def _read(runs: list[tuple[Snapshot, list[str]]], names: list[str]) -> list[list[_Exported]]:
    """Each run's columns, for those of `names` that it has."""
    left_out: dict[str, bool] = {}
    read = [_columns(run, [*filter({*own}.__contains__, names)], left_out) for run, own in runs]
    if left_out:
        more = f" and {len(left_out) - 5:,} more" if len(left_out) > 5 else ""
        some = ", ".join([*left_out][:5]) + more
        cure = ". To export a table's rows, choose only tables with -m" * any(left_out.values())
        say(f"values that are neither numbers nor text are left out: {some}{cure}")
    return read


def _columns(run: Snapshot, names: list[str], left_out: dict[str, bool]) -> list[_Exported]:
    """A series that holds both numbers and text gives two columns."""
    columns = []
    for name, points in run.read(lambda _: list(run.everything(names))):
        if not points.is_other().any():
            columns.append(_Exported(name, points.steps, points.times, points.numbers))
            continue
        series = points.as_series(name)
        kept = 0
        for kind, dtype in ((float, float), (str, object)):
            if at := [i for i, value in enumerate(series.values) if isinstance(value, kind)]:
                values = series.values[at].astype(dtype)
                columns.append(_Exported(name, series.steps[at], series.times[at], values))
                kept += len(at)
        if kept < len(series):
            left_out[name] = isinstance(series.values[-1], Table)
    return columns


def _tables(
    runs: list[list[_Exported]], wide: bool, beside: RunColumns | None, guard: Defuse, cells: int
) -> Iterator[Any]:
    """Batches of one schema, run by run."""
    extra = beside.names if beside else []
    kinds = {(c.name, c.values.dtype): c for columns in runs for c in columns}
    headers = _headers([guard(name) for name, _ in kinds], extra) if wide else []
    has_text = any(dtype.hasobject for _, dtype in kinds)
    for i, columns in enumerate(runs):
        if wide:
            own = {(c.name, c.values.dtype): c for c in columns}
            filled = [own.get(kind) or other.emptied() for kind, other in kinds.items()]
            batches = _wide(filled, headers, guard, cells // (len(headers) + len(extra)))
        else:
            batches = _long(columns, has_text, guard, cells // (4 + len(extra)))
        yield from (beside.around(batch, i) if beside else batch for batch in batches)


def _long(columns: list[_Exported], has_text: bool, guard: Defuse, rows: int) -> Iterator[Any]:
    """At least one table, so that there is always a header."""
    steps = np.concatenate([np.empty(0, np.int64), *(c.steps for c in columns)])
    times = np.concatenate([[], *(c.times for c in columns)])
    is_text = np.array([c.values.dtype == object for c in columns], bool)
    parts = (np.zeros(len(c.steps)) if c.values.dtype == object else c.values for c in columns)
    numbers = np.concatenate([[], *parts])
    ids = np.repeat(np.arange(len(columns), dtype=np.int32), [len(c.steps) for c in columns])
    names = from_texts([guard(c.name).encode() for c in columns])
    texts = [guard(text).encode() for c in columns if c.values.dtype == object for text in c.values]
    words = from_texts(texts, is_text[ids]) if has_text else None
    order = np.argsort(steps, kind="stable")
    for at in np.array_split(order, 1 + len(order) // max(rows, 1)):
        batch = {
            "step": from_numbers(steps[at]),
            "time": from_numbers(times[at]),
            "name": names.take(from_numbers(ids[at])),
            "value": from_numbers(numbers[at], ~is_text[ids[at]]),
        }
        yield pa.table(batch if words is None else batch | {"text": words.take(from_numbers(at))})


def _wide(columns: list[_Exported], headers: list[str], guard: Defuse, rows: int) -> Iterator[Any]:
    every = np.unique(np.concatenate([np.empty(0, np.int64), *(c.steps for c in columns)]))
    size = max(rows, 1024)
    for start in range(0, max(len(every), 1), size):
        steps = every[start : start + size]
        times, cells = np.full(len(steps), -np.inf), []
        for column in columns:
            span = slice(0)
            if len(steps):
                first = np.searchsorted(column.steps, steps[0])
                span = slice(first, np.searchsorted(column.steps, steps[-1], "right"))
            at, valid = np.searchsorted(steps, column.steps[span]), np.zeros(len(steps), bool)
            valid[at], times[at] = True, np.maximum(times[at], column.times[span])
            if column.values.dtype == object:
                cells.append(from_texts([guard(t).encode() for t in column.values[span]], valid))
            else:
                numbers = np.zeros(len(steps))
                numbers[at] = column.values[span]
                cells.append(from_numbers(numbers, valid))
        yield pa.table([from_numbers(steps), from_numbers(times), *cells], names=headers)


def _headers(names: list[str], taken: list[str]) -> list[str]:
    """All different: a series called "step" becomes "step_1", unless another has that name."""
    headers, reserved = dict.fromkeys(["step", "time"]), set(names)
    for name in names:
        header, number = name, 0
        while header in headers or header in taken or (number and header in reserved):
            header = f"{name}_{(number := number + 1)}"
        if number:
            say(f"the column name {name!r} is taken, so those values are in {header!r}")
        headers[header] = None
    return list(headers)


def _write(file: BinaryIO, format: str, tables: Iterator[Any]) -> int:
    rows = 0
    if format == "parquet":
        import pyarrow.parquet

        first = next(tables)
        with pyarrow.parquet.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
                rows += len(table)
        return rows + len(first)
    import pyarrow.csv

    for i, table in enumerate(tables):
        if format == "csv":
            pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=not i))
        else:
            file.write(_json_lines(table))
        rows += len(table)
    return rows


def _json_lines(table: Any) -> bytes:
    """Strict and ASCII, without null cells, and with non-finite numbers spelled as in the store."""
    columns = []
    for column in table.columns:
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        cells = column.to_pylist()
        is_odd = pa.types.is_floating(column.type) and not math.isfinite(sum(filter(None, cells)))
        columns.append(spelled(cells) if is_odd else cells)
    rows: Iterator[dict[str, Any]]
    rows = map(dict, map(zip, repeat(table.column_names), zip(*columns, strict=True)))
    if any(column.null_count for column in table.columns):
        rows = ({key: cell for key, cell in row.items() if cell is not None} for row in rows)
    data = msgspec.json.Encoder().encode_lines(rows)
    if data.isascii() and b"\x7f" not in data:
        return data
    return re.sub("[^\0-~]+", lambda found: json.dumps(found[0])[1:-1], data.decode()).encode()
