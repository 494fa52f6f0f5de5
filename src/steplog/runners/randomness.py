"""The global random generators of Python, NumPy and torch, taken and put back as one."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_CPU = torch.device("cpu")


def get_state(device: torch.device = _CPU) -> dict[str, Any]:
    """Return their state, with that of `device` if it is a GPU, in a form that torch.load takes."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_state(state: dict[str, Any], device: torch.device = _CPU) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


@contextlib.contextmanager
def restored() -> Iterator[None]:
    """Put them back afterwards, and the current GPU's too."""
    has_gpu = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else _CPU
    state = get_state(device)
    try:
        yield
    finally:
        set_state(state, device)


class OwnRandom:
    """Inside it, the generators of the CPU follow a sequence of their own."""

    def __init__(self, seed: int) -> None:
        self._aside: dict[str, Any] = {
            "python": random.Random(seed).getstate(),
            "numpy": np.random.RandomState(seed % 2**32).get_state(),
            "torch": torch.Generator().manual_seed(seed).get_state(),
        }

    def __enter__(self) -> None:
        entering, self._aside = self._aside, get_state()
        set_state(entering)

    def __exit__(self, *_: object) -> None:
        self.__enter__()
