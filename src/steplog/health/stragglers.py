"""Ranks whose timed sections keep taking longer than the others'."""

from __future__ import annotations

import statistics
from collections import defaultdict

import numpy as np

from steplog.health.finding import Finding
from steplog.merging.kernels import cells
from steplog.merging.reducer import Finished
from steplog.meters import Kind

#: A straggler's mean exceeds the median of the other ranks' by this factor and these milliseconds,
#: in this many periods in a row, over at least this many intervals.
FACTOR, MARGIN, PERIODS, INTERVALS = 1.25, 1.0, 5, 10


class Sections:
    """One rank's side: its stopwatches' totals since they were last taken."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, float]] = {}

    def add(self, finished: Finished) -> None:
        timed = finished.cells[cells.KIND] == Kind.STOPWATCH
        if not timed.any():
            return
        done = finished.cells.compress(timed, axis=1)
        keys, into = np.unique(done[cells.ID], return_inverse=True)
        sums = (np.bincount(into, done[field]).tolist() for field in (cells.A, cells.B))
        for key, total, count in zip(keys.tolist(), *sums, strict=True):
            name = finished.prefix + finished.specs[int(key)].name
            before = self._totals.get(name, (0.0, 0.0))
            self._totals[name] = (before[0] + total, before[1] + count)

    def take(self) -> dict[str, tuple[float, float]]:
        totals, self._totals = self._totals, {}
        return totals


class Stragglers:
    """Rank 0's side: compares the ranks period by period, and names each straggler once."""

    def __init__(self) -> None:
        #: By name and rank: this period's total and count.
        self._period: defaultdict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
        #: By name and rank: periods and intervals in a row in which it was slow.
        self._streaks: dict[tuple[str, int], tuple[int, float]] = {}
        self._named: set[tuple[str, int]] = set()

    def add(self, rank: int, sections: dict[str, tuple[float, float]]) -> None:
        for name, (total, count) in sections.items():
            before = self._period[name].get(rank, (0.0, 0.0))
            self._period[name][rank] = (before[0] + total, before[1] + count)

    def end_period(self, step: int) -> list[Finding]:
        findings = []
        # A section that only one rank has reported so far waits for a second.
        for name in [name for name, by_rank in self._period.items() if len(by_rank) > 1]:
            by_rank = self._period.pop(name)
            means = {rank: total / count for rank, (total, count) in by_rank.items()}
            # For a rank in the slower half, as a straggler is, this is the median of the others.
            usual = statistics.median(sorted(means.values())[:-1])
            for rank, mean in means.items():
                periods, intervals = self._streaks.pop((name, rank), (0, 0.0))
                if mean < max(FACTOR * usual, usual + MARGIN) or (name, rank) in self._named:
                    continue
                periods, intervals = periods + 1, intervals + by_rank[rank][1]
                if periods < PERIODS or intervals < INTERVALS:
                    self._streaks[name, rank] = (periods, intervals)
                    continue
                self._named.add((name, rank))
                message = (
                    f'Rank {rank} is a straggler: "{name}" has kept taking it longer, lately '
                    f"{mean:,.1f} ms against {usual:,.1f} ms on the other ranks."
                )
                findings.append(Finding("straggler", step, (rank,), message, name))
        return findings
