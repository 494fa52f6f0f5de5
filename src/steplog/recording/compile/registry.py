"""The functions that torch.compile must not trace, and keeping it out of them."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from steplog._base.process import loaded

WHY_OUTSIDE = (
    "steplog's timers, groups, text and Run methods cannot be part of a graph, which reorders its "
    "work. Call them outside the compiled function."
)
#: The real functions, by qualified name.
functions: dict[str, Callable[..., Any]] = {}
_shielded = 0


def shield() -> None:
    """Stop Dynamo from compiling these functions on their own, when their caller runs eagerly."""
    global _shielded
    if _shielded == len(functions) or (torch := loaded("torch")) is None:
        return
    known = list(functions.values())
    try:
        frames = torch._C._dynamo.eval_frame
        if hasattr(frames, "set_code_exec_strategy"):
            skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            for function in known:
                frames.set_code_exec_strategy(function.__code__, skip_all)
        else:  # An older torch cannot skip what a function calls, so each callee is named.
            for code in _all_code():
                frames.skip_code(code)
    except AttributeError:  # A stand-in for torch, or a later one, which compiles them for nothing.
        return
    _shielded = len(known)


def _all_code() -> Iterator[CodeType]:
    """The code of every function in steplog's loaded modules."""
    importlib.import_module("steplog.devices.tensors")  # Otherwise it comes with the first tensor.
    left: list[Any] = []
    for name, module in list(sys.modules.items()):
        if name.startswith("steplog."):
            left += [x for x in vars(module).values() if _is_defined_in(x, name)]
    while left:
        match found := left.pop():
            case CodeType():
                yield found
                left += found.co_consts
            case FunctionType():
                left += [found.__code__, getattr(found, "__wrapped__", None)]
            case staticmethod() | classmethod():
                left.append(found.__func__)
            case property():
                left += [found.fget, found.fset]
            case type():
                left += [x for x in vars(found).values() if not isinstance(x, type)]


def _is_defined_in(value: Any, module: str) -> bool:
    return isinstance(value, FunctionType | type) and value.__module__ == module
