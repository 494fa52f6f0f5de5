"""Parts that stand for an unmodified `nn.Module` or Hugging Face model."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from steplog._base.process import is_instance
from steplog.runners.parts import Context, GenericModelPart, value

IGNORED = -100
TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def bare(model: Any) -> Any:
    """Return the model inside DDP and torch.compile."""
    while True:
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model._orig_mod
        else:
            return model


def ddp_of(model: Any) -> Any:
    """Return the DDP wrapper, which may be under torch.compile, or None."""
    outer = getattr(model, "_orig_mod", model)
    return outer if isinstance(outer, nn.parallel.DistributedDataParallel) else None


def sharded_modules(model: Any) -> list[Any]:
    """Return the FSDP2 modules, whose forward passes all ranks must make together."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    homes = "torch.distributed.fsdp", "torch.distributed._composable.fsdp"  # From 2.6, and before.
    return [m for m in modules if any(is_instance(m, home, "FSDPModule") for home in homes)]


def positions(mask: torch.Tensor) -> torch.Tensor:
    """Return each token's place among those that are no padding."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


def device_of(model: Any) -> torch.device | None:
    if not isinstance(model, nn.Module):
        return None
    return next(
        (each.device for each in itertools.chain(model.parameters(), model.buffers())), None
    )


def unbound(model: Any) -> Any:
    """Return the module if `model` is its `forward`, so that it is put in eval mode."""
    owner = getattr(model, "__self__", None)
    return owner if isinstance(owner, nn.Module) and model == owner.forward else model


def pad_token_of(model: Any) -> int:
    """Return the id to pad with. A decoder's classification head finds the last token by it."""
    token = getattr(getattr(bare(model), "config", None), "pad_token_id", None)
    return token if isinstance(token, int) and token > 0 else 0


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(bare(model), "config", None), "is_encoder_decoder", False))


def is_causal_lm(model: Any) -> bool:
    """Say whether this is a Hugging Face model that predicts each position's next token."""
    can_generate = getattr(bare(model), "can_generate", None)
    return bool(can_generate and can_generate()) and not is_encoder_decoder(model)


def target_key(data: Any, data_id: str | int | None) -> str | int | None:
    """Return where a batch or an example has its targets, or None if it has none."""
    if isinstance(data, Mapping):
        return next(
            (k for k in ((data_id,) if data_id is not None else TARGET_KEYS) if k in data), None
        )
    if isinstance(data, list | tuple) and len(data) > 1 and not isinstance(data_id, str):
        return -1 if data_id is None else data_id
    return None


