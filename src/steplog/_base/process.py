"""Facts about this process that other threads, or the platform, can make untrue."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeGuard


def loaded(name: str) -> Any:
    """Return a module that is wholly imported, or None: another thread may be half-way there."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def is_instance(value: object, module: str, name: str) -> TypeGuard[Any]:
    """Test for a library's class without importing the library."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_multiprocessing_child() -> bool:
    module = loaded("multiprocessing")
    return module is not None and module.parent_process() is not None


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def inheritable() -> list[int]:
    """Return the descriptors that a new program would keep open, such as native code's sockets."""
    found = []
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2 and os.get_inheritable(int(name)):
                found.append(int(name))
    return found
