"""Which points a back end holds already.

A point is known by its name, its step and its mark: its number, or a digest of any other value.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def marks_of(values: np.ndarray, mark: Callable[[Any], float]) -> np.ndarray:
    return np.array([mark(x) for x in values], np.float64) if values.dtype == object else values


def absent(steps: Any, marks: Any, among_steps: Any, among_marks: Any) -> np.ndarray:
    """For each point of the first kind, whether none of the second is the same."""
    return ~np.isin(_pairs(steps, marks), _pairs(among_steps, among_marks))


def _pairs(steps: Any, marks: Any) -> np.ndarray:
    numbers = np.asarray(marks, np.float64)
    # Bits are compared, so there must be one NaN and one zero.
    bits = np.where(np.isnan(numbers), math.nan, numbers + 0.0).view(np.int64)
    return np.stack([np.asarray(steps, np.int64), bits], axis=1).view("V16").ravel()