@lru_cache(maxsize=64)
def _parameters(forward: Any, is_method: bool) -> tuple[frozenset[str], bool]:
    try:
        found = list(inspect.signature(forward).parameters.values())
    except ValueError:  # as for a TorchScript method
        return frozenset(), False
    named = [p.name for p in found if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return frozenset(named[is_method:]), any(p.kind is p.VAR_KEYWORD for p in found)


def parameters_of(model: Any) -> tuple[frozenset[str], bool]:
    """Return the names that a model or function takes, and whether it takes any."""
    inner = bare(model)
    forward = getattr(inner, "forward", inner)
    if hasattr(forward, "__func__"):  # A cache of anything else could keep a model alive.
        return _parameters(forward.__func__, True)
    return _parameters.__wrapped__(forward, False)


def arguments(
    model: Any, batch: Any, inputs: Sequence[Any] | None, mask: torch.Tensor | None = None
) -> tuple[list[Any], dict[str, Any]]:
    """Return the positional and keyword arguments with which `model` is called on `batch`."""
    names, takes_any = parameters_of(model)
    args: list[Any] = []
    named: dict[str, Any] = {}
    if isinstance(batch, Mapping):
        mask = batch.get("attention_mask", mask)
        keys = list(inputs or (k for k in batch if k not in (*TARGET_KEYS, "attention_mask")))
        if missing := [key for key in keys if key not in batch]:
            raise KeyError(f"The batch has no {missing[0]!r}, only {list(batch)}. Correct inputs.")
        tensors = [key for key in keys if isinstance(batch[key], torch.Tensor)]
        known = [key for key in keys if key in names]
        # A Hugging Face model's **kwargs are options of its own, not columns of the dataset.
        if takes_any and (not names or (known and not hasattr(bare(model), "config"))):
            known += tensors
        if inputs and not names.issuperset(keys):
            args = [batch[key] for key in keys]
        elif known:
            named = {key: batch[key] for key in known}
        elif len(tensors) == 1:
            args = [batch[tensors[0]]]
        else:
            raise TypeError(
                f"Cannot tell which of {list(batch)} {type(bare(model)).__name__} takes. Name "
                "them, as in ModelPart(inputs=[...]), and pass that to the runner as decoder."
            )
    elif isinstance(batch, list | tuple):
        args = [batch[place] for place in inputs] if inputs else list(batch[:-1] or batch)
    else:
        args = [batch]
    if len(args) <= 1:  # Or one of them may be what is added here.
        if mask is not None and ("attention_mask" in names or (takes_any and "input_ids" in named)):
            named.setdefault("attention_mask", mask)
        if "use_cache" in names and hasattr(bare(model), "config"):
            named.setdefault("use_cache", False)
        given: Any = named.get("attention_mask")
        is_placed = given is not None and "position_ids" in names and is_causal_lm(model)
        if is_placed and given.ndim == 2 and not given[:, 0].all():  # padded on the left
            named.setdefault("position_ids", positions(given))
        if is_encoder_decoder(model) and "decoder_input_ids" not in named:
            key = target_key(batch, None)
            if key is not None and isinstance(batch[key], torch.Tensor):
                named["labels"] = batch[key]  # from which the model makes its decoder's input
    return args, named


def first_tensor(output: Any, what: str) -> torch.Tensor:
    """Return the logits of a model's output, or else its first tensor that is no loss."""
    if isinstance(output, torch.Tensor):
        return output if output.ndim else output.reshape(1)  # a batch of one, squeezed
    items = output if isinstance(output, list | tuple) else ()
    if isinstance(output, Mapping):
        items = [output.get("logits"), *output.values()]
    for item in (getattr(output, "logits", None), *items):
        if isinstance(item, torch.Tensor) and item.ndim:
            return item
    raise TypeError(f"{what} returned a {type(output).__name__} with no tensor of outputs in it.")


@dataclass(frozen=True)
class Forward(GenericModelPart):
    """The model's forward pass. Equal parts are one pass."""

    inputs: tuple[str | int, ...] | None
    takes_input = True
    has_weights = True

    @value
    def call(self, context: Context) -> tuple[Any, dict[str, torch.Tensor]]:
        """The output, and that of each submodule which a `Tap` asks for."""
        tapped: dict[str, torch.Tensor] = {}
        taps = {
            part.module for part in context.parts if isinstance(part, Tap) and part.forward == self
        }
        hooks = []
        try:
            for name in taps:

                def keep(module: Any, args: Any, output: Any, name: str = name) -> None:
                    tapped[name] = first_tensor(output, name).clone()  # The next may work in place.

                hooks.append(_submodule(context.model, name).register_forward_hook(keep))
            model, batch = context.model, _narrowed(context.batch, context.model)
            args, kwargs = arguments(model, batch, self.inputs, context._padding.inputs)
            if taps and "torch._dynamo" in sys.modules:  # Compiled code would skip the hooks.
                with torch.compiler.set_stance("force_eager"):
                    return model(*args, **kwargs), tapped
            return model(*args, **kwargs), tapped
        finally:
            for hook in hooks:
                hook.remove()


def _narrowed(data: Any, model: Any) -> Any:
    """Return float64 inputs, as NumPy makes them, in float32 if all of the weights are."""
    if isinstance(data, torch.Tensor):
        if data.dtype is not torch.float64 or not isinstance(model, nn.Module):
            return data
        is_narrow = {each.dtype for each in model.parameters()} == {torch.float32}
        return data.float() if is_narrow else data
    if type(data) is dict:
        return {key: _narrowed(item, model) for key, item in data.items()}
    return [_narrowed(item, model) for item in data] if type(data) is list else data


def _submodule(model: Any, name: str) -> nn.Module:
    try:
        found: nn.Module = bare(model).get_submodule(name)
    except AttributeError:
        names = [each for each, _ in bare(model).named_modules() if each]
        raise ValueError(f"The model has no submodule {name!r}. It has {names[:20]}.") from None
    return found


@dataclass(frozen=True)
class Tap(GenericModelPart):
    """The output of a submodule, during the forward pass that others use too."""

    forward: Forward
    module: str

    @value
    def tensor(self, context: Context) -> torch.Tensor:
        tapped: dict[str, torch.Tensor] = context[self.forward.call][1]
        if self.module not in tapped:
            raise ValueError(
                f"The forward pass never called {self.module!r}. Name one that it does."
            )
        return tapped[self.module]


@dataclass(frozen=True, init=False)
class ModelPart(GenericModelPart):
    """The model that `evaluate` is given, and where a batch has its inputs and targets.

    Args:
        inputs: The keys or positions of the model's arguments. By default a tuple's items but the
            last, or the keys of a mapping that `forward` names.
        data_id: The key or position of the targets. By default a tuple's last item, or the first
            of "labels", "label", "targets", "target" and "y".
    """

    forward: Forward
    data_id: str | int | None
    takes_input = True

    def __init__(
        self, inputs: Sequence[str | int] | str | None = None, data_id: str | int | None = None
    ) -> None:
        listed = None if inputs is None else (inputs,) if isinstance(inputs, str) else tuple(inputs)
        object.__setattr__(self, "forward", Forward(listed))
        object.__setattr__(self, "data_id", data_id)

    @value
    def output(self, context: Context) -> Any:
        """Whatever the model returns."""
        return context[self.forward.call][0]

    @value
    def logits(self, context: Context) -> torch.Tensor:
        """The output's `logits`, or its first tensor."""
        return first_tensor(context[self.output], type(bare(context.model)).__name__)

    @value
    def targets(self, context: Context) -> Any:
        """The batch's targets. A causal language model's default to its input."""
        batch = context.batch
        if (key := target_key(batch, self.data_id)) is not None:
            return batch[key]
        if self.data_id is None and is_causal_lm(context.model):
            ids = batch.get("input_ids") if isinstance(batch, Mapping) else batch
            if isinstance(ids := ids[0] if isinstance(ids, list | tuple) else ids, torch.Tensor):
                return ids
        has = list(batch) if isinstance(batch, Mapping) else "only inputs"
        raise KeyError(
            f"A loss needs targets, and the batch has {has}. Name them with "
            "ModelPart(data_id=...), or pass compute_losses=False."
        )

    @value
    def mask(self, context: Context) -> torch.Tensor | None:
        """Which positions are no padding: the batch's `attention_mask`, or `evaluate`'s own."""
        batch = context.batch
        mask: torch.Tensor | None = context._padding.inputs
        return batch.get("attention_mask", mask) if isinstance(batch, Mapping) else mask

    @value
    def output_mask(self, context: Context) -> torch.Tensor | None:
        """Which positions of the logits are no padding. An encoder-decoder's follow its targets."""
        if not is_encoder_decoder(context.model):
            mask: torch.Tensor | None = context[self.mask]
            return context._padding.targets if mask is None else mask
        key = target_key(context.batch, self.data_id)
        targets = None if key is None else context.batch[key]
        return targets != IGNORED if isinstance(targets, torch.Tensor) else None
