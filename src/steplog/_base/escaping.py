"""Text and numbers in the forms that a file or a terminal can take."""

from __future__ import annotations

import math
from typing import Literal

Spelled = float | Literal["NaN", "Infinity", "-Infinity"]


def encodable(text: str, encoding: str = "utf-8") -> str:
    """With what the encoding cannot hold, such as lone surrogates, as backslash escapes."""
    if type(text) is str and text.isascii():
        return text
    return str.encode(text, encoding, "backslashreplace").decode(encoding)


def printable(text: str, limit: int | None = None) -> str:
    """With control codes, line breaks and changes of direction as escapes, and cut to `limit`."""
    text = text if limit is None else text[: limit + 1]
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if limit is None or len(text) <= limit else text[: limit - 3] + "..."


def spell(number: float) -> Spelled:
    """A float as strict JSON can hold it. `float()` undoes this."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"
