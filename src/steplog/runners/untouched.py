"""Leaving models and random state as they were found."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


@contextlib.contextmanager
def random_state() -> Iterator[None]:
    """Put back the generators of Python, NumPy and torch."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def sharded_modules(model: Any) -> list[Any]:
    """Return the FSDP2 modules, whose forward passes all ranks must make together."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return [module for module in modules if isinstance(module, sharded)]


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
        outer = getattr(model, "_orig_mod", model)
        if isinstance(outer, nn.parallel.DistributedDataParallel):
            if with_all_ranks and outer.broadcast_buffers:
                # As DDP itself would: since its last forward pass, each rank's have drifted.
                for _, _, buffer, _ in buffers:
                    dist.broadcast(buffer, group=outer.process_group, group_src=0)
            yield outer.module
        else:
            yield model
    finally:
        for module in sharded_modules(model):
            module.reshard()
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            module._buffers[name] = buffer
            if buffer.shape != saved.shape or not torch.equal(buffer, saved):
                buffer.data = saved
