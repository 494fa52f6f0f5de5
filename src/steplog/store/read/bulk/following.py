"""A grid of a run's visible points that follows the run. Each segment is read once.

Extremes merge in any order, but cannot be taken back. So what may still be replaced stays out of
the grid that is kept, and is laid over a copy: the journals, and provisional points. Steps that
were logged twice are read again, so that only their last point counts.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import ROWS, stream_in
from steplog.store.read.bulk.blocks import (
    FIRST_STEP,
    LAST_STEP,
    NumberBlock,
    Wanted,
    read_block,
    visible_blocks,
)
from steplog.store.read.bulk.grid import Grid, run_starts
from steplog.store.read.snapshot import Snapshot

_CELLS = 2**22  # With over 16,384 series, the rows get shorter.
_FEWEST_COLUMNS, _MOST_COLUMNS = 32, 256


@dataclass
class _Ranges:
    """For each row, a first and a last step. It has none if the first is the higher."""

    first: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    last: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))

    def grown(self, rows: int) -> _Ranges:
        more = rows - len(self.first)
        ends = (self.first, LAST_STEP), (self.last, FIRST_STEP)
        return _Ranges(*(np.append(steps, np.full(more, none, np.int64)) for steps, none in ends))

    def include(self, rows: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
        np.minimum.at(self.first, rows, first)
        np.maximum.at(self.last, rows, last)


@dataclass
class _Taken:
    """What was read of one attempt."""

    horizon: Horizon
    parts: int = 0
    committed: _Ranges = field(default_factory=_Ranges)  # Hidden points too.
    provisional: NumberBlock = field(default_factory=lambda: NumberBlock.joined([]))

    def standing(self, block: NumberBlock) -> NumberBlock:
        """Without the provisional points that a committed one has reached."""
        return block.where(~block.provisional() | (block.steps > self.committed.last[block.rows]))


@dataclass
class _Sum:
    grid: Grid
    attempts: dict[int, _Taken] = field(default_factory=dict)
    repeated: _Ranges = field(default_factory=_Ranges)

    def grown(self, rows: int) -> _Sum:
        """A copy."""
        attempts = {
            n: replace(a, committed=a.committed.grown(rows)) for n, a in self.attempts.items()
        }
        return _Sum(self.grid.grown(rows), attempts, self.repeated.grown(rows))

    def add(self, taken: _Taken, block: NumberBlock) -> None:
        early = block.provisional()
        waiting = NumberBlock.joined([taken.provisional, block.where(early)])
        block = block.where(~early)
        rows, steps, starts = block.rows, block.steps, run_starts(block.rows)
        before = np.roll(steps, 1)
        before[starts] = taken.committed.last[rows[starts]]
        if (back := steps <= before).any():
            self.repeated.include(rows[back], steps[back], before[back])
        ends = (extreme.reduceat(steps, starts) for extreme in (np.minimum, np.maximum))
        taken.committed.include(rows[starts], *ends)
        taken.provisional = taken.standing(waiting)
        taken.parts += 1
        self.grid.add(block.within(taken.horizon))

    def finish(self, run: Snapshot, names: Sequence[str]) -> Grid:
        grid, spans = self.grid, []
        for taken in self.attempts.values():
            early, span = taken.provisional, taken.committed.grown(len(names))
            grid.add(early.within(taken.horizon).last_by_step())
            span.include(early.rows, early.steps, early.steps)
            spans.append(_Ranges(span.first, span.last.clip(max=taken.horizon.step)))
        for one, other in combinations(spans, 2):
            first, last = np.maximum(one.first, other.first), np.minimum(one.last, other.last)
            rows = np.flatnonzero(first <= last)
            self.repeated.include(rows, first[rows], last[rows])
        again = Wanted(names, *grid.clear(self.repeated.first, self.repeated.last))
        blocks = [self.attempts[n].standing(block) for n, block in visible_blocks(run, again)]
        grid.add(NumberBlock.joined(blocks).last_by_step())
        return grid


def state_of(run: Snapshot) -> object:
    """Equal for two snapshots of a run if their points are."""
    return [
        (
            a.number,
            horizon,
            len(a.parts),
            [a.files()[file] for _, file in stream_in(ROWS, a.files())],
        )
        for a, horizon in run.views()
    ]


class GridReader:
    """For the steps from `first` to `last`. Use it inside a snapshot's `read`."""

    def __init__(self, first: int = FIRST_STEP, last: int = LAST_STEP) -> None:
        self.rows: dict[str, int] = {}  # By name.
        self._steps, self._wanted = (first, last), Wanted([])
        self._kept: _Sum | None = None
        self._made: tuple[object, Grid] | None = None  # With the state of the run that it shows.

    def size(self) -> int:
        grids = {
            held for held in (self._kept and self._kept.grid, self._made and self._made[1]) if held
        }
        attempts = len(self._kept.attempts) if self._kept else 0
        return sum(grid.size() for grid in grids) + (300 + 16 * attempts) * len(self.rows)

    def read(self, run: Snapshot, names: Sequence[str], seconds: float = np.inf) -> Grid | None:
        """The grid holds until the next call, and the caller must not change it.

        Gives None if segments are left after that time: call it again. A name may be new only
        if its points are.
        """
        views = [(a, horizon) for a, horizon in run.views() if not horizon.hides_all_from(None)]
        state = state_of(run)
        if self._made and self._made[0] == state:
            return self._made[1]
        deadline = time.monotonic() + seconds
        kept = self._prepared(names, {attempt.number: horizon for attempt, horizon in views})
        wanted, growing = self._wanted, []
        for attempt, _ in views:
            taken = kept.attempts[attempt.number]
            for part in attempt.parts[taken.parts :]:
                if not part.sealed:
                    growing += [(attempt.number, each) for each in attempt.parts[taken.parts :]]
                    break
                kept.add(taken, read_block(part, wanted))
                if time.monotonic() > deadline:
                    return None
        is_final = not growing and not any(len(a.provisional.rows) for a in kept.attempts.values())
        whole = kept if is_final else kept.grown(len(self.rows))
        for number, part in growing:
            whole.add(whole.attempts[number], read_block(part, wanted))
        self._made = state, whole.finish(run, wanted.names)
        return self._made[1]

    def _prepared(self, names: Sequence[str], horizons: dict[int, Horizon]) -> _Sum:
        """What is kept, with room for all names and attempts. A resume starts it anew."""
        kept = self._kept
        if kept is None or any(horizons.get(n) != a.horizon for n, a in kept.attempts.items()):
            columns = min(max(_CELLS // (len(names) or 1), _FEWEST_COLUMNS), _MOST_COLUMNS)
            self.rows, kept = {}, _Sum(Grid.blank(0, columns))
        if not self.rows or names != self._wanted.names:
            self.rows = {
                name: row for row, name in enumerate({**self.rows, **dict.fromkeys(names)})
            }
            self._wanted = Wanted(list(self.rows), *self._steps)
        if len(self.rows) > len(kept.grid.low) or horizons.keys() != kept.attempts.keys():
            kept.attempts = {n: kept.attempts.get(n) or _Taken(h) for n, h in horizons.items()}
            kept = kept.grown(len(self.rows))
        self._kept, self._made = kept, None
        return kept
