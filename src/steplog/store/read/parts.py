"""What journals and segments, the parts of an attempt, have in common for a reader."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from steplog._base.settings import DEFAULT, Settings
from steplog.store.format.files import Folder
from steplog.store.format.schema import SegmentNames, StoredValue
from steplog.store.read.series import StoredPoints
from steplog.values import TYPES, Record, Value, type_of


class Moved(FileNotFoundError):
    """A listed file is gone, as a journal is once sealed. Look at the folder again."""


class Deferred(NamedTuple):
    """A value other than text as stored, for a reader that will look at few of many."""

    record: Record
    folder: Folder


def type_name(value: object) -> str:
    """The name in `TYPES` of a value or its record, or "scalar"."""
    found = type_of(value.record if isinstance(value, Deferred) else value)
    return "scalar" if found is None else found.name


@dataclass(slots=True)
class AttemptFolder:
    """The attempt that a part is in."""

    folder: Folder
    report: Callable[[str, str], None]
    settings: Settings = DEFAULT
    defers: bool = False  # Whether values other than text are restored as `Deferred`.
    usual_rank: int = -1  # The `high_rank` of a point without extremes.
    is_damaged: bool = False

    def damaged(self, file: str, problem: str) -> None:
        self.is_damaged = True
        self.report(f"{self.folder}/{file}", problem)

    def restore(self, value: StoredValue) -> Value:
        """Raises ValueError for a value that makes no sense."""
        if isinstance(value, float | int | str):
            return float(value)
        kind = TYPES[type_name(value)]
        if self.defers and kind.value_class is not str:
            return Deferred(value, self.folder)
        return kind.from_record(value, self.folder.read)


class Part(Protocol):
    """Points come in the order written, and may be read-only views."""

    sealed: bool  # If so, it never grows.

    def names(self) -> SegmentNames: ...

    def reaches(self, step: int) -> bool:
        """Whether it has a row at that step or a later one."""

    def most(self, name: str, start: int | None, stop: int | None) -> int:
        """An upper bound on how many `points` gives."""

    def points(self, name: str, start: int | None, stop: int | None) -> StoredPoints | None:
        """At least those with `start <= step < stop`."""

    def after(self, name: str, count: int) -> StoredPoints | None:
        """The points of `name` but for the first `count`, which are the same once sealed."""

    def types(self, known: Container[str]) -> dict[str, str]:
        """The `type_name` of the first point of each name that is not `known`."""

    def everything(self) -> Iterator[tuple[str, StoredPoints]]: ...
