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
    backend: ModuleType | None = None
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        from steplog.devices import tensors as backend
    elif isinstance(value, getattr(sys.modules.get("jax"), "Array", ())):
        from steplog.devices import jax_arrays as backend
    if len(_backends) < _MAX_TYPES:
        _backends[type(value)] = backend
    return backend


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
    if device is not None and device != "cpu" and "torch" not in sys.modules:
        raise TypeError(f"device must be a torch device or None, got {device!r}.")
    if device is not None and "torch" in sys.modules:
        from steplog.devices import cuda_timer

        if (stop := cuda_timer.start(device)) is not None:
            return stop
    start = time.perf_counter_ns()
    return lambda: (time.perf_counter_ns() - start) / 1e6
