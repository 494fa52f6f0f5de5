"""Bulk copies of scalars from a CUDA stream to the host.

A scalar is copied, on its own stream, into the next free place of a device buffer: one launch and
no allocation. Shipping copies the buffer to pinned memory and then, on the same stream, the number
of places filled. The worker reads that number from plain memory, so it makes no CUDA call, and
cannot disturb a graph capture that the training thread may begin meanwhile.

CPU tensors take the same path, with the buffer serving as the host's copy.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from steplog.devices.pending import Pending, lock, unshipped

CAPACITY = 512
_MAX_SPARE = 16
_MAX_LANES = 256


class _Memory:
    """A slab's tensors, which are costly to make and so are used again."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        # An inference tensor could not be written to once that mode has ended.
        with torch.inference_mode(False):
            self.buffer = torch.empty(CAPACITY, dtype=dtype, device=device)
            self.places = self.buffer.unbind()
            self.on_host = device.type == "cpu"
            if self.on_host:
                self.host = self.buffer
                return
            self.counts = torch.arange(CAPACITY + 1, dtype=torch.int32, device=device).unbind()
            self.host = torch.empty(CAPACITY, dtype=dtype, device="cpu", pin_memory=True)
            self.landed = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
            self.landed_view = self.landed.numpy()


class _Slab:
    """One filling of a buffer. Its memory is freed for reuse when no value refers to it."""

    __slots__ = ("lane", "memory", "used", "values")

    def __init__(self, lane: Lane, memory: _Memory) -> None:
        self.lane = lane
        self.memory = memory
        self.used = 0
        self.values: list[Any] = []

    def landed(self) -> int:
        return self.used if self.memory.on_host else int(self.memory.landed_view)

    def ship(self) -> None:
        memory = self.memory
        with self.lane.on_stream():
            if torch.cuda.is_current_stream_capturing():
                return
            # Places that went before are copied again with the same bytes: cheaper than slicing.
            memory.host.copy_(memory.buffer, non_blocking=True)
            memory.landed.copy_(memory.counts[self.used], non_blocking=True)
        unshipped.discard(self)

    def __del__(self) -> None:
        if self.landed() == self.used:
            self.lane.spare.append(self.memory)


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
            slab.values[known:] = slab.memory.host[known : slab.landed()].tolist()
        return slab.values[self._index]


class Lane:
    """The slabs of one device, dtype and stream."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._slab: _Slab | None = None
        self.spare: deque[_Memory] = deque(maxlen=_MAX_SPARE)

    def on_stream(self) -> contextlib.AbstractContextManager[Any]:
        stream = self._stream
        if stream is None or (
            torch.cuda.current_device() == stream.device_index
            and _raw_stream(stream.device_index) == stream.cuda_stream
        ):
            return contextlib.nullcontext()
        return torch.cuda.stream(stream)

    def _with_room(self, count: int) -> _Slab:
        slab = self._slab
        if slab is None or slab.used + count > CAPACITY:
            if slab in unshipped:
                slab.ship()
            memory = self.spare.pop() if self.spare else _Memory(self._device, self._dtype)
            if not memory.on_host:
                memory.landed_view[...] = 0
            slab = self._slab = _Slab(self, memory)
        if self._stream is not None:
            unshipped.add(slab)
        return slab

    def put(self, value: torch.Tensor) -> Pending:
        """Snapshot a detached tensor of no dimensions."""
        with lock:
            slab = self._with_room(1)
            index = slab.used
            slab.memory.places[index].copy_(value)
            slab.used = index + 1
        return _Place(slab, index)

    def put_all(self, values: Sequence[torch.Tensor]) -> list[Pending]:
        """Snapshot tensors of no dimensions, with one launch for each slab that they fill."""
        places: list[Pending] = []
        with lock, torch.no_grad():
            for start in range(0, len(values), CAPACITY):
                part = list(values[start : start + CAPACITY])
                slab = self._with_room(len(part))
                first, end = slab.used, slab.used + len(part)
                torch.stack(part, out=slab.memory.buffer[first:end])
                slab.used = end
                places += [_Place(slab, index) for index in range(first, end)]
        return places


def _slow_raw_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The public call builds a Stream object, which takes longer than the copy's own launch.
_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _slow_raw_stream)
_lanes: dict[tuple[int, torch.dtype, int], Lane] = {}
os.register_at_fork(after_in_child=unshipped.clear)


def lane_of(tensor: torch.Tensor) -> Lane:
    """Return the lane of a CPU or CUDA tensor, on this thread's current stream."""
    index = tensor.get_device()
    key = (index, tensor.dtype, _raw_stream(index) if index >= 0 else 0)
    lane = _lanes.get(key)
    if lane is None:
        if len(_lanes) >= _MAX_LANES:
            _lanes.clear()
        lane = _lanes[key] = Lane(tensor.device, tensor.dtype)
    return lane
