"""Recognise the values of libraries that are not imported here."""

import sys
from typing import Any, TypeGuard


def is_instance(value: object, module: str, name: str) -> TypeGuard[Any]:
    """`isinstance` for a class whose module may be absent, or half imported by another thread."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_masked(value: Any) -> bool:
    """Whether this is a NumPy array with a masked element, whose hidden number means nothing."""
    return is_instance(value, "numpy.ma", "MaskedArray") and bool(value.mask.any())
