"""What torch.compile traces in place of steplog's functions. Only Dynamo imports this module.

A `log_*` call becomes one operator in the graph, which makes the real call each time the graph
runs. The graph therefore knows nothing of runs, steps or groups, and has no guard on them.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from typing import Any, TypeVar

import torch
from torch._dynamo.comptime import comptime
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental import symbolic_shapes

from steplog import ranks
from steplog.devices.autograd import in_compiled_backward
from steplog.recording.compile import registry

F = TypeVar("F", bound=Callable[..., Any])
registry.shield()
_at_trace_time: Callable[[F], F] = torch.compiler.assume_constant_result
_MAX_FACTORIES = 4096
_factories: list[Callable[[], Any]] = []
_thread = threading.local()
_IS_OLDER = torch.__version__ < "2.13"
# A backward graph may repeat the calls of a checkpointed block. So each traced call
# gets a number, by which a repeat is told from a call that a custom `backward` makes.
_places = itertools.count(1)
_forward_places: set[int] = set()


def _is_surely_static(value: float) -> bool:
    """Before 2.8, traced code cannot ask whether a number may change. Floats could not at first."""
    if isinstance(value, float):
        return bool(torch._dynamo.config.specialize_float)
    return isinstance(value, bool) or not -(2**63) <= value < 2**63


_is_static = getattr(symbolic_shapes, "has_static_value", _is_surely_static)


def _rebuild(template: Any, tensors: list[torch.Tensor], sizes: list[int]) -> Any:
    what, content = template
    match what:
        case "tensor":
            return tensors[content]
        case "number":
            return tensors[content].item()
        case "size":
            return sizes[content]
        case "factory":
            return _factories[content]
        case "lazy":
            # It may be called as late as `step()`, when the graph has reused its buffers.
            value = _rebuild(
                content[0],
                [t.clone() if i in content[1] else t for i, t in enumerate(tensors)],
                sizes,
            )
            return lambda: value
        case "list":
            return [_rebuild(item, tensors, sizes) for item in content]
        case "tuple":
            return tuple(_rebuild(item, tensors, sizes) for item in content)
        case "dict":
            return {key: _rebuild(item, tensors, sizes) for key, item in content}
        case "float":
            return float(content)
    return content


def _run(_: torch.Tensor, call: str, tensors: list[torch.Tensor], sizes: list[int]) -> None:
    name, arguments, place = _parse(call)
    if not in_compiled_backward():
        _forward_places.add(place)
    elif place in _forward_places:
        return
    args, kwargs = _rebuild(arguments, tensors, sizes)
    blocks: list[AbstractContextManager[None]] = vars(_thread).setdefault("blocks", [])
    if name == "enter":
        blocks.append(registry.functions["replicated"](*args))
        blocks[-1].__enter__()
    elif name == "exit":
        blocks.pop().__exit__(None, None, None)
    else:
        registry.functions[name](*args, **kwargs)


_parse = lru_cache(maxsize=16384)(ast.literal_eval)

# Every call claims to change this tensor. That keeps the calls in the graph, in order (Inductor
# reorders operators that merely have an "ordered" effect), and out of recomputation.
with torch.inference_mode(False), unset_fake_temporarily():
    _ORDER = torch.zeros(1, device="cpu")

_library = torch.library.Library("steplog", "DEF")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "call(Tensor(a!) order, str call, Tensor[] tensors, SymInt[] sizes) -> ()",
    # A CUDA graph's replays run no Python. Before 2.8, which has the tag, `_ORDER` says the same:
    # Inductor makes no CUDA graph of what has a tensor on the CPU.
    tags=(torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else (),
)
_library.impl("call", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("steplog::call", lambda *arguments: None, lib=_library)


@_at_trace_time
def _register(factory: Callable[[], Any]) -> int:
    if factory not in _factories:
        if len(_factories) >= _MAX_FACTORIES:
            raise RuntimeError("log_meter: too many meter factories are compiled. Pass the class.")
        _factories.append(factory)
    return _factories.index(factory)


def _break_unless_constant(tracer: Any) -> None:
    if not tracer.get_local("factory").is_python_constant():
        tracer.graph_break(
            "log_meter: this PyTorch cannot put a meter factory into the graph if the compiled "
            "function makes it. Define it outside, or pass the class."
        )


def _break_unless_typed(tracer: Any) -> None:
    try:
        tracer.get_local("value").python_type()
    except NotImplementedError:
        tracer.graph_break(
            "steplog: this PyTorch cannot put such a value, as a lazy one, into the graph. Pass "
            "the tensor itself, or upgrade PyTorch."
        )


def _factory(factory: Callable[[], Any]) -> tuple[str, int]:
    if _IS_OLDER:
        comptime(_break_unless_constant)
    return "factory", _register(factory)


@_at_trace_time
def _ranks_of(process_group: Any) -> tuple[int, ...]:
    return ranks.ranks_of(process_group)


class _Arguments:
    """Splits values into a constant template, and what is only known when the graph runs."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[int] = []
        self.holders: tuple[int, ...] | None = None

    def add(self, value: Any) -> tuple[str, Any]:
        if _IS_OLDER:
            comptime(_break_unless_typed)
        if isinstance(value, float) and not _is_static(value):
            # Dynamo would compile anew for each value of a float, unless it meets a tensor.
            self.tensors.append(torch.ones((), dtype=torch.float64, device="cpu") * value)
            return "number", len(self.tensors) - 1
        if isinstance(value, torch.Tensor):
            self.tensors.append(self._local(value.detach()))
            return "tensor", len(self.tensors) - 1
        if isinstance(value, int) and not _is_static(value):
            self.sizes.append(value)
            return "size", len(self.sizes) - 1
        if isinstance(value, (list, tuple)):  # torch 2.4 cannot trace `list | tuple`.
            return "list" if isinstance(value, list) else "tuple", [
                self.add(item) for item in value
            ]
        if isinstance(value, dict):
            return "dict", [(key, self.add(item)) for key, item in value.items()]
        if callable(value):
            first = len(self.tensors)
            return "lazy", (self.add(value()), list(range(first, len(self.tensors))))
        if isinstance(value, float):
            return "float", repr(value)  # NaN and infinity have no literal
        if value is None or isinstance(value, (int, str, bytes)):
            return "constant", value
        raise TypeError(
            "steplog: under torch.compile, pass tensors, numbers, text, lists or dicts."
        )

    def _local(self, value: Any) -> Any:
        if type(value).__name__ != "DTensor":  # torch 2.4 cannot trace `hasattr`.
            return value
        if not all(placement.is_replicate() for placement in value.placements):
            raise TypeError(
                "steplog: under torch.compile, a DTensor must be replicated. Pass .full_tensor(), "
                "or pass .to_local() to log_summed or log_sharded_norm."
            )
        self.holders = _mesh_ranks(value.device_mesh)
        return value.to_local()


