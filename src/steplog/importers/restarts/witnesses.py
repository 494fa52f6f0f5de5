"""What the other series say of a place where the leader goes back."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from steplog.importers.restarts.history import History, SeriesSteps


class Setback(NamedTuple):
    """The places around one going back."""

    since: int  # Where the pass before it began.
    start: int  # Where a new job would have begun.
    stop: int  # Where the leader has made up for what it lost, or goes back again.


class Witnesses:
    def __init__(self, history: History, leader: SeriesSteps) -> None:
        self._history, self._leader = history, leader

    def see_it_aside(self) -> bool:
        """Whether it counts something beside training, such as validation batches: another series
        was past the leader's opening steps before it began, and goes on afterwards.
        """
        history, begins = self._history, self._leader.places[0]
        ahead = history.ids[:begins][history.steps[:begins] > self._leader.opening()[1]]
        return bool((history.order[history.ends[ahead] - 1] > begins).any())

    def start_of_job(self, i: int, is_inside_file: bool) -> int:
        """The place of a job's first point, if the leader's point `i` was the last job's last."""
        history, (_, places, steps) = self._history, self._leader
        if not is_inside_file:
            starts = history.points.file_starts
            return starts[int(np.searchsorted(starts, places[i + 1], side="right")) - 1]
        gap = np.arange(places[i], places[i + 1] + 1)
        theirs, previous = history.steps[gap], history.previous[gap]
        rows = history.rows(gap[0], gap[-1] + 1)
        were = np.where(previous < 0, steps[i + 1], history.steps[previous])
        goes_back = (theirs < were) | ((theirs == were) & (theirs == steps[i + 1]))
        is_new = (rows == rows[-1]) | (goes_back & (theirs < steps[i]))
        return int(gap[np.searchsorted(rows, rows[~is_new][-1], side="right")])

    def one_goes_on(self, setback: Setback) -> bool:
        """Whether a series of the pass before takes up at a step that it had not reached."""
        history, (since, start, stop) = self._history, setback
        previous = history.previous[start:stop]
        firsts = start + np.flatnonzero((previous >= since) & (previous < start))
        firsts = firsts[history.steps[firsts] > history.steps[history.previous[firsts]]]
        if not len(firsts):
            return False
        reached = np.full(len(history.counts), -(2**63))
        np.maximum.at(reached, history.ids[since:start], history.steps[since:start])
        return bool((history.steps[firsts] > reached[history.ids[firsts]]).any())

    def one_is_silent(self, setback: Setback, share: float) -> bool:
        """Of the series that had more than that `share` of the leader's points."""
        ids = self._history.ids
        counts = np.bincount(
            ids[setback.since : setback.start], minlength=len(self._history.counts)
        )
        least = share * counts[self._leader.id]
        counts[ids[setback.start : setback.stop]] = 0
        return bool((counts > least).any())

    def miss_training(self, job: int, setback: Setback) -> bool:
        """Whether the leader starts over alone, as in a validation job.

        By the time that it had as many points in the job which began at the place `job`, other
        series had been logged at steps of their own. Now there is none of them, and no new one.
        """
        history, (_, places, steps) = self._history, self._leader
        if (history.previous[setback.start : setback.stop] < 0).any():
            return False
        began, again, end = np.searchsorted(places, [job, setback.start, setback.stop])
        due = places[min(began + end - again, again)]
        then = np.arange(job, min(due, setback.start))
        latest = np.maximum(np.searchsorted(places, then, side="right") - 1, began)
        theirs, low, high = history.steps[then], steps[latest], steps[latest + 1]
        is_apart = (theirs > steps[began]) & ((theirs < low) | (theirs > np.maximum(low, high)))
        expected = np.unique(history.ids[then[is_apart]])
        return (
            bool(len(expected))
            and not np.isin(history.ids[setback.start : setback.stop], expected).any()
        )
