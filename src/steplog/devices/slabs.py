"""Bulk copies of scalars from a CUDA stream to the host.

A scalar is copied, on its own stream, into the next free place of a device buffer: one launch and
no allocation. Shipping copies the buffer to pinned memory and then, on the same stream, the number
of places filled. The worker reads that number from plain memory, so it never polls CUDA.

No number is shipped twice, so once the last has landed nothing is in flight, and the pinned memory
may be used again. The device buffer may be at once, since its stream keeps the order.

CPU tensors take the same path, with the buffer serving as the host's copy.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from steplog._base.process import at_fork
from steplog.devices import pinned
from steplog.devices.pending import Pending, lock, unshipped

CAPACITY = 512
_MAX_SPARE = 16
_MAX_LANES = 256


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Make a CUDA stream this thread's current one."""
    # Alone, `torch.cuda.stream` ends by setting the thread's former device, which makes a context
    # there: on GPU 0, for a thread that never chose one. `torch.cuda.device` makes none.
    with torch.cuda.device(stream.device_index), torch.cuda.stream(stream):
        yield


def _readable(host: torch.Tensor) -> Any:
    """Return a view for the worker. Slicing a tensor gives up the GIL, and an array does not."""
    try:
        return host.numpy()
    except (RuntimeError, TypeError):  # torch cannot use this NumPy, or NumPy lacks the dtype.
        return host


class _Memory:
    """A slab's tensors on the device, which are costly to make and so are used again."""

    def __init__(self, device: torch.device, dtype: torch.dtype, *, on_host: bool) -> None:
        # An inference tensor could not be written to once that mode has ended.
        with torch.inference_mode(False):
            self.buffer = torch.empty(CAPACITY, dtype=dtype, device=device)
            self.places = self.buffer.unbind()
            if not on_host:
                self.counts = torch.arange(CAPACITY + 1, dtype=torch.int32, device=device).unbind()

    @cached_property
    def numbers(self) -> Any:
        return _readable(self.buffer)


class _Landing:
    """The pinned memory that a slab is shipped to: its values, and then their number."""

    def __init__(self, dtype: torch.dtype) -> None:
        size = CAPACITY * dtype.itemsize
        self.block = pinned.take(size + torch.int32.itemsize)
        self.values = self.block.view(dtype, CAPACITY)
        self.count = self.block.view(torch.int32, 1, size)[0]
        self.landed = self.count.numpy()
        self.landed[...] = self.shipped = 0

    @cached_property
    def numbers(self) -> Any:
        return _readable(self.values)

    def is_complete(self) -> bool:
        return int(self.landed) == self.shipped


class _Slab:
    """One filling of a buffer. Its memory is given back when no value refers to it."""

    __slots__ = ("landing", "lane", "memory", "used", "values")

    def __init__(self, lane: Lane, memory: _Memory, landing: _Landing | None) -> None:
        self.lane = lane
        self.memory = memory
        self.landing = landing
        self.used = 0
        self.values: list[Any] = []

    def landed(self) -> int:
        return self.used if self.landing is None else int(self.landing.landed)

    def host(self) -> Any:
        return (self.landing or self.memory).numbers

    def ship(self) -> None:
        # Read first: a finalizer that logs between the two copies must not be counted as sent.
        memory, landing, used = self.memory, self.landing, self.used
        if landing is not None and used > landing.shipped:
            with self.lane.on_stream():
                if torch.cuda.is_current_stream_capturing():
                    return
                # Places that went before are copied again, unchanged: cheaper than slicing.
                landing.values.copy_(memory.buffer, non_blocking=True)
                landing.count.copy_(memory.counts[used], non_blocking=True)
            landing.shipped = used
        if self.used == used:
            unshipped.discard(self)

    def __del__(self) -> None:
        if not hasattr(self, "values"):  # Ctrl-C in `__init__`
            return
        self.lane.spare.append(self.memory)
        if self.landing is not None:
            self.landing.block.give_back(self.landing.is_complete)


