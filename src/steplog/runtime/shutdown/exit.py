"""Closing what is still open when the process exits."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable

from steplog._base.notices import general
from steplog._base.process import is_multiprocessing_child
from steplog.runtime import process

_hooked_pid: int | None = None
_old_error: BaseException | None = None


def close_at_exit(owner: object, close: Callable[[BaseException | None], None]) -> None:
    """Until `owner` is taken out of `process.closers`."""
    global _hooked_pid, _old_error
    process.count_forks()
    process.closers[owner] = close
    _old_error = getattr(sys, "last_value", None)
    if _hooked_pid == os.getpid():
        return
    if _hooked_pid is None:
        atexit.register(_exit)
    _hooked_pid = os.getpid()
    if is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, _exit, exitpriority=100)  # A forked child ends without running atexit.


def _exit() -> None:
    # In a multiprocessing child the exception is still in flight. Elsewhere the interpreter has
    # printed it and kept it; but so does a prompt, after errors that ended nothing.
    error = sys.exc_info()[1]
    uncaught = getattr(sys, "last_value", None)
    if error is None and uncaught is not _old_error and not hasattr(sys, "ps1"):
        error = uncaught
    for close in reversed(list(process.closers.values())):
        try:
            close(error)
        except TimeoutError as timeout:
            general.tell(str(timeout))
