"""Starting the default process group, and choosing this rank's device."""

from __future__ import annotations

import atexit
import logging
import os
import socket
import sys
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from steplog._base.libraries import gpu_uuid
from steplog.ranks import launchers
from steplog.ranks.identity import get_rank, world_group

if TYPE_CHECKING:
    import torch


def initialize_distributed_training() -> None:
    """Make the default process group, under torchrun, SLURM, Open MPI or as a single process.

    Uses NCCL when each rank has a GPU of its own, else gloo, with a warning if there are GPUs.
    Does nothing if a process group exists. The group is destroyed at exit.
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
    store = _meet(placement)
    nccl = _agree_on_backend(store, placement, device) == "nccl"
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=store,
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


def _agree_on_backend(store: Any, placement: launchers.Placement, device: torch.device) -> str:
    """Let rank 0 choose from the GPUs that the ranks really have.

    No rank can tell alone: one that sees a single GPU may have it to itself, or share it with all.
    """
    import torch

    gpu = ""
    if device.type == "cuda":
        gpu = f"GPU {gpu_uuid(torch.cuda, device)} of {socket.gethostname()}"
    question, answer = f"steplog/gpu/{placement.rank}", f"steplog/backend/{placement.rank}"
    store.set(question, gpu)
    if placement.rank == 0:
        everyone = range(placement.world_size)
        gpus = [each.decode() for each in store.multi_get([f"steplog/gpu/{r}" for r in everyone])]
        obstacle = _obstacle_to_nccl(gpus)
        if obstacle and any(gpus) and len(gpus) > 1:
            logging.getLogger("steplog").warning(
                "steplog: the ranks use gloo, which is much slower on GPUs than NCCL: %s", obstacle
            )
        chosen = "gloo" if obstacle else "nccl"
        store.multi_set([f"steplog/backend/{r}" for r in everyone], [chosen] * len(gpus))
    backend: str = store.get(answer).decode()
    for key in (question, answer):  # The store may outlive a restart on other machines.
        store.delete_key(key)
    return backend


def _obstacle_to_nccl(gpus: list[str]) -> str | None:
    import torch.distributed as dist

    if "" in gpus:
        return f"rank {gpus.index('')} sees no GPU. Check its driver and CUDA_VISIBLE_DEVICES."
    if not dist.is_nccl_available():
        return "this build of PyTorch has no NCCL."
    ((gpu, count),) = Counter(gpus).most_common(1)
    return f"{count} ranks share {gpu}. Start one rank for each GPU." if count > 1 else None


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
