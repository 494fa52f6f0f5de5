"""The outputs of layers in training.

In eager code a hook takes three scalars of each output. Under torch.compile it adds to a tensor of
its layer instead: all blocks then have the same code and guards, and share one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from steplog import devices
from steplog.recording.compile.tracing import only_inlined
from steplog.watching import norms
from steplog.watching.hooks import ModuleHooks
from steplog.watching.layers import Layer
from steplog.watching.tally import Measure, Outputs, Scalars, Sums

#: Calls whose scalars are sent off together, if the step has not ended before.
_MAX_CALLS = 2048
_graph_task = torch._C._current_graph_task_id
_was_traced = False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_tracing() -> None:
    """Dynamo calls this while it traces, and leaves it out of the graph."""
    global _was_traced
    _was_traced = True


def _in_autograd_function() -> bool:
    """A reentrant checkpoint runs its block in one. Unlike `no_grad`, that turns this off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def _first_tensor(output: Any) -> torch.Tensor | None:
    """Return the output, or the first floating-point tensor in it."""
    if isinstance(output, torch.Tensor):
        return output if output.is_floating_point() or output.is_complex() else None
    if isinstance(output, (tuple, list, Mapping)):  # torch 2.4 cannot trace `tuple | list`.
        for item in output.values() if isinstance(output, Mapping) else output:
            found = _first_tensor(item)
            if found is not None:
                return found
    return None


def _numbers_of(output: Any) -> torch.Tensor | None:
    """Return the real numbers that this rank holds of an output, if it has any."""
    tensor: Any = _first_tensor(output)
    if tensor is None:
        return None
    tensor = tensor.detach()
    if type(tensor).__name__ == "DTensor":
        if any(placement.is_partial() for placement in tensor.placements):
            return None
        tensor = tensor.to_local()
    if tensor.is_nested:
        tensor = tensor.values()
    if tensor.layout != torch.strided:
        return None
    if tensor.is_complex():
        tensor = tensor.abs()
    numbers: torch.Tensor = tensor
    return numbers


def _has_no_values(tensor: torch.Tensor) -> bool:
    """Say whether torch is only tracing or recording the code, or `vmap` hides the batch."""
    return bool(
        torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
        or tensor.is_meta
        or isinstance(tensor, torch._subclasses.FakeTensor)
    )


class Probe:
    """The forward hook of one layer."""

    def __init__(self, owner: Activations, layer: int) -> None:
        self.owner, self.layer = owner, layer
        #: For compiled code: the squares, their count, the peak, and when it was first called.
        self.sums = torch.empty(0)

    @only_inlined
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not module.training:
            return
        if is_dynamo_compiling():
            if torch.is_grad_enabled() or self.owner.in_training:
                _note_tracing()
                self.add_up(_numbers_of(output))
        elif _graph_task() == -1:  # In a backward pass, a checkpoint is repeating the call.
            self.owner.take(self, output)

    def add_up(self, numbers: torch.Tensor | None) -> None:
        if numbers is None or numbers.numel() == 0:
            return
        sums, clock, numbers = self.sums, self.owner.clock, numbers.float()
        clock.add_(1)
        squares = sums[0] + numbers.square().sum().to(sums.device)
        peak = torch.maximum(sums[2], numbers.abs().amax().to(sums.device))
        first = torch.where(sums[3] > 0, sums[3], clock)
        sums.copy_(torch.stack([squares, sums[1] + numbers.numel(), peak, first]))


class Activations:
    """Measures the layers' outputs. `keep` gets the measures, and `fail` a hook's exception."""

    def __init__(
        self,
        layers: Sequence[Layer],
        hooks: ModuleHooks,
        keep: Callable[[Measure], None],
        fail: Callable[[Exception], None],
        wanted: bool,
    ) -> None:
        """If they are not `wanted`, only the order of the calls is noted."""
        self._keep, self._fail, self._wanted = keep, fail, wanted
        self._probes = [Probe(self, at) for at, layer in enumerate(layers) if layer.key is None]
        for probe in self._probes:
            hooks.add(layers[probe.layer].module._forward_hooks, probe)
        #: While the model's own `forward` runs, whether it was called for training.
        self.in_training: bool | None = None
        #: Counts compiled calls of layers, so that their order is known.
        self.clock = torch.empty(0)
        #: For each eager call: the layer, the count of numbers, their norm, low and high.
        self._calls: list[tuple[int, int, torch.Tensor, torch.Tensor, torch.Tensor]] = []
        #: The layers that were called, in order; None once `order` has told it.
        self._called: dict[int, None] | None = {}

    def place(self, device: torch.device) -> None:
        """Have the tensors for compiled code on the model's device."""
        if self.clock.ndim or self.clock.device != device:
            with torch.inference_mode(False):
                self.clock = _lasting_zeros((), device)
                for probe in self._probes:
                    probe.sums = _lasting_zeros((4,), device)

    def enter_model(self) -> None:
        self.in_training = torch.is_grad_enabled() or _in_autograd_function()

    def take(self, probe: Probe, output: Any) -> None:
        if not torch.is_grad_enabled() and not (
            _in_autograd_function() if self.in_training is None else self.in_training
        ):
            return
        try:
            if type(output) is torch.Tensor and torch._C._len_torch_dispatch_stack():
                # A selective checkpoint counts on seeing the same operators when it repeats.
                with torch._C._DisableTorchDispatch():
                    self._take(probe, output)
            else:
                self._take(probe, output)
        except Exception as error:
            self._fail(error)

    def _take(self, probe: Probe, output: Any) -> None:
        numbers = _numbers_of(output)
        if numbers is None or not (count := numbers.numel()) or _has_no_values(numbers):
            return
        if self._called is not None:
            if _was_traced:  # Compiled and eager calls need one clock.
                probe.add_up(numbers)
                return
            self._called[probe.layer] = None
        if self._wanted:
            self._calls.append((probe.layer, count, norms.norm(numbers), *torch.aminmax(numbers)))
            if len(self._calls) >= _MAX_CALLS:
                self._send_calls()

    def order(self) -> list[int]:
        """Return the layers called so far, in order. After compiled code, this reads the device."""
        called = self._called or {}
        if _was_traced and self._probes and not self.clock.is_meta:
            firsts = torch.stack([probe.sums[3] for probe in self._probes]).tolist()
            timed = sorted(zip(firsts, [probe.layer for probe in self._probes], strict=True))
            called |= dict.fromkeys(layer for first, layer in timed if first)
        self._called = None if called else {}
        return list(called)

    def send(self) -> None:
        """Hand on all that has been measured."""
        self.in_training = None
        self._send_calls()
        if _was_traced and self._probes and not self.clock.is_meta:
            sums = [probe.sums for probe in self._probes]
            if self._wanted:
                table = devices.capture_array(torch.stack(sums))
                self._keep(Sums(table, [probe.layer for probe in self._probes]))
            torch._foreach_zero_([*sums, self.clock])

    def _send_calls(self) -> None:
        calls, self._calls = self._calls, []
        if calls:
            layers, counts, sizes, lows, highs = zip(*calls, strict=True)
            numbers = devices.capture_scalars(sizes + lows + highs)
            self._keep(Outputs(Scalars(numbers, list(layers), counts)))


def _lasting_zeros(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    zeros = torch.zeros(shape, dtype=torch.float32, device=device)
    # Inductor makes no CUDA graph of code that changes an input, unless its address is fixed.
    torch._dynamo.mark_static_address(zeros, guard=False)
    return zeros
