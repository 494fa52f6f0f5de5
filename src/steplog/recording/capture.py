"""Capturing what a caller passes, so that changing it afterwards changes nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from steplog import devices, meters
from steplog.devices import Pending
from steplog.merging.ledger import checkpoint
from steplog.merging.protocol.outputs import Binned
from steplog.runtime.stream import Number
from steplog.values import Histogram, type_of

_MAX_DEPTH = 64
_MAX_INTEGER = 2**1000


def number(value: Any) -> Number | Pending:
    """Capture a scalar."""
    if type(value) is float:
        return value
    if devices.is_array(value):
        return devices.capture_scalar(value)
    if isinstance(value, np.ndarray) and value.size != 1:
        raise devices.not_scalar("an array", value.shape)
    if type(value) not in (int, str) and (kind := type_of(value)) is not None:
        raise TypeError(f"expected a scalar, got {kind.noun}. Store it with run.write.")
    try:
        exact = meters.scalar(value)
    except OverflowError:  # from a Fraction
        raise ValueError("this number is too large for a float64. Log its logarithm.") from None
    if isinstance(exact, int) and not -_MAX_INTEGER < exact < _MAX_INTEGER:
        raise ValueError("this integer is too large for a float64. Log its logarithm.")
    return exact


def weight(value: Any) -> Number | Pending:
    """Capture a weight. A masked one is 0, which leaves its value out."""
    try:
        captured = number(value)
    except TypeError as error:
        raise TypeError(f"weight: {str(error).partition('. ')[0]}. Pass one number.") from None
    if captured != captured and meters.is_masked(value):
        return 0
    if not isinstance(captured, Pending) and (captured < 0 or captured == math.inf):
        raise ValueError(
            f"a weight must be finite and 0 or more, got {captured}. Pass 0 to ignore a value."
        )
    return captured


def snapshot(value: Any, needs: list[Pending], depth: int = 0) -> Any:
    """Copy containers and arrays. Device arrays become pending values, also added to `needs`."""
    if depth > _MAX_DEPTH:
        raise TypeError("the data contains itself or is nested too deeply. Flatten it.")
    if devices.is_array(value):
        needs.append(devices.capture_array(value))
        return needs[-1]
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (list, tuple):
        if meters.ATOMS.issuperset(map(type, value)):
            return type(value)(value)
        return type(value)(snapshot(item, needs, depth + 1) for item in value)
    if type(value) is dict:
        return {key: snapshot(item, needs, depth + 1) for key, item in value.items()}
    return value


def plain_snapshot(value: Any, needs: list[Pending], depth: int = 0) -> Any:
    """Like `snapshot`, but raise unless the value can become plain data."""
    if depth <= _MAX_DEPTH:
        if isinstance(value, Mapping):
            keys = meters.plain(dict.fromkeys(value))
            items = (plain_snapshot(item, needs, depth + 1) for item in value.values())
            return dict(zip(keys, items, strict=True))
        if isinstance(value, list | tuple) and not meters.ATOMS.issuperset(map(type, value)):
            copies = [plain_snapshot(item, needs, depth + 1) for item in value]
            return copies if isinstance(value, list) else tuple(copies)
        numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
        if not numeric and not devices.is_array(value):
            return meters.plain(value)
    return snapshot(value, needs, depth)


def arrived(value: Any) -> Any:
    """Return a snapshot with the results in place of its pending values."""
    if isinstance(value, Pending):
        return value.result()
    if type(value) in (list, tuple) and not meters.ATOMS.issuperset(map(type, value)):
        return type(value)(map(arrived, value))
    if type(value) is dict:
        return {key: arrived(item) for key, item in value.items()}
    return value


def computed(json: str) -> dict[str, Any]:
    """Decode the values in rank 0's answer."""
    return {
        name: Histogram(**value) if isinstance(value, Binned) else value
        for name, value in checkpoint.load_values(json).items()
    }
