"""Reads the lines that were added to a text file, with the reader that read the rest.

A reader takes decisions from whole columns: which is the step, the decimal mark, what names a
series. So the new lines are read behind a few *witnesses*: the header, the first rows, each series'
first row, and the last row. If those give the points that they gave before, the decisions are the
same, and the remaining points are the new ones. Otherwise the whole file must be read again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from steplog.importers.bookmark import Bookmark
from steplog.importers.formats import FORMATS
from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, SourceError, reading
from steplog.importers.text.textfiles import MAX_BYTES

_FIRST_ROWS = 20


class GrowingText:
    """In CSV, a last line without its end may hold half a number. It is read as an import reads it,
    until the writer is known to end its lines. From then on it waits while `is_written`.
    """

    def __init__(self, cuts_lines: bool) -> None:
        self._mark = Bookmark()
        self._witnesses = b""
        self._testimony: list[Any] | None = None  # None until the first reading.
        self._count = 0  # Of the witnesses' points.
        self.cuts_lines = cuts_lines  # Whether a line that was read has gone on afterwards.
        self.is_written = False
        self.holds_back = False

    def read(self, source: Source, points: SourcePoints, options: ReadOptions) -> bool:
        """Add what is new to `points`. False if they are no longer what the file starts with."""
        with reading(source.path), source.path.open("rb") as file:
            if (size := self._mark.look(file)) is None:
                return False
            if size > MAX_BYTES:  # Reading it whole gives the refusal.
                return False
            file.seek(self._mark.offset)
            new = file.read(size - self._mark.offset)
        is_open = not self._witnesses.endswith((b"\n", b"\r"))
        if source.kind == "csv" and self.is_written and (self.cuts_lines or not is_open):
            new = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
        self.holds_back = self._mark.offset + len(new) < size
        if self._testimony is None:
            self._parse(source, points, new, options)
            self._choose_witnesses(points, new)
        elif new:
            trial, excerpt = SourcePoints(points.source, points.scratch), self._witnesses + new
            try:
                self._parse(source, trial, excerpt, options)
            except SourceError:  # Only the whole file gives the right line number.
                return False
            if _testimony(trial, np.arange(min(self._count, len(trial)))) != self._testimony:
                self.cuts_lines |= is_open and not new.startswith((b"\n", b"\r"))
                return False
            if self._has_new_damage(source, trial, options):  # Its line number is wanted, too.
                return False
            self._take(trial, points)
            self._choose_witnesses(trial, excerpt)
        self._mark.advance(new)
        return True

    def _parse(
        self, source: Source, points: SourcePoints, data: bytes, options: ReadOptions
    ) -> None:
        points.excerpt = data
        FORMATS[source.kind].read(source, points, options)
        points.excerpt = None

    def _has_new_damage(self, source: Source, trial: SourcePoints, options: ReadOptions) -> bool:
        if not (damage := trial.damage(with_torn_ends=False)):
            return False
        before = SourcePoints(trial.source, trial.scratch)
        self._parse(source, before, self._witnesses, options)
        return damage != before.damage(with_torn_ends=False)

    def _take(self, trial: SourcePoints, points: SourcePoints) -> None:
        first, bounds = self._count, trial.bounds()
        part = trial.all()[first:].copy()
        part["id"] = points.ids_of(trial.ids)[part["id"]]
        objects = {at - first: value for at, value in trial.objects.items() if at >= first}
        # Only their order and which points share a line can matter from here on.
        lines = np.array(trial.lines[max(first - 1, 0) :], np.int64)
        if first:
            lines = lines[1:] - lines[0] + points.lines[-1]
        points.lines.frombytes(lines.tobytes())
        points.extend(part, objects, None if bounds is None else bounds[first:])
        points.config = trial.config

    def _choose_witnesses(self, points: SourcePoints, data: bytes) -> None:
        lines = np.frombuffer(points.lines, np.int64)
        line_ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 10) + 1
        places = np.arange(len(points))
        self._witnesses = data
        if len(points) and len(lines) == len(points):
            rows = np.flatnonzero(np.diff(lines, prepend=0))  # The place of each one's first point.
            firsts = np.full(len(points.ids), len(points) - 1)
            np.minimum.at(firsts, points.all()["id"], places)
            chosen = np.zeros(len(rows), bool)
            chosen[:_FIRST_ROWS] = chosen[-1] = True
            chosen[np.searchsorted(rows, firsts, side="right") - 1] = True
            # A row reaches to the next one, and the first takes in all that is above it.
            edges = np.r_[0, np.r_[0, line_ends].take(lines[rows[1:]] - 1, mode="clip"), len(data)]
            spans = zip(edges[:-1][chosen].tolist(), edges[1:][chosen].tolist(), strict=True)
            self._witnesses = b"".join(data[start:end] for start, end in spans)
            places = places[np.repeat(chosen, np.diff(rows, append=len(points)))]
        self._testimony, self._count = _testimony(points, places), len(places)


def _testimony(points: SourcePoints, places: np.ndarray) -> list[Any]:
    """All that a reader made of the points at `places`, but for times, which may be the file's."""
    part, names, bounds = points.all()[places], list(points.ids), points.bounds()
    return [
        [names[id] for id in part["id"].tolist()],
        part["step"].tobytes(),
        part["value"].tobytes(),
        None if bounds is None else bounds[places].tobytes(),
        [points.objects.get(place) for place in places.tolist()],
    ]
