"""Checks of a caller's whole numbers. Their errors name the call and the argument."""

from __future__ import annotations

import operator
from typing import Any


def integer(call: str, argument: str, given: Any, expected: str = "an integer") -> int:
    """Return `given` as a plain int. It may be NumPy's or a tensor, but not a float."""
    try:
        return operator.index(given)
    except TypeError:
        raise TypeError(f"{call}: {argument} must be {expected}, got {given!r:.60}.") from None


def positive(call: str, argument: str, given: Any, expected: str = "an integer") -> int:
    """Return `given` as an int of 1 or more."""
    if (number := integer(call, argument, given, expected)) < 1:
        raise ValueError(f"{call}: {argument} must be 1 or more, got {number}.")
    return number