@_at_trace_time
def _mesh_ranks(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.reshape(-1).tolist()))


@_at_trace_time
def _next_place() -> int:
    return next(_places)


def _emit(name: str, arguments: tuple[str, Any], found: _Arguments) -> None:
    call = repr((name, arguments, _next_place()))
    torch.ops.steplog.call(_ORDER, call, found.tensors, found.sizes)


def call_in_graph(function: str, /, *args: Any, **kwargs: Any) -> None:
    found = _Arguments()
    factory = function == "log_meter"
    listed = [
        _factory(value) if factory and position == 1 else found.add(value)
        for position, value in enumerate(args)
    ]
    named = [
        (key, _factory(value) if key == "meter_factory" else found.add(value))
        for key, value in kwargs.items()
    ]
    arguments = ("tuple", [("tuple", listed), ("dict", named)])
    if found.holders is None:
        _emit(function, arguments, found)
    else:
        call_in_graph("enter", found.holders)
        _emit(function, arguments, found)
        call_in_graph("exit")


class ReplicatedInGraph:
    def __init__(self, function: str, /, process_group: Any) -> None:
        self._ranks = _ranks_of(process_group)

    def __enter__(self) -> None:
        call_in_graph("enter", self._ranks)

    def __exit__(self, *error: object) -> None:
        call_in_graph("exit")


def _call_this_outside_the_compiled_function(function: str, /, *args: Any, **kwargs: Any) -> Any:
    """An older torch takes no reason, and shows only this name under `fullgraph=True`."""
    return registry.functions[function](*args, **kwargs)


_disable: Any = torch.compiler.disable
if "reason" in inspect.signature(_disable).parameters:
    _disable = partial(_disable, reason=registry.WHY_OUTSIDE)
call_eagerly = _disable(_call_this_outside_the_compiled_function)
