"""The points of a source, in the order written, as every reader hands them over.

They stay in memory, at 28 bytes each, since a restart shows only once all are known. Pictures wait
in a scratch folder.
"""

from __future__ import annotations

import copy
from array import array
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steplog._base.escaping import encodable
from steplog.importers.source import SourceError
from steplog.store.format.schema import Status, StoredObject, image_name
from steplog.values.image import ImageRecord

MAX_POINTS = 100_000_000
MAX_NAMES = 1_000_000
_MAX_CAUSES = 50
POINT = np.dtype([("step", "i8"), ("time", "f8"), ("value", "f8"), ("id", "i4")])
_NO_BOUNDS = np.full(2, np.nan).tobytes()


class AttemptPlan(NamedTuple):
    """How a source's points are shared out among attempts."""

    of: np.ndarray  # For each point its attempt, counted from 0.
    starts: list[int | None]  # The first step that each replaces, or None for all.
    steps: np.ndarray | None = None  # For each point, in place of the steps as read.


def order_by_time(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The order that merges parts with these times. Each stays in order, whatever its clock did."""
    return np.argsort(np.concatenate([np.maximum.accumulate(t) for t in parts]), kind="stable")


class SourcePoints:
    def __init__(self, source: Path, scratch: Path) -> None:
        self.source, self.scratch = source, scratch
        self.ids: dict[str, int] = {}  # In order of first use.
        self.objects: dict[int, StoredObject] = {}  # By place, for points that are no numbers.
        self.file_starts: list[int] = []  # Places.
        self.jobs: list[int] = []  # For each file, the first of those that its job wrote with it.
        self.declared: dict[int, int] = {}  # By place: the first step after a declared restart.
        self.lines = array("q")  # For each point of a text file.
        self.config: dict[str, Any] = {}
        self.notes: list[str] = []
        # What only some tools record of a run. `description` becomes its notes.
        self.name: str | None = None
        self.tags: list[str] = []
        self.description: str | None = None
        self.status: Status | None = None
        self.error: str | None = None
        self.started: float | None = None
        self.flush_every = 0.0  # Seconds, if its writer is known to hold points back.
        #: Bytes that are read in place of a text file's own, by whoever follows its growth.
        self.excerpt: bytes | None = None
        self.arrivals: list[tuple[int, int]] = []  # The place and count of each `extend`.
        #: Where files end inside a record, as they may while growing.
        self.torn_ends: list[str] = []
        self._data = bytearray()
        self._bounds = bytearray()  # Empty until a point has some.
        self._images = 0
        self._skipped: Counter[str] = Counter()
        self._first: dict[str, str] = {}
        self._damaged: set[str] = set()  # Causes.

    def __len__(self) -> int:
        return len(self._data) // POINT.itemsize

    def id(self, name: str) -> int:
        if len(self.ids) > MAX_NAMES:
            raise self._too_many(f"{MAX_NAMES:,} series")
        return self.ids.setdefault(encodable(name), len(self.ids))

    def ids_of(self, names: Iterable[str]) -> np.ndarray:
        """Indexed by the ids that another reading gave to `names`, it gives these points' own."""
        return np.array(list(map(self.id, names)), np.int32)

    def extend(
        self,
        points: np.ndarray,
        objects: dict[int, StoredObject],
        bounds: np.ndarray | None = None,
        at: int | None = None,
    ) -> None:
        """`objects` are by place in `points`. `bounds` has a low and a high for each, or NaNs.

        `at` is the place where they go, if not the end.
        """
        size, count = len(self), len(points)
        first = size if at is None else at
        if size + count > MAX_POINTS:
            raise self._too_many(f"{MAX_POINTS:,} points")
        if not count:
            return
        if first < size:
            self.objects = {i + count * (i >= first): each for i, each in self.objects.items()}
        self.objects.update((first + place, value) for place, value in objects.items())
        if bounds is not None or self._bounds:
            self._bounds = self._bounds or bytearray(_NO_BOUNDS * size)
            given = None if bounds is None else np.asarray(bounds, np.float64).tobytes()
            start = first * len(_NO_BOUNDS)
            self._bounds[start:start] = given or _NO_BOUNDS * count
        self._data[first * POINT.itemsize : first * POINT.itemsize] = points.tobytes()
        self.arrivals.append((first, count))

    def all(self) -> np.ndarray:
        return np.frombuffer(self._data, POINT)

    def bounds(self) -> np.ndarray | None:
        return np.frombuffer(self._bounds).reshape(-1, 2) if self._bounds else None

    def rearranged(self, order: np.ndarray) -> SourcePoints:
        """A view for finding restarts: of all that goes by place, only the points are moved."""
        view = copy.copy(self)
        view._data = bytearray(len(self._data))
        np.take(self.all(), order, out=view.all(), mode="clip")
        return view

    def keep_image(self, png: bytes, width: int, height: int) -> ImageRecord:
        self._images += 1
        record = ImageRecord(image_name(self._images), width, height)
        (self.scratch / "images").mkdir(exist_ok=True)
        (self.scratch / record.path).write_bytes(png)
        return record

    def skip(self, cause: str, where: str, count: int = 1, *, damaged: bool = False) -> None:
        """`damaged` tells a fault of the file from a sound thing that a run has no place for."""
        if cause not in self._first and len(self._first) >= _MAX_CAUSES:
            cause = "Other things that cannot be imported"
        if damaged:
            self._damaged.add(cause)
        self._skipped[cause] += count
        self._first.setdefault(cause, where)

    def skipped(self) -> tuple[str, ...]:
        return tuple(self._sentences(self._skipped, with_torn_ends=True))

    def damage(self, with_torn_ends: bool) -> list[str]:
        """The part of `skipped` that is lost to a fault."""
        return self._sentences(filter(self._damaged.__contains__, self._skipped), with_torn_ends)

    def _sentences(self, causes: Iterable[str], with_torn_ends: bool) -> list[str]:
        found = [(cause, self._first[cause], self._skipped[cause]) for cause in causes]
        if with_torn_ends and self.torn_ends:
            found.append(("An unfinished last record", self.torn_ends[0], len(self.torn_ends)))
        return [
            f"{cause} ({where}{f', and {n - 1:,} more' if n > 1 else ''})."
            for cause, where, n in found
        ]

    def _too_many(self, limit: str) -> SourceError:
        problem = f"it has more than the limit of {limit}. Import it in parts."
        return SourceError.at(self.source, None, problem)
