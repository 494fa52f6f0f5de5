"""The numbers that one journal or segment holds of many series, as a few long arrays."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import CLOSING, PROVISIONAL, RowGroup
from steplog.store.read.parts import Part
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot

if TYPE_CHECKING:
    from steplog.store.read.segment import Segment

FIRST_STEP, LAST_STEP = -(2**63), 2**63 - 1


class Wanted:
    """Series, and the first and last step of each. A series' row is its place in `names`."""

    def __init__(
        self,
        names: Sequence[str],
        first: np.ndarray | int = FIRST_STEP,
        last: np.ndarray | int = LAST_STEP,
    ) -> None:
        self.names = names
        self.first, self.last = (np.broadcast_to(steps, len(names)) for steps in (first, last))
        self.is_bounded = bool((self.first > FIRST_STEP).any() or (self.last < LAST_STEP).any())
        self.rows = {names[row]: row for row in np.flatnonzero(self.first <= self.last).tolist()}
        self._sorted = sorted(self.rows)
        order = np.array([self.rows[name] for name in self._sorted], np.intp)
        self._first, self._last = self.first[order], self.last[order]

    def touches(self, group: RowGroup) -> bool:
        names = self._sorted
        span = slice(bisect_left(names, group.first_name), bisect_right(names, group.last_name))
        overlap = (self._first[span] <= group.max_step) & (self._last[span] >= group.min_step)
        return bool(overlap.any())


class NumberBlock(NamedTuple):
    """One entry for each point. Those of one row and one part are adjacent, as written."""

    rows: np.ndarray
    steps: np.ndarray
    low: np.ndarray  # The finite extremes over the point's steps and ranks; NaN if it has none.
    high: np.ndarray
    bad: np.ndarray  # Whether the value or an extreme is NaN or infinite.
    flags: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, points: StoredPoints) -> NumberBlock:
        values, low, high = points.numbers, points.low, points.high
        good = np.isfinite(values)
        if low is not values or high is not values:
            good &= np.isfinite(low) & np.isfinite(high)
        if not good.all():
            three = np.stack([values, low, high])
            three[np.isinf(three)] = np.nan
            low, high = np.fmin.reduce(three), np.fmax.reduce(three)
        # A value that is no number stays as a blank, since it may replace one that is.
        return cls(rows, points.steps, low, high, ~(good | points.is_other()), points.flags)

    @classmethod
    def joined(cls, blocks: Sequence[NumberBlock]) -> NumberBlock:
        nothing = cls.of(np.empty(0, np.intp), StoredPoints.empty())
        return cls(*map(np.concatenate, zip(nothing, *blocks, strict=True)))

    def where(self, kept: np.ndarray) -> NumberBlock:
        return self if kept.all() else NumberBlock(*(column[kept] for column in self))

    def within(self, horizon: Horizon) -> NumberBlock:
        if self.steps.max(initial=FIRST_STEP) <= horizon.closing_step:
            return self
        return self.where(~horizon.hides(self.steps, self.flags & CLOSING > 0))

    def provisional(self) -> np.ndarray:
        flagged: np.ndarray = self.flags & PROVISIONAL > 0
        return flagged

    def last_by_step(self) -> NumberBlock:
        """In order of row and step, with the last point of each."""
        order = np.lexsort((self.steps, self.rows))
        rows, steps = self.rows[order], self.steps[order]
        last = np.ones(len(order), bool)
        last[:-1] = (rows[1:] != rows[:-1]) | (steps[1:] != steps[:-1])
        return NumberBlock(*(column[order[last]] for column in self))


def read_block(part: Part, wanted: Wanted) -> NumberBlock:
    """With the points that a later one replaces or a later attempt hides."""
    rows: list[int] = []
    sizes: list[int] = []
    pieces = []
    if part.sealed:
        for points, spans in cast("Segment", part).groups(wanted.touches):
            rows += [wanted.rows.get(name, -1) for name in spans]
            sizes += [
                (span.stop or len(points.steps)) - (span.start or 0) for span in spans.values()
            ]
            pieces.append(points)
    else:
        for name, row in wanted.rows.items():
            if (found := part.points(name, None, None)) is not None:
                rows.append(row)
                sizes.append(len(found.steps))
                pieces.append(found)
    each = np.repeat(np.array(rows, np.intp), sizes)
    block = NumberBlock.of(each, StoredPoints.joined(pieces))
    kept = block.rows >= 0
    if wanted.is_bounded:
        kept &= (block.steps >= wanted.first[block.rows]) & (block.steps <= wanted.last[block.rows])
    return block.where(kept)


def visible_blocks(run: Snapshot, wanted: Wanted) -> Iterator[tuple[int, NumberBlock]]:
    """Each with its attempt's number, as written: replaced points too. Use it inside `read`."""
    for attempt, horizon in run.views():
        for part in attempt.parts if wanted.rows and not horizon.hides_all_from(None) else ():
            yield attempt.number, read_block(part, wanted).within(horizon)
