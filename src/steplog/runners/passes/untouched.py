"""Evaluating a wrapped model, and leaving it as it was found."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from steplog.runners.collectives import can_travel, of_rank_zero
from steplog.runners.models import ddp_of, sharded_modules


@contextlib.contextmanager
def evaluating(model: Any, *, with_all_ranks: bool) -> Iterator[Any]:
    """Yield what to call: the model in eval mode, without DDP, whose forward is a collective."""
    if not isinstance(model, nn.Module):
        yield model
        return
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module._buffers.items()
        if buffer is not None
    ]
    try:
        model.eval()
        ddp = ddp_of(model)
        if with_all_ranks and (ddp is None or ddp.broadcast_buffers):
            for module, name, buffer, _ in buffers:  # Each rank's batch statistics have drifted.
                if name not in module._non_persistent_buffers_set and can_travel(buffer):
                    module._buffers[name] = of_rank_zero(buffer)
        yield model if ddp is None else ddp.module
    finally:
        for module in sharded_modules(model):
            module.reshard()
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            module._buffers[name] = buffer
            if buffer.shape != saved.shape or not torch.equal(buffer, saved):
                buffer.data = saved
