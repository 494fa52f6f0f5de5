"""What a point may be besides a number. `TYPES` is the one table of those types."""

from __future__ import annotations

from typing import Any

from steplog.values.base import Record, ValueType
from steplog.values.histogram import Histogram, HistogramType
from steplog.values.image import Image, ImageType
from steplog.values.text import TextType

__all__ = ["TYPES", "Histogram", "Image", "Record", "Value", "ValueType", "type_of"]

#: By name. docs/architecture.md has the recipe for another.
TYPES: dict[str, ValueType[Any, Any]] = {
    each.name: each for each in (TextType(), ImageType(), HistogramType())
}
#: The types whose values have files, by the name of their folder in an attempt.
FOLDERS = {each.plural: each for each in TYPES.values() if each.suffix}
CLASSES = tuple(each.value_class for each in TYPES.values())
#: A number, or an instance of one of `CLASSES`.
Value = Any


def type_of(value: object) -> ValueType[Any, Any] | None:
    """The type of a value or of its record; None for a number, or anything else."""
    if type(value) in (float, int):
        return None
    return next((t for t in TYPES.values() if isinstance(value, (t.value_class, t.record))), None)
