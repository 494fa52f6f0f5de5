"""The `Run` behind a drop-in."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from steplog._base import turns
from steplog._base.notices import general
from steplog._base.settings import DEFAULT
from steplog.compat import exiting
from steplog.compat.points import PointQueue, Values
from steplog.devices import Pending
from steplog.recording.compile.registry import shield
from steplog.recording.run import Run
from steplog.runtime.shutdown import signals
from steplog.runtime.shutdown.exit import uncaught_error

_opened: list[QuietRun] = []


class QuietRun(Run):
    """A run of this process alone, without a display, which never becomes the current run."""

    # Nothing says that such a script logs at a steady pace, so a pause is no stall.
    _settings = replace(DEFAULT, stall_floor=math.inf)
    _shares_folder = True

    def __init__(self, folder: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(folder, loggers=[], local=True, **options)
        self.folder = Path(os.path.realpath(self.model_dir))
        self._points = PointQueue(self._session)
        self._session.bind().extensions.add(self._points)
        #: An exception that the script was already handling is not what ends this run.
        self._handled = sys.exc_info()[1]
        _opened[:] = [*open_runs(), self]
        exiting.watch_exits()

    def _make_current(self) -> None:
        shield()

    @property
    def is_open(self) -> bool:
        """In a forked child it is not."""
        return not self._session.closed

    @property
    def is_inherited(self) -> bool:
        return self._session.inherited

    def takes(self, call: str) -> bool:
        """Say whether it is open to this process, and warn if it is not."""
        if self._session.closed and not self._session.inherited:
            signals.stand_still()
            general.say("closed run", f"{call} came after the run had closed, and stores nothing.")
            return False
        return self._usable(call)

    def put(self, values: Values, step: int | Pending, when: float, *, averaged: bool) -> None:
        """Store points at any step. If `averaged`, numbers at one step make a mean."""
        if values:
            self._points.put(values, step, when, averaged)
        # What `step()` also sees to, which a writer never calls.
        if signals.stale:
            signals.watch(self._closer)
        if self._session.stream.busy_since:
            self._session.bind().make_room()
        if time.monotonic() >= turns.late_at:
            turns.give_way()
        if signals.terminating:
            signals.stand_still()

    def reach(self, step: int | Pending) -> None:
        """Take steps up to this one, which makes the attempt a trainer with `system/` series."""
        if isinstance(step, int) and self.global_step < step < 2**53:
            with contextlib.suppress(ValueError):  # Another thread has gone further meanwhile.
                self.step(to=step)

    def save(self) -> None:
        """Wait until the points so far can be read. Unlike `flush`, it raises for no fault."""
        with contextlib.suppress(RuntimeError, TimeoutError):  # The fault has been reported.
            self._ask("flush()", "save")

    def warn(self, cause: str, message: str) -> None:
        self._session.notices.say(cause, message)

    def add_line(self, level: str, logger: str, message: str) -> None:
        self._session.add_text(level, logger, message)

    def add_config(self, config: Any) -> None:
        """Like `update_config`, but a limit that the real libraries lack stops no script."""
        try:
            self.update_config(config)
        except ValueError as error:
            self.warn("config", f"A change of the config is not stored: {error}")

    def describe(self, tags: Any, notes: Any) -> None:
        try:
            self._describe(tags, notes, "wandb")
        except ValueError as error:
            self.warn("tags", f"The tags and notes are not stored: {error}")

    def rename(self, name: str) -> None:
        self._session.to_outlet(lambda outlet: outlet.writer.rename(name))

    def take_up(self, step: int) -> None:
        """Go on as the trainer after `step`, even if no later one is ever reached."""
        self.rewind(step)
        self._session.to_outlet(lambda outlet: outlet.writer.begin(step, None))

    def write_again_from(self, step: int) -> None:
        self._session.to_outlet(lambda outlet: outlet.writer.write_again_from(step))

    def raised(self) -> BaseException | None:
        """The exception on its way, as in a `finally` block or an exit hook, if it is ours."""
        error = sys.exc_info()[1]
        return uncaught_error() if error in (None, self._handled) else error

    def end(self, error: BaseException | None) -> None:
        """Close with the status that `error` gives."""
        try:
            self._closer.close(exiting.plain(error))
        finally:
            if not open_runs():
                exiting.stop_watching_exits()


def open_runs() -> list[QuietRun]:
    return [run for run in _opened if run.is_open]
