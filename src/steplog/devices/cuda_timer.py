"""Device time, from CUDA events."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from steplog.devices import slabs, tensors
from steplog.devices.pending import Derived, Pending

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


@cache
def _capture_mode_exchange() -> Callable[[Any], object]:
    try:
        return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        return lambda mode: None


def _elapsed(begin: Any, end: Any) -> float:
    """Read two finished events, on the worker.

    That queries them, which breaks any thread's graph capture unless this thread's mode is relaxed.
    """
    exchange, mode = _capture_mode_exchange(), ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        return float(begin.elapsed_time(end))
    finally:
        exchange(ctypes.byref(mode))


def start(device: Any) -> Callable[[], Pending] | None:
    """Start timing the device's current stream. None if it is not a CUDA device."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise TypeError(
            f'device must be a torch device such as "cuda:0", got {device!r}.'
        ) from None
    if device.type != "cuda":
        return None
    if not torch.cuda.is_available():
        raise ValueError(f"there is no {device} here. Pass the device that the model is on.")
    tensors.refuse_capture()
    stream = torch.cuda.current_stream(device)
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    begin.record(stream)

    def stop() -> Pending:
        end.record(stream)
        with slabs.on_stream(stream):
            fence = tensors.fence(device)
        return Derived(lambda _: _elapsed(begin, end), [fence])

    return stop
