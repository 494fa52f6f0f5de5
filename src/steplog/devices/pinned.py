"""Pinned host memory, which is used again and never freed.

Freeing a pinned tensor that took part in a copy records a CUDA event, even if the copy is long
done. After a CUDA error that throws in a destructor, which aborts the process before it can show or
store a traceback. torch's own allocator keeps its blocks for good too, and rounds as this one does.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections import deque
from collections.abc import Callable

import torch

_SMALLEST = 512
#: By size: blocks without an owner, each with a test of whether its last copy has landed.
_returned: dict[int, deque[tuple[Block, Callable[[], bool]]]] = {}


class Block:
    """A power of two of bytes. One that is never given back is lost, but still not freed."""

    __slots__ = ("_bytes", "_home")

    def __init__(self, size: int) -> None:
        self._home = _returned[size]
        # An inference tensor could not be written to once that mode has ended.
        with torch.inference_mode(False):
            self._bytes = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
        # A global would not do, since the interpreter frees those at exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._bytes))

    def view(self, dtype: torch.dtype, count: int, offset: int = 0) -> torch.Tensor:
        """Return `count` elements, from byte `offset` on."""
        with torch.inference_mode(False):  # A view as another dtype is a tensor of its own.
            return self._bytes[offset : offset + count * dtype.itemsize].view(dtype)

    def give_back(self, landed: Callable[[], bool]) -> None:
        """Let `take` hand this out again, once `landed` says that no copy touches it."""
        self._home.append((self, landed))


def take(size: int) -> Block:
    """Return a block of at least `size` bytes."""
    size = max(_SMALLEST, 1 << (size - 1).bit_length())
    returned = _returned.setdefault(size, deque())
    with contextlib.suppress(IndexError):  # Another thread took the last one.
        for _ in range(len(returned)):
            block, landed = returned.popleft()
            if landed():
                return block
            block.give_back(landed)
    return Block(size)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor on a CUDA device, as `to` does, without waiting for that device."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    is_special = tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    if not (tensor.is_cpu and is_plain) or is_special or tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    block = take(tensor.nbytes)
    strides = torch.empty_like(tensor, device="meta").stride()  # Keeps channels_last.
    host = block.view(tensor.dtype, tensor.numel()).as_strided(tensor.shape, strides)
    moved = host.copy_(tensor).to(device, non_blocking=True)
    block.give_back(torch.cuda.current_stream(device).record_event().query)
    return moved