class _Place(Pending):
    __slots__ = ("_index", "_slab")

    def __init__(self, slab: _Slab, index: int) -> None:
        self._slab = slab
        self._index = index

    def ready(self) -> bool:
        slab = self._slab
        return self._index < len(slab.values) or self._index < slab.landed()

    def result(self) -> Any:
        slab = self._slab
        if self._index >= len(slab.values):
            known = len(slab.values)
            slab.values[known:] = slab.host()[known : slab.landed()].tolist()
        return slab.values[self._index]


class _Places(_Place):
    """Ready when the last of its places is."""

    __slots__ = ("_first",)

    def __init__(self, slab: _Slab, first: int, end: int) -> None:
        super().__init__(slab, end - 1)
        self._first = first

    def result(self) -> list[Any]:
        super().result()
        return self._slab.values[self._first : self._index + 1]


class Lane:
    """The slabs of one device, dtype and stream."""

    def __init__(self, device: torch.device, dtype: torch.dtype, stream: Any) -> None:
        self._device = device
        self._dtype = dtype
        self._stream = stream
        self._slab: _Slab | None = None
        self.spare: deque[_Memory] = deque(maxlen=_MAX_SPARE)

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self._stream
        if stream is None or (
            torch.cuda.current_device() == stream.device_index
            and _raw_stream(stream.device_index) == stream.cuda_stream
        ):
            return contextlib.nullcontext()
        return on_stream(stream)

    def _take(self, count: int) -> _Slab:
        """Take out a slab with room, so that a signal handler that logs meanwhile gets another."""
        slab, self._slab = self._slab, None
        if slab is not None and slab.used + count <= CAPACITY:
            return slab
        if slab in unshipped:
            slab.ship()
        on_host = self._stream is None
        spare = self.spare
        memory = spare.pop() if spare else _Memory(self._device, self._dtype, on_host=on_host)
        return _Slab(self, memory, None if on_host else _Landing(self._dtype))

    def put(self, value: torch.Tensor) -> Pending:
        """Snapshot a detached tensor of no dimensions."""
        with lock:
            slab = self._take(1)
            index = slab.used
            slab.memory.places[index].copy_(value)
            slab.used = index + 1
            self._slab = slab
            if self._stream is not None:
                unshipped.add(slab)
        return _Place(slab, index)

    def put_all(self, values: list[torch.Tensor]) -> Pending:
        """Snapshot up to `CAPACITY` tensors of no dimensions with one launch; gives a list."""
        with lock, torch.no_grad():
            slab = self._take(len(values))
            first, end = slab.used, slab.used + len(values)
            torch.stack(values, out=slab.memory.buffer[first:end])
            slab.used = end
            self._slab = slab
            if self._stream is not None:
                unshipped.add(slab)
        return _Places(slab, first, end)


def _slow_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The public call builds a Stream object, which takes longer than the copy's own launch.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _slow_raw_stream)
_lanes: dict[tuple[int, torch.dtype, int], Lane] = {}
_inherited: list[object] = []


def _start_afresh() -> None:
    # The parent's slabs are kept for good: a child cannot call CUDA to free their buffers.
    _inherited.extend((*unshipped, *_lanes.values()))
    unshipped.clear()
    _lanes.clear()
    lock.release()


at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=_start_afresh)


def lane_of(tensor: torch.Tensor) -> Lane:
    """Return the lane of a CPU or CUDA tensor, on this thread's current stream."""
    index = tensor.get_device()
    key = (index, tensor.dtype, _raw_stream(index) if index >= 0 else 0)
    lane = _lanes.get(key)
    if lane is None:
        if len(_lanes) >= _MAX_LANES:
            _lanes.clear()
        stream = torch.cuda.current_stream(index) if index >= 0 else None
        lane = _lanes[key] = Lane(tensor.device, tensor.dtype, stream)
    return lane
