"""Give plain data back the types it had, going by a template or by a recorded description."""

import copy
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from steplog._base.process import is_instance

from .data import ATOMS, plain


def is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "tolist")


def restore(template: Any, value: Any, other: Callable[[Any, Any], Any]) -> Any:
    """Return `value`, which the caller gives up, in the types of `template`.

    `other(template, value)` decides for a template of any type not known here.
    """
    if type(template) in (int, float) and type(value) is list:
        return np.asarray(value)  # `self.total = 0` turns into an array at the first `+=`
    return _restore(template, value, other)


def _restore(template: Any, value: Any, other: Callable[[Any, Any], Any]) -> Any:
    if value is None or type(template) in ATOMS:
        return value
    if is_array(template) and isinstance(value, list | int | float):
        return _array_like(template, value)
    if isinstance(template, dict) and isinstance(value, dict):
        factory = template.default_factory if isinstance(template, defaultdict) else None
        mapping = copy.copy(template)
        mapping.clear()
        for key, item in value.items():
            inner = factory() if factory and key not in template else template.get(key)
            mapping[key] = _restore(inner, item, other)
        return mapping
    if isinstance(template, set | frozenset) and isinstance(value, list):
        return type(template)(value)
    if isinstance(template, list | tuple | deque) and isinstance(value, list | tuple):
        items = list(value)
        if not ATOMS.issuperset(map(type, template)):
            for index, inner in zip(range(len(items)), template, strict=False):
                items[index] = _restore(inner, items[index], other)
        if isinstance(template, deque):
            return deque(items, template.maxlen)
        if isinstance(value, tuple):
            return getattr(template, "_make", tuple)(items)
        return items
    return other(template, value)


def _array_like(template: Any, value: Any) -> Any:
    if is_instance(template, "numpy.ma", "MaskedArray"):  # whose masked elements became None
        items = np.array(value, object)
        mask = np.equal(items, np.array(None))
        return np.ma.array(_array_like(template.data, np.where(mask, 0, items).tolist()), mask=mask)
    data = np.asarray(value)
    if data.size == 0 and 0 in template.shape:
        data = data.reshape(tuple(template.shape))
    # An array that began as integers may hold fractions by now: casting would cut them off.
    integral = any(word in str(template.dtype) for word in ("int", "bool"))
    widened = integral and data.size > 0 and data.dtype.kind == "f" and _has_floats(value)
    if is_instance(template, "torch", "Tensor"):
        torch = import_module("torch")
        dtype = torch.float64 if widened else template.dtype
        return torch.tensor(value, dtype=dtype, device=template.device).reshape(data.shape)
    if not widened and template.dtype.kind not in "SU":
        data = np.asarray(value, dtype=template.dtype).reshape(data.shape)
    if is_instance(template, "jax", "Array"):
        return import_module("jax.numpy").asarray(data)
    return data[()] if isinstance(template, np.generic) else data


def _has_floats(value: Any) -> bool:
    """NumPy also infers float64 for integers on both sides of 2**63, so look at the data."""
    while isinstance(value, list):
        value = value[0]
    return isinstance(value, float)


_COLLECTIONS = {kind.__name__: kind for kind in (set, frozenset, Counter)}


def describe(argument: Any) -> list[Any]:
    """A constructor argument as plain data from which `recreate` gets its type back."""
    data = plain(argument)
    if is_instance(argument, "torch", "Tensor"):
        return ["tensor", data, str(argument.dtype).removeprefix("torch.")]
    if is_array(argument) and not isinstance(argument, np.generic):
        dtype = argument.dtype
        return ["ndarray", data, dtype.name if dtype.kind in "biufV" else dtype.str]
    if type(argument) in _COLLECTIONS.values():
        return [type(argument).__name__, data]
    return ["plain", data]


def recreate(description: list[Any]) -> Any:
    kind, data = description[0], plain(description[1])
    if kind == "tensor" and sys.modules.get("torch") is not None:
        torch = import_module("torch")  # which waits, if another thread is still importing it
        return torch.tensor(data, dtype=vars(torch)[description[2]])
    if kind == "ndarray":
        return np.asarray(data, dtype=description[2])
    return _COLLECTIONS[kind](data) if kind in _COLLECTIONS else data
