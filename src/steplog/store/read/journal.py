"""Reads JSON Lines files as they grow, parsing each line once for as long as it stays cached.

A line counts only when its newline has arrived: a torn tail is left for the next look. Nothing past
the listed size is read, so a manifest that was read after the listing covers all rows.
"""

from __future__ import annotations

import copy
import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import numpy as np
from typing_extensions import Self

from steplog.store.format.schema import (
    Event,
    LogRecord,
    RowRecord,
    SegmentNames,
    StoredValue,
    row_flags,
)
from steplog.store.read.cache import Slot
from steplog.store.read.parts import AttemptFolder, Moved, type_name
from steplog.store.read.series import StoredPoints
from steplog.values import TYPES

_decode_value = msgspec.json.Decoder(StoredValue).decode


class _Content(Protocol):
    def add(self, record: Any) -> None:
        """Raises ValueError, and keeps nothing, if the record makes no sense."""

    def size(self) -> int: ...


C = TypeVar("C", bound=_Content)
N = TypeVar("N", LogRecord, Event)


@dataclass
class _ReadSoFar(Generic[C]):
    """A file's content as far as it was read."""

    content: C
    looked: int = 0  # bytes
    offset: int = 0  # of the first line that is not whole
    lines: int = 0


class _GrowingFile(Generic[C]):
    """A file up to one listed size."""

    def __init__(self, place: AttemptFolder, file: str, record: type, new: Callable[[], C]) -> None:
        self._place, self._file, self._record, self._new = place, file, record, new
        self._size = 0
        self._slot: Slot[_ReadSoFar[C]] = Slot(place.settings)

    def grown(self, size: int) -> Self:
        """The file at a later listing. It goes on from what this one has parsed."""
        later = copy.copy(self)
        later._size = max(size, self._size)
        return later

    def _content(self) -> C:
        done = self._slot.get()
        if done is None or done.looked > self._size:  # A later snapshot has read further.
            done = _ReadSoFar(self._new())
        content = done.content
        if done.looked == self._size:
            return content
        try:
            data = self._place.folder.read(self._file, done.offset, self._size)
        except FileNotFoundError as error:
            raise Moved(str(error)) from None
        self._slot.clear()  # After Ctrl-C in a notebook, start again: no line may count twice.
        decode: Callable[[bytes], Any] = msgspec.json.Decoder(self._record).decode
        *lines, torn = data.split(b"\n")
        for number, line in enumerate(lines, done.lines + 1):
            try:
                if line:
                    content.add(decode(line))
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                if not self._salvage(content, line):
                    self._place.damaged(self._file, f"line {number} is damaged ({error})")
        looked = done.offset + len(data)
        done = _ReadSoFar(content, looked, looked - len(torn), done.lines + len(lines))
        self._slot.put(done, content.size())
        return content

    def _salvage(self, content: C, line: bytes) -> bool:
        """Add what can be read of a line that cannot be read whole. False if nothing can."""
        return False


class _Notes(list[N]):
    add = list.append

    def size(self) -> int:
        stacks = (
            stack for note in self if isinstance(note, Event) for stack in note.stacks.values()
        )
        return sum(300 + len(note.message) for note in self) + sum(map(len, stacks))


class NoteFile(_GrowingFile[_Notes[N]]):
    """A file of messages, or of events."""

    def __init__(self, place: AttemptFolder, file: str, record: type[N]) -> None:
        super().__init__(place, file, record, _Notes)

    def records(self) -> list[N]:
        return self._content()


class _RawRow(RowRecord):
    values: dict[str, msgspec.Raw]  # type: ignore[assignment]


class _NameColumns:
    """The points of one name. `rows` and `extreme_rows` hold ascending row numbers."""

    __slots__ = ("extreme_rows", "extremes", "first", "numbers", "others", "rows")

    def __init__(self) -> None:
        self.first = (0, 0)  # See `first_point`.
        self.rows = array("q")
        self.numbers = array("d")
        self.others: dict[int, object] = {}  # by row number
        self.extreme_rows = array("q")
        self.extremes = array("d")  # low, high and rank in turn


