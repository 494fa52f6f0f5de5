"""Starting the default process group, and choosing this rank's device."""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from typing import TYPE_CHECKING, Any

from steplog.ranks import launchers
from steplog.ranks.identity import get_rank, world_group

if TYPE_CHECKING:
    import torch


def initialize_distributed_training() -> None:
    """Make the default process group, under torchrun, SLURM, Open MPI or as a single process.

    Uses NCCL when each rank on this node has a GPU of its own, else gloo. Does nothing if a
    process group exists. The group is destroyed at exit.
    """
    _require_torch("initialize_distributed_training")
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return
    placement = launchers.find_placement() or launchers.Placement("torchrun", 0, 1)
    device = get_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    nccl = (
        device.type == "cuda"
        and dist.is_nccl_available()
        and _has_own_gpu(placement, torch.cuda.device_count())
    )
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=_meet(placement),
        rank=placement.rank,
        world_size=placement.world_size,
        device_id=device if nccl else None,
    )
    atexit.register(_destroy, weakref.ref(world_group()), os.getpid(), nccl)


def get_device() -> torch.device:
    """This rank's GPU (shared in turn if there are fewer GPUs than ranks), else the CPU."""
    _require_torch("get_device")
    import torch

    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Any current device but the default one is the user's own choice.
    if torch.cuda.is_initialized() and (chosen := torch.cuda.current_device()):  # type: ignore[no-untyped-call]
        return torch.device("cuda", chosen)
    placement = launchers.find_placement()
    index = launchers.local_rank(placement) if placement else get_rank()
    return torch.device("cuda", index % torch.cuda.device_count())


def _has_own_gpu(placement: launchers.Placement, gpus: int) -> bool:
    if placement.world_size == 1 or launchers.gpus_are_bound_to_tasks(placement):
        return True
    # If the launcher does not tell, assume so: all ranks must choose the same back end.
    return gpus >= (launchers.local_world_size(placement) or 1)


def _meet(placement: launchers.Placement) -> Any:
    """The key-value store through which the ranks find each other."""
    import torch.distributed

    dist: Any = torch.distributed  # Its type information omits the stores.

    if placement.world_size == 1:
        return dist.HashStore()
    host, port = launchers.master_address(placement)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.world_size))
    # torchrun's store outlives a restart, and gloo would dial the dead ranks' addresses. Each
    # node counts restarts for itself, so the count is a safe prefix on one node only.
    one_node = launchers.local_world_size(placement) == placement.world_size
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else "0"
    return dist.PrefixStore(f"default_pg/{restarts}", store)


def _destroy(group: weakref.ref[Any], pid: int, nccl: bool) -> None:
    import torch.distributed as dist

    # After a crash NCCL's shutdown can wait for collectives that will never finish.
    if os.getpid() != pid or (nccl and hasattr(sys, "last_value")):
        return
    if group() is not None and group() is world_group():
        dist.destroy_process_group()


def _require_torch(caller: str) -> None:
    try:
        import torch  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise ModuleNotFoundError(
            f"{caller}() needs PyTorch. Install it with `pip install torch`.", name="torch"
        ) from None
