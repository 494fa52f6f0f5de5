"""A trainer's checkpoints: single files, which rank 0 alone writes and reads.

They hold only what `torch.load(weights_only=True)` accepts, and load on any number of ranks.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import pickle
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from steplog._base.files import replacing
from steplog.runners.models import bare, sharded_modules

VERSION = 1
_WEIGHTS = ("model", "optimizer", "others")


def _plain(state: Any) -> Any:
    """Return a state with Python's numbers for NumPy's, as a schedule with `np.cos` leaves them."""
    if type(state) is dict:
        return {key: _plain(item) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    return state.item() if isinstance(state, np.generic) else state


def needs(foreign: list[str]) -> str:
    return (
        f"holds {', '.join(foreign)}, which torch.load does not trust. Before resuming, pass that "
        "to torch.serialization.add_safe_globals"
    )


def _foreign_classes(path: Path) -> list[str]:
    if hasattr(torch.serialization, "get_unsafe_globals_in_checkpoint"):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    try:  # An older torch names only the first, and only by refusing it. No weights are read.
        torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        return re.findall(r"GLOBAL (\S+)", str(error))[:1] or ["an object"]
    return []


def write(path: Path, state: dict[str, Any]) -> list[str]:
    """Replace the file at once, so that a kill leaves the old one or the new.

    Returns the classes in it that loading would refuse.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, ".partial") as draft, draft.open("wb") as file:
        torch.save(_plain({"version": VERSION, **state}), file)
        file.flush()
        os.fsync(file.fileno())
    return _foreign_classes(path)


def inherit(parent: Path, last: Path) -> str:
    """Copy a parent's checkpoints beside `last`. Return the fault, since all ranks must raise.

    The fork then resumes from the same step, however far its parent has gone meanwhile.
    """
    try:
        last.parent.mkdir(parents=True, exist_ok=True)
        for name in ["best.pt"] * (parent / "best.pt").exists() + [last.name]:
            with replacing(last.with_name(name), ".partial") as draft:
                shutil.copyfile(parent / name, draft)
    except OSError as error:
        return f" ({error})"
    return ""


def read(path: Path, rank: int, world_size: int) -> dict[str, Any] | None:
    """Give every rank the checkpoint, or None if there is none.

    On the other ranks, the weights are meta tensors until `set_weights` sends them one by one.
    Under NCCL, a broadcast object lies whole on every GPU.
    """
    found: list[Any] = [None]
    if not rank and path.exists():
        try:
            found[0] = torch.load(path, map_location="cpu", weights_only=True)
            if (version := found[0]["version"]) > VERSION:
                found[0] = f"has version {version}. Install a newer steplog"
        except Exception as error:  # The other ranks must hear of it too.
            found[0] = f"is damaged or no trainer's ({error!r:.200}). Move it away to start afresh"
            with contextlib.suppress(Exception):
                if foreign := _foreign_classes(path):
                    found[0] = needs(foreign)
    if world_size > 1:
        outline = [_with_weights(found[0], lambda tensor: torch.empty_like(tensor, device="meta"))]
        dist.broadcast_object_list(outline)
        found = outline if rank else found
    if isinstance(found[0], str):
        raise ValueError(f"Cannot resume from {path}: it {found[0]}.")
    state: dict[str, Any] | None = found[0]
    return state


def _with_weights(state: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Return a copy of a checkpoint in which the dense arrays of its weights are replaced."""
    if not isinstance(state, dict):
        return state
    arrays = {
        id(each): each
        for each in tree_leaves([state.get(key) for key in _WEIGHTS])
        if type(each) is torch.Tensor and each.ndim and each.layout is torch.strided
        if not each.is_quantized
    }
    # Unlike `tree_map`, this keeps the modules' versions, an attribute of their state dict.
    return copy.deepcopy(state, {key: replace(each) for key, each in arrays.items()})


def _broadcast(tensor: torch.Tensor) -> torch.Tensor:
    """Return rank 0's tensor on the CPU. The other ranks pass its meta tensor."""
    carriers = [each.partition(":")[0] for each in dist.get_backend_config().split(",")]
    device = "cpu" if "cpu" in carriers else carriers[0]
    sent = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    if not tensor.is_meta:
        sent.copy_(tensor.detach())
    dist.broadcast(sent.view(-1).view(torch.uint8), 0)  # No back end knows every dtype.
    return torch.empty_like(tensor, device="cpu").copy_(sent) if tensor.is_meta else tensor


def outside(model: Any, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the optimizer's parameters that are not the model's, such as a loss's temperature."""
    inside = set(model.parameters())
    return [p for group in optimizer.param_groups for p in group["params"] if p not in inside]


def weights(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the model's and the optimizer's state, whole on rank 0."""
    if not sharded_modules(model):
        others = [each.detach() for each in outside(model, optimizer)]
        states = bare(model).state_dict(), optimizer.state_dict(), others
        return dict(zip(_WEIGHTS, states, strict=True))
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = state_dict.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model", "optimizer"), whole, strict=True))


def set_weights(
    model: Any, optimizer: torch.optim.Optimizer, state: dict[str, Any], world_size: int
) -> None:
    """Load what `read` returned. All ranks call it together."""
    if not sharded_modules(model):
        state = _with_weights(state, _broadcast) if world_size > 1 else state
        bare(model).load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        for each, saved in zip(outside(model, optimizer), state["others"], strict=True):
            each.detach().copy_(saved)
        return
    from torch.distributed.checkpoint import state_dict

    sends, saved = world_size > 1, state["optimizer"]
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=sends)
    # Each rank passes the optimizer's outline, or only rank 0 would get the settings that a new
    # optimizer lacks. torch cannot spread a state without tensors, such as plain SGD's.
    lenient = dataclasses.replace(options, strict=False) if saved["state"] else None
    state_dict.set_optimizer_state_dict(model, optimizer, saved, options=lenient)
    # torch has made up a state for the parameters that never had a gradient.
    for group, names in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, name in zip(group["params"], names["params"], strict=True):
            if name not in saved["state"]:
                optimizer.state.pop(parameter, None)
    # Not `set_state_dict`, in which a rank that passes no weights skips the model's broadcasts.
    own = {} if sends and dist.get_rank() else state["model"]
    state_dict.set_model_state_dict(model, own, options=options)
