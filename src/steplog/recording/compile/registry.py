"""The functions that torch.compile must not trace, and keeping it out of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from steplog._base.process import loaded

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
        skip_all = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        for function in known:
            frames.set_code_exec_strategy(function.__code__, skip_all)
    except AttributeError:  # An older torch, which then compiles them for nothing.
        return
    _shielded = len(known)
