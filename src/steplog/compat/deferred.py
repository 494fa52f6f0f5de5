"""Values that the worker makes of a caller's arrays, so that the caller waits for nothing.

The arrays are copied at the call, on their device if they have one. Scaling, binning and laying
out pictures come later, in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from steplog import devices
from steplog.devices import Derived, Pending
from steplog.devices.pending import BUCKETS
from steplog.meters import DistributionMeter
from steplog.recording import capture, writes
from steplog.values import Histogram, type_of
from steplog.values.arrays import to_host

#: More values than these are binned where they are, as by `log_distribution`, and not copied.
MOST_COPIED = 2**18


class Unmade(Derived):
    """`size` is about how many bytes it holds until the worker has made the value."""

    __slots__ = ("size",)

    def __init__(self, make: Callable[..., Any], parts: list[Pending], size: int) -> None:
        super().__init__(make, parts)
        self.size = size


def as_array(data: Any) -> Any:
    """A tensor or a JAX array as it is, and anything else as a NumPy array."""
    return data if devices.is_array(data) else to_host(data)


def from_arrays(make: Callable[..., Any], *arrays: Any) -> Unmade:
    """Have the worker call `make` with NumPy copies of what `as_array` has returned."""
    parts = [
        devices.capture_array(array) if devices.is_array(array) else _held(array.copy())
        for array in arrays
    ]
    size = sum(4 * math.prod(array.shape) for array in arrays)
    return Unmade(lambda *arrived: make(*map(to_host, arrived)), parts, size)


def _held(value: Any) -> Pending:
    return Derived(lambda: value, [])


def captured(value: Any) -> Unmade:
    """One of steplog's own values, such as an `Image`."""
    kind, (_, copy) = type_of(value), writes.captured(value)
    part = copy if isinstance(copy, Pending) else _held(copy)
    return Unmade(lambda made: made, [part], kind.size(value) if kind else 0)


def refused(why: str) -> Unmade:
    """A value that the worker leaves out, with a warning that names it."""

    def refuse() -> None:
        raise ValueError(why)

    return Unmade(refuse, [], 0)


def from_snapshot(make: Callable[[Any], Any], data: Any, needs: list[Pending], size: int) -> Unmade:
    """Have the worker call `make` with lists and dicts in which the `needs` have arrived."""
    size += sum(need.size for need in needs if isinstance(need, Unmade))
    return Unmade(lambda _: make(capture.arrived(data)), [_Arrival(needs)], size)


class _Arrival(Pending):
    def __init__(self, needs: list[Pending]) -> None:
        self._needs = needs

    def ready(self) -> bool:
        return all(need.ready() for need in self._needs)

    def result(self) -> None:
        return None


def histogram(data: Any, bin_values: Callable[[np.ndarray], tuple[Any, Any]]) -> Unmade:
    """`bin_values` takes the finite values, and returns counts and edges as NumPy's does."""
    if isinstance(data, list | tuple) and data and all(map(devices.is_array, data)):
        return from_arrays(lambda *each: _binned(np.concatenate(each, None), bin_values), *data)
    array = as_array(data)
    if math.prod(array.shape) <= MOST_COPIED:
        return from_arrays(lambda values: _binned(values, bin_values), array)
    meter = DistributionMeter()
    if not devices.is_array(array):
        meter.log(array)
        return Unmade(lambda: Histogram(**meter.compute()), [], 0)
    return Unmade(_of_buckets, [devices.bin_values(array)], 8 * BUCKETS)


def _of_buckets(buckets: Any) -> Histogram:
    meter = DistributionMeter()
    meter._log_binned(*buckets)
    return Histogram(**meter.compute())


def _binned(values: np.ndarray, bin_values: Callable[[np.ndarray], tuple[Any, Any]]) -> Histogram:
    values = values.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    if not finite.size:
        return Histogram((), (), 0, values.size)
    counts, edges = bin_values(finite)
    inside = finite[(finite >= edges[0]) & (finite <= edges[-1])]
    return Histogram(edges, counts, inside.sum(), values.size - finite.size)


def grid(pictures: np.ndarray, columns: int) -> np.ndarray:
    """Lay N pictures or films, of shape N...HWC, out in rows. Empty places are black."""
    count, (height, width, channels) = len(pictures), pictures.shape[-3:]
    columns = min(count, columns)
    shape = math.ceil(count / columns) * height, columns * width, channels
    sheet = np.zeros((*pictures.shape[1:-3], *shape), pictures.dtype)
    for place, picture in enumerate(pictures):
        top, left = place // columns * height, place % columns * width
        sheet[..., top : top + height, left : left + width, :] = picture
    return sheet


def film(videos: np.ndarray) -> np.ndarray:
    """Videos of shape NTCHW as one of shape THWC, side by side."""
    rows = 2 ** ((len(videos).bit_length() - 1) // 2)
    return grid(np.moveaxis(videos, 2, -1), math.ceil(len(videos) / rows))


def as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Cut numbers off as both libraries do, without rounding. NaN is black."""
    return np.asarray(np.nan_to_num(pixels).clip(0, 255), np.uint8)
