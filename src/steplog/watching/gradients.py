"""Noticing the end of a backward pass, and this rank's gradients before they are reduced."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable

from steplog.recording.compile.tracing import outside_graph
from steplog.watching import norms
from steplog.watching.hooks import ModuleHooks
from steplog.watching.layers import Layer
from steplog.watching.norms import Pieces

_queue = Variable._execution_engine.queue_callback


class BackwardHooks:
    """Calls `ended` after each backward pass through the layers, once DDP or FSDP2 has reduced.

    It gets the norms of the gradients that this rank computed itself, if there are other ranks.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[Layer],
        hooks: ModuleHooks,
        ended: Callable[[Pieces], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self._model, self._layers, self._hooks = model, layers, hooks
        self._ended, self._fail = ended, fail
        #: By the id of a hooked parameter: itself, the layers that hold it, and its hook's handle.
        self._hooked: dict[int, tuple[torch.Tensor, set[int], Any]] = {}
        #: By each module that FSDP2 shards, the layers inside it.
        self._sharded: dict[nn.Module, list[int]] = {}
        # The garbage collector does not look into a parameter's hooks, so would never free a cycle.
        self._on_gradient = partial(_accumulated, weakref.ref(self))
        self._has_peers = False
        self._own: dict[int, torch.Tensor] = {}
        #: The callback that is queued. It dies with its backward pass, also if that raises.
        self._queued: Callable[[], object] = lambda: None

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    def attach(self) -> None:
        """Hook the parameters that the layers hold now. Safe to repeat."""
        self._has_peers = (
            dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
        )
        known = len(self._hooked)
        self._hook(range(len(self._layers)))
        if len(self._hooked) > known > 0:  # Those that were replaced must not be kept alive.
            self.detach()
            self.attach()
        elif len(self._hooked) > known and self._has_peers:
            self._follow_sharding()

    def detach(self) -> None:
        hooked, self._hooked, self._own = self._hooked, {}, {}
        for _, _, handle in hooked.values():
            handle.remove()

    def _hook(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            for parameter in self._layers[number].parameters():
                if (found := self._hooked.get(id(parameter))) is not None:
                    found[1].add(number)
                elif parameter.is_leaf and (
                    parameter.is_floating_point() or parameter.is_complex()
                ):
                    self._hooked[id(parameter)] = parameter, {number}, self._register(parameter)

    def _register(self, parameter: Any) -> Any:
        # A frozen parameter takes no hook, but keeps one for when it thaws.
        is_trained, parameter.requires_grad = parameter.requires_grad, True
        handle = parameter.register_post_accumulate_grad_hook(self._on_gradient)
        parameter.requires_grad = is_trained
        return handle

    def _follow_sharding(self) -> None:
        """FSDP2 computes with whole parameters, which the layers only hold during a pass."""
        for module in self._model.modules():
            if hasattr(type(module), "_get_fsdp_state") and module not in self._sharded:
                inside = set(module.modules())
                held = [at for at, layer in enumerate(self._layers) if layer.module in inside]
                self._sharded[module] = held
                self._hooks.add(module._forward_pre_hooks, self._unsharded)

    @outside_graph
    def _unsharded(self, module: nn.Module, args: Any) -> None:
        try:
            if self._hooks.are_on and torch.is_grad_enabled():
                self._hook(self._sharded[module])
        except Exception as error:
            self._fail(error)

    def accumulated(self, parameter: torch.Tensor) -> None:
        try:
            gradient = parameter.grad if self._has_peers else None
            if type(gradient) is torch.Tensor and (piece := norms.local_piece(gradient.detach())):
                self._own[id(parameter)] = norms.norm(piece[0])
            if self._queued() is None and torch._C._current_graph_task_id() != -1:
                # DDP and FSDP2 finish in callbacks too. One that a callback queues comes last.
                callback = partial(_queue, self._finish)
                self._queued = weakref.ref(callback)
                _queue(callback)
        except Exception as error:
            self._fail(error)

    @outside_graph
    def _finish(self) -> None:
        own, self._own, self._queued = self._own, {}, lambda: None
        found = Pieces([], [], [])
        try:
            for key, norm in own.items():
                for layer in self._hooked[key][1]:
                    found.tensors.append(norm)
                    found.layers.append(layer)
                    found.shards.append(1)
            self._ended(found)
        except Exception as error:
            self._fail(error)


@outside_graph
def _accumulated(owner: weakref.ref[BackwardHooks], parameter: torch.Tensor) -> None:
    if (hooks := owner()) is not None:
        hooks.accumulated(parameter)
