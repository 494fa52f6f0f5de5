"""Measuring one model. This knows nothing of runs, and never waits for a device or a rank."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from steplog import devices
from steplog.devices import Pending
from steplog.recording.compile.registry import shield
from steplog.recording.compile.tracing import only_inlined, outside_graph
from steplog.watching import tally
from steplog.watching.activations import Activations
from steplog.watching.gradients import BackwardHooks
from steplog.watching.hooks import ModuleHooks
from steplog.watching.layers import find_layers, in_forward_order, unwrapped
from steplog.watching.norms import Pieces
from steplog.watching.tally import LayerTally, Measure, Tallied
from steplog.watching.updates import Updates

#: What each of `watch`'s stats gives. The order is that of the series in a row.
SERIES = {
    "activation": ("activation_max", "activation_rms"),
    "grad": ("grad_norm",),
    "weight": ("weight_norm",),
    "update": ("update_ratio",),
}
#: Measures that wait for the end of a step. Beyond these, those that have arrived are added up.
_MAX_MEASURES = 64


class Gauge:
    """Measures while it is switched on. After a fault in a hook it warns, and stays off."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        stats: Collection[str],
        include: str | Iterable[str] | None,
        scaler: Callable[[], Any],
        warn: Callable[[str], None],
    ) -> None:
        """`scaler` returns the `GradScaler` that is in use, or None."""
        self.layers = find_layers(model, include)
        self._series = [name for stat, names in SERIES.items() if stat in stats for name in names]
        #: The layers' numbers in forward order, once a step has been taken.
        self._order: list[int] = []
        self.is_on = self.is_closed = False
        #: The backward passes since `take`.
        self.passes = 0
        self._optimizer, self._scaler, self._warn = optimizer, scaler, warn
        self._tally = LayerTally(len(self.layers))
        self._measures: list[Measure] = []
        self._has_trained = self._has_stepped = False
        self._step_hooks: list[Any] = []
        self._hooks = hooks = ModuleHooks()
        wanted = "activation" in stats
        self._outputs = Activations(self.layers, hooks, self._keep, self.fail, wanted)
        self._updates = Updates(self.layers, stats, self._keep)
        self._backward = BackwardHooks(model, self.layers, hooks, self._after_backward, self.fail)
        root = unwrapped(model)
        hooks.add(root._forward_pre_hooks, self._enter_model)
        hooks.add(root._forward_hooks, self._leave_model)
        shield()

    def switch(self, on: bool) -> None:
        """Off, it has no hook anywhere, and so costs nothing."""
        if on and not self.is_closed:
            self._guarded(self._switch_on)
        elif self.is_on:
            self.is_on = False
            self._hooks.switch(False)
            self._backward.detach()
            while self._step_hooks:
                self._step_hooks.pop().remove()

    def _switch_on(self) -> None:
        self.is_on = True
        self._hooks.switch(True)
        self._hooks.go_last()
        self._follow_parameters()
        if self._optimizer is not None and not self._step_hooks:
            self._step_hooks = [
                self._optimizer.register_step_pre_hook(self._before_step),
                self._optimizer.register_step_post_hook(self._after_step),
            ]

    def _follow_parameters(self) -> None:
        self._backward.attach()
        first = next((held for layer in self.layers for held in layer.parameters()), None)
        self._outputs.place(torch.device("cpu") if first is None else first.device)

    def close(self) -> None:
        self.is_closed = True
        self.switch(False)
        self._hooks.close()
        self._updates.forget()

    def take(self) -> Pending | None:
        """End a step. If the model was trained in it, return what will give two arrays.

        They have the value and the weight for each of `names`, with a weight of 0 for no value.
        """
        self._guarded(self._end_step)
        found, self._tally = self._tally, LayerTally(len(self.layers))
        measures, self._measures = self._measures, []
        self.passes = 0
        if not measures or self.is_closed:
            return None
        return Tallied(found, measures, self._series, self._order)

    def names(self, prefix: str) -> dict[str, str]:
        """Return the name of each series, with its statistic. `take` has settled their order."""
        layers = [self.layers[number].name for number in self._order]
        return {f"{prefix}/{stat}/{layer}": stat for stat in self._series for layer in layers}

    def _end_step(self) -> None:
        if self._has_stepped:  # A later pass was for another model, as through a GAN's critic.
            self._updates.forget()
        self._updates.end_without_step()
        self._has_stepped = False
        if not self._order and ((called := self._outputs.order()) or self._measures):
            self._order = in_forward_order(self.layers, called)
        self._outputs.send()
        if not self._order:
            self._measures.clear()

    def _keep(self, measure: Measure) -> None:
        measures = self._measures
        if len(measures) >= _MAX_MEASURES:
            devices.ship()
            while measures and all(each.ready() for each in tally.awaited(measures[0])):
                self._tally.add(measures.pop(0))
        measures.append(measure)

    def measure_gradients(self) -> None:
        """For a caller that has changed them since the backward pass, other than by clipping."""
        if self.is_on and self._updates.has_begun:
            self._guarded(self._after_backward, Pieces([], [], []))

    def _after_backward(self, own: Pieces) -> None:
        self.passes += 1
        self._has_trained = True
        if self._optimizer is None and self._updates.was_applied:
            self._updates.end_without_step()
        self._updates.after_backward(own, self._scaler(), self._backward.is_sharded)

    @only_inlined
    def _enter_model(self, module: nn.Module, args: Any) -> None:
        if not is_dynamo_compiling() and self.is_on and module.training:
            if not self._has_trained:  # It may have been moved, loaded or sharded since `watch`.
                self._guarded(self._follow_parameters)
            self._hooks.go_last()
            self._outputs.enter_model()

    @only_inlined
    def _leave_model(self, module: nn.Module, args: Any, output: Any) -> None:
        if not is_dynamo_compiling() and self.is_on:
            self._outputs.in_training = None
            if not self._has_trained:  # A lazy module has only now made its parameters.
                self._guarded(self._follow_parameters)

    @outside_graph
    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._guarded(self._updates.before_step)

    @outside_graph
    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._has_stepped = True
        self._guarded(self._updates.after_step, optimizer)

    def _guarded(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if not self.is_closed:
            self.is_closed = True  # The hooks stay until the step ends: torch is going over them.
            self._warn(f"{error!r:.300}, so the layers are no longer measured. Training goes on.")
