"""Checks of arguments."""

import operator
from typing import Any


def positive(call: str, argument: str, given: Any) -> int:
    """Return `given` as an int of 1 or more."""
    try:
        number = operator.index(given)
    except TypeError:
        raise TypeError(f"{call}: {argument} must be an integer, got {given!r:.60}.") from None
    if number < 1:
        raise ValueError(f"{call}: {argument} must be 1 or more, got {number}.")
    return number
