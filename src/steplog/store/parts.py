"""What journals and segments, the parts of an attempt, have in common for a reader."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

from steplog.store.files import Folder
from steplog.store.histogram import Histogram
from steplog.store.image import Image
from steplog.store.schema import HistogramRecord, ImageRecord, SegmentNames, StoredValue, TextRecord
from steplog.store.series import Points


class Moved(FileNotFoundError):
    """A listed file is gone, as a journal is once sealed. Look at the folder again."""


class Deferred(NamedTuple):
    """A histogram or image as stored, for a reader that will look at few of many."""

    record: HistogramRecord | ImageRecord
    folder: Folder


def type_of(value: object) -> str:
    """One of "scalar", "text", "histogram" and "image", for a value or its record."""
    if isinstance(value, Deferred):
        value = value.record
    if isinstance(value, Histogram | HistogramRecord):
        return "histogram"
    if isinstance(value, Image | ImageRecord):
        return "image"
    return "text" if isinstance(value, str | TextRecord) else "scalar"


@dataclass(slots=True)
class Place:
    """The attempt that a part is in."""

    folder: Folder
    report: Callable[[str, str], None]
    usual_rank: int = -1  # The `high_rank` of a point without extremes.
    defers: bool = False  # Whether histograms and images are restored as `Deferred`.
    is_damaged: bool = False

    def damaged(self, file: str, problem: str) -> None:
        self.is_damaged = True
        self.report(f"{self.folder}/{file}", problem)

    def restore(self, value: StoredValue) -> float | str | Histogram | Image | Deferred:
        """Raises ValueError for a value that makes no sense."""
        if isinstance(value, float | int | str):
            return float(value)
        if isinstance(value, TextRecord):
            return value.text
        if self.defers:
            return Deferred(value, self.folder)
        if isinstance(value, HistogramRecord):
            total = None if value.sum is None else float(value.sum)
            try:
                return Histogram(value.edges, value.counts, total, value.nonfinite)
            except OverflowError as error:
                raise ValueError(str(error)) from None
        load = partial(self.folder.read, value.path)
        return Image._stored(load, value.width, value.height, value.caption)


class Part(Protocol):
    """Points come in the order written, and may be read-only views."""

    sealed: bool  # If so, it never grows.

    def names(self) -> SegmentNames: ...

    def reaches(self, step: int) -> bool:
        """Whether it has a row at that step or a later one."""

    def most(self, name: str, start: int | None, stop: int | None) -> int:
        """An upper bound on how many `points` gives."""

    def points(self, name: str, start: int | None, stop: int | None) -> Points | None:
        """At least those with `start <= step < stop`."""

    def after(self, name: str, count: int) -> Points | None:
        """The points of `name` but for the first `count`, which are the same once sealed."""

    def types(self, known: Container[str]) -> dict[str, str]:
        """The `type_of` the first point of each name that is not `known`."""

    def everything(self) -> Iterator[tuple[str, Points]]: ...
