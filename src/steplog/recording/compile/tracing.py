"""Keeping torch.compile out of steplog's own code, without importing torch.

Dynamo traces a function's `_torchdynamo_inline` attribute in place of the function. That costs an
eager call nothing, where asking `torch.compiler.is_compiling()` would add a third to it.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from steplog.recording.compile.registry import WHY_OUTSIDE, functions

F = TypeVar("F", bound=Callable[..., Any])


def _traced(*args: Any, **kwargs: Any) -> Any:
    from steplog.recording.compile import operators  # Dynamo runs imports for real.

    return getattr(operators, "HOW")("NAME", *args, **kwargs)  # noqa: B009


def _replace(function: F, how: str) -> F:
    # A copy of `_traced` with its two constants filled in. A closure would not do: torch 2.4 looks
    # for its cells on `function`.
    name, code = function.__qualname__, _traced.__code__
    constants = tuple({"HOW": how, "NAME": name}.get(each, each) for each in code.co_consts)
    traced = FunctionType(code.replace(co_consts=constants), globals())
    functions[name] = function
    function._torchdynamo_inline = traced  # type: ignore[attr-defined]
    return function


def in_graph(function: F) -> F:
    """Under torch.compile, put the call into the graph."""
    return _replace(function, "call_in_graph")


def as_block_in_graph(function: F) -> F:
    """Under torch.compile, put entering and leaving `replicated` into the graph."""
    return _replace(function, "ReplicatedInGraph")


def only_inlined(function: F) -> F:
    """Let torch.compile trace it as a part of its caller, but never make it a graph of its own."""
    functions[function.__qualname__] = function
    return function


def outside_graph(function: F) -> F:
    """Under torch.compile, break the graph and make the call as usual."""
    if "." not in function.__qualname__ or function.__name__ in ("__enter__", "__exit__"):
        return _replace(function, "call_eagerly")
    # After the break, Dynamo would call a method's replacement without `self`. So a method only
    # gets the marks of `torch.compiler.disable`, and `registry.shield` does the rest.
    functions[function.__qualname__] = function
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=WHY_OUTSIDE)
    return function
