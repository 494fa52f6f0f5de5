"""What this process has open, which a forked child must leave alone."""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from steplog._base.process import at_fork

#: Counts forks, so that what was opened before one can tell that it is in the child.
generation = 0
#: Whether this process was forked while a run was open.
forked_from_run = False
#: How to close each open session, given the exception that is ending the process.
closers: dict[object, Callable[[BaseException | None], None]] = {}
#: Held while opening a session that threads share.
lock = threading.RLock()
#: Told of each step that any run is about to end, fails in, or is about to go back to.
#: They get the session, that step, and whether it is going back.
step_listeners: list[weakref.WeakMethod[Callable[[Any, int, bool], None]]] = []


def tell_listeners(session: object, step: int, *, goes_back: bool = False) -> None:
    for reference in step_listeners[:]:
        if (listener := reference()) is not None:
            listener(session, step, goes_back)
        else:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                step_listeners.remove(reference)


@functools.cache
def count_forks() -> None:
    """Not at import: `step()` is slower in a process that has counted one."""
    at_fork(before=_finish_imports, after_in_child=_start_afresh)


def _finish_imports() -> None:
    """NumPy loads this when the worker first needs it. A child forked meanwhile could not."""
    importlib.import_module("numpy.ma")


def _start_afresh() -> None:
    global generation, forked_from_run, lock
    forked_from_run |= bool(closers)
    generation, lock = generation + 1, threading.RLock()
    closers.clear()
