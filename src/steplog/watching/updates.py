"""Gradients, weights and their change, over the backward passes and the step of one update."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from steplog import devices
from steplog.watching import norms
from steplog.watching.layers import Layer
from steplog.watching.norms import Pieces
from steplog.watching.tally import Backward, Measure, Scalars, Update

#: Only the newest pass gives the gradient. The others tell on which rank a NaN began.
_MAX_PASSES = 256


def _reading(scalars: Pieces) -> Scalars | None:
    if not scalars.tensors:
        return None
    return Scalars(devices.capture_scalars(scalars.tensors), scalars.layers, scalars.shards)


class Updates:
    """The update that is under way. `keep` gets each one that has ended."""

    def __init__(
        self, layers: Sequence[Layer], stats: Collection[str], keep: Callable[[Measure], None]
    ) -> None:
        self._layers, self._stats, self._keep = layers, stats, keep
        self._passes: deque[Backward] = deque(maxlen=_MAX_PASSES)
        self._weights: Scalars | None = None
        #: The trained weights, and copies of them from before the optimizer's step.
        self._before: tuple[Pieces, list[torch.Tensor]] | None = None
        #: An enabled scaler, and its scale during the newest backward pass.
        self._scaling: tuple[Any, torch.Tensor] | None = None
        #: A weight that has a gradient, and its version then.
        self._witness: tuple[torch.Tensor, int] | None = None

    @property
    def has_begun(self) -> bool:
        return bool(self._passes)

    @property
    def was_applied(self) -> bool:
        """Whether some optimizer has changed the weights since the newest backward pass."""
        return self._witness is not None and self._witness[0]._version != self._witness[1]

    def _parameters(self) -> list[tuple[int, torch.Tensor]]:
        return [(at, held) for at, layer in enumerate(self._layers) for held in layer.parameters()]

    def after_backward(self, own: Pieces, scaler: Any, is_sharded: bool) -> None:
        """Measure now: clipping may come next, and nothing says whether this pass is the last."""
        parameters = self._parameters()
        gradients = [(at, held.grad) for at, held in parameters if held.is_leaf]
        if "grad" in self._stats:
            whole = _reading(norms.norms(norms.pieces(gradients)))
            self._passes.append(Backward(whole, _reading(own)))
        else:
            self._passes.append(Backward(None, None))
        if self._weights is None or is_sharded:  # Between micro-batches they may not be sharded.
            self._weigh(parameters)
        trained = next((held for _, held in parameters if held.grad is not None), None)
        self._witness = None if trained is None else (trained, trained._version)
        scale = scaler._get_scale_async() if scaler is not None and scaler.is_enabled() else None
        self._scaling = None if scale is None else (scaler, scale.clone())

    def _weigh(self, parameters: list[tuple[int, torch.Tensor]]) -> None:
        if "weight" in self._stats or "update" in self._stats:
            self._weights = _reading(norms.norms(norms.pieces(parameters)))

    def before_step(self) -> None:
        """With a closure, the backward pass is yet to come."""
        if "update" in self._stats and self._before is None:
            parameters = self._parameters()
            if self._weights is None:
                self._weigh(parameters)
            trained = norms.pieces(pair for pair in parameters if pair[1].requires_grad)
            self._before = trained, [each.detach().clone() for each in trained.tensors]

    def after_step(self, optimizer: Any) -> None:
        changes = None
        if self._before is not None and self._before[1]:
            trained, copies = self._before
            with torch.no_grad():
                torch._foreach_sub_(copies, trained.tensors)
            changes = _reading(norms.norms(trained._replace(tensors=copies)))
        # A fused optimizer is stepped even after an overflow, and told of it in this way.
        overflow = getattr(optimizer, "found_inf", None)
        self._end(changes, [overflow] if isinstance(overflow, torch.Tensor) else [])

    def end_without_step(self) -> None:
        """The optimizer is not known, or has not stepped. A scaler tells whether it skipped."""
        signs = []
        if self._scaling is not None:
            scaler, scale = self._scaling
            signs.append(scale - scaler._get_scale_async())  # It backs off in `update()`,
            for state in scaler._per_optimizer_states.values():  # and until then it has these.
                signs += state["found_inf_per_device"].values()
        self._end(None, signs)

    def _end(self, changes: Scalars | None, signs: list[torch.Tensor]) -> None:
        if self._passes or changes is not None:
            scaling = self._scaling and devices.capture_scalars([self._scaling[1], *signs])
            self._keep(Update(list(self._passes), self._weights, changes, scaling))
        self.forget()

    def forget(self) -> None:
        self._passes.clear()
        self._weights = self._before = self._scaling = self._witness = None
