"""A source's points by series. A point's *place* is its index in the order written."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from steplog.importers.points import SourcePoints
from steplog.importers.text.sheet import EPOCH_NAMES


class SeriesSteps(NamedTuple):
    """The steps of one series, in the order written."""

    id: int
    places: np.ndarray
    steps: np.ndarray

    def opening(self) -> tuple[int, int]:
        """Its first step, and the first that is higher. Going below the second is starting over."""
        first = int(self.steps[0])
        return first, max(int(self.steps[(self.steps > first).argmax()]), first + 1)

    def crosses(self, marks: list[int], indices: np.ndarray) -> np.ndarray:
        """Whether one of the sorted places `marks` lies between each such point and the next."""
        before = np.searchsorted(marks, self.places[indices], side="right")
        crosses: np.ndarray = before != np.searchsorted(
            marks, self.places[indices + 1], side="right"
        )
        return crosses


class History:
    def __init__(self, points: SourcePoints, steps: np.ndarray) -> None:
        self.points, self.steps = points, steps
        self.ids = points.all()["id"].astype(np.min_scalar_type(len(points.ids)))
        self.order = np.argsort(self.ids, kind="stable")
        self.ordered_steps = steps[self.order]
        self.counts = np.bincount(self.ids)
        self.ends = self.counts.cumsum()
        self.starts = self.ends - self.counts
        back = np.flatnonzero(self.ordered_steps[1:] < self.ordered_steps[:-1])
        owners, next_owners = self.ids[self.order[back]], self.ids[self.order[back + 1]]
        #: How often each series goes back.
        self.backs = np.bincount(owners[owners == next_owners], minlength=len(self.counts))

    def course(self, id: int) -> SeriesSteps:
        part = slice(self.starts[id], self.ends[id])
        return SeriesSteps(id, self.order[part], self.ordered_steps[part])

    def rows(self, first: int, stop: int) -> np.ndarray:
        """For the points at these places, a count of rows: neighbours with one step and line."""
        steps = self.steps[first:stop]
        is_next = steps[1:] != steps[:-1]
        if self.points.lines:
            is_next |= np.diff(self.points.lines[first:stop]) != 0
        return np.append(0, is_next.cumsum())

    def renumber(self, by_id: dict[int, np.ndarray]) -> None:
        """The array that was `steps` stays as it is."""
        steps = self.steps.copy()
        for id, own in by_id.items():
            steps[self.course(id).places] = own
        self.steps, self.ordered_steps = steps, steps[self.order]

    @cached_property
    def previous(self) -> np.ndarray:
        """For each point, the place of the one before it in its series, or -1."""
        previous = np.empty(len(self.order), np.int32)
        previous[self.order[1:]] = self.order[:-1]
        previous[self.order[self.starts[self.counts > 0]]] = -1
        return previous

    def file_openings(self, course: SeriesSteps) -> tuple[np.ndarray, np.ndarray]:
        """For each point but the first: is it the series' first in a file, and was that file
        being written before the previous one had ended, as by another rank?
        """
        opens = np.zeros(len(course.places) + 1, bool)
        opens[np.searchsorted(course.places, self.points.file_starts)] = True
        opens, times = opens[1:-1], self.points.all()["time"]
        at, together = np.flatnonzero(opens), np.zeros(len(opens), bool)
        together[at] = times[course.places[at + 1]] < times[course.places[at]]
        return opens, together


def epoch_id(points: SourcePoints) -> int | None:
    """The series that counts epochs or the like. Hugging Face's event files call it train/epoch."""
    ids = {name.casefold(): id for name, id in points.ids.items()}
    return next((ids[name] for name in (*EPOCH_NAMES, "train/epoch") if name in ids), None)
