"""What a folder of event files holds. It takes an importer to say, which a logger may not use."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from steplog.importers import Source, SourceError, convert
from steplog.loggers import TensorBoardLogger
from steplog.loggers.base import Columns
from steplog.loggers.holdings import absent, marks_of
from steplog.loggers.tensorboard import is_shown
from steplog.reading import open_run
from steplog.values import Audio, Table, Video

#: An import does not give these back as they were. Of them, it counts how far their tag has got.
_NOT_IMPORTED = (Audio, Table, Video, list)


class TensorBoardTarget(TensorBoardLogger, protocol=2):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._events = Source(folder, folder.name, "tensorboard")

    def find_missing(self, series: Columns) -> dict[str, np.ndarray]:
        """TensorBoard cannot fill a gap, so this restarts at the first step that differs."""
        shown, firsts = self._shown(), list[int]()
        sendable = {name: _each(values, is_shown) for name, (_, values) in series.items()}
        for name, (steps, values) in series.items():
            steps, values = steps[sendable[name]], values[sendable[name]]
            if not _each(values, lambda value: not isinstance(value, _NOT_IMPORTED)).all():
                reached = self._folder(self._events.path, "").reached(name)
                firsts += (steps if reached is None else steps[steps > reached])[:1].tolist()
                continue
            marks, (there, their_marks) = _marks(values), shown.get(name, (steps[:0], np.empty(0)))
            firsts += steps[absent(steps, marks, there, their_marks)][:1].tolist()
            firsts += there[absent(there, their_marks, steps, marks)][:1].tolist()
        if not firsts:
            return {}
        first = min(firsts)
        self.restart_after(first - 1 if first else None)
        return {name: (steps >= first) & sendable[name] for name, (steps, _) in series.items()}

    def _shown(self) -> Columns:
        if not (self._events.path.is_dir() and self._events.files()):
            return {}
        with tempfile.TemporaryDirectory(prefix="steplog-") as scratch:
            try:
                reader = open_run(convert(self._events, Path(scratch, "run")).dest)
            except SourceError:  # They hold no point that could be shown twice.
                return {}
            series = ((name, reader.series(name)) for name in reader.names())
            return {name: (each.steps, _marks(each.values)) for name, each in series}


def _each(values: np.ndarray, test: Callable[[Any], bool]) -> np.ndarray:
    """For a test that every number passes."""
    is_numeric = values.dtype != object
    return np.ones(len(values), bool) if is_numeric else np.fromiter(map(test, values), bool)


def _marks(values: np.ndarray) -> np.ndarray:
    """Events hold numbers as float32. Of another value, it is enough that it is there."""
    marks = marks_of(values, lambda value: value if isinstance(value, int | float) else 0.0)
    with np.errstate(over="ignore"):
        return marks.astype(np.float32)
