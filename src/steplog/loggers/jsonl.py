"""Rows as JSON Lines that a strict parser accepts."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from steplog._base.escaping import spell
from steplog.loggers.files import FileLogger, Tail, column
from steplog.values import Histogram, Image, Value

_OPENING = b'{"step":'
_BLOCK = 2**16
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


class JSONLLogger(FileLogger):
    """Appends `{"step": ..., "time": ..., name: value, ...}` for each row.

    Args:
        path: The file. None means `metrics.jsonl` in the trainer's `model_dir`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__("path", path, "metrics.jsonl")

    def _keep(self, place: Path, row: dict[str, Value], step: int, wall_time: float) -> None:
        record: dict[str, Any] = {"step": step, "time": wall_time}
        for name, value in row.items():
            if isinstance(value, Image):
                self._say("image", f"leaves out pictures, such as {name!r}.")
            else:
                record[column(name)] = _as_json(value)
        if len(record) == 2:
            return
        if self._tail is None:
            self._end_last_line(place)
            self._tail = Tail(place)
        self._tail.waiting += _encode(record).encode() + b"\n"

    def _end_last_line(self, path: Path) -> None:
        """Remove a row that a kill cut short. Any other unfinished line gets its newline."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b") as file:
            start, last = file.seek(0, os.SEEK_END), b""
            while start and b"\n" not in last:
                size = min(start, max(_BLOCK, len(last)))
                start = file.seek(start - size)
                last = file.read(size) + last
            if not (last := last.rpartition(b"\n")[2]):
                return
            if _OPENING.startswith(last[: len(_OPENING)]) and not _is_json(last):
                file.truncate(file.seek(-len(last), os.SEEK_END))
                self._say("torn", f"removed an unfinished last line from {path}.")
            else:
                file.write(b"\n")


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True


def _as_json(value: Value) -> Any:
    if isinstance(value, Histogram):
        total = None if value.sum is None else spell(value.sum)
        edges, counts = value.edges, value.counts
        return {"edges": edges, "counts": counts, "sum": total, "nonfinite": value.nonfinite}
    return spell(value) if isinstance(value, float) else value
