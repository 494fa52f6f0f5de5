"""Points to the attempts of a run folder.

The files are written directly, on the caller's thread. The store's `Writer` would pass every point
through JSON, and drops rather than waits.
"""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np

from steplog._base.escaping import encodable, spell
from steplog.importers.points import AttemptPlan, SourcePoints
from steplog.store.format.schema import (
    FIRST_FORMAT,
    MANIFEST,
    ROWS,
    Manifest,
    RowRecord,
    Start,
    Status,
    encode_manifest,
    pack_config,
)
from steplog.store.write.columns import EXTREMES, OBJECT, ROW, WITH_EXTREMES, Columns
from steplog.store.write.disk import AttemptFiles
from steplog.store.write.encoding import encode_lines
from steplog.values.image import ImageRecord

SEGMENT_POINTS = 1_000_000
JOURNAL_POINTS = 10_000
_NEVER = 2**62


class RunCopy:
    """A source's run folder. One that `grows` may be read while more is added."""

    def __init__(self, run: Path, grows: bool) -> None:
        self.run, self._grows = run, grows
        self._attempts: list[_AttemptCopy] = []

    def write(
        self,
        name: str,
        points: SourcePoints,
        attempts: AttemptPlan,
        status: Status,
        new: np.ndarray | None = None,
    ) -> None:
        """Add the points at the places `new`, or all. `status` is that of the last attempt."""
        for start in (starts := attempts.starts[len(self._attempts) :]):
            self._attempts.append(_AttemptCopy(self.run, start if self._attempts else None))
        if starts and new is not None:  # A reader takes rows without a manifest for damage.
            self._describe(name, points, status)
        self._add(points, attempts, new)
        self._describe(name, points, status)
        for attempt in () if self._grows else self._attempts:
            attempt.files.sync()

    def _add(self, points: SourcePoints, attempts: AttemptPlan, new: np.ndarray | None) -> None:
        owners = attempts.of if new is None else attempts.of[new]
        order = np.argsort(owners.astype(np.min_scalar_type(len(self._attempts))), kind="stable")
        ends = np.bincount(owners, minlength=len(self._attempts)).cumsum()
        shares = np.split(order if new is None else new[order], ends[:-1])
        with_objects = np.fromiter(points.objects, np.int64, len(points.objects))
        for attempt, share in zip(self._attempts, shares, strict=True):
            for first in range(0, len(share), SEGMENT_POINTS):
                places = share[first : first + SEGMENT_POINTS]
                columns = _columns(points, places, with_objects, attempts.steps)
                for image in (each for each in columns.objects if isinstance(each, ImageRecord)):
                    attempt.files.put(image.path, (points.scratch / image.path).read_bytes())
                    if not self._grows:  # Otherwise a restart may yet move it to another attempt.
                        os.unlink(points.scratch / image.path)
                attempt.add(columns, list(points.ids), JOURNAL_POINTS * self._grows)

    def _describe(self, name: str, points: SourcePoints, status: Status) -> None:
        config, nonfinite = pack_config(points.config)
        firsts = [attempt.times[0] for attempt in self._attempts if attempt.times]
        last = min([*firsts, points.started or math.inf]) if firsts else points.started or 0.0
        for attempt in self._attempts:
            is_last = attempt is self._attempts[-1]
            # A series that stays whole brings early points into the last attempt.
            before, (first, last) = last, attempt.times or (last, last)
            first = before if attempt is self._attempts[0] else min(max(first, before), last)
            manifest = Manifest(
                format_version=FIRST_FORMAT,
                name=encodable(points.name or name),
                tags=list(map(encodable, points.tags)) or None,
                notes=points.description and encodable(points.description),
                status=status if is_last else "interrupted",
                error=encodable(points.error) if is_last and points.error else None,
                tentative=self._grows,
                created=first,
                heartbeat=last,
                start=attempt.start,
                last_step=attempt.last_step,
                config=config,
                config_nonfinite=nonfinite,
            )
            if self._grows:  # Whoever adds to it says when it has ended.
                manifest.heartbeat_timeout = _NEVER
            attempt.put_manifest(encode_manifest(manifest))


