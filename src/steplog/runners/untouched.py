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


class OwnRandom:
    """Inside it, the generators of Python, NumPy and torch's CPU follow a sequence of their own."""

    def __init__(self, seed: int) -> None:
        self._aside: tuple[Any, Any, Any] = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    def __enter__(self) -> None:
        python, numpy, of_torch = self._aside
        self._aside = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_torch)

    def __exit__(self, *_: object) -> None:
        self.__enter__()


def can_travel(tensor: torch.Tensor) -> bool:
    """Say whether the process group can carry the tensor as it is."""
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and (tensor.is_cuda or dist.get_backend() != "nccl")


def of_rank_zero(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of rank 0's tensor."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(copy, 0)
    return copy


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
        is_ddp = isinstance(outer, nn.parallel.DistributedDataParallel)
        if with_all_ranks and (not is_ddp or outer.broadcast_buffers):
            for module, name, buffer, _ in buffers:  # Each rank's batch statistics have drifted.
                if name not in module._non_persistent_buffers_set and can_travel(buffer):
                    module._buffers[name] = of_rank_zero(buffer)
        yield outer.module if is_ddp else model
    finally:
        for module in sharded_modules(model):
            module.reshard()
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            module._buffers[name] = buffer
            if buffer.shape != saved.shape or not torch.equal(buffer, saved):
                buffer.data = saved
