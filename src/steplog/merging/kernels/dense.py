"""A denser form of the usual message, which keeps rank 0's work small in a large world.

When each step of a rank has the same meters, the keys and kinds go once, as a *layout*, and each
step is one *line*: its mark, then every meter's A, B and one more number. A B that is always 1 and
a third number that is always 0 are left out, which the layout says too. Lines of one layout stack
into a matrix, whose ranks merge by plain column sums.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from steplog.merging.kernels import cells, marks
from steplog.merging.kernels.backlog import Batch
from steplog.merging.kernels.cells import HIGH, KIND, LOW, A, B, C, Cells, Floats
from steplog.meters import Kernel

#: Below this, merging many steps at once pays more than merging many ranks at once.
MIN_WORLD_SIZE = 32


def _is_extreme(kinds: Floats) -> NDArray[np.bool_]:
    return cells.is_peak(cells.kernels(kinds))


def pack(batch: Batch) -> tuple[bytes, bytes] | None:
    """Return the layout and lines of one rank's batch, or None if its steps differ."""
    steps, count = batch.marks.shape[1], batch.cells.shape[1]
    if not steps or not count or count % steps or batch.states or batch.marks[marks.WIDE].any():
        return None
    grid = batch.cells.reshape(cells.FIELDS, steps, -1)
    same_meters = (grid[cells.ID] == grid[cells.ID, 0]).all()
    if not same_meters or (batch.marks[marks.STEP] != grid[cells.STEP].T).any():
        return None
    third = np.where(_is_extreme(grid[KIND, 0]), grid[HIGH], grid[C])
    has_b, has_third = (grid[B] != 1).any(axis=0), (third != 0).any(axis=0)
    lines = np.concatenate([batch.marks.T, grid[A], grid[B][:, has_b], third[:, has_third]], axis=1)
    return np.array([*grid[[cells.ID, KIND], 0], has_b, has_third]).tobytes(), lines.tobytes()


def _numbers(layout: Floats, lines: Floats) -> list[Floats]:
    """Return A, B and the third number, each with a row for each line."""
    start = marks.FIELDS + layout.shape[1]
    found = [lines[:, marks.FIELDS : start]]
    for is_sent, usual in ((layout[2] != 0, 1.0), (layout[3] != 0, 0.0)):
        numbers = np.broadcast_to(usual, found[0].shape)
        if count := np.count_nonzero(is_sent):
            numbers = numbers.copy()
            numbers[:, is_sent] = lines[:, start : (start := start + count)]
        found.append(numbers)
    return found


def _spread(layout: Floats, lines: Floats, a: Floats, b: Floats, third: Floats) -> Cells:
    """Return one cell for each meter of each line."""
    grid = np.zeros((cells.FIELDS, *a.shape))
    grid[cells.ID], grid[KIND], grid[A], grid[B] = layout[0], layout[1], a, b
    grid[cells.STEP], grid[cells.RANK] = lines[:, [marks.STEP]], lines[:, [marks.RANK]]
    grid[C], grid[HIGH] = np.where(_is_extreme(layout[1]), 0, third), third
    return cells.end_step(grid.reshape(cells.FIELDS, -1))


def _merge(layout: Floats, lines: Floats) -> Cells:
    """Return one cell for each meter, from the lines of one step in rank order."""
    a, b, third = numbers = _numbers(layout, lines)
    merged = _spread(layout, lines[:1], *(each.sum(axis=0)[None] for each in numbers))
    own = a / b
    if (std := cells.kernels(layout[1]) == Kernel.SPREAD).any():
        distance = own[:, std] - (merged[A] / merged[B])[std]
        merged[C, std] += (b[:, std] * distance * distance).sum(axis=0)
    if (is_extreme := _is_extreme(layout[1])).any():
        np.copyto(own, third, where=is_extreme)
    worst = own.argmax(axis=0)  # the first NaN, if there is one
    merged[LOW], merged[HIGH] = np.fmin.reduce(own), own[worst, np.arange(len(worst))]
    merged[cells.STEP], merged[cells.RANK] = lines[0, marks.STEP], lines[worst, marks.RANK]
    return merged


class DenseBacklog:
    """The lines that wait on rank 0, by layout."""

    def __init__(self) -> None:
        self._lines: dict[bytes, list[bytes]] = {}
        self.size = 0

    def add(self, layout: bytes, lines: bytes) -> None:
        self._lines.setdefault(layout, []).append(lines)
        self.size += len(lines)

    def take(self, after: int, upto: float = math.inf, *, merge: bool = False) -> Batch:
        """Remove the steps up to `upto`, and return those beyond `after`.

        With `merge`, the ranks of each step and layout come as one.
        """
        held, self._lines, self.size = self._lines, {}, 0
        all_cells, all_marks = [cells.NO_CELLS], [marks.NO_MARKS]
        for key in sorted(held):
            layout = np.frombuffer(key).reshape(4, -1)
            width = marks.FIELDS + layout.shape[1] + int(layout[2:].sum())
            lines = np.frombuffer(b"".join(held[key])).reshape(-1, width)
            order = np.lexsort((lines[:, marks.RANK], lines[:, marks.STEP]))
            steps = lines[order, marks.STEP]
            start, end = steps.searchsorted([after, upto], "right")
            if end < len(order):
                self.add(key, lines.take(order[end:], axis=0).tobytes())
            if start >= end:
                continue
            order = order[start:end]
            all_marks.append(lines[order, : marks.FIELDS].T)
            if merge:
                by_step = np.split(order, np.flatnonzero(np.diff(steps[start:end])) + 1)
                all_cells += [_merge(layout, lines.take(part, axis=0)) for part in by_step]
            else:
                lines = lines.take(order, axis=0)
                all_cells.append(_spread(layout, lines, *_numbers(layout, lines)))
        return Batch(np.concatenate(all_cells, axis=1), np.concatenate(all_marks, axis=1))
