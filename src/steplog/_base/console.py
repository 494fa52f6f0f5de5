"""Printing from steplog's own threads, which must never wait for the console.

Its pipe may be full, or its lock may be held by a thread that a signal handler has interrupted.
"""

from __future__ import annotations

from collections.abc import Callable

from steplog._base import threads
from steplog._base.process import at_fork

_errands: threads.Errands


def _start_afresh() -> None:
    global _errands
    _errands = threads.Errands("console", patience=0.5, limit=10_000)


_start_afresh()
at_fork(after_in_child=_start_afresh)


def say(write: Callable[[], object]) -> None:
    """Call `write`, which prints or logs. A thread of the user's does so itself."""
    if threads.is_ours():
        _errands.run(write)
    else:
        write()
