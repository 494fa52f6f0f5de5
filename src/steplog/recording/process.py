"""What this process has open: its worker and its sessions, and their end at exit or fork."""

from __future__ import annotations

import atexit
import itertools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable

from steplog._base.process import at_fork, is_multiprocessing_child
from steplog.recording import scope
from steplog.recording.notices import general
from steplog.recording.worker import Worker

worker = Worker()
#: Counts forks, so that what was opened before one can tell that it is in the child.
generation = 0
#: Whether this process was forked while a run was open.
forked_from_run = False

#: How to close each open session, given the exception that is ending the process.
_closers: dict[object, Callable[[BaseException | None], None]] = {}
_channels: defaultdict[str, itertools.count[int]] = defaultdict(itertools.count)
_hooked_pid: int | None = None
_old_error: BaseException | None = None
lock = threading.RLock()


def next_channel(kind: str) -> str:
    """Name the channel of this process's next run, or its next set of groups without a run."""
    return f"{kind}-{next(_channels[kind])}"


def close_at_exit(owner: object, close: Callable[[BaseException | None], None]) -> None:
    global _hooked_pid, _old_error
    _closers[owner] = close
    _old_error = getattr(sys, "last_value", None)
    if _hooked_pid == os.getpid():
        return
    if _hooked_pid is None:
        atexit.register(_exit)
        at_fork(after_in_child=_start_afresh)
    _hooked_pid = os.getpid()
    if is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, _exit, exitpriority=100)  # A forked child ends without running atexit.


def closed(owner: object) -> None:
    _closers.pop(owner, None)


def _exit() -> None:
    # In a multiprocessing child the exception is still in flight. Elsewhere the interpreter has
    # printed it and kept it; but so does a prompt, after errors that ended nothing.
    error = sys.exc_info()[1]
    uncaught = getattr(sys, "last_value", None)
    if error is None and uncaught is not _old_error and not hasattr(sys, "ps1"):
        error = uncaught
    for close in reversed(list(_closers.values())):
        try:
            close(error)
        except TimeoutError as timeout:
            general.tell(str(timeout))


def _start_afresh() -> None:
    global worker, generation, forked_from_run, lock
    forked_from_run |= bool(_closers)
    worker, lock = Worker(), threading.RLock()
    generation += 1
    _closers.clear()
    _channels.clear()
    scope.reset_after_fork()
