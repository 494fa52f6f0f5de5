"""A trainer's checkpoints: single files, which rank 0 alone writes and reads.

They hold only what `torch.load(weights_only=True)` accepts, and load on any number of ranks.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from steplog.runners import randomness
from steplog.runners.models import bare
from steplog.runners.untouched import sharded_modules

VERSION = 1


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


def write(path: Path, state: dict[str, Any]) -> list[str]:
    """Replace the file at once, so that a kill leaves the old one or the new.

    Returns the classes in it that loading would refuse.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            torch.save(_plain({"version": VERSION, **state}), file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return torch.serialization.get_unsafe_globals_in_checkpoint(path)


def read(path: Path, rank: int, world_size: int) -> dict[str, Any] | None:
    """Give every rank the checkpoint, or None if there is none."""
    found: list[Any] = [None]
    if not rank and path.exists():
        try:
            found[0] = torch.load(path, map_location="cpu", weights_only=True)
            if (version := found[0]["version"]) > VERSION:
                found[0] = f"has version {version}. Install a newer steplog"
        except Exception as error:  # The other ranks must hear of it too.
            found[0] = f"is damaged or no trainer's ({error!r:.200}). Move it away to start afresh"
            with contextlib.suppress(Exception):
                if foreign := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                    found[0] = needs(foreign)
    if world_size > 1:
        dist.broadcast_object_list(found)
    if isinstance(found[0], str):
        raise ValueError(f"Cannot resume from {path}: it {found[0]}.")
    state: dict[str, Any] | None = found[0]
    return state


def outside(model: Any, optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the optimizer's parameters that are not the model's, such as a loss's temperature."""
    inside = set(model.parameters())
    return [p for group in optimizer.param_groups for p in group["params"] if p not in inside]


def weights(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the model's and the optimizer's state, whole on rank 0."""
    if not sharded_modules(model):
        others = [each.detach() for each in outside(model, optimizer)]
        states = bare(model).state_dict(), optimizer.state_dict(), others
        return dict(zip(("model", "optimizer", "others"), states, strict=True))
    from torch.distributed.checkpoint import state_dict

    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = state_dict.get_state_dict(model, optimizer, options=options)
    return dict(zip(("model", "optimizer"), whole, strict=True))


def set_weights(model: Any, optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    if not sharded_modules(model):
        bare(model).load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        for each, saved in zip(outside(model, optimizer), state["others"], strict=True):
            each.detach().copy_(saved)
        return
    from torch.distributed.checkpoint import state_dict

    state_dict.set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=state_dict.StateDictOptions(full_state_dict=True),
    )


def random_states(device: torch.device, world_size: int) -> list[Any]:
    """Return every rank's generators."""
    states = [own := randomness.get_state(device)] * world_size
    if world_size > 1:
        dist.all_gather_object(states, own)
    return states
