"""The rows of a W&B run, and the step of each value.

W&B numbers the rows, as `_step`. A series that `define_metric` ties to another is charted against
that one's latest value instead, and so it is here.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog.analysis.labels import natural
from steplog.importers.points import POINT, SourcePoints
from steplog.importers.source import shown
from steplog.importers.text.hparams import MAX_DEPTH
from steplog.store.format.schema import StoredObject
from steplog.values.histogram import MAX_BINS, Histogram, HistogramRecord
from steplog.values.text import TextRecord

_NONFINITE = ("NaN", "Infinity", "-Infinity")  # Older clients put these in quotes.
_BATCH = 1_000_000


def as_dict(items: Iterable[Any], into: dict[str, Any]) -> dict[str, Any]:
    """Add a record's items, each a path of keys and a value in JSON. May raise ValueError."""
    for item in items:
        holder, path = into, item.nested_key
        if len(path) > 1:
            if len(path) > MAX_DEPTH:
                raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
            for key in path[:-1]:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder = holder[key]
        holder[path[-1] if path else item.key] = json.loads(item.value_json)
    return into


class WandbHistory:
    def __init__(self, points: SourcePoints) -> None:
        self._points = points
        self.step_metrics: dict[str, str] = {}  # By name, which may end in "*".
        self._sessions: list[int] = []  # The first row of each.
        self._counts, self._times = array("q"), array("d")  # For each row.
        self._rows, self._ids, self._values = array("i"), array("i"), array("d")  # For each value.
        self._names: dict[str, int] = {}
        self._logged: set[str] = set()  # Also those that cannot be imported.
        self._objects: dict[int, StoredObject] = {}
        # W&B shuffles a row's names, and a heat map lists layers in the order of their first use.
        self._place = cache(natural)

    def begin_session(self) -> None:
        self._sessions.append(len(self._counts))

    def add_row(self, row: dict[str, Any], otherwise: float) -> None:
        """`otherwise` is its time if it has none."""
        count, time = row.get("_step"), row.get("_timestamp")
        if not (isinstance(count, int | float) and abs(count) < 2**62):
            count = self._counts[-1] + 1 if self._counts else 0
        self._counts.append(int(count))
        self._times.append(time if isinstance(time, int | float) and 0 < time < 1e11 else otherwise)
        self._logged.update(row)
        for name in sorted(row, key=self._place):
            if not name.startswith("_"):
                self._add(name, row[name], 1)

    def add_summary(self, summary: dict[str, Any], time: float) -> None:
        """Numbers that were set only in `run.summary` join the last row."""
        for name, value in summary.items():
            if name.startswith("_") or name in self._logged or name in self._names:
                continue
            if isinstance(value, int | float):
                if not self._counts:
                    self.add_row({}, time)
                self._add(name, value, 1)
            else:
                self._points.skip("A value of the summary that is no number", shown(name))

    def _add(self, name: str, value: Any, depth: int) -> None:
        if isinstance(value, dict) and "_type" not in value and depth < MAX_DEPTH:
            for key in sorted(value, key=self._place):
                self._add(f"{name}.{key}", value[key], depth + 1)
            return
        if value is None:
            return
        if isinstance(value, float) or value in _NONFINITE:
            value = float(value)
        elif isinstance(value, int):
            value = float(str(int(value)))  # which gives infinity where float() would raise
        elif (stored := _stored(value)) is not None:
            self._objects[len(self._values)], value = stored, np.nan
        else:
            kind = value.get("_type") if isinstance(value, dict) else "list"
            self._points.skip(f"A value of the type {shown(kind)}", shown(name))
            return
        self._rows.append(len(self._counts) - 1)
        self._ids.append(self._names.setdefault(name, len(self._names)))
        self._values.append(value)

    def hand_over(self, wanted: str | None) -> None:
        """`wanted` names the series that is the step of all others."""
        points, rows, ids = self._points, np.asarray(self._rows), np.asarray(self._ids)
        steps = self._count_through()[rows]
        kept = np.ones(len(self._names), bool)
        for axis, names in self._axes(wanted).items():
            tied = np.isin(ids, [self._names[name] for name in names])
            own = np.flatnonzero(ids == self._names[axis])
            values = np.asarray(self._values)[own]
            if not ((np.abs(values) < 2**62) & (values == np.floor(values))).all():
                points.notes.append(
                    f"{shown(axis)} is not all whole numbers, so the step is _step."
                )
                continue
            latest = np.searchsorted(rows[own], rows[tied], side="right")
            steps[tied] = np.concatenate(([0], values))[latest]
            kept[self._names[axis]] = axis not in names
            if wanted is None:
                points.notes.append(
                    f"The step is {shown(axis)} where define_metric says so. "
                    "To use W&B's own, pass --step _step."
                )
        places = np.flatnonzero(kept[ids])
        new_ids = np.array([points.id(n) if kept[i] else -1 for n, i in self._names.items()])
        for first in range(0, len(places), _BATCH):
            some = places[first : first + _BATCH]
            part = np.empty(len(some), POINT)
            part["step"], part["time"] = steps[some], np.asarray(self._times)[rows[some]]
            part["id"], part["value"] = new_ids[ids[some]], np.asarray(self._values)[some]
            blank = np.flatnonzero(np.isnan(part["value"]))
            pairs = zip(blank.tolist(), some[blank].tolist(), strict=True)
            points.extend(part, {at: self._objects[i] for at, i in pairs if i in self._objects})
        self._mark_sessions(np.searchsorted(rows[places], self._sessions).tolist())

    def _count_through(self) -> np.ndarray:
        """An offline client does not know how far a run has got, and counts from 0 again."""
        counts, moved = np.array(self._counts), 0
        for first, stop in pairwise([*self._sessions, len(counts)]):
            if 0 < first < stop and np.array_equal(counts[first:stop], np.arange(stop - first)):
                counts[first:stop] += counts[first - 1] + 1
                moved += 1
        if moved:
            self._points.notes.append(
                "W&B counted _step from 0 again when the run was resumed. Here it counts on."
            )
        return counts

    def _axes(self, wanted: str | None) -> dict[str, list[str]]:
        """For each series that is the step of others, their names."""
        if wanted == "_step":
            return {}
        if wanted in self._names:
            return {wanted: list(self._names)}
        if wanted is not None:
            self._points.notes.append(f"It has no {shown(wanted)}, so it keeps its own step.")
        globs = sorted((each for each in self.step_metrics if each.endswith("*")), key=len)
        axes: dict[str, list[str]] = {}
        for name in self._names:
            rules = (name, *(glob for glob in reversed(globs) if name.startswith(glob[:-1])))
            axis = next(filter(None, map(self.step_metrics.get, rules)), None)
            if axis in self._names:
                axes.setdefault(axis, []).append(name)
        return axes

    def _mark_sessions(self, starts: list[int]) -> None:
        """A session that goes on from the last is an attempt. Of another, the steps must tell."""
        points, steps = self._points, self._points.all()["step"]
        points.file_starts += starts
        reached = None
        for first, stop in pairwise([*starts, len(steps)]):
            if first < stop:
                low, high = int(steps[first:stop].min()), int(steps[first:stop].max())
                if reached is not None and low > reached:
                    points.declared[first] = low
                reached = high if reached is None else max(reached, high)


def _stored(value: Any) -> StoredObject | None:
    if isinstance(value, str):
        return TextRecord(encodable(value))
    if isinstance(value, dict) and value.get("_type") == "histogram":
        with suppress(ValueError, TypeError, KeyError, OverflowError):
            found = Histogram(value["bins"], value["values"])
            if len(found.counts) <= MAX_BINS and found.count < 2**63:
                return HistogramRecord(found.edges, found.counts)
    return None
