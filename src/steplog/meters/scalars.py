"""One number out of whatever a training script holds. Arrays are recognised by duck-typing."""

import math
import numbers
from collections.abc import Callable
from typing import Any, Generic, SupportsFloat, TypeAlias, TypeVar

from steplog._base.process import is_instance

T = TypeVar("T")

DelayedScalar: TypeAlias = SupportsFloat | Callable[[], SupportsFloat]
"""A scalar, or a callable that returns one."""


def is_masked(value: Any) -> bool:
    """Whether this is a NumPy array with a masked element, whose hidden number means nothing."""
    return is_instance(value, "numpy.ma", "MaskedArray") and bool(value.mask.any())


def scalar(value: Any) -> int | float:
    """Return a Python number or a one-element array as an `int` or `float`; integers stay exact.

    A masked NumPy value is NaN.
    """
    if type(value) is float or type(value) is int:
        return value
    if hasattr(value, "shape") and hasattr(value, "item"):
        if math.prod(value.shape) != 1:
            raise TypeError(
                f"expected a scalar, got {type(value).__name__} of shape {tuple(value.shape)}. "
                "Reduce it first, with .mean() or .sum()."
            )
        value = math.nan if is_masked(value) else value.item()
    if isinstance(value, numbers.Rational) and value.denominator == 1:
        return int(value.numerator)
    if isinstance(value, numbers.Real):
        return float(value)
    if is_instance(value, "decimal", "Decimal"):
        whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if whole else float(value)
    raise TypeError(
        f"expected a scalar, got {type(value).__name__} {value!r:.60}. "
        "Pass a real number or a one-element array."
    )


def safe_round(number: Any, ndigits: int | None) -> Any:
    """Unwrap a one-element array, and round unless `ndigits` is None or the value cannot be."""
    if hasattr(number, "item"):
        if math.prod(getattr(number, "shape", ())) != 1:
            return number
        number = math.nan if is_masked(number) else number.item()
    if ndigits is None:
        return number
    try:
        return round(number, ndigits)
    except (TypeError, ArithmeticError):
        return number


class CachedLambda(Generic[T]):
    """Calls `func` once and remembers the result, `None` too. An exception is not remembered."""

    def __init__(self, func: Callable[[], T]) -> None:
        self._func: Callable[[], T] | None = func
        self._result: T

    def __call__(self) -> T:
        if self._func is not None:
            self._result = self._func()
            self._func = None  # its closure may hold a batch of device memory
        return self._result


def cached_lambda(x: Callable[[], T]) -> CachedLambda[T]:
    """Wrap `x` so that several metrics can share one lazy computation."""
    return CachedLambda(x)
