"""Norms of tensors, as scalars that stay on their devices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from steplog.devices.tensors import is_dtensor

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
WIDE = frozenset({torch.float32, torch.float64})
_norm: Callable[..., torch.Tensor] = torch.linalg.vector_norm


class Pieces(NamedTuple):
    """What this rank holds of some tensors, or the norms of that."""

    tensors: list[torch.Tensor]
    #: For each: the number of its layer, and how many different pieces the ranks have of it.
    layers: list[int]
    shards: list[int]


def local_piece(tensor: Any) -> tuple[torch.Tensor, int] | None:
    """Return this rank's piece and the number of pieces; None if it has no norm to be had here."""
    shards = 1
    if type(tensor) not in _PLAIN and is_dtensor(tensor):
        for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
            if placement.is_partial():  # Its value would take a collective.
                return None
            shards *= 1 if placement.is_replicate() else size
        tensor = tensor._local_tensor
    elif tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.dtype not in WIDE:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        elif not tensor.is_floating_point():
            return None
    return None if tensor.is_meta else (tensor, shards)


def pieces(tensors: Iterable[tuple[int, Any]]) -> Pieces:
    """Take pairs of a layer's number and a tensor, which may be None."""
    found = Pieces([], [], [])
    for layer, tensor in tensors:
        if tensor is not None and (piece := local_piece(tensor)) is not None:
            found.tensors.append(piece[0])
            found.layers.append(layer)
            found.shards.append(piece[1])
    return found


def norms(of: Pieces) -> Pieces:
    """Take the L2 norms, in float32 at least, with a few launches for each device and dtype."""
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for position, tensor in enumerate(of.tensors):
        alike.setdefault((tensor.device, tensor.dtype), []).append(position)
    found = Pieces([], [], [])
    with torch.no_grad():
        for (_, dtype), positions in alike.items():
            tensors = [of.tensors[position] for position in positions]
            if dtype.itemsize == 1:  # The float8 types have no norm.
                tensors = [tensor.float() for tensor in tensors]
            wider = None if dtype in WIDE else torch.float32
            found.tensors.extend(torch._foreach_norm(tensors, 2, dtype=wider))
            found.layers.extend([of.layers[position] for position in positions])
            found.shards.extend([of.shards[position] for position in positions])
    return found


def norm(tensor: torch.Tensor) -> torch.Tensor:
    return _norm(tensor) if tensor.dtype in WIDE else _norm(tensor, dtype=torch.float32)
