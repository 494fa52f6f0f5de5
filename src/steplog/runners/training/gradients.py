"""Gradients: those of a micro-batch without weight, and those that no wrapper averages."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def backward_of_nothing(loss: torch.Tensor) -> None:
    """Go through the backward pass, as DDP and FSDP2 need, and add zeros to the gradients.

    Multiplying by 0 would not do: a mean over nothing is NaN, and so are its gradients.
    """

    def zeros(gradients: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(None if each is None else torch.zeros_like(each) for each in gradients)

    hooks, seen = [], set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):  # It adds to a parameter's gradient.
                hooks.append(node.register_prehook(zeros))
    try:
        torch.autograd.backward(loss * 0)
    finally:
        for hook in hooks:
            hook.remove()


def average(parameters: Sequence[torch.Tensor], world_size: int) -> None:
    """Average the gradients over the ranks. One that no rank has stays None."""
    buckets = defaultdict(list)
    for each in parameters:
        buckets[each.device, each.dtype].append(each)
    for bucket in buckets.values():
        had = [each.grad for each in bucket]
        dense = [
            torch.zeros_like(each) if grad is None else grad.to_dense()
            for each, grad in zip(bucket, had, strict=True)
        ]
        flags = [bucket[0].new_full((1,), grad is not None) for grad in had]
        flat = torch.cat([*(each.flatten() for each in dense), *flags])
        dist.all_reduce(flat)
        sizes = [*(each.numel() for each in dense), len(flags)]
        *pieces, used = torch.split(flat.div_(world_size), sizes)
        for each, grad, into, piece, flag in zip(bucket, had, dense, pieces, used, strict=True):
            if grad is not None or flag != 0:  # Only the latter waits for the device.
                into.copy_(piece.view_as(into))
                each.grad = into.to_sparse(1) if grad is not None and grad.is_sparse else into