class _ParsedRows:
    def __init__(self, place: AttemptFolder) -> None:
        self._place = place
        self._columns: dict[str, _NameColumns] = {}
        self._steps, self._times, self._flags = array("q"), array("d"), array("B")
        self._missing: dict[int, tuple[int, ...]] = {}  # by row number
        self._size = 0
        # Rows with the same names collect as row numbers and a matrix, to be split by slicing.
        self._alike: dict[tuple[str, ...], tuple[array[int], array[float]]] = {}
        self._claimed: set[str] = set()

    def size(self) -> int:
        return self._size + 17 * len(self._steps) + 600 * len(self.columns())

    def reaches(self, step: int) -> bool:
        return any(each >= step for each in reversed(self._steps))

    def add(self, record: RowRecord) -> None:
        row, values = len(self._steps), record.values
        listed: list[Any] = [*values.values()]
        others: dict[str, object] = {}
        try:
            numbers = array("d", listed)
        except TypeError:
            restored = dict(zip(values, map(self._place.restore, listed), strict=True))
            others = {k: v for k, v in restored.items() if not isinstance(v, float)}
            numbers = array("d", [v if type(v) is float else math.nan for v in restored.values()])
        # Nothing fails from here on, so a damaged row leaves nothing behind.
        self._steps.append(record.step)
        self._times.append(record.time)
        self._flags.append(row_flags(record.source, record.closing, record.provisional))
        if record.missing:
            self._missing[row] = record.missing
        rows, matrix = self._alike.get(names := tuple(values)) or self._claim(names)
        rows.append(row)
        matrix += numbers
        self._size += 16 * len(numbers)
        for name, value in others.items():
            self._columns[name].others[row] = value
            self._size += 200 + 4 * len(msgspec.json.encode(values[name]))
        if record.extremes:
            self._size += 32 * len(record.extremes)
            for name, (low, high, rank) in record.extremes.items():
                if name in values:
                    column = self._columns[name]
                    column.extreme_rows.append(row)
                    column.extremes.fromlist([float(low), float(high), rank])

    def columns(self) -> dict[str, _NameColumns]:
        for names, (rows, matrix) in self._alike.items():
            first = min((self._steps[row], self._flags[row]) for row in rows)
            for i, name in enumerate(names):
                column = self._columns[name]
                if not column.rows or first < column.first:
                    column.first = first
                column.rows += rows
                column.numbers += matrix[i :: len(names)]
        self._alike, self._claimed = {}, set()
        return self._columns

    def _claim(self, names: tuple[str, ...]) -> tuple[array[int], array[float]]:
        if not self._claimed.isdisjoint(names):  # A name's points must stay in order.
            self.columns()
        self._claimed.update(names)
        for name in names:
            if name not in self._columns:
                self._columns[name] = _NameColumns()
        return self._alike.setdefault(names, (array("q"), array("d")))

    def points(self, column: _NameColumns, skip: int = 0) -> StoredPoints:
        numbered = column.rows[skip:]
        rows, numbers = np.array(numbered), np.array(column.numbers[skip:])
        steps, times = _pick(self._steps, rows), _pick(self._times, rows)
        points = StoredPoints.plain(steps, times, numbers, self._place.usual_rank)
        if (flags := _pick(self._flags, rows)).any():
            points = points._replace(flags=flags)
        first = bisect_left(column.extreme_rows, numbered[0])
        if first < len(column.extreme_rows):
            low, high, high_rank = numbers.copy(), numbers.copy(), points.high_rank.copy()
            at = np.searchsorted(rows, column.extreme_rows[first:])
            extremes = np.array(column.extremes[3 * first :])
            low[at], high[at], high_rank[at] = extremes.reshape(-1, 3).T
            points = points._replace(low=low, high=high, high_rank=high_rank)
        for field, by_row in (("others", column.others), ("missing", self._missing)):
            if by_row:
                objects = np.fromiter(map(by_row.get, numbered), object, len(rows))
                points = points._replace(**{field: objects})
        return points


class Journal(_GrowingFile[_ParsedRows]):
    sealed = False

    def __init__(self, place: AttemptFolder, file: str) -> None:
        super().__init__(place, file, RowRecord, lambda: _ParsedRows(place))

    def names(self) -> SegmentNames:
        return [(name, *column.first) for name, column in self._content().columns().items()]

    def _salvage(self, content: _ParsedRows, line: bytes) -> bool:
        """A later release may add types of values. A damaged value still discredits its line."""
        try:
            row = msgspec.json.decode(line, type=_RawRow)
            types = {name: _unknown_type(raw) for name, raw in row.values.items()}
            values = {k: _decode_value(raw) for k, raw in row.values.items() if not types[k]}
            content.add(msgspec.structs.replace(row, values=values))
        except (msgspec.DecodeError, ValueError, RecursionError):
            return False
        for name in filter(types.get, types):
            self._place.damaged(
                self._file, f"{name!r} has a value of the unknown type {types[name]!r:.40}"
            )
        return True

    def reaches(self, step: int) -> bool:
        return self._content().reaches(step)

    def most(self, name: str, start: int | None, stop: int | None) -> int:
        column = self._content().columns().get(name)
        return 0 if column is None else len(column.rows)

    def points(self, name: str, start: int | None, stop: int | None) -> StoredPoints | None:
        return self.after(name, 0)

    def after(self, name: str, count: int) -> StoredPoints | None:
        rows = self._content()
        column = rows.columns().get(name)
        return None if column is None or len(column.rows) <= count else rows.points(column, count)

    def types(self, known: Container[str]) -> dict[str, str]:
        columns = self._content().columns().items()
        return {
            name: type_name(c.others.get(c.rows[0])) for name, c in columns if name not in known
        }

    def everything(self) -> Iterator[tuple[str, StoredPoints]]:
        rows = self._content()
        return ((name, rows.points(column)) for name, column in rows.columns().items())


def _unknown_type(raw: msgspec.Raw) -> str | None:
    value = msgspec.json.decode(raw)
    if isinstance(value, dict):
        return None if (name := str(value.get("type"))) in TYPES else name
    return "list" if isinstance(value, list) else None


def _pick(data: array[int] | array[float], rows: np.ndarray) -> np.ndarray:
    # The view must not outlive this call: an array that is viewed cannot grow.
    picked: np.ndarray = np.frombuffer(data, dtype=data.typecode)[rows]
    return picked
