"""Gives steps of their own to points that share theirs, of which only the last would show."""

from __future__ import annotations

import numpy as np

from steplog.importers.restarts.history import History, SeriesSteps, epoch_id

_LARGEST = 2**31  # Of a step or an epoch that is counted, so that no product overflows.


def count_by_epoch(history: History) -> np.ndarray | None:
    """Steps for a table whose rows have an epoch, if its step counts within the epoch."""
    points, steps = history.points, history.steps
    if (id := epoch_id(points)) is None or not points.lines:
        return None
    _, places, own = history.course(id)
    values = points.all()["value"][places]
    rises = np.flatnonzero(values[1:] > values[:-1])
    is_whole = (np.abs(values) < _LARGEST).all() and not (values % 1).any()
    if not len(rises) or not is_whole or (own[0] < own[-1] and not history.backs[id]):
        return None
    reached = np.maximum.reduceat(own, np.append(0, rises + 1))[:-1]  # In the epoch before.
    if np.mean(own[rises + 1] <= reached) <= 0.5:
        return None
    rows = history.rows(0, len(steps))
    of_row = np.full(rows[-1] + 1, -1)  # Counted from 0, and -1 in a row that has none.
    of_row[rows[places]] = values - values.min()
    epochs = of_row[rows]
    known = (epochs[history.order] >= 0) & (history.ids[history.order] != id)
    order = history.order[known]
    ids, theirs = history.ids[order], history.ordered_steps[known]
    rises = np.flatnonzero((ids[1:] == ids[:-1]) & (np.diff(epochs[order]) > 0))
    votes = np.bincount(ids[rises], np.where(theirs[rises + 1] > theirs[rises], 1, -1))
    # A step that counts through takes at least one series on from epoch to epoch.
    if not len(rises) or (votes > 0).any() or not 0 <= theirs.min() <= theirs.max() < _LARGEST:
        return None
    length = theirs.max() + (theirs.min() == 0)
    counted: np.ndarray = steps + np.maximum(epochs, 0) * length
    return counted


def count_passes(
    history: History, leader: SeriesSteps | None, restarts: dict[int, int | None]
) -> dict[int, np.ndarray]:
    """New steps, by id, for each series that is logged at an index which starts over."""
    found, epoch = {}, epoch_id(history.points)  # That is in the rows of all other series.
    for id in (id for id in np.flatnonzero(history.backs).tolist() if id != epoch):
        _, places, steps = course = history.course(id)
        (first, second), backs = course.opening(), np.flatnonzero(steps[1:] < steps[:-1])
        opens, together = history.file_openings(course)
        overs = backs[steps[backs + 1] < second]
        if together.any() or len(backs) > 2 * len(overs) or np.abs(steps).max() >= _LARGEST:
            continue
        fresh = [place for place, step in restarts.items() if step is None or step <= first]
        if _is_index(course, overs[~course.crosses(fresh, overs)], opens, leader):
            lengths = np.zeros(len(steps), np.int64)
            lengths[overs + 1] = steps[overs] + second - first - np.minimum(steps[overs + 1], first)
            shifts = lengths.cumsum()
            found[id] = steps + shifts - shifts[_latest_start(places, fresh)]
    return found


def count_stepless(history: History, restarts: dict[int, int | None]) -> dict[int, np.ndarray]:
    """New steps, by id, for each series that is all at step 0, as a call without a step leaves it.

    What each job or rank logs only once, such as its settings, stays there.
    """
    ids, ordered = (
        np.flatnonzero((history.counts > 1) & (history.backs == 0)),
        history.ordered_steps,
    )
    ids = ids[(ordered[history.starts[ids]] == 0) & (ordered[history.ends[ids] - 1] == 0)]
    found, epoch = {}, epoch_id(history.points)
    jobs = sorted([*history.points.file_starts, *restarts])
    fresh = [place for place, step in restarts.items() if step is None or step <= 0]
    for id in ids.tolist():
        course = history.course(id)
        numbers = np.arange(len(course.places))
        if id != epoch and not course.crosses(jobs, numbers[:-1]).all():
            found[id] = numbers - _latest_start(course.places, fresh)
    return found


def _latest_start(places: np.ndarray, fresh: list[int]) -> np.ndarray:
    """For each of a series' points, the index of its first since training last started afresh."""
    at, anew = np.searchsorted(places, fresh), np.zeros(len(places) + 1, np.int64)
    anew[at] = at
    return np.maximum.accumulate(anew[:-1])


def _is_index(
    course: SeriesSteps, overs: np.ndarray, opens: np.ndarray, leader: SeriesSteps | None
) -> bool:
    """Whether starting over, after each point of `overs`, tells an index from a training step.

    An evaluation that is run again starts over too, and its steps are true.
    """
    _, places, steps = course
    first, second = course.opening()
    overs = overs[overs + 2 < len(steps)]
    then = steps[overs + 2]
    overs = overs[(steps[overs + 1] == first) & (then >= first) & (then <= steps[overs])]
    inside = np.count_nonzero(~opens[overs])
    if inside > 1:
        return True
    comes_in_bursts = (
        leader is None
        or leader.id == course.id
        or not np.diff(np.searchsorted(leader.places, places[:2])).any()
    )
    return len(overs) > 0 and first <= 1 and comes_in_bursts and (inside or second - first) == 1
