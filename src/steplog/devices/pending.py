"""A value on its way to the host."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

#: A distribution's bucket is the top bits of a float32, as in `DistributionMeter`.
BUCKET_SHIFT = 17
BUCKETS = 1 << (32 - BUCKET_SHIFT)
FLOAT32_MAX = 3.4028234663852886e38


class Pending(ABC):
    """Made on the training thread; the worker asks `ready` until it may take `result`."""

    __slots__ = ()

    @abstractmethod
    def ready(self) -> bool:
        """Say, without waiting, whether the value has arrived."""

    @abstractmethod
    def result(self) -> Any:
        """Return the value. Only valid once `ready` has been true."""


class Derived(Pending):
    """A function of other pending values, evaluated by the worker."""

    __slots__ = ("_function", "_parts")

    def __init__(self, function: Callable[..., Any], parts: Sequence[Pending]) -> None:
        self._function = function
        self._parts = parts

    def ready(self) -> bool:
        return all(part.ready() for part in self._parts)

    def result(self) -> Any:
        return self._function(*(part.result() for part in self._parts))


def together(parts: Sequence[Pending]) -> Pending:
    """Return one pending value whose result is the list of theirs."""
    return Derived(lambda *results: list(results), parts)


class Shipment(Protocol):
    """Snapshots that stay on their device until `ship` is called."""

    def ship(self) -> None: ...


#: Reentrant, since a signal handler or a finalizer may log while its thread is in here.
lock = threading.RLock()
unshipped: set[Shipment] = set()
#: `capture_scalar` for each array type seen so far that is just a value on this rank.
ordinary: dict[type, Callable[[Any], Pending]] = {}


def ship() -> None:
    """Start the copies to the host of all that was captured since the last call."""
    with lock:
        for shipment in list(unshipped):
            shipment.ship()


def not_scalar(kind: str, shape: Sequence[int]) -> TypeError:
    count = 1
    for size in shape:
        count *= size
    return TypeError(
        f"expected a scalar, got {kind} of shape {tuple(shape)}. Pass its .mean() with "
        f"weight={count}, or use log_distribution."
    )
