"""Text as a value."""

from __future__ import annotations

import copy
from typing import Any, TypeVar, cast

from steplog._base.escaping import encodable
from steplog.values.base import Read, Record, ValueType

MAX_TEXT = 1_000_000
T = TypeVar("T")


def checked(text: str, what: str) -> str:
    if len(text) > MAX_TEXT:
        raise ValueError(
            f"{what} may have {MAX_TEXT:,} characters, and this has {len(text):,}. Shorten it, or "
            "save it as a file in run.model_dir."
        )
    return encodable(text)


def check_caption(who: str, caption: object) -> str | None:
    if caption is not None and not isinstance(caption, str):
        raise TypeError(f"{who}: caption must be a str or None, got {caption!r:.60}.")
    return caption


def with_own_caption(value: T) -> T:
    """A copy of an image, a sound or a video. Its content never changes, but its caption may."""
    copied: Any = copy.copy(value)
    if copied.caption is not None:
        copied.caption = checked(str(copied.caption), "a caption")
    return cast(T, copied)


class TextRecord(Record, tag="text"):
    text: str


class TextType(ValueType[str, TextRecord]):
    value_class, record, noun, plural = str, TextRecord, "text", "texts"

    def capture(self, value: str) -> str:
        return checked(value, "a text")

    def to_record(self, value: str, *paths: str) -> TextRecord:
        return TextRecord(encodable(value))

    def from_record(self, record: TextRecord, read: Read) -> str:
        return record.text

    def brief(self, value: str) -> str:
        return value
