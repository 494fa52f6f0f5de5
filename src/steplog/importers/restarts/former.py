"""Finds where training started again, to make an attempt of each stretch.

A restart is declared by the source, or inferred where the *leader*, the series with the most
points, goes back. No other series is evidence: tools write some at step 0 on every start, some
count epochs, and an evaluation job logs old steps without abandoning anything.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from steplog.importers.points import SourcePoints
from steplog.importers.source import SourceError, shown

MAX_RESTARTS = 1000


def find_restarts(points: SourcePoints) -> dict[int, int]:
    """By the place of its first point, in order: the first step that each restart replaces."""
    found = _inferred(points) | points.declared
    found = {place: found[place] for place in sorted(found) if 0 < place < len(points)}
    if len(found) > MAX_RESTARTS:
        raise SourceError.at(
            points.source,
            None,
            f"it restarts {len(found):,} times, and the limit is {MAX_RESTARTS:,}. "
            "Give each run a file or folder of its own.",
        )
    if found:
        steps = ", ".join(map(str, list(found.values())[:5])) + ", ..." * (len(found) > 5)
        points.notes.append(
            f"Training starts again at step {steps}. Each restart is a new attempt, which hides "
            "what was logged before from that step on; series(name, attempt=...) still reads it."
        )
    return found


def note_repeats(points: SourcePoints, stretches: list[tuple[int, int]]) -> None:
    """Say so if a point is shadowed by a different one of its own attempt."""
    count, example = 0, ""
    for first, stop in stretches:
        part = points.all()[first:stop]
        order = np.argsort(part["id"].astype(np.min_scalar_type(len(points.ids))), kind="stable")
        ids, steps = part["id"][order], part["step"][order]
        same = ids[1:] == ids[:-1]
        if (same & (steps[1:] < steps[:-1])).any():
            order = order[np.lexsort((steps, ids))]
            steps = part["step"][order]
        repeats = np.flatnonzero(same & (steps[1:] == steps[:-1]))
        repeats = repeats[part["value"][order[repeats]] != part["value"][order[repeats + 1]]]
        if len(repeats) and not count:
            example = f"{shown(list(points.ids)[ids[repeats[0]]])} at step {steps[repeats[0]]}"
        count += len(repeats)
    if count:
        points.notes.append(
            f"A series has several values at one step ({example}; {count:,} in all). "
            "All are stored, and the last one shows."
        )


def _inferred(points: SourcePoints) -> dict[int, int]:
    data = points.all()
    counts = np.bincount(data["id"])
    epoch = next((i for name, i in points.ids.items() if name.casefold() == "epoch"), len(counts))
    if epoch < len(counts):
        counts[epoch] = 1  # Lightning adds it to the rows of every job.
    places = np.flatnonzero(data["id"] == counts.argmax())
    steps, times = data["step"][places], data["time"][places]
    files = np.searchsorted(points.file_starts, places, side="right")
    new_file = files[1:] != files[:-1]
    back = (steps[1:] < steps[:-1]) | (new_file & (steps[1:] == steps[:-1]))
    if steps.min() == steps.max():
        return {}
    if (together := back & new_file & (times[1:] < times[:-1])).any():
        points.notes.append("Event files that were written at the same time are merged.")
        back &= ~together
    if np.count_nonzero(back & ~new_file) > max(1, len(steps) // 4) or (back & ~new_file).all():
        points.notes.append("The steps are in no rising order, so no restart is inferred.")
        return {}

    found: dict[int, int] = {}
    declared = sorted(points.declared)
    for i in np.flatnonzero(back).tolist():
        before, place, step = int(places[i]), int(places[i + 1]), int(steps[i + 1])
        if bisect_right(declared, before) != bisect_right(declared, place):
            continue
        if new_file[i]:
            place = points.file_starts[files[i + 1] - 1]
        while not new_file[i] and place - 1 > before and data["step"][place - 1] < steps[i]:
            place -= 1
        if points.lines and not found and _epoch_rises(data, epoch, place):
            raise SourceError.at(
                points.source,
                points.lines[place],
                f"the step goes back to {step} as the epoch rises, so it counts within an epoch. "
                "Add a global_step that counts through, or name one with --step.",
            )
        found[place] = step
    return found


def _epoch_rises(data: np.ndarray, epoch: int, place: int) -> bool:
    places = np.flatnonzero(data["id"] == epoch)
    i = int(np.searchsorted(places, place))
    return 0 < i < len(places) and bool(data["value"][places[i]] > data["value"][places[i - 1]])
