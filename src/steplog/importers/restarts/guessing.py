"""Guesses where training started again.

Many series go back though nothing restarts: a batch's index does in each epoch, a validation job
counts its batches from 0, and an evaluation job logs old steps. So one series, the *leader*, is
chosen to stand for training, and where it goes back the other series must agree. A *pass* is the
leader's points from one going back to the next.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from steplog.importers.restarts.history import History, SeriesSteps, epoch_id
from steplog.importers.restarts.witnesses import Setback, Witnesses

MAX_RESTARTS = 1000
_CANDIDATES = 8  # Kinds of series that are tried as the leader. Each costs a look at all points.


@dataclass
class Guess:
    """What one series says, taken as the leader."""

    leader: SeriesSteps | None = None
    #: By the place of its first point, the first step that each replaces, or None for all.
    restarts: dict[int, int | None] = field(default_factory=dict)
    cycles: bool = False  # It starts over while training goes on.
    strays: bool = False  # It has other points that are out of order.
    notes: list[str] = field(default_factory=list)


def guess_restarts(history: History) -> Guess:
    """The leader is the series with the most points among those that look most like training."""
    best, least, most_points = Guess(), (True,) * 4, 0
    for course in islice(_candidates(history), _CANDIDATES):
        guess, is_aside = _judge(history, course), Witnesses(history, course).see_it_aside()
        if not guess.cycles and not is_aside:
            most_points = most_points or len(course.steps)
        is_sparse = 2 * len(course.steps) < most_points
        doubts = (False, guess.cycles, is_aside, guess.strays or is_sparse)
        if doubts < least:
            best, least = guess, doubts
        if not any(doubts) or is_sparse:
            break
    return best


def _candidates(history: History) -> Iterator[SeriesSteps]:
    """The series that have several steps, longest first. Of those logged alike, only one."""
    seen, epoch = set(), epoch_id(history.points)  # Lightning adds it to the rows of every job.
    for id in np.argsort(-history.counts, kind="stable")[: np.sum(history.counts > 1)].tolist():
        course = history.course(id)
        kind = len(course.steps), history.backs[id], course.steps[0], course.steps[-1]
        if id != epoch and kind not in seen and (course.steps != course.steps[0]).any():
            seen.add(kind)
            yield course


def _judge(history: History, leader: SeriesSteps) -> Guess:
    guess, (_, places, steps) = Guess(leader), leader
    passes = _passes(history, leader, guess)
    if len(passes) > MAX_RESTARTS:
        guess.notes.append(f"The steps go back over {MAX_RESTARTS:,} times: these are no restarts.")
        guess.cycles = True
        return guess
    witnesses, (first, second) = Witnesses(history, leader), leader.opening()
    is_text = bool(history.points.lines)  # Jobs append to a text file, and not to an event file.
    job, ends = 0, dict[int, int]()
    within_files: dict[int, int | None] = {}
    for since, i, last, is_inside in passes:
        step, start = int(steps[i + 1]), witnesses.start_of_job(i, is_inside)
        beyond = i + 1 + int(np.searchsorted(steps[i + 1 : last + 1], steps[i], side="right"))
        stop = int(places[beyond]) if beyond < len(places) else len(history.steps)
        setback, starts_over = Setback(int(places[since]), start, stop), step < second
        if starts_over and (
            witnesses.one_goes_on(setback) or witnesses.miss_training(job, setback)
        ):
            guess.cycles = True
        elif is_inside and last == i + 1 and witnesses.one_is_silent(setback, share=0.5):
            guess.strays = True  # A row of another kind, such as a validation's.
        else:
            (within_files if is_inside else guess.restarts)[start] = None if step <= first else step
            job = start if starts_over else job
            if starts_over and is_inside and not is_text:
                guess.cycles |= witnesses.one_is_silent(setback, share=0)
                ends |= {i: steps[i], last: steps[last]}
    # Passes of one job that are equally long are its epochs.
    guess.cycles |= list(ends.values()).count(max(ends.values(), default=0)) > 1
    if not guess.cycles:
        guess.restarts |= within_files
    return guess


def _passes(
    history: History, leader: SeriesSteps, guess: Guess
) -> list[tuple[int, int, int, bool]]:
    """The passes that may be a new job's. What speaks against the others is added to `guess`.

    For each: the indices of the first and the last point of the pass before, of its own last
    point, and whether it begins inside a file.
    """
    steps = leader.steps
    opens, together = history.file_openings(leader)
    # A file that repeats the last step and gets no further holds an evaluation of the result.
    goes_on = np.append(~opens[1:] & (steps[2:] > steps[1:-1]), False)
    repeats = opens & (steps[1:] == steps[:-1]) & goes_on
    backs = np.flatnonzero((steps[1:] < steps[:-1]) | repeats)
    if not len(backs):
        return []
    sinces, lasts = np.append(0, backs[:-1] + 1), np.append(backs[1:], len(steps) - 1)
    if together[backs].any():
        guess.notes.append("Event files that were written at the same time are merged.")
    is_open = ~together[backs] & ~leader.crosses(sorted(history.points.declared), backs)
    inside = is_open & ~opens[backs]
    is_redone = _is_redone(steps, sinces, backs, lasts)
    starts_over = is_redone & (steps[backs + 1] < leader.opening()[1])
    if np.count_nonzero(inside & ~starts_over) > max(1, len(steps) // 4):
        guess.notes.append("The steps are in no rising order, so no restart is inferred.")
        is_redone[:] = False
    guess.strays = bool((inside & ~is_redone).any())
    # A file with one step, before all others, holds the evaluation of a model that was loaded.
    is_open &= (steps[lasts] > steps[backs + 1]) | (steps[lasts] >= steps[0])
    chosen = np.flatnonzero(is_open & (is_redone | ~inside))[: MAX_RESTARTS + 1]
    return list(zip(*(a[chosen].tolist() for a in (sinces, backs, lasts, inside)), strict=True))


def _is_redone(
    steps: np.ndarray, sinces: np.ndarray, backs: np.ndarray, lasts: np.ndarray
) -> np.ndarray:
    """Whether each pass does again what was done, unlike rows that are only out of order."""
    after = np.minimum(backs + 2, lasts)
    stays = steps[after] <= steps[backs]  # One late row is followed by a step that is new.
    if not (repeats := steps[backs + 1] == steps[0]).all():  # Epochs need no sorting.
        order = np.argsort(steps, kind="stable")
        repeats = order[np.searchsorted(steps[order], steps[backs + 1])] <= backs
    is_redone: np.ndarray = stays & repeats
    # Steps that are irregular, as an episode's, do not repeat. They mingle with the old ones.
    for k in np.flatnonzero(stays & ~repeats & (lasts - backs > 2))[: MAX_RESTARTS + 1].tolist():
        old = steps[sinces[k] : backs[k] + 1]
        gaps = np.searchsorted(old, steps[backs[k] + 1 : lasts[k] + 1])
        is_redone[k] = np.count_nonzero(np.diff(gaps[gaps < len(old)])) >= 2
    return is_redone
