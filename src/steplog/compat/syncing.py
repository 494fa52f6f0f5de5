"""`sync_tensorboard=True`: a W&B run that also gets what this process's writers add."""

from __future__ import annotations

import os
from pathlib import Path

from steplog.compat.points import Values
from steplog.compat.running import QuietRun
from steplog.devices import Pending


class WriterCopy:
    """Points keep the writers' steps. Those of a second folder have its name before theirs."""

    def __init__(self, run: QuietRun) -> None:
        self.run = run
        self._prefixes: dict[Path, str] = {}

    def put(
        self, folder: Path, values: Values, step: int | Pending, when: float, averaged: bool
    ) -> None:
        if (prefix := self._prefixes.get(folder)) is None:
            first = next(iter(self._prefixes), None)
            prefix = f"{os.path.relpath(folder, first.parent)}/" if first else ""
            self._prefixes[folder] = prefix
        named = [(prefix + name, value) for name, value in values] if prefix else values
        self.run.put(named, step, when, averaged=averaged)
        self.run.reach(step)


#: At most one for each open run.
copies: list[WriterCopy] = []
_next_too = False


def offer(run: QuietRun | None, *, is_asked: bool) -> None:
    """Copy to `run` if that is asked for now, or was while there was no run."""
    global _next_too
    is_asked, _next_too = is_asked or _next_too, run is None and is_asked
    copies[:] = [copy for copy in copies if copy.run.is_open]
    if is_asked and run is not None and not any(copy.run is run for copy in copies):
        copies.append(WriterCopy(run))
