"""A journal's columns to the bytes of a Parquet segment. Importing this imports pyarrow.

Points are sorted by name and otherwise stay in the order written. A name is never split between
row groups, so a reader fetches one group for a series. Nothing here uses pyarrow's thread pools.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from steplog._base.settings import DEFAULT
from steplog.store.format import schema
from steplog.store.format.arrow import from_numbers, from_texts, pa, pq
from steplog.store.format.schema import GROUPS_KEY, NAMES_KEY, Detail, RowGroup, first_point
from steplog.store.write.columns import EXTREMES, OBJECT, ROW, WITH_EXTREMES, Columns

_SCHEMA = pa.schema(
    [
        pa.field("name", pa.dictionary(pa.int32(), pa.large_string()), nullable=False),
        pa.field("step", pa.int64(), nullable=False),
        pa.field("time", pa.float64(), nullable=False),
        pa.field("value", pa.float64()),
        pa.field("attempt", pa.int32(), nullable=False),
        pa.field("flags", pa.int32(), nullable=False),
        pa.field("low", pa.float64()),
        pa.field("high", pa.float64()),
        pa.field("high_rank", pa.int32()),
        pa.field("detail", pa.large_string()),
    ]
)
_OPTIONS = {
    "compression": "zstd",
    "compression_level": 1,
    "use_dictionary": ["name", "high_rank"],
    "column_encoding": dict.fromkeys(("time", "value", "low", "high"), "BYTE_STREAM_SPLIT")
    | dict.fromkeys(("step", "attempt", "flags"), "DELTA_BINARY_PACKED"),
    "write_statistics": ["name", "step"],
    "write_page_checksum": True,
    "write_batch_size": 8192,
    "store_schema": False,
}


def encode_segment(
    columns: Columns,
    names: Sequence[str],
    attempt: int,
    cancelled: Callable[[], bool],
    group_points: int = DEFAULT.group_points,
) -> memoryview | None:
    """None if `cancelled`, which is asked between row groups."""
    points = _Sorted(columns, names)
    sink, groups = pa.BufferOutputStream(), []
    with pq.ParquetWriter(sink, _SCHEMA, **_OPTIONS) as writer:
        for first, stop in points.groups(group_points):
            if cancelled():
                return None
            table, group = points.group(first, stop, attempt)
            writer.write_table(table, row_group_size=len(table))
            groups.append(group)
        listed = zlib.compress(msgspec.json.encode(points.summary()), 1)
        writer.add_key_value_metadata(
            {GROUPS_KEY: msgspec.json.encode(groups), NAMES_KEY: base64.b64encode(listed)}
        )
    return memoryview(sink.getvalue())


class _Sorted:
    def __init__(self, columns: Columns, names: Sequence[str]) -> None:
        rows, ids = np.frombuffer(columns.rows, ROW), np.frombuffer(columns.ids, np.int32)
        counts = np.bincount(ids)
        self._ids = sorted(np.flatnonzero(counts).tolist(), key=names.__getitem__)
        self._names = [names[i] for i in self._ids]
        self._counts = counts[self._ids]
        self._offsets = np.concatenate([[0], self._counts.cumsum()])
        # NumPy sorts keys of up to 16 bits by radix.
        places = np.zeros(len(counts), np.min_scalar_type(len(self._ids)))
        places[self._ids] = np.arange(len(self._ids))
        self._order = np.argsort(places[ids], kind="stable")
        self._owners = np.repeat(np.arange(len(rows), dtype=np.int32), rows["size"])
        self._steps, self._times = rows["step"].copy(), rows["time"].copy()
        self._flags, self._lacks = rows["flags"].astype(np.int32), rows["lacks"].copy()
        self._numbers = np.frombuffer(columns.numbers, np.float64)
        self._kinds = np.frombuffer(columns.kinds, np.uint8)
        self._extremes = np.frombuffer(columns.extremes, EXTREMES)
        if len(self._extremes):
            self._extreme_at = np.cumsum(self._kinds == WITH_EXTREMES, dtype=np.int32) - 1
        with_object = np.flatnonzero(self._kinds == OBJECT).tolist()
        self._objects = dict(zip(with_object, columns.objects, strict=True))
        lacking = np.flatnonzero(self._lacks).tolist()
        self._missing = dict(zip(lacking, columns.missing, strict=True))
        self._firsts: list[tuple[int, int]] = []

    def groups(self, enough: int) -> Iterator[tuple[int, int]]:
        """Ranges of the sorted names. Series with fewer than `enough` points share one."""
        first, size = 0, 0
        for i, count in enumerate(self._counts.tolist()):
            if size and (size >= enough or count >= enough):
                yield first, i
                first, size = i, 0
            size += count
        if size:
            yield first, len(self._names)

    def group(self, first: int, stop: int, attempt: int) -> tuple[Any, RowGroup]:
        at = self._order[self._offsets[first] : self._offsets[stop]]
        owners, kinds, size = self._owners[at].astype(np.intp), self._kinds[at], len(at)
        steps, flags = self._steps[owners], self._flags[owners]
        names = self._names[first:stop]
        self._firsts += first_point(steps, flags, self._offsets[first:stop] - self._offsets[first])
        used = ["flags"] if flags.any() else []

        extremes = [pa.nulls(size, kind) for kind in (pa.float64(), pa.float64(), pa.int32())]
        if (telling := kinds == WITH_EXTREMES).any():
            kept = self._extremes[self._extreme_at[at]]
            extremes = [from_numbers(kept[name], telling) for name in ("low", "high", "high_rank")]
            used += ["low", "high", "high_rank"]
        details, numeric = pa.nulls(size, pa.large_string()), None
        if (detailed := (kinds == OBJECT) | self._lacks[owners]).any():
            pairs = zip(at[detailed].tolist(), owners[detailed].tolist(), strict=True)
            records = (Detail(self._objects.get(i), self._missing.get(row, ())) for i, row in pairs)
            details = from_texts(list(map(msgspec.json.encode, records)), detailed)
            numeric = kinds != OBJECT
            used.append("detail")

        codes = np.repeat(np.arange(len(names), dtype=np.int32), self._counts[first:stop])
        words = from_texts([name.encode() for name in names])
        arrays = [
            pa.DictionaryArray.from_arrays(from_numbers(codes), words, safe=False),
            from_numbers(steps),
            from_numbers(self._times[owners]),
            from_numbers(self._numbers[at], numeric),
            from_numbers(np.full(size, attempt, np.int32)),
            from_numbers(flags),
            *extremes,
            details,
        ]
        group = RowGroup(names[0], names[-1], int(steps.min()), int(steps.max()), used)
        return pa.Table.from_arrays(arrays, schema=_SCHEMA), group

    def summary(self) -> schema.SegmentNames:
        """Once all groups were made."""
        order = np.argsort(self._ids).tolist()
        return [(self._names[i], *self._firsts[i]) for i in order]
