"""A row as a run would have delivered it, whoever calls the logger."""

import math
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from steplog._base.escaping import encodable
from steplog.values import Histogram, Image, Value


def plain_row(who: str, metrics: dict[str, Any]) -> dict[str, Value]:
    return {encodable(name): _plain(who, name, value) for name, value in metrics.items()}


def _plain(who: str, name: str, value: Any) -> Value:
    if type(value) in (float, int) or isinstance(value, Histogram | Image):
        return value
    if isinstance(value, str):
        return encodable(value)
    shape = getattr(value, "shape", None)
    number = value.item() if shape is not None and math.prod(shape) == 1 else value
    if isinstance(number, Integral):
        return int(number)
    if isinstance(number, Real | Decimal):
        return float(number)
    got = f"shape {tuple(shape)}" if shape else f"{value!r:.60}"
    raise TypeError(
        f"{who}.log_metrics: {name!r} must be a real scalar, a str, a Histogram or an "
        f"Image, got {got}. Reduce an array to one of these."
    )


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:  # An integer may be too large for a float.
        return math.inf if number > 0 else -math.inf
