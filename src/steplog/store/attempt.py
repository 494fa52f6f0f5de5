"""One attempt as a reader sees it: its manifest, and what its journals held at the last look."""

from __future__ import annotations

import math
import time
from array import array
from collections.abc import Callable
from functools import partial

import numpy as np

from steplog.store.files import Folder
from steplog.store.histogram import Histogram
from steplog.store.image import Image
from steplog.store.journal import Tail
from steplog.store.schema import (
    FORMAT_VERSION,
    LOGS,
    MANIFEST,
    ROWS,
    HistogramRecord,
    LogRecord,
    Manifest,
    NewerFormatError,
    RowRecord,
    Status,
    StoredValue,
    TextRecord,
    decode_manifest,
    stream_in,
)
from steplog.store.series import Points

_PROVISIONAL, _CLOSING = 1, 2


class _Column:
    """The points of one name. `rows` and `extreme_rows` hold ascending row numbers."""

    __slots__ = ("extreme_rows", "extremes", "numbers", "others", "rows")

    def __init__(self) -> None:
        self.rows = array("q")
        self.numbers = array("d")
        self.others: dict[int, object] = {}  # by row number
        self.extreme_rows = array("q")
        self.extremes = array("d")  # low, high and rank in turn


class Attempt:
    def __init__(self, number: int, folder: Folder, report: Callable[[str, str], None]) -> None:
        self.number = number
        # Until it is read, and if it is damaged: an attempt that hides nothing and is lost.
        self.manifest = Manifest(format_version=FORMAT_VERSION)
        self.exists = False  # False between the writer's mkdir and its first file.
        self.logs: list[LogRecord] = []
        self.columns: dict[str, _Column] = {}
        self._folder, self._report = folder, report
        self._row_tail = Tail(folder, ROWS, RowRecord, report)
        self._log_tail = Tail(folder, LOGS, LogRecord, report)
        self._steps, self._times, self._flags = array("q"), array("d"), array("B")
        self._missing: dict[int, tuple[int, ...]] = {}  # by row number

    @property
    def status(self) -> Status:
        manifest = self.manifest
        lapsed = time.time() - manifest.heartbeat > manifest.heartbeat_timeout
        return "lost" if manifest.status == "running" and lapsed else manifest.status

    def read_manifest(self) -> None:
        if self.manifest.ended:
            return
        where = f"{self._folder}/{MANIFEST}"
        try:
            self.manifest = decode_manifest(self._manifest_bytes(), where)
        except NewerFormatError:
            raise
        except FileNotFoundError:
            return
        except ValueError as error:
            self._report(where, f"the manifest is damaged ({error})")
        self.exists = True

    def read_rows(self) -> None:
        self._row_tail.consume(self._folder.files(), self._add_row)

    def read_logs(self) -> None:
        self._log_tail.consume(self._folder.files(), self.logs.append)

    def points(self, name: str) -> Points:
        """A copy of all points of `name`, in the order written."""
        column = self.columns.get(name) or _Column()
        rows, numbers = np.array(column.rows), np.array(column.numbers)
        low, high = numbers.copy(), numbers.copy()
        high_rank = np.full(len(rows), 0 if self.manifest.world_size == 1 else -1, dtype=np.int32)
        at = np.searchsorted(rows, column.extreme_rows)
        low[at], high[at], high_rank[at] = np.array(column.extremes).reshape(-1, 3).T

        others, missing = np.empty(len(rows), dtype=object), np.empty(len(rows), dtype=object)
        at = np.searchsorted(rows, list(column.others))
        others[at] = np.fromiter(column.others.values(), dtype=object)
        for i in np.flatnonzero(np.isin(rows, list(self._missing))).tolist():
            missing[i] = self._missing[column.rows[i]]

        flags = _pick(self._flags, rows)
        return Points(
            steps=_pick(self._steps, rows),
            times=_pick(self._times, rows),
            numbers=numbers,
            others=others,
            low=low,
            high=high,
            high_rank=high_rank,
            provisional=flags & _PROVISIONAL > 0,
            closing=flags & _CLOSING > 0,
            missing=missing,
        )

    def _manifest_bytes(self) -> bytes:
        try:
            return self._folder.read(MANIFEST)
        except FileNotFoundError:
            files = self._folder.files()
            if MANIFEST in files:
                return self._folder.read(MANIFEST)
            if stream_in(ROWS, files) or stream_in(LOGS, files):
                raise ValueError("the file is missing") from None
            raise

    def _add_row(self, record: RowRecord) -> None:
        # Whatever can fail comes first, so that a damaged row leaves nothing behind.
        unusual = {k: self._value(v) for k, v in record.values.items() if type(v) is not float}
        row = len(self._steps)
        self._steps.append(record.step)
        self._times.append(record.time)
        closing = record.closing and record.source == "window"
        self._flags.append(_PROVISIONAL * record.provisional + _CLOSING * closing)
        if record.missing:
            self._missing[row] = record.missing
        columns = self.columns
        for name, value in record.values.items():
            column = columns.get(name) or columns.setdefault(name, _Column())
            if type(value) is not float:
                restored = unusual[name]
                if isinstance(restored, float):
                    value = restored
                else:
                    column.others[row], value = restored, math.nan
            column.rows.append(row)
            column.numbers.append(value)
        for name, (low, high, rank) in (record.extremes or {}).items():
            if name in record.values:
                columns[name].extreme_rows.append(row)
                columns[name].extremes.extend((float(low), float(high), rank))

    def _value(self, value: StoredValue) -> float | str | Histogram | Image:
        if isinstance(value, float | int | str):
            return float(value)
        if isinstance(value, TextRecord):
            return value.text
        if isinstance(value, HistogramRecord):
            total = None if value.sum is None else float(value.sum)
            try:
                return Histogram(value.edges, value.counts, total, value.nonfinite)
            except OverflowError as error:
                raise ValueError(str(error)) from None
        load = partial(self._folder.read, value.path)
        return Image._stored(load, value.width, value.height, value.caption)


def _pick(data: array[int] | array[float], rows: np.ndarray) -> np.ndarray:
    # The view must not outlive this call: an array that is viewed cannot grow.
    picked: np.ndarray = np.frombuffer(data, dtype=data.typecode)[rows]
    return picked
