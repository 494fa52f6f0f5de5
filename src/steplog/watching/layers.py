"""Which layers a model has, and what they are called."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import nn

from steplog._base.process import is_instance

#: Each wrapper's home, its class, and the attribute under which it holds the user's module.
_WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
    ),
)


class Layer(NamedTuple):
    """A module that holds parameters itself, or one parameter of the root."""

    name: str
    module: nn.Module
    #: The name of the root's parameter. Such a layer has no output.
    key: str | None = None

    def parameters(self) -> list[torch.Tensor]:
        """Those that it holds now: sharding and loading replace them."""
        held = self.module._parameters
        found = held.values() if self.key is None else [held.get(self.key)]
        return [each for each in found if each is not None and not nn.parameter.is_lazy(each)]


def unwrapped(module: nn.Module) -> nn.Module:
    for home, kind, attribute in _WRAPPERS:
        if is_instance(module, home, kind):
            return unwrapped(getattr(module, attribute))
    return module


def find_layers(model: nn.Module, include: str | Iterable[str] | None) -> list[Layer]:
    """Return the chosen layers in the order of `named_modules`. Raises if there are none."""
    root = unwrapped(model)
    layers = [Layer(key, root, key) for key, held in root._parameters.items() if held is not None]
    for name, module in _named_modules(root, "", set()):
        if is_instance(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            raise TypeError(
                "watch: FullyShardedDataParallel flattens the layers' parameters together, so "
                "they cannot be told apart. Shard the model with fully_shard."
            )
        if module is not root and any(held is not None for held in module._parameters.values()):
            layers.append(Layer(name, module))
    if not layers:
        raise ValueError(f"watch: this {type(root).__name__} has no parameters. Pass the model.")
    return layers if include is None else _included(layers, include)


def _named_modules(
    module: nn.Module, name: str, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    if (module := unwrapped(module)) not in seen:
        seen.add(module)
        yield name, module
        for key, child in module._modules.items():
            if child is not None:
                yield from _named_modules(child, f"{name}.{key}" if name else key, seen)


def _included(layers: list[Layer], include: Any) -> list[Layer]:
    globs = (
        list(include)
        if isinstance(include, Iterable) and not isinstance(include, str)
        else [include]
    )
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f'watch: include takes globs such as "blocks.*", got {include!r:.60}.')
    chosen = [each for each in layers if any(fnmatchcase(each.name, glob) for glob in globs)]
    if not chosen:
        names = ", ".join(each.name for each in layers[:8]) + ", ..." * (len(layers) > 8)
        raise ValueError(
            f"watch: include={include!r:.80} matches no layer. The layers are {names}. A glob "
            'must match a whole name, so end it with "*" to take what is inside a module.'
        )
    return chosen


def in_forward_order(layers: Sequence[Layer], called: Sequence[int]) -> list[int]:
    """Return the layers' numbers, given those that were `called`, in the order of their outputs.

    The others stay behind the layer that precedes them in the model.
    """
    places = {number: place for place, number in enumerate(called)}
    place = -1
    keys = [place := places.get(number, place) for number in range(len(layers))]
    return sorted(range(len(layers)), key=keys.__getitem__)
