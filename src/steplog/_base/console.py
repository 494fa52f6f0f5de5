"""steplog's own printing, and listening to everyone's.

Its own threads must never wait for the console: the pipe may be full, or its lock may be held by a
thread that a signal handler has interrupted.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TextIO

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


def is_own_output() -> bool:
    """Say whether what this thread writes now is steplog's, which stores its lines itself.

    It goes by the stack, since Ctrl-C could leave a flag set for good.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not say.__code__:
        frame = frame.f_back
    return frame is not None or threads.is_ours()


class WriteHook:
    """Stands in for one stream's `write`, which it keeps as `write`.

    The method is replaced, not `sys.stdout`, since logging handlers hold the stream itself.
    """

    def __init__(self, stream: TextIO) -> None:
        self._attributes = vars(stream)
        self._had_own_write = "write" in self._attributes
        self.write: Callable[[Any], int] = stream.write
        self.active = True
        self._attributes["write"] = self

    def remove(self) -> None:
        """A hook that another has wrapped stays, and passes text on, until that one goes."""
        self.active = False
        while isinstance(top := self._attributes.get("write"), WriteHook) and not top.active:
            if top._had_own_write:
                self._attributes["write"] = top.write
            else:
                del self._attributes["write"]
