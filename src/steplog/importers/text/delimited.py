"""CSV and its kin. The header is the first row with a step column, and tells the delimiter."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, SourceError, shown
from steplog.importers.text.numbers import read_cell, read_numbers
from steplog.importers.text.table import Cells, Sheet, add_table, no_step, step_names
from steplog.importers.text.textfiles import read_text

MAX_TITLE_LINES = 50
_DELIMITERS = ",;\t|"
_BATCH_CELLS = 100_000


def is_log(start: str) -> bool:
    return _find_header(start, None) is not None


def read_csv(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    path, step = source.path, options.step
    text = read_text(path, points)
    if not text.strip():
        return
    if (found := _find_header(text, step)) is None:
        first = text.lstrip().partition("\n")[0]
        line = text[: text.index(first)].count("\n") + 1
        raise no_step(path, line, re.split(f"[{_DELIMITERS}]", first, maxsplit=12), step)
    above, delimiter = found
    stream = io.StringIO(text)
    titles = list(islice(stream, above))
    for number, title in enumerate(titles, 1):
        if title.strip(_DELIMITERS + ' "\n') and not title.lower().startswith("sep="):
            points.skip("Text above the header", f"line {number}")
    rows = _rows(path, stream, delimiter, above)
    line, header = next(rows)
    names = _names(path, line, header)
    at = header.index(step_names(header, step)[0])
    last = None if text.endswith("\n") else text.count("\n") + 1
    table, size = Sheet(path), path.stat().st_size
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
                points.skip("An unfinished last line", f"line {line}")
                continue
            cells = (cells + [""] * len(header))[: len(header)]
        if not cells[at].isdigit():
            if cells == header or not any(cells):
                continue
            if _is_remark(cells):
                points.skip("A remark between the rows", f"line {line}")
                continue
        table.lines.append(line)
        batch.append(cells)
        if len(batch) * len(header) >= _BATCH_CELLS:
            _transpose(batch, columns, len(table.lines))
            options.progress(size * stream.tell() // len(text), size)
    _transpose(batch, columns, len(table.lines))
    for number, (name, column) in enumerate(zip(names, columns, strict=True), 1):
        if name:
            table.columns[name] = column
        elif column.rows:
            points.skip("A column with no name", f"column {number}")
    read_numbers(table, delimiter, options.decimal)
    add_table(table, points, step)
    options.progress(size, size)


def _find_header(text: str, step: str | None) -> tuple[int, str] | None:
    """How many lines are above it, and the delimiter."""
    for above, line in enumerate(text[: 2**22].split("\n")[: MAX_TITLE_LINES + 1]):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            with suppress(csv.Error):
                reader = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
                cells = [cell for cell in map(str.strip, next(reader, [])) if cell]
                # A title such as "Steps,1000" is no header.
                if step_names(cells, step) and any(map(_is_text, set(cells) - {cells[0]})):
                    return above, delimiter
    return None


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


def _transpose(batch: list[list[str]], columns: list[Cells], total: int) -> None:
    rows = list(range(total - len(batch), total))
    for column, cells in zip(columns, zip(*batch, strict=True), strict=False):
        column.rows += compress(rows, cells)
        column.values += filter(None, cells)
    batch.clear()
