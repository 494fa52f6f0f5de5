"""The first NaN or infinity of each metric, and again the first after each rollback.

Each rank looks at its own steps, since a merged row no longer knows the step or, for a sum, the
rank. Rank 0 also looks at the rows, for what shows only there: overflows, users' meters, writes.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steplog._base.formatting import name_ranks
from steplog.analysis.findings.layers import spelled
from steplog.health.finding import Finding
from steplog.health.notes import First
from steplog.merging.kernels import cells
from steplog.merging.reducer import Finished
from steplog.meters import Kind
from steplog.store.format.rows import Rows

#: Seconds that a finding waits for the other ranks' word on its step, if that is not committed.
_PATIENCE = 2.0


class NonFiniteScan:
    """One rank's side."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, str]] = set()

    def firsts(self, finished: Finished) -> dict[str, First]:
        """Return the names that are non-finite for the first time, in the order logged."""
        done = finished.cells
        if np.isfinite(done[cells.A]).all():
            return {}
        # The maximum of -inf and 3 is finite, though their sum is not. Of a watched gradient,
        # HIGH is this rank's own, from before the ranks' were averaged.
        extreme = cells.is_peak(cells.kernels(done[cells.KIND]))
        values = np.where(extreme, done[cells.HIGH], done[cells.A])
        values[done[cells.KIND] == Kind.MIN] *= -1
        bad = np.flatnonzero(~np.isfinite(values))
        bad = bad[np.unique(done[cells.ID, bad], return_index=True)[1]]
        found = {
            key: at
            for key, at in zip(done[cells.ID, bad].tolist(), bad.tolist(), strict=True)
            if (finished.era, finished.prefix + finished.specs[int(key)].name) not in self._seen
        }
        if not found:
            return {}
        places = {key: place for place, key in enumerate(finished.specs)}
        firsts = {}
        # A sum of finite values that overflows is not among those logged as non-finite.
        for key in (*finished.nonfinite, *finished.specs):
            if (at := found.pop(key, None)) is not None:
                name = finished.prefix + finished.specs[int(key)].name
                self._seen.add((finished.era, name))
                left_at = finished.left_at
                step = int(done[cells.STEP, at]) if left_at is None else left_at
                firsts[name] = First(step, float(values[at]), places[int(key)], left_at is not None)
        return firsts


class Spoilt(NamedTuple):
    """A name's first NaN or infinity on any rank."""

    name: str
    step: int
    value: float
    ranks: tuple[int, ...]


@dataclass
class _Waiting:
    step: int
    value: float
    since: float
    #: What orders names that no rank has logged together: the place, and the lowest rank.
    order: tuple[float, float] = (math.inf, math.inf)
    ranks: list[int] = field(default_factory=list)
    awaits_group: bool = False


class Firsts:
    """Rank 0's side: one finding for each name, at its earliest step, in the order logged."""

    def __init__(self, world_size: int, patience: float) -> None:
        """A group's findings wait for its row, which comes within `patience` unless it failed."""
        self._world_size, self._for_group = world_size, patience
        self._waiting: dict[str, _Waiting] = {}
        self._reported: set[str] = set()
        #: By step and rank, the names in the order in which that rank logged them.
        self._logged: dict[int, dict[int, list[str]]] = {}

    def add(self, rank: int, firsts: dict[str, First], now: float) -> None:
        for name, first in firsts.items():
            if name in self._reported:
                continue
            held = self._waiting.get(name)
            if held is None or first.step < held.step:
                held = self._waiting[name] = _Waiting(first.step, first.value, now)
                held.awaits_group = first.on_leaving
            if first.step == held.step:
                held.order = min(held.order, (first.place, rank))
                held.ranks.append(rank)
                self._logged.setdefault(first.step, {}).setdefault(rank, []).append(name)

    def add_rows(self, rows: Rows, now: float) -> None:
        if rows.source == "group":
            for name in self._waiting.keys() & rows.values[0].keys():
                self._waiting[name].awaits_group = False
        finite = np.isfinite(rows.numbers)
        if finite.all():
            return
        bad = np.flatnonzero(~finite)
        for at in np.sort(bad[np.unique(rows.ids[bad], return_index=True)[1]]).tolist():
            name = rows.names[rows.ids[at]]
            step = int(rows.steps[rows.offsets.searchsorted(at, "right") - 1])
            held = self._waiting.get(name)
            if name not in self._reported and (held is None or step < held.step):
                rank = 0 if self._world_size == 1 else int(rows.high_rank[at])
                ranks = [rank] if rank >= 0 else []
                self._waiting[name] = _Waiting(step, float(rows.numbers[at]), now, ranks=ranks)

    def due(self, committed: float, now: float) -> list[Spoilt]:
        """Return the findings on which all ranks have had their say. Infinity ends all waiting."""
        batches: dict[tuple[int, bool], dict[str, _Waiting]] = {}
        for name, held in self._waiting.items():
            batches.setdefault((held.step, held.awaits_group), {})[name] = held
        findings = []
        for (step, awaits_group), batch in sorted(batches.items()):
            waited = now - min(held.since for held in batch.values())
            if awaits_group:
                is_due = committed == math.inf or waited >= self._for_group + _PATIENCE
            else:
                is_due = step <= committed or waited >= _PATIENCE
            if is_due:
                for name in _in_order(batch, self._logged.get(step, {}).values()):
                    self._reported.add(name)
                    held = self._waiting.pop(name)
                    findings.append(Spoilt(name, step, held.value, tuple(sorted(held.ranks))))
        for step in self._logged.keys() - {held.step for held in self._waiting.values()}:
            del self._logged[step]
        return findings


def _in_order(batch: dict[str, _Waiting], logged: Iterable[list[str]]) -> list[str]:
    """Put each name after those that some rank logged before it, as far as the ranks agree."""
    before: dict[str, set[str]] = {name: set() for name in batch}
    for names in logged:
        for earlier, later in pairwise(name for name in names if name in batch):
            before[later].add(earlier)
    ordered: dict[str, None] = {}
    entered: set[str] = set()
    stack = sorted(batch, key=lambda name: batch[name].order)[::-1]
    while stack:
        if (name := stack[-1]) in entered:
            ordered[stack.pop()] = None
        else:
            entered.add(name)
            stack += sorted(before[name] - entered, key=lambda name: batch[name].order)[::-1]
    return list(ordered)


def finding_of(first: Spoilt) -> Finding:
    name, step, value, ranks = first
    where = f" on {name_ranks(ranks)}" if ranks else ""
    message = f'"{name}" first became {spelled(value)} at step {step}{where}.'
    return Finding("nonfinite", step, ranks, message, name)
