"""Device time, from CUDA events."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from steplog.devices import tensors
from steplog.devices.pending import Derived, Pending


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
        with torch.cuda.stream(stream):
            fence = tensors.fence(device)
        return Derived(lambda _: begin.elapsed_time(end), [fence])

    return stop
