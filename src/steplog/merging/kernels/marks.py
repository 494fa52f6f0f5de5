"""Marks: the ends of steps, as each rank reports them.

`Marks` is an array with one column per mark. A mark covers the steps after PREVIOUS up to STEP,
which took SECONDS of the rank's training time and ended at TIME on the wall clock. A WIDE mark
stands for several steps whose values were coalesced: no row may end inside it.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from steplog.merging.kernels.cells import Floats

Marks: TypeAlias = Floats

STEP, RANK, PREVIOUS, TIME, SECONDS, WIDE = range(6)
FIELDS = 6
NO_MARKS: Marks = np.empty((FIELDS, 0))


def possible_ends(marks: Marks) -> Floats:
    """Return the steps, ascending, at which a row could end."""
    steps: Floats = marks[STEP]
    if not (steps[1:] > steps[:-1]).all():
        steps = np.unique(steps)
    if not marks[WIDE].any():
        return steps
    wide = marks.compress(marks[WIDE] != 0, axis=1)
    begun = np.sort(wide[PREVIOUS]).searchsorted(steps, "left")
    ended = np.sort(wide[STEP]).searchsorted(steps, "right")
    unblocked: Floats = steps[begun == ended]
    return unblocked


def last_of_each(ends: Floats, width: int) -> Floats:
    """Keep one end in each `width` steps. Spans are aligned, so that all ranks pick the same."""
    span = np.ceil(ends / width)
    kept: Floats = ends[np.append(span[1:] != span[:-1], True)] if len(ends) else ends
    return kept


def settle(marks: Marks, ends: Floats, start: float) -> Marks:
    """Reduce marks to one for each of `ends`, on the clock of the lowest rank that has any there.

    Every mark lies after `start` and no later than the last end, and every end has a mark.
    """
    previous = np.append(start, ends[:-1])
    if len(ends) == marks.shape[1] and (marks[PREVIOUS] == previous).all():
        return marks
    span = ends.searchsorted(marks[STEP])
    settled = np.zeros((FIELDS, len(ends)))
    settled[STEP], settled[PREVIOUS], settled[RANK] = ends, previous, np.inf
    np.minimum.at(settled[RANK], span, marks[RANK])
    np.maximum.at(settled[WIDE], span, marks[WIDE] + (marks[STEP] != ends[span]) > 0)
    lowest = marks[RANK] == settled[RANK][span]
    marks, span = marks.compress(lowest, axis=1), span[lowest]
    np.maximum.at(settled[TIME], span, marks[TIME])
    # A rank that jumped over steps which others took has its time spread evenly over them.
    covered = np.bincount(span, marks[STEP] - marks[PREVIOUS], len(ends))
    settled[SECONDS] = np.bincount(span, marks[SECONDS], len(ends)) * ((ends - previous) / covered)
    return settled
