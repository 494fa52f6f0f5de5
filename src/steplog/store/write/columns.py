"""The rows of a journal again as packed columns, so that sealing need not parse JSON.

Columns hold what the journal's lines hold, no more: sealing must not change what a reader sees.
They refer to nothing by position, so two sets are joined by joining each field.
"""

from __future__ import annotations

import math
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat, starmap
from struct import Struct
from typing import Any

import msgspec
import numpy as np

from steplog.store.format.rows import Rows
from steplog.store.format.schema import RowRecord, StoredObject, row_flags

ROW = np.dtype([("step", "i8"), ("time", "f8"), ("size", "i4"), ("flags", "u1"), ("lacks", "?")])
EXTREMES = np.dtype([("low", "f8"), ("high", "f8"), ("high_rank", "i4")])
PLAIN, WITH_EXTREMES, OBJECT = 0, 1, 2
_pack_row = Struct("=qdiB?").pack  # ROW again
_MAX_NAME_LISTS = 64


@dataclass(slots=True)
class Columns:
    rows: bytearray = field(default_factory=bytearray)  # ROW
    missing: list[tuple[int, ...]] = field(default_factory=list)  # for each row that `lacks`
    ids: bytearray = field(default_factory=bytearray)  # int32, for each point
    numbers: bytearray = field(default_factory=bytearray)  # float64
    kinds: bytearray = field(default_factory=bytearray)  # uint8
    extremes: bytearray = field(default_factory=bytearray)  # EXTREMES, for each WITH_EXTREMES
    objects: list[StoredObject] = field(default_factory=list)  # for each OBJECT

    def extend(self, other: Columns) -> None:
        self.rows += other.rows
        self.missing += other.missing
        self.ids += other.ids
        self.numbers += other.numbers
        self.kinds += other.kinds
        self.extremes += other.extremes
        self.objects += other.objects


def from_journal(lines: bytes, names: Sequence[str]) -> Columns:
    """Make a journal's columns anew, the slow way. `names` are its packer's."""
    id_of = {name: number for number, name in enumerate(names)}
    columns, heads, ids, numbers, extremes = Columns(), [], [], [], []
    for row in map(msgspec.json.Decoder(RowRecord).decode, lines.splitlines()):
        flags = row_flags(row.source, row.closing, row.provisional)
        heads.append((row.step, row.time, len(row.values), flags, bool(row.missing)))
        if row.missing:
            columns.missing.append(row.missing)
        for name, value in row.values.items():
            ids.append(id_of[name])
            if isinstance(value, StoredObject):
                numbers.append(math.nan)
                columns.kinds.append(OBJECT)
                columns.objects.append(value)
                continue
            numbers.append(float(value))
            if found := row.extremes and row.extremes.get(name):
                extremes.append((float(found[0]), float(found[1]), found[2]))
            columns.kinds.append(WITH_EXTREMES if found else PLAIN)
    columns.rows += np.array(heads, ROW).tobytes()
    columns.ids += np.array(ids, np.int32).tobytes()
    columns.numbers += np.array(numbers, np.float64).tobytes()
    columns.extremes += np.array(extremes, EXTREMES).tobytes()
    return columns


class Packer:
    """Packs the batches of one attempt. A name's id is its place in `names`."""

    def __init__(self) -> None:
        self.names: list[str] = []  # append-only, in the order that the journals show them first
        self._ids: dict[str, int] = {}
        self._tables: dict[str, tuple[Sequence[str], np.ndarray]] = {}  # the last, by source
        self._plain_ids: dict[tuple[str, ...], bytes] = {}
        self._lock = threading.RLock()

    def pack(
        self, rows: Rows, telling: np.ndarray, objects: list[tuple[int, str, StoredObject]]
    ) -> Columns:
        """`telling` marks the points whose extremes are kept; `objects` are (row, name, value)."""
        with self._lock:
            if any(name not in self._ids for _, name, _ in objects):
                self._learn(rows.values)
            ids = self._translated(rows)
        heads = np.empty(len(rows), ROW)
        heads["step"], heads["time"] = rows.steps, rows.times
        heads["size"] = rows.offsets[1:] - rows.offsets[:-1]
        heads["flags"] = row_flags(rows.source, rows.closing, rows.provisional)
        heads["lacks"] = bool(rows.missing)
        numbers, kinds = np.asarray(rows.numbers, np.float64), telling.view(np.uint8)
        packed = Columns()
        if telling.any():
            extremes = np.empty(np.count_nonzero(telling), EXTREMES)
            for name in ("low", "high", "high_rank"):
                extremes[name] = getattr(rows, name)[telling]
            packed.extremes += extremes.tobytes()
        if objects:
            owners, names, packed.objects[:] = zip(*objects, strict=True)
            at = rows.offsets[list(owners)]
            numbers, kinds = np.insert(numbers, at, math.nan), np.insert(kinds, at, OBJECT)
            ids = np.insert(ids, at, [self._ids[name] for name in names])
            heads["size"] += np.bincount(owners, minlength=len(rows))
        if rows.missing:
            packed.missing += repeat(tuple(map(int, rows.missing)), len(rows))
        packed.rows += heads.tobytes()
        packed.ids += ids.tobytes()
        packed.numbers += numbers.tobytes()
        packed.kinds += kinds.tobytes()
        return packed

    def pack_plain(
        self, names: tuple[str, ...], steps: list[int], times: list[float], values: list[Any]
    ) -> Columns:
        """The same for windows that all have `names`, and only numbers without extremes."""
        if (ids := self._plain_ids.get(names)) is None:
            with self._lock:
                self._learn(values[:1])
            if len(self._plain_ids) >= _MAX_NAME_LISTS:
                self._plain_ids.clear()
            ids = self._plain_ids[names] = array("i", map(self._ids.__getitem__, names)).tobytes()
        heads = map(_pack_row, steps, times, repeat(len(names)), repeat(0), repeat(False))
        numbers = starmap(Struct(f"{len(names)}d").pack, map(dict.values, values))
        join, kinds = bytearray().join, bytearray(len(names) * len(steps))
        return Columns(join(heads), [], bytearray(ids) * len(steps), join(numbers), kinds)

    def _translated(self, rows: Rows) -> np.ndarray:
        names, table = self._tables.get(rows.source, (None, np.empty(0, np.int32)))
        if names is not rows.names or len(table) != len(rows.names):
            table = self._table(rows)
        ids: np.ndarray = table[rows.ids]
        if len(ids) and ids.min() < 0:
            self._learn(rows.values)
            ids = self._table(rows)[rows.ids]
        return ids

    def _table(self, rows: Rows) -> np.ndarray:
        table = np.fromiter(map(self._ids.get, rows.names, repeat(-1)), np.int32)
        self._tables[rows.source] = rows.names, table
        return table

    def _learn(self, rows: list[dict[str, Any]]) -> None:
        for name in dict.fromkeys(chain.from_iterable(rows)):
            if name not in self._ids:
                self._ids[name] = len(self.names)
                self.names.append(name)