class _AttemptCopy:
    def __init__(self, run: Path, from_step: int | None) -> None:
        self.files = AttemptFiles(run, file_bytes=_NEVER)
        self.start = Start(None if from_step is None or from_step == -(2**63) else from_step - 1)
        self.times: tuple[float, float] | None = None  # The earliest and the latest.
        self.last_step: int | None = None
        self._journal = Columns()  # What the open journal holds.
        self._manifest = b""

    def add(self, columns: Columns, names: list[str], journal_points: int) -> None:
        """A few points go to the journal. Once they are many, a segment takes its place."""
        rows = np.frombuffer(columns.rows, ROW)
        times = [float(rows["time"].min()), float(rows["time"].max()), *(self.times or ())]
        self.times, step = (min(times), max(times)), int(rows["step"].max())
        self.last_step = step if self.last_step is None else max(step, self.last_step)
        self._journal.extend(columns)
        if len(self._journal.kinds) <= journal_points:
            self.files.append(ROWS, encode_lines(_records(columns, names)))
            self.files.release()
            return
        from steplog.store.write.segment_writing import encode_segment

        segment = encode_segment(self._journal, names, self.files.number, lambda: False)
        assert segment is not None
        self.files.replace_journal(self.files.journal, segment, lambda: False)
        self.files.end_journal()
        self._journal = Columns()

    def put_manifest(self, manifest: bytes) -> None:
        if manifest != self._manifest:
            self.files.put(MANIFEST, manifest)
            self._manifest = manifest


def _columns(
    points: SourcePoints, places: np.ndarray, with_objects: np.ndarray, steps: np.ndarray | None
) -> Columns:
    """A row for each of the points at `places`, which rise."""
    unbroken = places[-1] - places[0] + 1 == len(places)
    which = slice(places[0], places[-1] + 1) if unbroken else places  # Several times as fast.
    part, columns = points.all()[which], Columns()
    rows, kinds = np.zeros(len(part), ROW), np.zeros(len(part), np.uint8)
    rows["step"] = part["step"] if steps is None else steps[which]
    rows["time"], rows["size"] = part["time"], 1
    if (bounds := points.bounds()) is not None:
        telling = ~np.isnan(bounds[which]).all(axis=1)
        kinds[telling] = WITH_EXTREMES
        extremes = np.empty(np.count_nonzero(telling), EXTREMES)
        (extremes["low"], extremes["high"]), extremes["high_rank"] = bounds[which][telling].T, 0
        columns.extremes += extremes.tobytes()
    if len(with_objects):
        kinds[np.isin(places, with_objects)] = OBJECT
        columns.objects = [points.objects[place] for place in places[kinds == OBJECT].tolist()]
    columns.rows += rows.tobytes()
    columns.ids += part["id"].tobytes()
    columns.numbers += part["value"].tobytes()
    columns.kinds += kinds.tobytes()
    return columns


def _records(columns: Columns, names: list[str]) -> list[RowRecord]:
    """The same as a journal's rows."""
    objects = iter(columns.objects)
    extremes = iter(np.frombuffer(columns.extremes, EXTREMES).tolist())
    rows = np.frombuffer(columns.rows, ROW)[["step", "time"]].tolist()
    ids, numbers = np.frombuffer(columns.ids, np.int32), np.frombuffer(columns.numbers)
    records = []
    for head, id, number, kind in zip(
        rows, ids.tolist(), numbers.tolist(), columns.kinds, strict=True
    ):
        value = next(objects) if kind == OBJECT else spell(number)
        records.append(record := RowRecord(head[0], head[1], {names[id]: value}))
        if kind == WITH_EXTREMES:
            low, high, rank = next(extremes)
            record.extremes = {names[id]: (spell(low), spell(high), rank)}
    return records
