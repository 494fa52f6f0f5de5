"""What the runners ask of the process group. Unlike logging, these wait for the other ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from steplog import ranks


def place(local: bool) -> tuple[int, int]:
    """Return this rank and the number of ranks that work together."""
    together = not local and dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if together else (0, 1)


def of_each_rank(own: Any, world_size: int) -> list[Any]:
    found = [own] * world_size
    if world_size > 1:
        dist.all_gather_object(found, own)
    return found


def on_any_rank(flags: list[bool]) -> list[bool]:
    found = torch.tensor(flags, dtype=torch.int32, device=ranks.get_device())
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return [bool(flag) for flag in found.tolist()]


def can_travel(tensor: torch.Tensor) -> bool:
    """Say whether the process group can carry the tensor as it is."""
    is_plain = type(tensor.data) is torch.Tensor and tensor.layout is torch.strided
    return is_plain and (tensor.is_cuda or dist.get_backend() != "nccl")


def of_rank_zero(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy of rank 0's tensor."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(copy, 0)
    return copy
