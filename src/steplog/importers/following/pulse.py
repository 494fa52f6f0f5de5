"""Whether a log is still being written. Most do not say, so their silence is measured."""

from __future__ import annotations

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
    def __init__(self, shortest: float) -> None:
        """`shortest` is the silence that a log is allowed in any case, once it was seen alive."""
        self._shortest = shortest
        self._count: int | None = None
        self._until = 0.0
        self._own: Status | None = None
        self._lacks_end = False  # Its tool records how a run ends, and has not.

    def status(self) -> Status:
        if self._own is not None and not self._lacks_end:
            return self._own
        return "running" if time.time() < self._until else "lost" if self._lacks_end else "finished"

    def may_be_writing(self, source: Source) -> bool:
        return time.time() < max(self._until, _last_change(source) + self._shortest)

    def note(self, source: Source, points: SourcePoints, attempts: AttemptPlan, cut: bool) -> None:
        """After each reading. `cut` says that it stopped before a half-written line."""
        before, self._count = self._count, len(points)
        self._own = points.status
        self._lacks_end = points.status in ("lost", "running")
        if before == len(points) and not cut:
            return
        times = np.sort(points.all()["time"][-_RECENT:][_last(attempts)])
        silence = min(_PAUSES * float(np.diff(times).max(initial=0)), _LONGEST)
        changed, grew = _last_change(source), cut or (before is not None and before < len(points))
        if grew or not len(times) or self._lacks_end:
            silence = max(silence, self._shortest)
        if len(times) and not grew:  # A copy of an old log is a new file.
            changed = min(changed, float(points.all()["time"].max()))
        self._until = changed + silence


def _last(attempts: AttemptPlan) -> np.ndarray:
    """Which of the recent points are the last attempt's. The wait for a restart is no pause."""
    chosen: np.ndarray = attempts.of[-_RECENT:] == len(attempts.starts) - 1
    return chosen
