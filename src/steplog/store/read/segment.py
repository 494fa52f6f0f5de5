"""Reads a sealed segment, one row group at a time. Importing this imports pyarrow.

Only the footer is cached. Damage costs the row group that it is in, or the file if in the footer.
"""

from __future__ import annotations

import base64
import io
import math
import zlib
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from steplog.store.format.arrow import pa, pq, to_numbers
from steplog.store.format.schema import GROUPS_KEY, NAMES_KEY, Detail, RowGroup, SegmentNames
from steplog.store.read.cache import Slot
from steplog.store.read.parts import AttemptFolder, Moved, type_name
from steplog.store.read.series import StoredPoints

_TAIL_BYTES = 2**15  # Most footers fit, and then take one request.
_FOOTER_GROWTH = 12  # A parsed footer's memory over its size in the file, roughly.
_DAMAGE = (
    pa.ArrowException,
    OSError,  # pyarrow's word for a wrong checksum. Our own reads are kept apart from it.
    ValueError,
    LookupError,
    TypeError,
    RecursionError,
    msgspec.DecodeError,
    zlib.error,
)
_decode_groups = msgspec.json.Decoder(list[RowGroup]).decode
_decode_names = msgspec.json.Decoder(SegmentNames).decode
_decode_detail = msgspec.json.Decoder(Detail).decode


class _Footer(NamedTuple):
    metadata: Any
    groups: list[RowGroup]
    sizes: list[int]  # of the groups, in points


class Segment:
    sealed = True

    def __init__(self, place: AttemptFolder, file: str, size: int) -> None:
        self._place, self._file, self.size = place, file, size
        self._slot: Slot[_Footer] = Slot(place.settings)

    def names(self) -> SegmentNames:
        footer = self._footer()
        if not footer.groups:
            return []
        try:
            listed = base64.b64decode(footer.metadata.metadata[NAMES_KEY])
            return _decode_names(zlib.decompress(listed))
        except _DAMAGE as error:
            self._damaged("the list of names", error)
            return [(name, *points.first()) for name, points in self.everything()]

    def reaches(self, step: int) -> bool:
        return any(group.max_step >= step for group in self._footer().groups)

    def most(self, name: str, start: int | None, stop: int | None) -> int:
        footer = self._footer()
        i = _find(footer.groups, name, start, stop)
        return 0 if i is None else footer.sizes[i]

    def points(self, name: str, start: int | None, stop: int | None) -> StoredPoints | None:
        footer = self._footer()
        if (i := _find(footer.groups, name, start, stop)) is None:
            return None
        points, spans = self._group(footer, i, name)
        return points if name in spans else None

    def after(self, name: str, count: int) -> StoredPoints | None:
        points = self.points(name, None, None)
        return points.take(slice(count, None)) if points and count else points

    def types(self, known: Container[str]) -> dict[str, str]:
        footer = self._footer()
        types = {name: "scalar" for name, _, _ in self.names() if name not in known}
        for i in {_find(footer.groups, name, None, None) for name in types}:
            if i is not None and "detail" in footer.groups[i].used:
                points, spans = self._group(footer, i)
                for name in types.keys() & spans.keys():
                    types[name] = type_name(points.others[spans[name].start or 0])
        return types

    def everything(self) -> Iterator[tuple[str, StoredPoints]]:
        footer = self._footer()
        for i in range(len(footer.groups)):
            points, spans = self._group(footer, i)
            for name, span in spans.items():
                yield name, points.take(span)

    def groups(
        self, wanted: Callable[[RowGroup], bool]
    ) -> Iterator[tuple[StoredPoints, dict[str, slice]]]:
        """The points of each wanted row group, and where each name's are."""
        footer = self._footer()
        return (self._group(footer, i) for i, group in enumerate(footer.groups) if wanted(group))

    def reaching(self, first: int, last: int) -> Iterator[StoredPoints]:
        """The row groups that may have a step from `first` to `last`."""
        footer = self._footer()
        for i, group in enumerate(footer.groups):
            if group.max_step >= first and group.min_step <= last:
                yield self._group(footer, i)[0]

    def _read(self, start: int, stop: int) -> bytes:
        try:
            return self._place.folder.read(self._file, start, stop) if start < stop else b""
        except FileNotFoundError as error:
            raise Moved(str(error)) from None

    def _footer(self) -> _Footer:
        if (footer := self._slot.get()) is not None:
            return footer
        tail = self._read(max(0, self.size - _TAIL_BYTES), self.size)
        length = int.from_bytes(tail[-8:-4], "little") + 8
        if len(tail) < length <= self.size:
            tail = self._read(self.size - length, self.size)
        try:
            metadata = _open(pa.BufferReader(b"PAR1" + tail)).metadata
            groups = _decode_groups(metadata.metadata[GROUPS_KEY])
            sizes = [metadata.row_group(i).num_rows for i in range(len(groups))]
            if min(sizes, default=0) < 0 or sum(sizes) != metadata.num_rows:
                raise ValueError("its row groups do not add up")
            footer = _Footer(metadata, groups, sizes)
        except _DAMAGE as error:
            self._damaged("the segment", error)
            footer = _Footer(None, [], [])
        self._slot.put(footer, _FOOTER_GROWTH * min(length, len(tail)))
        return footer

    def _group(
        self, footer: _Footer, i: int, only: str | None = None
    ) -> tuple[StoredPoints, dict[str, slice]]:
        """A row group's points, or those of `only` one name, and where each name's are."""
        group = footer.groups[i]
        what = f"the row group from {group.first_name!r} to {group.last_name!r}"
        try:
            start, stop = _extent(footer.metadata.row_group(i))
            if not 0 <= start < stop <= self.size:
                raise ValueError("it lies outside the file")
        except _DAMAGE as error:
            self._damaged(what, error)
            return StoredPoints.empty(), {}
        source = _Excerpt(self._read(start, stop), start, self.size)
        shared = group.first_name != group.last_name
        wanted = ["step", "time", "value", *group.used, *["name"] * shared]
        try:
            reader = _open(source, metadata=footer.metadata, read_dictionary=["name"])
            indices = list(map(reader.column_name_idx, wanted))
            table = reader.read_row_group(i, indices, use_threads=False)
            columns = {name: _whole(table.column(name)) for name in wanted}
            spans = _spans(columns["name"]) if shared else {group.first_name: slice(None)}
            if shared and only is not None:  # Its neighbours may be thousands of histograms.
                if only not in spans:
                    return StoredPoints.empty(), {}
                columns = {name: column[spans[only]] for name, column in columns.items()}
                spans = {only: slice(None)}
            points, unread = self._points(columns)
            return _without(points, spans, unread) if unread else (points, spans)
        except _DAMAGE as error:
            self._damaged(what, error)
            return StoredPoints.empty(), {}

    def _points(self, columns: dict[str, Any]) -> tuple[StoredPoints, list[int]]:
        """And the places of those whose values cannot be read."""
        unread = []
        numbers = to_numbers(columns["value"], np.float64, math.nan)
        steps, times = (
            to_numbers(columns["step"], np.int64),
            to_numbers(columns["time"], np.float64),
        )
        points = StoredPoints.plain(steps, times, numbers, self._place.usual_rank)
        if "flags" in columns:
            points = points._replace(flags=to_numbers(columns["flags"], np.int32).astype(np.uint8))
        if "low" in columns:
            points = points._replace(
                low=to_numbers(columns["low"], np.float64, numbers),
                high=to_numbers(columns["high"], np.float64, numbers),
                high_rank=to_numbers(columns["high_rank"], np.int32, points.high_rank),
            )
        if "detail" in columns:
            others, missing = np.empty(len(steps), object), np.empty(len(steps), object)
            for i, text in enumerate(columns["detail"].to_pylist()):
                if text is None:
                    continue
                try:
                    detail = _decode_detail(text)
                    missing[i] = detail.missing or None
                    if detail.value is not None:
                        others[i] = self._place.restore(detail.value)
                except (msgspec.DecodeError, ValueError) as error:
                    self._place.damaged(
                        self._file, f"a value is damaged, or of an unknown type ({error})"
                    )
                    unread.append(i)
            points = points._replace(others=others, missing=missing)
        return points, unread

    def _damaged(self, what: str, error: Exception) -> None:
        self._place.damaged(self._file, f"{what} is damaged ({str(error).strip()!r})")


