"""Many series as a table of a fixed width, whose cells keep the extremes of their steps.

A cell spans 2**shift steps from a multiple of that, so cells merge into wider ones without loss.
Each row has its own shift: a series that counts its steps in tokens costs the others no detail.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from steplog.store.read.bulk.blocks import FIRST_STEP, LAST_STEP, NumberBlock

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Grid:
    low: np.ndarray  # By row and column, as are the next two. NaN without a finite value.
    high: np.ndarray
    bad: np.ndarray  # Whether a value is NaN or infinite.
    first: np.ndarray  # By row, the first and the last step that it has room for.
    last: np.ndarray
    shift: np.ndarray

    @classmethod
    def blank(cls, rows: int, columns: int) -> Grid:
        low, high = (np.full((rows, columns), np.nan, np.float32) for _ in range(2))
        first, last, shift = (np.full(rows, fill, np.int64) for fill in (LAST_STEP, FIRST_STEP, 0))
        return cls(low, high, np.zeros((rows, columns), bool), first, last, shift)

    @property
    def columns(self) -> int:
        return int(self.low.shape[1])

    def size(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def take(self, rows: np.ndarray | slice) -> Grid:
        """A copy, unless `rows` is a slice."""
        return Grid(*(array[rows] for array in vars(self).values()))

    def grown(self, rows: int) -> Grid:
        """A copy, with blank rows up to that number."""
        more = Grid.blank(rows - len(self.low), self.columns)
        return Grid(
            *map(np.concatenate, zip(vars(self).values(), vars(more).values(), strict=True))
        )

    def cell_steps(self, row: int, column: int) -> tuple[int, int]:
        """The first and last step of that cell."""
        first, shift = int(self.first[row]), int(self.shift[row])
        start = (first >> shift) + column << shift
        return max(start, first), min(start + (1 << shift) - 1, int(self.last[row]))

    def add(self, block: NumberBlock) -> None:
        """Each row's points must be adjacent. A cell that a row returns to may lose points."""
        if not len(block.steps):
            return
        starts = run_starts(block.rows)
        rows, sizes = block.rows[starts], np.diff(starts, append=len(block.rows))
        self.cover(rows, *(f.reduceat(block.steps, starts) for f in (np.minimum, np.maximum)))
        shift = self.shift[rows]
        offsets = rows * self.columns - (self.first[rows] >> shift)
        places = (block.steps >> np.repeat(shift, sizes)) + np.repeat(offsets, sizes)
        starts = run_starts(places)
        cells = places[starts]
        for table, values, merge in (
            (self.low, block.low, np.fmin),
            (self.high, block.high, np.fmax),
        ):
            flat = table.reshape(-1)
            flat[cells] = merge(
                flat[cells], merge.reduceat(values, starts).clip(-_LARGEST, _LARGEST)
            )
        self.bad.reshape(-1)[places[block.bad]] = True

    def clear(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Empty each row's cells that have a step in its range. Gives the steps that they span."""
        first, last = np.maximum(first, self.first), np.minimum(last, self.last)
        for row in np.flatnonzero(first <= last).tolist():
            shift = self.shift[row]
            i, j = (int((at[row] >> shift) - (self.first[row] >> shift)) for at in (first, last))
            self.low[row, i : j + 1] = self.high[row, i : j + 1] = np.nan
            self.bad[row, i : j + 1] = False
            first[row], last[row] = self.cell_steps(row, i)[0], self.cell_steps(row, j)[1]
        return first, last

    def align(self) -> None:
        """Give all rows the same columns."""
        if (self.first <= self.last).any():
            self.cover(np.arange(len(self.low)), self.first.min(), self.last.max())

    def cover(self, rows: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
        """Make room for those steps in those rows, by merging cells."""
        old_first, old_shift = self.first[rows], self.shift[rows]
        used = old_first <= self.last[rows]
        first, last = np.minimum(first, old_first), np.maximum(last, self.last[rows])
        shift = old_shift.copy()
        # As unsigned numbers, since the difference of two steps may pass the largest one.
        while (tight := ((last >> shift) - (first >> shift)).view(np.uint64) >= self.columns).any():
            shift += tight
        self.first[rows], self.last[rows], self.shift[rows] = first, last, shift
        moves = np.column_stack([old_first >> old_shift, shift - old_shift, first >> shift])
        moved = used & ((moves[:, 1] > 0) | (moves[:, 0] != moves[:, 2]))
        alike: dict[tuple[int, ...], list[int]] = {}
        for row, move in zip(rows[moved].tolist(), moves[moved].tolist(), strict=True):
            alike.setdefault(tuple(move), []).append(row)
        for move, some in alike.items():
            self._move(np.array(some), *move)

    def _move(self, rows: np.ndarray, old_origin: int, wider: int, origin: int) -> None:
        targets = np.array([(old_origin + i >> wider) - origin for i in range(self.columns)])
        targets = targets[targets < self.columns]  # The cells beyond are empty.
        starts = run_starts(targets)
        ends = np.append(starts[1:], len(targets)) - 1
        tables = (
            (self.low, np.fmin, np.nan),
            (self.high, np.fmax, np.nan),
            (self.bad, np.fmax, False),
        )
        for table, merge, blank in tables:
            old = table[rows]
            merged = old[:, starts]
            for i in range(1, int((ends - starts).max()) + 1):  # Quicker than `reduceat` by far.
                merge(merged, old[:, np.minimum(starts + i, ends)], out=merged)
            table[rows] = blank
            table[rows, targets[0] : targets[-1] + 1] = merged


def run_starts(values: np.ndarray) -> np.ndarray:
    """Where each run of equal values starts."""
    changes = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=changes[1:])
    return np.flatnonzero(changes)
