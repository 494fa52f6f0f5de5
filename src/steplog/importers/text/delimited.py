"""CSV and its kin. The header is the first row with a step column, and tells the delimiter."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import NamedTuple

from steplog.importers.source import SourceError, shown
from steplog.importers.text import runs
from steplog.importers.text.dialects import dialect_of, tell_namesakes
from steplog.importers.text.numbers import MISSING, read_cell
from steplog.importers.text.sheet import ROW, Cells, Sheet, may_be_data, no_step, step_names

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_BATCH_CELLS = 100_000


class _Header(NamedTuple):
    above: int  # How many lines.
    delimiter: str
    cells: list[str]
    step: int  # The column. Where the format works it out, the first.


def is_log(start: str, step: str | None = None) -> bool:
    """Prose may hold a line like a header, but has no number below its step."""
    if (header := _find_header(start, step)) is None or may_be_data(header.cells, step):
        return False
    if step and step != ROW and not step_names(header.cells, step):
        return False
    lines = list(islice(filter(None, start.split("\n")[header.above + 1 :]), MAX_TITLE_LINES))
    rows = (_cells(line, header.delimiter) for line in lines)
    steps = (cell for row in rows for cell in row[header.step : header.step + 1])
    return not lines or any(cell[:1].isdigit() or not _is_text(cell) for cell in steps)


def _header_names(start: str, step: str | None) -> list[str]:
    return header.cells if (header := _find_header(start, step)) else []


def _parse(path: Path, text: str, step: str | None, progress: Callable[[float], None]) -> Sheet:
    if not text.strip():
        return Sheet(path)
    if (found := _find_header(text, step)) is None:
        first = text.lstrip().partition("\n")[0]
        line = text[: text.index(first)].count("\n") + 1
        raise no_step(path, line, re.split(f"[{_DELIMITERS}]", first, maxsplit=12), step)
    above, delimiter, _, at = found
    table, stream = Sheet(path, delimiter=delimiter), io.StringIO(text)
    titles = list(islice(stream, above))
    for number, title in enumerate(titles, 1):
        if title.strip(_DELIMITERS + ' "\n') and not title.lower().startswith("sep="):
            table.titles[number] = title
    rows = _rows(path, stream, delimiter, above)
    line, header = next(rows)
    names = _names(path, line, tell_namesakes(header))
    last = None if text.endswith("\n") else text.count("\n") + 1
    columns = [Cells() for _ in header]
    batch: list[list[str]] = []
    for line, cells in rows:
        if len(cells) != len(header):
            if any(cells[len(header) :]):
                raise SourceError.at(
                    path,
                    line,
                    f"{len(cells)} cells, but the header has {len(header)}. Name every column, "
                    f"and put quotes around a cell that holds {delimiter!r}.",
                )
            if len(cells) < len(header) and line == last and not _is_remark(cells):
                table.skips.add("An unfinished last line", f"line {line}")
                continue
            cells = (cells + [""] * len(header))[: len(header)]
        if not cells[at].isdigit():
            if cells == header or MISSING.issuperset(map(str.lower, cells)):
                continue
            if _is_remark(cells):
                table.skips.add("A remark between the rows", f"line {line}")
                continue
        table.lines.append(line)
        batch.append(cells)
        if len(batch) * len(header) >= _BATCH_CELLS:
            _transpose(batch, columns, len(table.lines))
            progress(stream.tell() / len(text))
    _transpose(batch, columns, len(table.lines))
    _drop_totals(table, columns)
    for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if name:
            table.columns[name] = column
        elif column.rows:
            table.skips.add("A column with no name", f"column {number}")
    return table


def _find_header(text: str, step: str | None) -> _Header | None:
    lines = [*text[: 2**22].split("\n", MAX_TITLE_LINES + 2), ""][: MAX_TITLE_LINES + 2]
    for above, (line, below) in enumerate(pairwise(lines)):
        delimiters = sorted(filter(line.__contains__, _DELIMITERS), key=line.count, reverse=True)
        for delimiter in delimiters or ",":
            cells = _cells(line, delimiter)
            names = list(filter(None, cells))
            steps = step_names(names, step)
            # A title such as "Steps,1000" is no header.
            if (steps or dialect_of(names).has_step) and any(
                map(_is_text, set(names) - {names[0]})
            ):
                return _Header(above, delimiter, cells, cells.index((steps or names)[0]))
            if step == ROW and names and all(map(_is_text, names)):  # Numbers must follow it.
                for at, cell in enumerate(_cells(below, delimiter)):
                    if at < len(cells) and not _is_text(cell):
                        return _Header(above, delimiter, cells, at)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        return list(map(str.strip, next(reader, [])))
    return []


def _rows(
    path: Path, stream: io.StringIO, delimiter: str, above: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row and the line that it starts on."""
    ended: list[bool] = []

    def lines() -> Iterator[str]:
        yield from stream
        ended.append(True)

    # Not `strict`, which would also refuse a space after a closing quote.
    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
    line = above + 1
    try:
        for cells in reader:
            if ended:
                raise csv.Error("a quote is never closed")
            yield line, list(map(str.strip, cells))
            line = above + reader.line_num + 1
    except csv.Error as error:
        problem = f"this is not CSV ({error}). Close its quotes, or shorten the cell."
        raise SourceError.at(path, line, problem) from None


def _names(path: Path, line: int, header: list[str]) -> list[str]:
    for name, count in Counter(header).items():
        if name and count > 1:
            problem = f"{count} columns are called {shown(name)}. Give each its own name."
            raise SourceError.at(path, line, problem)
    # An apostrophe is what keeps a spreadsheet from taking a name for a formula.
    return [re.sub(r"^'(?=[-=+@])", "", name) for name in header]


def _is_text(cell: str) -> bool:
    return all(isinstance(read_cell(cell, mark), str) for mark in ".,")


def _is_remark(cells: list[str]) -> bool:
    return bool(cells) and (cells[0].startswith("#") or (not any(cells[1:]) and _is_text(cells[0])))


def _drop_totals(table: Sheet, columns: list[Cells]) -> None:
    """A spreadsheet's last row of sums would be taken for a step, or for a run."""
    last, first = len(table.lines) - 1, columns[0]
    word = first.values[-1] if first.rows[-1:] == [last] else ""
    if word.lower() in ("total", "sum", "mean", "average") and first.values.count(word) == 1:
        table.skips.add(f"A last row called {shown(word)}", f"line {table.lines.pop()}")
        for column in columns:
            if column.rows[-1:] == [last]:
                del column.rows[-1], column.values[-1]


def _transpose(batch: list[list[str]], columns: list[Cells], total: int) -> None:
    rows = list(range(total - len(batch), total))
    for column, cells in zip(columns, zip(*batch, strict=True), strict=False):
        column.rows += compress(rows, cells)
        column.values += filter(None, cells)
    batch.clear()


_SYNTAX = runs.Syntax(_parse, _header_names)
read_csv = partial(runs.read_run, _SYNTAX)
find_runs = partial(runs.find_runs, _SYNTAX)
