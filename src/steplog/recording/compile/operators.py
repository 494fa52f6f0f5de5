"""What torch.compile traces in place of steplog's functions. Only Dynamo imports this module.

A `log_*` call becomes one operator in the graph, which makes the real call each time the graph
runs. The graph therefore knows nothing of runs, steps or groups, and has no guard on them.
"""

from __future__ import annotations

import ast
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import has_static_value

from steplog import ranks
from steplog.recording.compile import registry

F = TypeVar("F", bound=Callable[..., Any])
registry.shield()
_at_trace_time: Callable[[F], F] = torch.compiler.assume_constant_result
_MAX_FACTORIES = 4096
_factories: list[Callable[[], Any]] = []
_thread = threading.local()


def _rebuild(template: Any, tensors: list[torch.Tensor], sizes: list[int]) -> Any:
    what, content = template
    match what:
        case "tensor":
            return tensors[content]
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
    name, arguments = _parse(call)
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
    tags=(torch.Tag.cudagraph_unsafe,),  # A CUDA graph's replays run no Python.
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
        if isinstance(value, float) and not has_static_value(value):
            # Dynamo would compile anew for each value of a float, unless it meets a tensor.
            value = torch.ones((), dtype=torch.float64, device="cpu") * value
        if isinstance(value, torch.Tensor):
            self.tensors.append(self._local(value.detach()))
            return "tensor", len(self.tensors) - 1
        if isinstance(value, int) and not has_static_value(value):
            self.sizes.append(value)
            return "size", len(self.sizes) - 1
        if isinstance(value, list | tuple):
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
        if value is None or isinstance(value, int | str | bytes):
            return "constant", value
        raise TypeError(
            "steplog: under torch.compile, pass tensors, numbers, text, lists or dicts."
        )

    def _local(self, value: Any) -> Any:
        if not hasattr(value, "placements"):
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


def _emit(name: str, arguments: tuple[str, Any], found: _Arguments) -> None:
    torch.ops.steplog.call(_ORDER, repr((name, arguments)), found.tensors, found.sizes)


def call_in_graph(function: str, /, *args: Any, **kwargs: Any) -> None:
    found = _Arguments()
    factory = function == "log_meter"
    listed = [
        ("factory", _register(value)) if factory and position == 1 else found.add(value)
        for position, value in enumerate(args)
    ]
    named = [
        (key, ("factory", _register(value)) if key == "meter_factory" else found.add(value))
        for key, value in kwargs.items()
    ]
    arguments = ("tuple", [("tuple", listed), ("dict", named)])
    if found.holders is None:
        _emit(function, arguments, found)
    else:
        with ReplicatedInGraph("replicated", found.holders):
            _emit(function, arguments, found)


class ReplicatedInGraph:
    def __init__(self, function: str, /, process_group: Any) -> None:
        self._ranks = _ranks_of(process_group)

    def __enter__(self) -> None:
        call_in_graph("enter", self._ranks)

    def __exit__(self, *error: object) -> None:
        call_in_graph("exit")


@torch.compiler.disable(  # type: ignore[untyped-decorator, no-untyped-call]
    reason="steplog's timers, groups, text and Run methods cannot be part of a graph, which "
    "reorders its work. Call them outside the compiled function."
)
def call_eagerly(function: str, /, *args: Any, **kwargs: Any) -> Any:
    return registry.functions[function](*args, **kwargs)
