"""Texts and values with files, as the page gets them."""

from __future__ import annotations

import os
from typing import Any
from urllib.parse import urlencode

import msgspec
import numpy as np

from steplog.store.read.parts import Deferred, type_name
from steplog.store.read.series import StoredPoints
from steplog.values.histogram import HistogramRecord
from steplog.viewer.media.files import content_type

TEXT_CHARACTERS = 2**23  # In one answer.


def shown(points: StoredPoints) -> StoredPoints:
    """Without numbers and histograms."""
    points = points.take(points.is_other())
    records = (getattr(value, "record", None) for value in points.others)
    return points.take(np.fromiter((type(each) is not HistogramRecord for each in records), bool))


def spread(points: StoredPoints, limit: int) -> StoredPoints:
    if (count := len(points.steps)) <= limit:
        return points
    return points.take(np.unique(np.linspace(count - 1, 0, limit).round().astype(np.intp)))


def cut(text: str, room: int) -> str:
    return text if len(text) <= room else f"{text[:room]}\n[{len(text) - room:,} more characters]"


def items(points: StoredPoints, run: str, room: int) -> list[dict[str, Any]]:
    """Each has the fields of its record. `room` is for the characters of one text."""
    listed = []
    for step, time, value in zip(
        points.steps.tolist(), points.times.tolist(), points.others, strict=True
    ):
        if isinstance(value, Deferred):
            # The time keeps a browser from showing the file of a run that was replaced.
            where = {"run": run, "time": time}
            fields = _fields(value.record, os.path.basename(str(value.folder)), where)
        else:
            fields = {"text": cut(value, room)}
        listed.append(fields | {"step": step, "time": time, "type": type_name(value)})
    return listed


def _fields(record: msgspec.Struct, attempt: str, where: dict[str, Any]) -> dict[str, Any]:
    fields = msgspec.structs.asdict(record)
    if "images" in fields:
        return {"images": [_fields(image, attempt, where) for image in fields["images"]]}
    file = f"{attempt}/{fields.pop('path')}"
    url = f"api/file?{urlencode(where | {'file': file})}"
    return fields | {"file": file, "url": url, "content": content_type(file)}
