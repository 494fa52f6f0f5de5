"""Keeping torch.compile out of steplog's own code, without importing torch.

Dynamo traces a function's `_torchdynamo_inline` attribute in place of the function. That costs an
eager call nothing, where asking `torch.compiler.is_compiling()` would add a third to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from steplog._base.process import loaded

F = TypeVar("F", bound=Callable[..., Any])

#: The real functions, by qualified name.
functions: dict[str, Callable[..., Any]] = {}
_shielded = 0


def _replace(function: F, how: str) -> F:
    name = function.__qualname__

    def traced(*args: Any, **kwargs: Any) -> Any:
        from steplog.recording import compiled  # Dynamo runs imports for real, while it traces.

        return getattr(compiled, how)(name, *args, **kwargs)

    functions[name] = function
    function._torchdynamo_inline = traced  # type: ignore[attr-defined]
    return function


def in_graph(function: F) -> F:
    """Under torch.compile, put the call into the graph."""
    return _replace(function, "call_in_graph")


def as_block_in_graph(function: F) -> F:
    """Under torch.compile, put entering and leaving `replicated` into the graph."""
    return _replace(function, "ReplicatedInGraph")


def outside_graph(function: F) -> F:
    """Under torch.compile, break the graph and make the call as usual."""
    return _replace(function, "call_eagerly")


def shield() -> None:
    """Stop Dynamo from compiling these functions on their own, when their caller runs eagerly."""
    global _shielded
    if _shielded == len(functions) or (torch := loaded("torch")) is None:
        return
    _shielded = len(functions)
    try:
        frames = torch._C._dynamo.eval_frame
        skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in functions.values():
            frames.set_code_exec_strategy(function.__code__, skip_all)
    except AttributeError:  # An older torch, which then compiles them for nothing.
        pass
