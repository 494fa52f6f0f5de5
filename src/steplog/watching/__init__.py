"""`watch`: statistics of each layer of a torch model. Only calling it imports torch.

`gauge` measures a model through the hooks of `activations` and `gradients`, `tally` turns what
the devices deliver into each layer's numbers, and `handle` gives those to a run when a step ends.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steplog.watching.handle import WatchHandle


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    name: str = "layers",
    scaler: Any = None,
    every: int = 1,
    stats: Iterable[str] = ("grad", "weight", "activation"),
    include: str | Iterable[str] | None = None,
) -> WatchHandle:
    """Log statistics of each layer at each `run.step()`. Call it on every rank.

    Args:
        model: A torch module: plain, or under DDP, FSDP2 or torch.compile.
        optimizer: Its optimizer. It tells which backward pass completes a gradient.
        name: The series are stored as `<name>/<statistic>/<layer>`.
        scaler: The `GradScaler`, whose factor is taken out of the gradients.
        every: Measure only the steps that are multiples of this.
        stats: Any of "grad", "weight", "activation" and "update".
        include: Globs over the layers' names, such as "blocks.*.mlp.*". None takes all.

    Returns:
        A handle with `remove()`, which is also a context manager.
    """
    from steplog.watching.handle import WatchHandle

    return WatchHandle(model, optimizer, name, scaler, every, stats, include)