class _Excerpt(io.RawIOBase):
    """A file of which only one range was fetched."""

    def __init__(self, data: bytes, start: int, size: int) -> None:
        self._data, self._start, self._size, self._at = memoryview(data), start, size, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        start = self._at - self._start
        part = self._data[start : start + size if start >= 0 else 0]
        self._at += len(part)
        return part


def _without(
    points: StoredPoints, spans: dict[str, slice], places: list[int]
) -> tuple[StoredPoints, dict[str, slice]]:
    kept = np.ones(len(points.steps), bool)
    kept[places] = False
    moved = {}
    for name, span in spans.items():
        start, stop = (i - bisect_left(places, i) for i in span.indices(len(kept))[:2])
        if start < stop:
            moved[name] = slice(start, stop)
    return points.take(kept), moved


def _find(groups: list[RowGroup], name: str, start: int | None, stop: int | None) -> int | None:
    i = bisect_left(groups, name, key=attrgetter("last_name"))
    if i == len(groups) or name < groups[i].first_name:
        return None
    if start is not None and groups[i].max_step < start:
        return None
    return None if stop is not None and groups[i].min_step >= stop else i


def _open(source: Any, **options: Any) -> Any:
    # Not ParquetFile, which takes as long to construct as a short series takes to read.
    reader = pq.ParquetReader()
    reader.open(source, pre_buffer=False, page_checksum_verification=True, **options)
    return reader


def _extent(group: Any) -> tuple[int, int]:
    first, last = group.column(0), group.column(group.num_columns - 1)
    start, last_start = (c.dictionary_page_offset or c.data_page_offset for c in (first, last))
    return start, last_start + last.total_compressed_size


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def _spans(names: Any) -> dict[str, slice]:
    codes, words = to_numbers(names.indices, np.int32), names.dictionary.to_pylist()
    starts = [0, *(np.flatnonzero(codes[1:] != codes[:-1]) + 1).tolist()]
    spans = map(slice, starts, [*starts[1:], len(codes)])
    return dict(zip(map(words.__getitem__, codes[starts].tolist()), spans, strict=True))
