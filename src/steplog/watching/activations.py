"""The outputs of layers in training.

In eager code a hook takes three scalars of each output. Under torch.compile it adds to a tensor of
its layer instead: all blocks then have the same code and guards, and share one graph.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling

from steplog import devices
from steplog.recording.compile.tracing import only_inlined
from steplog.watching import norms
from steplog.watching.hooks import ModuleHooks
from steplog.watching.layers import Layer
from steplog.watching.tally import Measure, Outputs, Scalars, Sums

#: Calls whose scalars are sent off together, if the step has not ended before.
_MAX_CALLS = 2048
_graph_task, _grad_is_enabled = torch._C._current_graph_task_id, torch.is_grad_enabled
_jit_is_tracing, _in_transform = torch._C._is_tracing, torch._C._are_functorch_transforms_active
_mode_count, _norm = torch._C._len_torch_dispatch_stack, torch.linalg.vector_norm
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
#: Its compiled code may change a tensor without counting its version up.
_IS_OLDER = torch.__version__ < "2.7"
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


class Probe:
    """The forward hook of one layer."""

    def __init__(self, owner: Activations, layer: int) -> None:
        self.owner, self.layer = owner, layer
        #: For compiled code: the squares, their count, the peak, and when it was first called.
        self.sums = torch.empty(0)
        #: The dtype of its last output, if that needs no widening.
        self.usual: torch.dtype | None = None

    @only_inlined
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if not (module.training and self.owner.hooks.are_on):
            return
        if is_dynamo_compiling():
            if (torch.is_grad_enabled() or self.owner.in_training) and not _is_exporting():
                _note_tracing()
                self.add_up(_numbers_of(output))
            return
        if _graph_task() != -1 or _jit_is_tracing() or _in_transform():
            return  # In a backward pass, a checkpoint is repeating the call.
        # The usual case comes first. The layer has just emptied the CPU's caches, and the general
        # path's calls would add a quarter to the cost.
        calls = self.owner.calls
        is_usual = type(output) is torch.Tensor and output.dtype is self.usual and output.is_cpu
        if is_usual and _grad_is_enabled() and not _mode_count() and len(calls) < _MAX_CALLS:
            try:
                numbers = output.detach()
                calls.append((self.layer, numbers.numel(), _norm(numbers), *numbers.aminmax()))
                return
            except RuntimeError:  # This time it is empty, nested or sparse.
                pass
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
        self.hooks, self._keep, self._fail, self._wanted = hooks, keep, fail, wanted
        self._probes = [Probe(self, at) for at, layer in enumerate(layers) if layer.key is None]
        for probe in self._probes:
            hooks.add(layers[probe.layer].module._forward_hooks, probe)
        #: While the model's own `forward` runs, whether it was called for training.
        self.in_training: bool | None = None
        #: Counts compiled calls of layers, so that their order is known.
        self.clock, self._version_at_zero = torch.empty(0), 0
        #: For each eager call: the layer, the count of numbers, their norm, low and high.
        self.calls: list[tuple[Any, ...]] = []
        #: The layers that were called, in order; None once `order` has told it.
        self._called: dict[int, None] | None = {}

    def place(self, device: torch.device) -> None:
        """Have the tensors for compiled code on the model's device."""
        if self.clock.ndim or self.clock.device != device:
            with torch.inference_mode(False):
                self.clock, self._version_at_zero = _lasting_zeros((), device), 0
                for probe in self._probes:
                    probe.sums = _lasting_zeros((4,), device)

    def _clock_has_run(self) -> bool:
        """Say, without a look at the device, whether compiled code has run in this step."""
        if _IS_OLDER:
            return _was_traced and bool(self._probes) and not self.clock.is_meta
        return self.clock._version != self._version_at_zero

    def enter_model(self) -> None:
        self.in_training = torch.is_grad_enabled() or _in_autograd_function()

    def take(self, probe: Probe, output: Any) -> None:
        """Measure any eager call."""
        if not _grad_is_enabled() and not (
            _in_autograd_function() if self.in_training is None else self.in_training
        ):
            return
        try:
            if _mode_count() and type(_first_tensor(output)) is torch.Tensor:
                # A selective checkpoint counts on seeing the same operators when it repeats.
                with torch._C._DisableTorchDispatch():
                    self._take(probe, output)
            elif self._wanted or self._called is not None:
                self._take(probe, output)
        except Exception as error:
            self._fail(error)

    def _take(self, probe: Probe, output: Any) -> None:
        numbers = _numbers_of(output)
        if numbers is None or numbers.is_meta or isinstance(numbers, FakeTensor):
            return
        if not numbers.numel() or (numbers.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        if self._called is not None:
            if self._clock_has_run():  # Compiled and eager calls need one clock.
                probe.add_up(numbers)
                return
            self._called[probe.layer] = None
        if self._wanted:
            if len(self.calls) >= _MAX_CALLS:
                self._send_calls()
            call = probe.layer, numbers.numel(), norms.norm(numbers), *numbers.aminmax()
            self.calls.append(call)
            probe.usual = numbers.dtype if numbers.dtype in norms.WIDE else None

    def order(self) -> list[int]:
        """Return the layers called so far, in order. After compiled code, this reads the device."""
        called = self._called or {}
        if self._clock_has_run():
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
            self._version_at_zero = self.clock._version

    def _send_calls(self) -> None:
        calls, self.calls = self.calls, []
        if calls:
            layers, counts, sizes, lows, highs = zip(*calls, strict=True)
            numbers = devices.capture_scalars(sizes + lows + highs)
            self._keep(Outputs(Scalars(numbers, list(layers), counts)))


def _lasting_zeros(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    zeros = torch.zeros(shape, dtype=torch.float32, device=device)
    # Inductor makes no CUDA graph of code that changes an input, unless its address is fixed.
    torch._dynamo.mark_static_address(zeros, guard=False)
    return zeros
