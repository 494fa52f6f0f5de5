"""Whether a log is still being written. Most do not say, so their silence is measured."""

from __future__ import annotations

import math
import time
from contextlib import suppress

import numpy as np

from steplog.importers.points import AttemptPlan, SourcePoints
from steplog.importers.source import Source
from steplog.store.format.schema import Status

_PAUSES = 3  # A silence of so many times the longest recent pause is the end.
_RECENT = 1000  # Points.
_LONGEST = 1800.0


def _last_change(source: Source) -> float:
    return min(measure(source)[0], time.time())  # A file server's clock may be ahead.


def measure(source: Source) -> tuple[float, int]:
    """When one of its files was last written, and their bytes. Raises nothing."""
    with suppress(OSError, ValueError):
        found = [path.stat() for path in source.files() or [source.path]]
        return max(each.st_mtime for each in found), sum(each.st_size for each in found)
    return 0.0, 0


class Pulse:
    def __init__(self, shortest: float, presumes_life: bool = False) -> None:
        """`shortest` is the silence that a log is allowed in any case, once it was seen alive.

        With `presumes_life`, it need not be seen so: to wait too long is then the smaller error.
        """
        self._shortest, self._presumes_life = shortest, presumes_life
        self._count: int | None = None
        self._attempts = 0
        self._changed = self._until = 0.0  # Its last sign of life, and when that runs out.
        self._ending: Status | None = None  # As its tool recorded it.
        self._otherwise: Status = "finished"

    def status(self) -> Status:
        return self._ending or ("running" if time.time() < self._until else self._otherwise)

    def silence(self) -> float:
        """For how long it has been silent, if only that says that it has finished."""
        is_guess = self._ending is None and self.status() == "finished"
        return time.time() - self._changed if is_guess else math.inf

    def may_be_writing(self, source: Source) -> bool:
        return time.time() < max(self._until, _last_change(source) + self._shortest)

    def note(self, source: Source, points: SourcePoints, attempts: AttemptPlan, cut: bool) -> None:
        """After each reading. `cut` says that it stopped before a half-written line."""
        before, self._count = self._count, len(points)
        # W&B records how a run ends, but its file is empty until it has 32 KiB to write.
        lacks_end = points.status == "lost" or (source.kind == "wandb" and not points.status)
        self._ending, self._otherwise = (None, "lost") if lacks_end else (points.status, "finished")
        if before == len(points) and not cut:
            return
        times = np.sort(points.all()["time"][-_RECENT:][_last(attempts)])
        pause = max(float(np.diff(times).max(initial=0)), points.flush_every)
        changed, grew = _last_change(source), cut or (before is not None and before < len(points))
        if len(times) and not grew:  # A copy of an old log is a new file.
            changed = min(changed, float(points.all()["time"].max()))
        elif before and len(attempts.starts) == self._attempts:
            # A writer with a buffer pauses for longer than its points' times show.
            pause = max(pause, gap if (gap := changed - self._changed) < _LONGEST else 0.0)
        silence = min(_PAUSES * pause, _LONGEST)
        if grew or not len(times) or lacks_end or self._presumes_life:
            silence = max(silence, self._shortest)
        self._changed, self._until = changed, changed + silence
        self._attempts = len(attempts.starts)


def _last(attempts: AttemptPlan) -> np.ndarray:
    """Which of the recent points are the last attempt's. The wait for a restart is no pause."""
    chosen: np.ndarray = attempts.of[-_RECENT:] == len(attempts.starts) - 1
    return chosen
