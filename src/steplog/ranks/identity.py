"""Which rank this process is.

Nothing here imports torch or jax: a process that has not loaded one has no group of it. Nothing is
cached, since the answer changes when a process group is made.
"""

import contextlib
import operator
import os
import sys
from typing import Any

from steplog._base.process import is_multiprocessing_child
from steplog.ranks.jax_service import jax_world
from steplog.ranks.launchers import find_placement


def world_group() -> Any:
    """The default process group, or None."""
    # `group` is absent from builds without distributed support, and while torch is importing.
    groups = getattr(sys.modules.get("torch.distributed"), "group", None)
    return getattr(groups, "WORLD", None)


def group_rank() -> int | None:
    """The process group's rank, else JAX's. Much quicker than asking the launcher."""
    if (group := world_group()) is not None:
        return int(group.rank())
    return None if (world := jax_world()) is None else world.rank


def get_rank() -> int:
    """This process's global rank: the process group's, else JAX's, else the launcher's, else 0."""
    if (rank := group_rank()) is not None:
        return rank
    placement = find_placement()
    return placement.rank if placement else 0


def get_world_size() -> int:
    """The number of ranks: the process group's, else JAX's, else the launcher's, else 1."""
    if (group := world_group()) is not None:
        return int(group.size())
    if (world := jax_world()) is not None:
        return world.size
    placement = find_placement()
    return placement.world_size if placement else 1


def identity_may_change() -> bool:
    """Whether this looks like an `mp.spawn` child that has yet to learn its rank."""
    return (
        is_multiprocessing_child()
        and "torch.distributed" in sys.modules
        and world_group() is None
        and jax_world() is None
        and find_placement() is None
    )


def ranks_started_here() -> int:
    """The world size, if this process has become rank 0 by running its script again; else 0.

    Lightning does that in `fit`, so the other ranks open whatever runs this one has open.
    """
    with contextlib.suppress(ValueError):
        placement = find_placement() if "NODE_RANK" in os.environ else None
        if placement is not None and placement[:2] == ("lightning", 0):
            return placement.world_size
    return 0


def ranks_of(process_group: Any) -> tuple[int, ...]:
    """Sorted global ranks of a process group, a 1-D DeviceMesh, an iterable, or None (all)."""
    if process_group is None:
        return tuple(range(get_world_size()))
    dist = sys.modules.get("torch.distributed")
    meshes = sys.modules.get("torch.distributed.device_mesh")
    if dist is not None and isinstance(process_group, getattr(dist, "ProcessGroup", ())):
        try:
            return tuple(sorted(dist.get_process_group_ranks(process_group)))
        except (KeyError, ValueError):
            raise ValueError(
                "This process group has been destroyed. Pass a live one, or a list of ranks."
            ) from None
    if isinstance(process_group, getattr(meshes, "DeviceMesh", ())):
        mesh: Any = process_group
        if mesh.ndim != 1:
            raise ValueError(
                f"Expected a DeviceMesh of one dimension, got shape {tuple(mesh.shape)}. "
                'Pass the dimension whose ranks hold the same data, such as mesh["tp"].'
            )
        return tuple(sorted(mesh.mesh.tolist()))
    return _listed_ranks(process_group)


def _listed_ranks(listed: Any) -> tuple[int, ...]:
    if isinstance(listed, int) and listed == -100:  # torch's GroupMember.NON_GROUP_MEMBER
        raise ValueError(
            f"Rank {get_rank()} is not a member of this process group. "
            "Pass the group that this rank belongs to."
        )
    try:
        ranks = sorted({operator.index(rank) for rank in listed})
    except TypeError:
        raise TypeError(
            "Expected a process group, a DeviceMesh of one dimension, a list of ranks or None "
            f"(all ranks), got {listed!r}."
        ) from None
    world_size = get_world_size()
    if not ranks or ranks[0] < 0 or (ranks[-1] >= world_size and not identity_may_change()):
        raise ValueError(f"Expected global ranks from 0 to {world_size - 1}, got {ranks}.")
    return tuple(ranks)
