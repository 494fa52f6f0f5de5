"""Rows as one CSV table, whose header grows as names appear.

Invariants:
- Every record has as many cells as the header. A wider table replaces the file atomically.
- Columns are only ever added at the right, so earlier records are padded and never parsed.
"""

from __future__ import annotations

import csv
import io
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from steplog._base.escaping import spell
from steplog._base.files import replacing
from steplog.loggers.files import FileLogger, Tail, column
from steplog.values import Histogram, Image, Value

#: What a spreadsheet would run. Text that looks guarded is guarded again, so names stay distinct.
_FORMULA = re.compile(r"'*([\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_FIRST = ["step", "time"]


class CSVLogger(FileLogger):
    """Appends a record for each row, under the columns `step`, `time` and the metrics' names.

    Args:
        path: The file. None means `metrics.csv` in the trainer's `model_dir`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__("path", path, "metrics.csv")
        self._rows: list[dict[str, Any]] = []

    def _keep(self, place: Path, row: dict[str, Value], step: int, wall_time: float) -> None:
        cells: dict[str, Any] = {"step": step, "time": wall_time}
        for name, value in row.items():
            if isinstance(value, Histogram | Image):
                self._say("object", f"leaves out histograms and pictures, such as {name!r}.")
            elif isinstance(value, str):
                cells[_guarded(column(name))] = _guarded(value)
            else:
                cells[_guarded(column(name))] = value if isinstance(value, int) else spell(value)
        if len(cells) == len(_FIRST):
            return
        if self._tail is None:
            self._take_over(place)
            self._tail = Tail(place)
        self._rows.append(cells)

    def _write(self) -> None:
        super()._write()
        if (tail := self._tail) is None or not self._rows:
            return
        # Read each time, since an evaluation job may have added columns meanwhile.
        header = _header(tail.path)
        columns = list(dict.fromkeys([*header, *(name for row in self._rows for name in row)]))
        if columns != header:
            _widen(tail.path, columns, len(columns) - len(header))
        tail.waiting += _encoded([row.get(name) for name in columns] for row in self._rows)
        self._rows = []
        tail.write()

    def _forget(self) -> None:
        self._tail, self._rows = None, []

    def _take_over(self, path: Path) -> None:
        """Check that the file is such a table, and remove a record that a kill cut short."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            if size and not (start := file.read(40)).startswith(b"step,time,"):
                raise ValueError(
                    f"{self._who}: {path} starts with {start!r}, not with the columns step and "
                    "time, and is left as it is. Pass another path."
                )
            file.seek(0)
            if (whole := sum(map(len, _records(file)))) < size:
                file.truncate(whole)
                self._say("torn", f"removed an unfinished last record from {path}.")


def _guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def _encoded(records: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(records)
    return text.getvalue().encode()


def _records(file: BinaryIO) -> Iterator[bytes]:
    """The complete records, with their line ends. A line end between quotes ends none."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"')
        if quotes % 2 == 0 and line.endswith(b"\n"):
            yield b"".join(lines)
            lines = []


def _header(path: Path) -> list[str]:
    with open(path, "a+b") as file:
        file.seek(0)
        return next(csv.reader(record.decode() for record in _records(file)), [])


def _widen(path: Path, columns: list[str], added: int) -> None:
    path = path.resolve()  # A link stays a link.
    with replacing(path) as wider:
        with open(path, "rb") as old, open(wider, "wb", buffering=2**20) as new:
            records, end = _records(old), b"," * added + b"\r\n"
            next(records, None)
            new.write(_encoded([columns]))
            new.writelines(record.rstrip(b"\r\n") + end for record in records)
            new.flush()
            os.fsync(new.fileno())  # Or a power cut could leave an empty file for the history.
        shutil.copymode(path, wider)
