"""Rows and messages to journal lines.

The usual batch, of finite numbers only, goes to msgspec as it is: no Python code runs per point.
NumPy finds the rows that need more.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice, repeat
from typing import Any

import msgspec
import numpy as np

from steplog._base.escaping import encodable, spell
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event, LogRecord, RowRecord, StoredObject, StoredValue
from steplog.store.write.columns import Columns, Packer
from steplog.values import Histogram, Image, Value
from steplog.values.histogram import HistogramRecord
from steplog.values.image import ImageRecord
from steplog.values.text import TextRecord

# Queues a picture and gives its path, or None if there is no room for it.
KeepImage = Callable[[Image], str | None]
# Says whether there is room for so many bytes of "texts" or "histograms", and takes it.
KeepBytes = Callable[[str, int], bool]

_encoder = msgspec.json.Encoder(enc_hook=float)  # The hook is for NumPy's scalars.


def encode_rows(
    rows: Rows, world_size: int, keep_image: KeepImage, keep_bytes: KeepBytes, packer: Packer
) -> tuple[bytes, Columns]:
    """The lines, and the same points as columns for sealing."""
    values: list[Any] = rows.values
    objects: list[tuple[int, str, StoredObject]] = []
    unusual = _unusual_rows(rows)
    if unusual:
        values = list(values)
        for i in sorted(unusual):
            values[i] = _stored_values(values[i], keep_image, keep_bytes)
            objects += [(i, k, v) for k, v in values[i].items() if isinstance(v, StoredObject)]
    telling = _telling(rows, world_size)
    records = map(
        RowRecord,
        rows.steps.tolist(),
        rows.times.tolist(),
        values,
        _extremes(rows, telling) if telling.any() else repeat(None),
        repeat(rows.source),
        repeat(bool(rows.closing)),
        repeat(bool(rows.provisional)),
        repeat(tuple(map(int, rows.missing))),
    )
    return _encoder.encode_lines(list(records)), packer.pack(rows, telling, objects)


def encode_log(
    time: float,
    step: int,
    rank: int,
    level: str,
    logger: str,
    message: str,
    ranks: tuple[int, ...] = (),
) -> bytes:
    texts = encodable(level), encodable(logger), encodable(message)
    level, logger, message = texts
    record = LogRecord(time, int(step), int(rank), level, logger, message, ranks)
    return _encoder.encode(record) + b"\n"


def encode_event(event: Event) -> bytes:
    fields = msgspec.structs.asdict(event)
    del fields["abandoned"]
    return _encoder.encode(fields) + b"\n"


def _unusual_rows(rows: Rows) -> set[int]:
    """The rows that hold anything but finite numbers."""
    found: set[int] = set()
    finite = np.isfinite(rows.numbers)
    if not finite.all():
        owners = np.searchsorted(rows.offsets, np.flatnonzero(~finite), side="right") - 1
        found.update(owners.tolist())
    if sum(map(len, rows.values)) != len(rows.numbers):
        sizes = np.fromiter(map(len, rows.values), np.int64)
        found.update(np.flatnonzero(sizes != np.diff(rows.offsets)).tolist())
    return found


def _stored_values(
    values: dict[str, Value], keep_image: KeepImage, keep_bytes: KeepBytes
) -> dict[str, StoredValue]:
    stored: dict[str, StoredValue] = {}
    for name, value in values.items():
        if isinstance(value, str):
            text = TextRecord(encodable(value))
            if keep_bytes("texts", len(_encoder.encode(text))):
                stored[name] = text
        elif isinstance(value, Histogram):
            total = None if value.sum is None else spell(value.sum)
            bins = HistogramRecord(value.edges, value.counts, total, value.nonfinite)
            if keep_bytes("histograms", len(_encoder.encode(bins))):
                stored[name] = bins
        elif isinstance(value, Image):
            if path := keep_image(value):
                caption = value.caption and encodable(value.caption)
                stored[name] = ImageRecord(path, value.width, value.height, caption)
        else:
            stored[name] = value if isinstance(value, int) else spell(float(value))
    return stored


def _telling(rows: Rows, world_size: int) -> np.ndarray:
    """The points whose extremes say something."""
    telling = rows.high_rank >= 0
    if world_size == 1:
        telling &= rows.low != rows.high
        if telling.any():
            telling &= ~(np.isnan(rows.low) & np.isnan(rows.high))
    return telling


def _extremes(rows: Rows, telling: np.ndarray) -> list[dict[str, Any] | None]:
    points = np.flatnonzero(telling)
    names = map(rows.names.__getitem__, rows.ids[points].tolist())
    low, high = _spelled(rows.low[points]), _spelled(rows.high[points])
    items = zip(names, zip(low, high, rows.high_rank[points].tolist(), strict=True), strict=True)
    sizes = np.diff(np.searchsorted(points, rows.offsets)).tolist()
    return [dict(islice(items, size)) if size else None for size in sizes]


def _spelled(numbers: np.ndarray) -> list[Any]:
    spelled: list[Any] = numbers.tolist()
    for i in np.flatnonzero(~np.isfinite(numbers)).tolist():
        spelled[i] = spell(spelled[i])
    return spelled
