"""Closing what is still open when the process exits."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable

from steplog._base.imports import prepare_for_exit
from steplog._base.notices import general
from steplog._base.process import is_multiprocessing_child
from steplog.runtime import process

_hooked_pid: int | None = None
_old_error: BaseException | None = None
#: What ended a multiprocessing child's target.
_child_error: BaseException | None = None
#: The ids of `sys.monitoring` that are set aside for no kind of tool.
_FREE_TOOLS = (3, 4)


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
        prepare_for_exit()
    _hooked_pid = os.getpid()
    if is_multiprocessing_child():
        from multiprocessing.util import Finalize

        Finalize(None, _exit, exitpriority=100)  # A forked child ends without running atexit.
        if sys.version_info >= (3, 12):
            _watch_bootstrap()


if sys.version_info >= (3, 12):

    def _watch_bootstrap() -> None:
        """Newer releases have printed and dropped a child's exception when its finalizers run.

        This sees the lines of the one function that catches it, and slows no other.
        """
        from multiprocessing.process import BaseProcess

        monitoring, code = sys.monitoring, vars(BaseProcess)["_bootstrap"].__code__
        for tool in _FREE_TOOLS:
            if monitoring.get_tool(tool) is None:
                monitoring.use_tool_id(tool, "steplog")
            if monitoring.get_tool(tool) == "steplog":
                monitoring.register_callback(tool, monitoring.events.LINE, _note_child_error)
                monitoring.set_local_events(tool, code, monitoring.events.LINE)
                return


def _note_child_error(*line: object) -> None:
    """A child that was forked in an `except` block also sees its parent's exception."""
    global _child_error
    _, error, trace = sys.exc_info()
    if trace is not None and trace.tb_frame.f_code.co_name == "_bootstrap":
        _child_error = error


def uncaught_error() -> BaseException | None:
    """What ended the script, for an exit hook. A prompt also keeps errors that ended nothing."""
    error = getattr(sys, "last_value", None)
    return None if error is _old_error or hasattr(sys, "ps1") else error


def _exit() -> None:
    _note_child_error()
    error = _child_error or uncaught_error()
    for close in reversed(list(process.closers.values())):
        try:
            close(error)
        except TimeoutError as timeout:
            general.tell(str(timeout))
