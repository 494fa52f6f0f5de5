"""Which of a run's points a target lacks, and those points as rows.

A point is known by its name, its step and its mark: its number, or a digest of any other value.
"""

import hashlib
import heapq
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from steplog.store.read.reader import RunReader


class Points(NamedTuple):
    name: str
    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray

    def take(self, chosen: np.ndarray) -> "Points":
        return Points(self.name, self.steps[chosen], self.values[chosen], self.times[chosen])

    def marks(self, mark: Callable[[Any], float]) -> np.ndarray:
        if self.values.dtype != object:
            return self.values
        return np.array([mark(value) for value in self.values], np.float64)


class Held:
    """The points that a target has, at 16 bytes each."""

    def __init__(self) -> None:
        self._steps: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
        self._marks: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, key: str, step: int, mark: float) -> None:
        self._steps[key].append(step)
        self._marks[key].append(mark)

    def lacks(self, key: str, steps: np.ndarray, marks: np.ndarray) -> np.ndarray:
        return absent(steps, marks, self._steps[key], self._marks[key])


def absent(steps: Any, marks: Any, among_steps: Any, among_marks: Any) -> np.ndarray:
    """For each point of the first kind, whether none of the second is the same."""
    return ~np.isin(_pairs(steps, marks), _pairs(among_steps, among_marks))


def _pairs(steps: Any, marks: Any) -> np.ndarray:
    numbers = np.asarray(marks, np.float64)
    # Bits are compared, so there must be one NaN and one zero.
    bits = np.where(np.isnan(numbers), math.nan, numbers + 0.0).view(np.int64)
    return np.stack([np.asarray(steps, np.int64), bits], axis=1).view("V16").ravel()


def digest(text: str) -> float:
    return float(int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:6]))


def committed(reader: RunReader) -> Iterator[Points]:
    """Each visible series. Provisional points wait, unless nothing is left to replace them."""
    is_over = reader.status != "running"
    for name in reader.names():
        series = reader.series(name)
        points = Points(name, series.steps, series.values, series.times)
        yield points if is_over else points.take(~series.provisional)


def rows(series: Iterable[Points]) -> Iterator[tuple[int, float, dict[str, Any]]]:
    """The step, time and values of a row for each step, in order."""
    columns = [zip(map(int, s.steps), s.times, repeat(s.name), s.values) for s in series]
    for step, group in groupby(heapq.merge(*columns, key=itemgetter(0)), key=itemgetter(0)):
        points = list(group)
        yield step, float(points[0][1]), {name: _plain(value) for _, _, name, value in points}


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, np.floating) else value
