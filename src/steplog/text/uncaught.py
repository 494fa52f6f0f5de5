"""Uncaught exceptions: printed with the rank, in torch's way, and appended to the log file."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import traceback
from types import TracebackType

from steplog.text import outputs, router

_hook: _Hook | None = None


def install() -> None:
    """Safe to repeat. The hook must outlive a run, which the exception closes on its way here."""
    global _hook
    if _hook is None:
        sys.excepthook = _hook = _Hook()


def uninstall() -> None:
    """Leave, unless another hook has been chained to ours or other ranks make it needed."""
    global _hook
    if _hook is not None and sys.excepthook is _hook and not router.place()[1]:
        sys.excepthook, _hook = _hook.previous, None


class _Hook:
    def __init__(self) -> None:
        self.previous = sys.excepthook
        # By the time of the exception, the process group that tells the rank may be gone.
        self._place = router.place()

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        rank, who = now if (now := router.place())[1] else self._place
        if not isinstance(error, KeyboardInterrupt):
            text = "".join(traceback.format_exception(kind, error, trace)).rstrip()
            router.write(logging.ERROR, "steplog", text, who)
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if not who or "_distributed_excepthook" in callers:  # torch's, which adds the rank
            self.previous(kind, error, trace)
            return
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            self.previous(kind, error, trace)
        prefix = f"[rank{rank}]: "
        text = "".join(
            line if line.startswith(prefix) or line == "\n" else prefix + line
            for line in printed.getvalue().splitlines(keepends=True)
        )
        with contextlib.suppress(OSError, ValueError):
            outputs.show(sys.stderr, text)
