"""Snapshots of torch tensors. No function here reads a CPU or CUDA tensor's values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from steplog._base.process import is_instance
from steplog.devices import pinned, slabs
from steplog.devices.pending import (
    BUCKET_SHIFT,
    BUCKETS,
    FLOAT32_MAX,
    Derived,
    Pending,
    lock,
    not_scalar,
    ordinary,
    unshipped,
)

#: Binning makes temporaries of about 30 bytes an element, so large tensors go in pieces.
_BIN_CHUNK = 1 << 22
_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})
_SORT = attrgetter("device", "dtype")
_TRACERS = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
_TRACED = (
    "called while torch traces the code (export, jit.trace, make_fx or fake tensors), so there is "
    "no value to keep. Return the value and log it outside, or use torch.compile."
)
_mode_count = torch._C._len_torch_dispatch_stack
_jit_is_tracing = torch._C._is_tracing
_in_transform = torch._C._are_functorch_transforms_active


class _Here(Pending):
    """A tensor that is on the host already."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def ready(self) -> bool:
        return True

    def result(self) -> torch.Tensor:
        return self._tensor


class _Copy(Pending):
    """A copy in pinned memory, complete once `fence`, enqueued after it, has arrived."""

    __slots__ = ("_block", "_fence", "_host")

    def __init__(self, block: pinned.Block, host: torch.Tensor, fence: Pending) -> None:
        self._block = block
        self._host = host
        self._fence = fence

    def ready(self) -> bool:
        return self._fence.ready()

    def result(self) -> torch.Tensor:
        return self._host.clone()  # A meter may keep it, and the block is used again.

    def __del__(self) -> None:
        self._block.give_back(self._fence.ready)


