"""Gives each point its attempt.

An attempt hides all earlier points from its first step on, whatever their series. Only a declared
restart may do that. What a guessed one would hide without cause is put in the last attempt.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from steplog.importers.points import AttemptPlan, SourcePoints
from steplog.importers.restarts.counting import count_by_epoch, count_passes, count_stepless
from steplog.importers.restarts.guessing import MAX_RESTARTS, guess_restarts
from steplog.importers.restarts.history import History
from steplog.importers.source import SourceError, listed

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


def split(points: SourcePoints, quiet: bool = False) -> AttemptPlan:
    """Changes nothing but `points.notes`, and not even those if `quiet`."""
    declared = {at: step for at, step in points.declared.items() if 0 < at < len(points)}
    if len(declared) > MAX_RESTARTS:
        problem = f"it restarts {len(declared):,} times, and the limit is {MAX_RESTARTS:,}."
        cure = "Give each run a file or folder of its own."
        raise SourceError.at(points.source, None, f"{problem} {cure}")
    if not len(points):
        return AttemptPlan(np.zeros(0, np.int16), [None])
    as_read, notes = np.ascontiguousarray(points.all()["step"]), []
    if quiet and not declared and not points.file_starts[1:] and _is_plain(points, as_read):
        return AttemptPlan(np.zeros(len(points), np.int16), [None])

    history = History(points, as_read)
    if (steps := count_by_epoch(history)) is not None:
        history = History(points, steps)
        notes.append("The step starts again in each epoch, so it is counted through the epochs.")
    guess = guess_restarts(history)
    restarts = dict(sorted((guess.restarts | declared).items()))
    notes += guess.notes
    if counted := count_passes(history, guess.leader, restarts):
        history.renumber(counted)
        notes.append(
            f"The step of {_listed(points, list(counted))} starts over while training does not, "
            "as a batch's index does. It is counted through, so that every point shows."
        )
    purgeable = history.steps  # A declared restart goes by these, and not by a count of points.
    if numbered := count_stepless(history, restarts):
        history.renumber(numbered)
        names = _listed(points, list(numbered))
        notes.append(f"Values logged without a step, or all at 0, are numbered from 0 ({names}).")

    edges = [0, *restarts, len(points)]
    owners = np.repeat(np.arange(len(edges) - 1, dtype=np.int16), np.diff(edges))
    spared = np.zeros(0, np.intp)
    if guess.restarts or (numbered and restarts):
        spared = _spared(history, restarts, declared, purgeable)
    owners[spared] = len(restarts)
    if not quiet:
        notes += _note_restarts(history, restarts, spared) + _note_repeats(history, owners)
        points.notes += notes
    steps = None if history.steps is as_read else history.steps
    return AttemptPlan(owners, [None, *restarts.values()], steps)


def _is_plain(points: SourcePoints, steps: np.ndarray) -> bool:
    """The usual case: the steps only rise, and no series is at step 0 twice."""
    if steps[0] == steps[-1] or (steps[1:] < steps[:-1]).any():
        return False
    at_zero = points.all()["id"][np.searchsorted(steps, 0) : np.searchsorted(steps, 0, "right")]
    return bool(np.bincount(at_zero).max(initial=0) <= 1)


def _spared(
    history: History,
    restarts: dict[int, int | None],
    declared: dict[int, int],
    purgeable: np.ndarray,
) -> np.ndarray:
    """The places of the points that later attempts would hide, and that should show.

    A guessed restart abandons a point only if its series is then logged at that step or an earlier
    one. The attempts are gone through from the last to the first.
    """
    edges, size = [0, *restarts, len(history.steps)], len(history.counts)
    # The first step that each attempt replaces. A step of `_HIGHEST` is taken to be none.
    replaces = np.array([_HIGHEST, *(_LOWEST if s is None else s for s in restarts.values())])
    seconds = history.ordered_steps[np.minimum(history.starts + 1, history.ends - 1)]
    # For each series: its next attempt, its lowest step there, and the step that it is cut at.
    nexts, lowest, cuts = np.zeros(size, int), np.full(size, _HIGHEST), np.full(size, _HIGHEST)
    highest, purged, spared = np.empty(size, np.int64), _HIGHEST, []
    for attempt, (first, stop) in reversed(list(enumerate(pairwise(edges)))):
        ids, steps = history.ids[first:stop], history.steps[first:stop]
        here = ids[history.previous[first:stop] < first]
        if attempt < len(restarts):
            highest[here] = _LOWEST
            np.maximum.at(highest, ids, steps)
            back = here[(nexts[here] > 0) & (lowest[here] <= highest[here])]
            reach = np.minimum.accumulate(replaces[attempt + 1 :])
            since = reach[nexts[back] - attempt - 1]
            is_anew = (since == _LOWEST) & (lowest[back] <= seconds[back])
            cut = np.where(is_anew, _LOWEST, np.maximum(since, lowest[back]))
            cuts[back] = np.minimum(cuts[back], cut)
            is_kept = purgeable[first:stop] < purged
            should_show = (steps >= reach[-1]) & is_kept & (steps < cuts[ids])
            spared.append(first + np.flatnonzero(should_show))
        nexts[here], lowest[here] = attempt, _HIGHEST
        if attempt:
            np.minimum.at(lowest, ids, steps)
        purged = min(purged, declared.get(first, _HIGHEST))
    return np.concatenate(spared)


def _note_restarts(
    history: History, restarts: dict[int, int | None], spared: np.ndarray
) -> list[str]:
    if not restarts:
        return []
    where = [
        "the beginning" if s is None else f"step {s}" for s in dict.fromkeys(restarts.values())
    ]
    times = "once" if len(restarts) == 1 else f"{len(restarts):,} times"
    notes = [
        f"Training starts again {times}, at {', '.join(where[:5])}{', ...' * (len(where) > 5)}. "
        "Each restart is a new attempt, which hides the steps that were abandoned; "
        "series(name, attempt=...) still reads them."
    ]
    if len(spared):
        names = _listed(history.points, np.unique(history.ids[spared]).tolist())
        notes.append(f"Earlier points of {names} were not gone back over, so they still show.")
    return notes


def _note_repeats(history: History, owners: np.ndarray) -> list[str]:
    """Say so if a point is shadowed by a different one of its own attempt."""
    order, steps = history.order, history.ordered_steps
    ids, attempts = history.ids[order], owners[order]
    is_same = (ids[1:] == ids[:-1]) & (attempts[1:] == attempts[:-1])
    if (is_same & (steps[1:] < steps[:-1])).any() or (attempts[1:] < attempts[:-1]).any():
        by_step = np.lexsort((steps, attempts, ids))
        order, steps, attempts = order[by_step], steps[by_step], attempts[by_step]
        is_same = (ids[1:] == ids[:-1]) & (attempts[1:] == attempts[:-1])
    repeats, values = np.flatnonzero(is_same & (steps[1:] == steps[:-1])), history.points.all()
    repeats = repeats[values["value"][order[repeats]] != values["value"][order[repeats + 1]]]
    if not len(repeats):
        return []
    example = f"{_listed(history.points, [ids[repeats[0]]])} at step {steps[repeats[0]]}"
    return [
        f"A series has several values at one step ({example}; {len(repeats):,} in all). "
        "All are stored, and the last one shows."
    ]


def _listed(points: SourcePoints, ids: list[int]) -> str:
    names = list(points.ids)
    return listed([names[id] for id in ids], most=3)
