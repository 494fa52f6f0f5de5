"""Plain data: None, bool, int, float, str, bytes, list, tuple and dict, and no subclass of them."""

from collections import deque
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
MAX_DEPTH = 100


class NotPlain(TypeError, ValueError):
    """Data of a type that has no plain form, or nested too deeply."""


def plain(value: Any) -> Any:
    """Return a deep copy made of plain data, or raise a `TypeError` that names what is not."""
    return plain_within(value, MAX_DEPTH)


def plain_within(value: Any, levels: int) -> Any:
    """`plain`, for data that may nest `levels` deep."""
    if type(value) in ATOMS:
        return value
    if levels <= 0:
        raise NotPlain("the data contains itself or is nested too deeply. Flatten it.")
    levels -= 1
    if isinstance(value, list | tuple | deque | Set | range):
        if ATOMS.issuperset(map(type, value)):
            items = list(value)
        else:
            items = [plain_within(item, levels) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        return {_key(key, levels): plain_within(item, levels) for key, item in value.items()}
    if isinstance(value, float | np.floating):  # before tolist, which keeps a longdouble as it is
        return float(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)  # str() of an enum member would give its name
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if hasattr(value, "tolist") and not isinstance(value, type | np.complexfloating):
        return plain_within(value.tolist(), levels)
    raise NotPlain(
        f"{type(value).__name__} {value!r:.60} is not plain data. "
        "Convert it to numbers, strings, bytes, lists, tuples, dicts or arrays."
    )


def _key(key: Any, levels: int) -> Any:
    copy = plain_within(key, levels)
    try:
        hash(copy)
    except TypeError:
        raise NotPlain(f"the dict key {key!r:.60} is not plain data. Use a tuple.") from None
    return copy
