"""The records of an event file to points.

Scalar events differ only in their time, their step and the bytes of their floats. With those taken
out, what is left is a *template*: each is parsed once, and NumPy reads all events that share it.
Every other event is parsed by itself, to the same result.
"""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steplog.importers.points import POINT, SourcePoints
from steplog.importers.source import shown
from steplog.importers.tensorboard.frames import Frames, at_byte, gather
from steplog.importers.tensorboard.protobuf import Proto
from steplog.importers.tensorboard.summaries import Summaries, Unsupported
from steplog.store.format.schema import StoredObject

_TIME, _STEP, _SUMMARY, _SESSION = 1, 2, 5, 7
_TIME_KEY, _STEP_KEY, _SUMMARY_KEY = 0x09, 0x10, 0x2A
_OTHER_FIELDS = {4: "A graph", 6: "A log message", 8: "A profile", 9: "A graph"}
_FEW = 8  # So few events of one size are not worth a template.
_LAYOUTS = 4  # Tried for each size.

Layout = list[tuple[int, str]]  # The place and type of each float.


class Events(NamedTuple):
    """The points of some records, in the order written."""

    names: list[str]  # In order of first use. A point's `id` is a place in this list.
    points: np.ndarray
    objects: dict[int, StoredObject]
    restarts: list[tuple[int, int]]  # The place and the step of each that is declared.


class Chunk:
    def __init__(
        self, frames: Frames, path: Path, summaries: Summaries, points: SourcePoints
    ) -> None:
        self._frames, self._path, self._summaries, self._points = frames, path, summaries, points
        self._times, self._steps, self._rests, self._usual = _heads(frames)
        self._unread = np.ones(len(frames.starts), bool)
        self._names: defaultdict[str, int] = defaultdict(count().__next__)
        # Events, and for each its name and value. One event's points stay in order.
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._singles: list[tuple[int, int, float | StoredObject]] = []
        self._restarts: list[int] = []

    def read(self) -> Events:
        sizes = np.where(self._usual, self._frames.ends - self._rests, 0)
        order = np.argsort(sizes, kind="stable")
        for events in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
            for _ in range(_LAYOUTS):
                if len(events) >= _FEW and sizes[events[0]]:
                    events = self._read_alike(events, int(sizes[events[0]]))
        for event in np.flatnonzero(self._unread).tolist():
            try:
                self._read_one(event)
            except ValueError as error:
                self._points.skip(f"A malformed event: {error}", self._where(event), damaged=True)
        return self._in_order()

    def _template(self, rest: bytes) -> tuple[list[str], Layout]:
        """Empty unless the event holds floats and nothing else."""
        try:
            event = Proto(rest)
            values = event.child(_SUMMARY).children(1)
            layout = [found for value in values if (found := self._summaries.float_at(value))]
        except ValueError:
            return [], []
        if list(event.spans) != [_SUMMARY] or len(layout) < len(values):
            return [], []
        return list(map(self._summaries.tag, values)), layout

    def _read_alike(self, events: np.ndarray, size: int) -> np.ndarray:
        """Read the events that have floats where the first has them. Gives those left to try."""
        data, rests = self._frames.data, self._rests[events]
        layout = self._template(data[rests[0] : rests[0] + size])[1]
        if not layout:
            return events[1:]
        blanked = gather(data, rests, f"V{size}")
        for place, dtype in layout:
            blanked.view(np.uint8).reshape(-1, size)[:, place : place + int(dtype[-1])] = 0
        templates: defaultdict[bytes, int] = defaultdict(count().__next__)
        which = np.fromiter(map(templates.__getitem__, blanked.tolist()), np.intp)
        names = np.full((len(templates), len(layout)), -1)
        for i, template in enumerate(templates):
            tags, its_layout = self._template(template)
            if its_layout == layout:
                names[i] = [self._names[tag] for tag in tags]
        fits = names[which, 0] >= 0
        for i, (place, dtype) in enumerate(layout):
            values = gather(data, rests[fits] + place, dtype)
            self._parts.append((events[fits], names[which[fits], i], values))
        self._unread[events[fits]] = False
        left: np.ndarray = events[~fits]
        return left

    def _read_one(self, i: int) -> None:
        frames = self._frames
        event = Proto(frames.data, int(frames.starts[i]), int(frames.ends[i]))
        self._times[i], self._steps[i] = event.double(_TIME), event.integer(_STEP)
        if not math.isfinite(self._times[i]):
            raise ValueError("its time is not finite")
        if event.child(_SESSION).integer(1) == 1:  # START, as SummaryWriter's purge_step writes.
            self._restarts.append(i)
        for field in event.spans.keys() & _OTHER_FIELDS.keys():
            self._points.skip(f"{_OTHER_FIELDS[field]}, which is no series", self._where(i))
        for value in event.child(_SUMMARY).children(1):
            try:
                read = self._summaries.read(value)
            except Unsupported as cause:
                where = f"{shown(self._summaries.tag(value))} at step {self._steps[i]}"
                self._points.skip(str(cause), where)
            else:
                self._singles += [(i, self._names[name], item) for name, item in read]

    def _in_order(self) -> Events:
        singles = self._singles
        first = (
            np.array([event for event, _, _ in singles], np.intp),
            np.array([name for _, name, _ in singles], np.intp),
            np.array([v if isinstance(v, float) else np.nan for _, _, v in singles]),
        )
        with np.errstate(invalid="ignore"):  # Widening a signalling NaN.
            events, names, values = map(np.concatenate, zip(first, *self._parts, strict=True))
        order = np.argsort(events, kind="stable")
        events, names = events[order], names[order]
        firsts = np.full(len(self._names), len(names))
        np.minimum.at(firsts, names, np.arange(len(names)))
        by_use, tags = np.argsort(firsts), list(self._names)
        restarts = [(int(np.searchsorted(events, i)), int(self._steps[i])) for i in self._restarts]
        part = np.empty(len(events), POINT)
        part["step"], part["time"] = self._steps[events], self._times[events]
        part["id"], part["value"] = np.argsort(by_use)[names], values[order]
        places = np.flatnonzero(order < len(singles)).tolist()
        pairs = zip(places, singles, strict=True)
        objects = {at: v for at, (_, _, v) in pairs if not isinstance(v, float)}
        return Events([tags[i] for i in by_use.tolist()], part, objects, restarts)

    def _where(self, event: int) -> str:
        return at_byte(self._path, self._frames.offset + self._frames.starts[event])


def _heads(frames: Frames) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each event's time, its step, where the rest starts, and if that is a summary as expected."""
    data, starts, ends, _ = frames
    octets, last = np.frombuffer(data, np.uint8), len(data) - 1
    times = gather(data, np.minimum(starts + 1, last - 7), "<f8")
    usual = (octets[starts] == _TIME_KEY) & (ends - starts > 10) & np.isfinite(times)
    rests, steps = np.minimum(starts + 9, last), np.zeros(len(starts), np.int64)
    going = np.flatnonzero(usual & (octets[rests] == _STEP_KEY))  # A step of 0 is left out.
    rests[going] += 1
    for shift in range(0, 63, 7):
        byte = octets.take(rests[going], mode="clip")
        steps[going] |= (byte & 127).astype(np.int64) << shift
        rests[going] += 1
        going = going[byte >= 128]
    usual[going] = False  # A negative step.
    usual &= (rests < ends) & (octets.take(rests, mode="clip") == _SUMMARY_KEY)
    return times, steps, rests, usual
