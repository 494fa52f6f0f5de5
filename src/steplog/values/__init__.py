"""What a point may be besides a number. `TYPES` is the one table of those types."""

from __future__ import annotations

from typing import Any

from steplog.values.audio import Audio, AudioType
from steplog.values.base import Record, ValueFile, ValueType
from steplog.values.histogram import Histogram, HistogramType
from steplog.values.image import Image, ImageListType, ImageType
from steplog.values.table import Table, TableType
from steplog.values.text import TextType
from steplog.values.video import Video, VideoType

__all__ = [
    "TYPES",
    "Audio",
    "Histogram",
    "Image",
    "Record",
    "Table",
    "Value",
    "ValueType",
    "Video",
    "file_bytes",
    "files_of",
    "has_files",
    "type_of",
]

_ALL = TextType, ImageType, HistogramType, ImageListType, TableType, AudioType, VideoType
#: By name. docs/architecture.md has the recipe for another.
TYPES: dict[str, ValueType[Any, Any]] = {each.name: each for each in (kind() for kind in _ALL)}
#: By the name of a folder in an attempt, the first type whose values have their files there.
FOLDERS: dict[str, ValueType[Any, Any]] = {}
for each in TYPES.values():
    if each.suffixes:
        FOLDERS.setdefault(each.plural, each)
CLASSES = tuple(each.value_class for each in TYPES.values())
#: A number, or an instance of one of `CLASSES`.
Value = Any


def type_of(value: object) -> ValueType[Any, Any] | None:
    """The type of a value or of its record; None for a number, or anything else."""
    if type(value) in (float, int):
        return None
    return next((kind for kind in TYPES.values() if kind.holds(value)), None)


def files_of(value: Value) -> list[ValueFile]:
    """There are none for a number, a text or a histogram."""
    kind = type_of(value)
    return [] if kind is None else kind.files(value)


def has_files(value: Value) -> bool:
    """Whether its type is one with files. An empty list of images is."""
    return (kind := type_of(value)) is not None and bool(kind.suffixes)


def file_bytes(value: Value) -> int:
    """About how much memory it holds, if it `has_files`, and otherwise 0."""
    return kind.size(value) if (kind := type_of(value)) is not None and kind.suffixes else 0