class _Fetched(Pending):
    """A tensor on a device other than CUDA, such as MPS.

    Their runtimes may not be called from a second thread, so shipping fetches it, and waits.
    """

    __slots__ = ("_arrived", "_tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.clone()
        self._arrived = False
        with lock:
            unshipped.add(self)

    def ship(self) -> None:
        unshipped.discard(self)
        self._tensor, self._arrived = self._tensor.cpu(), True

    def ready(self) -> bool:
        return self._arrived

    def result(self) -> torch.Tensor:
        return self._tensor


def is_dtensor(value: torch.Tensor) -> bool:
    # torch 2.4 has only the second.
    homes = "torch.distributed.tensor", "torch.distributed._tensor"
    return any(is_instance(value, home, "DTensor") for home in homes)


def holders(value: Any) -> tuple[int, ...] | None:
    if type(value) in _PLAIN or not is_dtensor(value):
        return None
    return _copies(value.device_mesh, tuple(value.placements))


@lru_cache(maxsize=64)
def _copies(mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...] | None:
    """Return the ranks that hold the same piece as this one."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    pairs = zip(placements, coordinate, strict=True)
    index = tuple(slice(None) if place.is_replicate() else at for place, at in pairs)
    ranks = tuple(sorted(mesh.mesh[index].reshape(-1).tolist()))
    return ranks if len(ranks) > 1 else None


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
        raise TypeError(
            "called while a CUDA graph is being captured, so it would not run on replays. Log the "
            "graph's output after each replay, or use torch.compile."
        )


def fence(device: torch.device) -> Pending:
    """Return a value that arrives once the device's current stream has done its work so far."""
    marker = torch.empty((), dtype=torch.float32, device=device)
    return slabs.lane_of(marker).put(marker)


def _local(value: Any, *, whole: bool) -> torch.Tensor:
    """Return the detached, ordinary tensor that this rank holds, or raise why there is none."""
    # Also for an ordinary tensor: its copy would be faked, or replayed into a slab long reused.
    if _jit_is_tracing() or (_mode_count() and any(map(torch._C._get_dispatch_mode, _TRACERS))):
        raise TypeError(_TRACED)
    if _in_transform():
        raise TypeError(
            "called inside a torch.func transform. Return the value, and log it outside."
        )
    if value.requires_grad or forward_ad._current_level >= 0:
        value = value.detach()
    if type(value) not in _PLAIN:
        if isinstance(value, FakeTensor):
            raise TypeError(_TRACED)
        if is_dtensor(value):
            placements = value.placements
            if any(p.is_partial() or (whole and not p.is_replicate()) for p in placements):
                raise TypeError(
                    f"got a DTensor with placements {tuple(placements)}, of which this rank holds "
                    "only a part. Pass .full_tensor(), or pass .to_local() to log_summed or "
                    "log_sharded_norm."
                )
            value = value.to_local()
        if hasattr(value, "trigger_wait"):  # a collective's result; on CUDA only the stream waits
            value = value.trigger_wait()
    if value.is_cuda:
        refuse_capture()
    elif value.is_meta:
        raise TypeError("got a tensor on the meta device, which has no value. Pass a real one.")
    if value.is_complex():
        raise TypeError(f"expected real numbers, got {value.dtype}. Pass .abs() or .real.")
    tensor: torch.Tensor = value if value.layout is torch.strided else value.to_dense()
    return tensor


def _scalar(value: torch.Tensor) -> torch.Tensor:
    if not value.ndim:
        return _local(value, whole=True)
    if value.numel() != 1:
        raise not_scalar("a tensor", value.shape)
    return _local(value, whole=True).reshape(())


def capture_scalar(value: torch.Tensor) -> Pending:
    tensor = _scalar(value)
    if tensor.is_cuda or tensor.is_cpu:
        return slabs.lane_of(tensor).put(tensor)
    return Derived(torch.Tensor.item, [_Fetched(tensor)])


ordinary.update(dict.fromkeys(_PLAIN, capture_scalar))


def _put_all(tensors: list[torch.Tensor]) -> Pending:
    """Snapshot one-element tensors of one device and dtype."""
    # Ordinary scalars pass or fail the checks together.
    first = _scalar(tensors[0])
    plain = _PLAIN.issuperset(map(type, tensors)) and not any(map(torch.Tensor.dim, tensors))
    if not plain or forward_ad._current_level >= 0:
        tensors = list(map(_scalar, tensors))
    if len(tensors) <= slabs.CAPACITY and (first.is_cuda or first.is_cpu):
        return slabs.lane_of(first).put_all(tensors)
    with torch.no_grad():
        return Derived(torch.Tensor.tolist, [_to_host(torch.stack(tensors), private=True)])


def capture_scalars(values: Sequence[torch.Tensor]) -> Pending:
    sorts = list(map(_SORT, values))
    if sorts.count(sorts[0]) == len(sorts):
        return _put_all(list(values))
    alike: dict[object, list[int]] = {}
    for position, sort in enumerate(sorts):
        alike.setdefault(sort, []).append(position)
    parts = list(alike.values())

    def in_order(*results: list[Any]) -> list[Any]:
        found = dict(zip(chain(*parts), chain(*results), strict=True))
        return [found[position] for position in range(len(found))]

    return Derived(in_order, [_put_all([values[position] for position in part]) for part in parts])


def _to_host(tensor: torch.Tensor, *, private: bool) -> Pending:
    """Copy a tensor to the host. `private`: nobody else has it, so it cannot change."""
    if tensor.is_cpu:
        return _Here(tensor if private else tensor.clone())
    if not tensor.is_cuda:
        return _Fetched(tensor)
    block = pinned.take(tensor.nbytes)
    host = block.view(tensor.dtype, tensor.numel()).view(tensor.shape)
    host.copy_(tensor, non_blocking=True)
    return _Copy(block, host, fence(tensor.device))


def capture_array(value: torch.Tensor) -> Pending:
    return _to_host(_local(value, whole=True), private=False)


def bin_values(value: torch.Tensor) -> Pending:
    flat = _local(value, whole=False).reshape(-1)
    exact = torch.float32 if flat.device.type == "mps" else torch.float64
    counts = flat.new_zeros(BUCKETS, dtype=torch.int64)
    extremes = []
    for chunk in torch.split(flat, _BIN_CHUNK) if flat.numel() else ():
        wide = (
            chunk.float() if chunk.is_floating_point() and chunk.itemsize <= 4 else chunk.to(exact)
        )
        bad = ~wide.isfinite()
        # Non-finite values all go to the bucket of NaN, which the meter leaves out. `masked_fill`
        # hands its number to the kernel, so no scalar tensor has to be copied to the device.
        narrow = wide.clamp(-FLOAT32_MAX, FLOAT32_MAX).float()
        bits = narrow.masked_fill_(bad, math.nan).view(torch.int32)
        buckets = (bits >> BUCKET_SHIFT).bitwise_and_(BUCKETS - 1).long()
        # Not bincount, which waits for the device to learn the size of its result.
        counts.scatter_add_(0, buckets, counts.new_ones(()).expand_as(buckets))
        low, high = wide.masked_fill(bad, math.inf).min(), wide.masked_fill(bad, -math.inf).max()
        total, others = wide.masked_fill(bad, 0).sum(dtype=exact), bad.sum()
        extremes += [figure.to(exact) for figure in (low, high, total, others)]
    figures = torch.stack(extremes) if extremes else flat.new_empty(0, dtype=exact)
    return Derived(_binned, [_to_host(counts, private=True), _to_host(figures, private=True)])


def _binned(counts: torch.Tensor, figures: torch.Tensor) -> tuple[Any, float, float, float, int]:
    low, high, total, others = figures.numpy().reshape(-1, 4).T
    extremes = low.min(initial=math.inf), high.max(initial=-math.inf)
    return counts.numpy(), *extremes, total.sum(), int(others.sum())
