"""Points to the attempts of a run folder.

Segments are written directly, on the caller's thread. The store's `Writer` would pass every point
through JSON, and drops rather than waits.
"""

from __future__ import annotations

import os
from pathlib import Path

import msgspec
import numpy as np

from steplog._base.escaping import encodable
from steplog.importers.points import SourcePoints
from steplog.store.format.schema import (
    FIRST_FORMAT,
    MANIFEST,
    Manifest,
    Start,
    pack_config,
    segment_name,
)
from steplog.store.write.columns import OBJECT, ROW, Columns
from steplog.store.write.disk import AttemptFiles
from steplog.values.image import ImageRecord

SEGMENT_POINTS = 1_000_000


def write_attempt(
    run: Path, name: str, points: SourcePoints, first: int, stop: int, from_step: int | None
) -> None:
    """Add the points from place `first` up to `stop`, hiding earlier ones from `from_step` on."""
    from steplog.store.write.segment_writing import encode_segment

    files, names, data = AttemptFiles(run), list(points.ids), points.all()
    with_objects = np.sort(np.fromiter(points.objects, np.int64))
    for number, low in enumerate(range(first, stop, SEGMENT_POINTS), 1):
        high = min(stop, low + SEGMENT_POINTS)
        places = with_objects[slice(*np.searchsorted(with_objects, [low, high]))]
        columns = _columns(data[low:high], places - low)
        columns.objects = [points.objects[place] for place in places.tolist()]
        for value in columns.objects:
            if isinstance(value, ImageRecord):
                files.put(value.path, (points.scratch / value.path).read_bytes())
                os.unlink(points.scratch / value.path)
        segment = encode_segment(columns, names, files.number, lambda: False)
        assert segment is not None
        files.put(segment_name(number), bytes(segment))

    config, nonfinite = pack_config(points.config)
    part = data[first:stop]
    manifest = Manifest(
        format_version=FIRST_FORMAT,
        name=encodable(name),
        status="finished" if stop == len(data) else "interrupted",
        created=float(part["time"].min()),
        heartbeat=float(part["time"].max()),
        start=Start(None if from_step is None or from_step == -(2**63) else from_step - 1),
        last_step=int(part["step"].max()),
        config=config,
        config_nonfinite=nonfinite,
    )
    files.put(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    files.sync()


def _columns(points: np.ndarray, with_objects: np.ndarray) -> Columns:
    rows, kinds = np.zeros(len(points), ROW), np.zeros(len(points), np.uint8)
    rows["step"], rows["time"], rows["size"] = points["step"], points["time"], 1
    kinds[with_objects] = OBJECT
    return Columns(
        rows=bytearray(rows.tobytes()),
        ids=bytearray(points["id"].tobytes()),
        numbers=bytearray(points["value"].tobytes()),
        kinds=bytearray(kinds.tobytes()),
    )
