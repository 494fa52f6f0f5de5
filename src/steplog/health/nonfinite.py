"""The first NaN or infinity of each metric.

Each rank looks at its own steps, since a merged row no longer knows the step or, for a sum, the
rank. Rank 0 also looks at the rows, for what shows only there: overflows, users' meters, writes.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from steplog.health.finding import Finding
from steplog.merging import cells
from steplog.merging.folder import Finished
from steplog.merging.outputs import name_ranks
from steplog.merging.specs import Kind
from steplog.store import Rows

#: Seconds that a finding waits for the other ranks' word on its step, if that is not committed.
_PATIENCE = 2.0


class Lookout:
    """One rank's side."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def firsts(self, finished: Finished) -> dict[str, tuple[int, float]]:
        done = finished.cells
        if np.isfinite(done[cells.A]).all():
            return {}
        # The maximum of -inf and 3 is finite, though their sum is not.
        extreme = (done[cells.KIND] == Kind.MAX) | (done[cells.KIND] == Kind.MIN)
        values = np.where(extreme, done[cells.HIGH], done[cells.A])
        values[done[cells.KIND] == Kind.MIN] *= -1
        bad = np.flatnonzero(~np.isfinite(values))
        firsts = {}
        for at in bad[np.unique(done[cells.ID, bad], return_index=True)[1]].tolist():
            name = finished.prefix + finished.specs[int(done[cells.ID, at])].name
            if name not in self._seen:
                self._seen.add(name)
                step = int(done[cells.STEP, at]) if finished.left_at is None else finished.left_at
                firsts[name] = (step, float(values[at]))
        return firsts


@dataclass
class _First:
    step: int
    value: float
    ranks: list[int]
    since: float


class Firsts:
    """Rank 0's side: one finding for each name, at its earliest step."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._waiting: dict[str, _First] = {}
        self._reported: set[str] = set()

    def add(self, name: str, step: int, value: float, rank: int | None, now: float) -> None:
        if name in self._reported:
            return
        first = self._waiting.get(name)
        if first is None or step < first.step:
            first = self._waiting[name] = _First(step, value, [], now)
        if step == first.step and rank is not None and rank not in first.ranks:
            first.ranks.append(rank)

    def add_rows(self, rows: Rows, now: float) -> None:
        finite = np.isfinite(rows.numbers)
        if finite.all():
            return
        bad = np.flatnonzero(~finite)
        for at in bad[np.unique(rows.ids[bad], return_index=True)[1]].tolist():
            name = rows.names[rows.ids[at]]
            if name not in self._waiting:
                step = int(rows.steps[rows.offsets.searchsorted(at, "right") - 1])
                rank = 0 if self._world_size == 1 else int(rows.high_rank[at])
                self.add(name, step, float(rows.numbers[at]), rank if rank >= 0 else None, now)

    def due(self, committed: float, now: float) -> list[Finding]:
        findings = []
        for name, first in list(self._waiting.items()):
            if first.step <= committed or now - first.since >= _PATIENCE:
                del self._waiting[name]
                self._reported.add(name)
                what = "NaN" if math.isnan(first.value) else f"{first.value}"
                where = f" on {name_ranks(first.ranks)}" if first.ranks else ""
                message = f'"{name}" first became {what} at step {first.step}{where}.'
                findings.append(
                    Finding("nonfinite", first.step, tuple(sorted(first.ranks)), message, name)
                )
        return findings
