"""Snapshots of torch and JAX values that never make the caller wait for a device.

Neither framework is imported here: a value can only be theirs if they are loaded already.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from steplog.devices import autograd
from steplog.devices.pending import (
    Derived,
    Pending,
    not_scalar,
    ordinary,
    ship,
    together,
    unshipped,
)

__all__ = [
    "Derived",
    "Pending",
    "autograd",
    "bin_values",
    "capture_array",
    "capture_scalar",
    "capture_scalars",
    "holders",
    "is_array",
    "not_scalar",
    "ordinary",
    "ship",
    "start_timer",
    "unshipped",
]

_MAX_TYPES = 256
_backends: dict[type, ModuleType | None] = {}


def _backend(value: object) -> Any:
    try:
        return _backends[type(value)]
    except KeyError:
        pass
    tensor, array = _array_type("torch", "Tensor"), _array_type("jax", "Array")
    backend: ModuleType | None = None
    # These imports wait for a thread that is still importing the framework.
    if isinstance(value, tensor or ()):
        from steplog.devices import tensors as backend
    elif isinstance(value, array or ()):
        from steplog.devices import jax_arrays as backend
    is_certain = backend is not None or (tensor is not None and array is not None)
    if is_certain and len(_backends) < _MAX_TYPES:
        _backends[type(value)] = backend
    return backend


def _array_type(framework: str, name: str) -> Any:
    """Return the class: () if the framework is not loaded, None if it is only half imported."""
    module = sys.modules.get(framework)
    return () if module is None else getattr(module, name, None)


def is_array(value: object) -> bool:
    """Say whether `value` is a torch tensor or a JAX array."""
    return _backend(value) is not None


def capture_scalar(value: Any) -> Pending:
    """Snapshot a one-element array. Its result is a Python number."""
    pending: Pending = _backend(value).capture_scalar(value)
    return pending


def capture_scalars(values: Sequence[Any]) -> Pending:
    """Snapshot one-element arrays, with one device operation for all that are alike.

    The result is a list of Python numbers.
    """
    backends = set(map(_backend, dict(zip(map(type, values), values, strict=True)).values()))
    if len(backends) != 1:
        return together([capture_scalar(value) for value in values])
    pending: Pending = backends.pop().capture_scalars(values)
    return pending


def capture_array(value: Any) -> Pending:
    """Snapshot a whole array. Its result is a CPU tensor, or a NumPy array for JAX."""
    pending: Pending = _backend(value).capture_array(value)
    return pending


def bin_values(value: Any) -> Pending:
    """Count an array's values into the buckets of a `DistributionMeter`, on its device.

    The result is the counts, the finite values' minimum, maximum and sum, and how many others
    there were.
    """
    pending: Pending = _backend(value).bin_values(value)
    return pending


def holders(value: Any) -> tuple[int, ...] | None:
    """Return the ranks that hold this same value, if its type knows them."""
    backend = _backend(value)
    ranks: tuple[int, ...] | None = backend and backend.holders(value)
    return ranks


def start_timer(device: Any) -> Callable[[], float | Pending]:
    """Start a timer; the function returned stops it and gives the milliseconds.

    For a CUDA device they are the time on its current stream, otherwise on the host.
    """
    if device is not None and device != "cpu":
        if sys.modules.get("torch") is None:
            raise TypeError(f"device must be a torch device or None, got {device!r}.")
        from steplog.devices import cuda_timer

        if (stop := cuda_timer.start(device)) is not None:
            return stop
    start = time.perf_counter_ns()
    return lambda: (time.perf_counter_ns() - start) / 1e6
