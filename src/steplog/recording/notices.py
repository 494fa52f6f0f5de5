"""Warnings, said once for each cause."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from steplog._base import console

_MAX_CAUSES = 1000


class Notices:
    """Warns through the `steplog` logger, which prints to stderr if logging is not set up."""

    def __init__(self) -> None:
        self.rank = 0
        #: Also given each message, to keep it in the run.
        self.keep: Callable[[str], None] | None = None
        self._causes: dict[str, object] = {}

    def say(self, cause: str, message: str) -> None:
        if len(self._causes) >= _MAX_CAUSES and cause not in self._causes:
            cause, message = "", f"{message} (Further warnings are not shown.)"
        mine = object()
        if self._causes.setdefault(cause, mine) is not mine:
            return
        who = f"steplog (rank {self.rank})" if self.rank else "steplog"
        # A broken handler or console must not stop training or the worker.
        with contextlib.suppress(Exception):
            console.say(lambda: logging.getLogger("steplog").warning("%s: %s", who, message))
        if self.keep is not None:
            self.keep(message)

    def tell(self, message: str) -> None:
        """Warn with the message as its own cause."""
        self.say(message, message)


#: For what concerns no run in particular.
general = Notices()
