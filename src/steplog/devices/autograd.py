"""Telling an activation checkpoint's recomputation from the first run, and from a gradient hook."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from steplog._base.process import loaded
from steplog._base.python310 import method_name


def _until_torch_is_loaded() -> int:
    global graph_task
    if "torch._C" not in sys.modules:
        return -1
    found = getattr(sys.modules.get("torch._C"), "_current_graph_task_id", None)
    if found is None:
        return -1
    graph_task = found
    return int(graph_task())


#: Returns -1 unless this thread is in a backward pass. Look it up here at each call.
graph_task: Callable[[], int] = _until_torch_is_loaded


def on_engine_thread() -> bool:
    """Say whether this is one of autograd's own threads, which run a CUDA backward pass."""
    return type(threading.current_thread()).__name__ == "_DummyThread"


def call_lazy(function: Callable[[], Any]) -> Any:
    """Call a lazy value, hiding what it saves for backward from an enclosing checkpoint.

    The recomputation does not call it, and must save the same tensors as the first run.
    """
    engine = sys.modules.get("torch._C._autograd")
    if not _may_be_in_a_checkpoint(engine):
        return function()
    torch = sys.modules["torch"]
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
        return function()


def _may_be_in_a_checkpoint(engine: Any) -> bool:
    if hasattr(engine, "_top_saved_tensors_default_hooks"):
        return engine._top_saved_tensors_default_hooks(False) is not None
    # An older torch tells only whether hooks may be set, which `torch.func.grad` forbids.
    allowed = getattr(engine, "_saved_tensors_hooks_is_enabled", None)
    return allowed is not None and hasattr(loaded("torch"), "autograd") and bool(allowed())


def is_recomputing() -> bool:
    """Say whether the caller is in a block that is being run again for its activations.

    Grad mode cannot tell, since such a block may well log under `no_grad`. The stack does: looking
    outwards, a recomputation meets its checkpoint before the autograd engine, and a hook does not.
    """
    if graph_task() == -1:
        return False
    for frame in _frames_of_backward():
        code = frame.f_code
        if code.co_name == "recompute_fn" and "checkpoint" in code.co_filename:
            return True
        # The reentrant kind: torch's CheckpointFunction, and DeepSpeed's and Megatron's like it.
        if code.co_name == "backward" and "checkpoint" in method_name(frame).lower():
            return True
    return False


def in_compiled_backward() -> bool:
    """Say whether the caller is an operator in a backward graph of torch.compile's."""
    return any(
        frame.f_code.co_name == "backward" and "CompiledFunction" in method_name(frame)
        for frame in _frames_of_backward()
    )


def _frames_of_backward() -> Iterator[FrameType]:
    """The callers, up to the autograd engine. There are none outside a backward pass."""
    frame: FrameType | None = None if graph_task() == -1 else sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        yield frame
        frame = frame.f_back
