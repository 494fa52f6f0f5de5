"""Check in a test what your code logs."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

from steplog.loggers import Logger
from steplog.recording.run import Run

__all__ = ["MemoryLogger", "capture"]


class MemoryLogger(Logger, protocol=2):
    """Keeps every row. Reading waits for the rows of the steps that its run has finished."""

    value_types = (object,)

    def __init__(self) -> None:
        self._rows: list[tuple[int, dict[str, Any]]] = []
        self._run: Run | None = None

    def setup(self, trainer: Any) -> None:
        self._run = trainer if isinstance(trainer, Run) else None

    def finalize(self, trainer: Any) -> None:
        self._run = None

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        self._rows.append((step, dict(metrics)))

    @property
    def rows(self) -> list[tuple[int, dict[str, Any]]]:
        """Each `(step, metrics)` in order of arrival, those before a rewind included."""
        if (run := self._run) is not None:
            run.flush()
        return list(self._rows)

    def series(self, name: str) -> dict[int, Any]:
        """The last value of `name` at each step. Raises `KeyError` if it has none."""
        rows = self.rows
        if found := {step: row[name] for step, row in rows if name in row}:
            return found
        names = sorted({each for _, row in rows for each in row})
        raise KeyError(f"No row has {name!r}; the rows have {names}. A row needs a run.step().")


@contextlib.contextmanager
def capture(*, log_every: int = 1) -> Iterator[tuple[Run, MemoryLogger]]:
    """Open a silent run of this process alone, in a folder that is removed afterwards."""
    logged = MemoryLogger()
    with (
        tempfile.TemporaryDirectory(prefix="steplog-") as folder,
        Run(folder, log_every=log_every, loggers=[logged], local=True, health=False) as run,
    ):
        yield run, logged
