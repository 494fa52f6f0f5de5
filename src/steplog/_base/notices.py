"""Warnings, said once for each cause."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable

from steplog._base import console

_MAX_CAUSES = 1000


def warn(message: str, rank: int = 0) -> None:
    """Warn through the `steplog` logger, which prints to stderr if logging is not set up."""
    who = f"steplog (rank {rank})" if rank else "steplog"
    with contextlib.suppress(Exception):  # A broken handler or console must stop nothing.
        console.say(lambda: logging.getLogger("steplog").warning("%s: %s", who, message))


class Notices:
    """Any thread or signal handler may call it. It takes no lock, and never raises."""

    def __init__(self, warn: Callable[[str], None] = warn) -> None:
        self._warn = warn
        self._causes: dict[Hashable, object] = {}

    def say(self, cause: Hashable, message: str) -> None:
        if len(self._causes) >= _MAX_CAUSES and cause not in self._causes:
            cause, message = "", f"{message} (Further warnings are not shown.)"
        mine = object()
        if self._causes.setdefault(cause, mine) is mine:
            with contextlib.suppress(Exception):
                self._warn(message)

    def tell(self, message: str) -> None:
        """Warn with the message as its own cause."""
        self.say(message, message)


#: For what concerns no run in particular.
general = Notices()
