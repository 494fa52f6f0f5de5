"""What the loggers that write files share.

Invariants:
- A row is encoded whole before any of it is kept, and a write that fails goes on at the byte where
  it stopped. So a repeated call neither doubles a row nor tears one.
- Under a run, rows are written a batch at a time: each system call has to win the GIL back from
  the training thread. Called directly, a logger writes each row at once.
- No file stays open between writes, so nothing needs closing.
"""

from __future__ import annotations

import os
import re
import threading
from abc import abstractmethod
from pathlib import Path
from typing import Any

from steplog.loggers.builtin import BuiltinLogger
from steplog.values import Value

#: Values that may wait in memory. A picture, histogram or text counts for `_LARGE` of them.
_MAX_WAITING, _LARGE = 50_000, 500
_RESERVED = re.compile(r"(metric/)*(step|time)")


class Tail:
    """The bytes that are yet to be appended to a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.waiting = bytearray()

    def write(self) -> None:
        if self.waiting:
            with open(self.path, "ab", buffering=0) as file:
                while self.waiting:
                    del self.waiting[: file.write(bytes(self.waiting))]


class FileLogger(BuiltinLogger, protocol=2):
    """Writes to the place it is given, or else below the trainer's `model_dir`."""

    def __init__(self, argument: str, place: str | os.PathLike[str] | None, default: str) -> None:
        super().__init__()
        self._argument, self._default = argument, default
        if place is not None and not isinstance(place, str | os.PathLike):
            raise TypeError(f"{self._who}: {argument} must be a path or None, got {place!r:.60}.")
        if place is not None and (place == "" or "://" in os.fspath(place)):
            raise ValueError(f"{self._who}: {argument} must be a local path, got {place!r}.")
        self._given = None if place is None else Path(os.path.abspath(os.path.expanduser(place)))
        self._place = self._given
        self._lock = threading.RLock()
        self._waiting = 0
        self._tail: Tail | None = None

    @abstractmethod
    def _keep(self, place: Path, row: dict[str, Value], step: int, wall_time: float) -> None:
        """Hold the row in memory, or raise and hold none of it."""

    def _write(self) -> None:
        """Write what is held. After an error, another call goes on where this one stopped."""
        if self._tail is not None:
            self._tail.write()

    def _forget(self) -> None:
        """Drop what is known of the files, since another run's rows follow."""
        self._tail = None

    def setup(self, trainer: Any) -> None:
        place = self._given or Path(os.path.abspath(trainer.model_dir)) / self._default
        if place != self._place:
            with self._lock:
                self.flush()
                self._forget()
                self._place = place

    def _take(self, row: dict[str, Value], step: int, when: float) -> None:
        if self._place is None:
            raise RuntimeError(
                f"{self._who}.log_metrics: there is nowhere to write yet. Pass {self._argument}=, "
                "give the logger to a Run, or call setup(trainer)."
            )
        is_direct = self._delivery.time is None
        with self._lock:
            try:
                if self._waiting >= _MAX_WAITING:
                    self._drain()
                self._keep(self._place, row, step, when)
                self._waiting += 1 + sum(
                    1 if isinstance(value, int | float) else _LARGE for value in row.values()
                )
                if is_direct:
                    self._drain()
            except OSError as error:
                self._fault(error, is_repeated=not is_direct)

    def flush(self) -> None:
        """Hand the rows so far to the operating system."""
        try:
            self._drain()
        except OSError as error:
            self._fault(error, is_repeated=self._delivery.is_feed)

    def _drain(self) -> None:
        with self._lock:
            self._write()
            self._waiting = 0

    end_batch = _drain

    def _fault(self, error: OSError, *, is_repeated: bool) -> None:
        if is_repeated:  # by the feed
            raise error
        self._say("fault", f"cannot write ({error}), and may miss rows. It keeps trying.")


def column(name: str) -> str:
    """A metric's key beside "step" and "time". Different names get different keys."""
    return f"metric/{name}" if _RESERVED.fullmatch(name) else name
