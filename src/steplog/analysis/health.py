"""A run's health, which stands beside its status and is about the trainer's newest steps.

What a run has recovered from is only listed among its events. Rows are read only for a run that has
an event, so a healthy one costs a listing for each attempt.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import numpy as np

from steplog.store.format import roles
from steplog.store.format.schema import PROVISIONAL, WRITE
from steplog.store.read.snapshot import Snapshot, View

Health = Literal["stalled", "nonfinite"]


class Verdict(NamedTuple):
    health: Health
    reason: str


def verdict(run: Snapshot) -> Verdict | None:
    """None for a healthy run."""
    return run.read(_verdict)


def _verdict(run: Snapshot) -> Verdict | None:
    attempts = [attempt for attempt in run.attempts if not attempt.manifest.attached]
    events = {attempt: list(attempt.events()) for attempt in attempts}
    if not any(events.values()):
        return None
    owners = set(map(run.attempt_of, roles.owners(run.manifests)))
    found = {a: events[a] for a, h in run.horizons() if a in owners and not h.hides_all_from(None)}
    stalls = [event.step for event in found.get(run.speaker, ()) if event.kind == "stall"]
    if stalls and run.status != "finished" and not _has_passed(run, stalls[-1]):
        return Verdict("stalled", f"No step after {stalls[-1]:,} has ended on all ranks.")
    # Of any attempt: a name that was reported once may diverge again after a rollback, and older
    # releases put the event into the attempt that a rollback opened.
    names = {e.name: None for its in events.values() for e in its if e.kind == "nonfinite"}
    for name in filter(None, names):
        newest = _newest([view for view in run.views() if view[0] in found], name)
        if newest and not math.isfinite(newest[1]):
            return Verdict(
                "nonfinite", f"{name!r} is {newest[1]} at its newest step, {newest[0]:,}."
            )
    return None


def _has_passed(run: Snapshot, step: int) -> bool:
    """Whether all ranks have finished a later step.

    Ranks that run ahead give provisional rows, and a write may name any step. But the `system/`
    series are written at a finished step, also inside a long window.
    """
    if (last := run.speaker.last_step()) is None or last <= step:
        return False
    run.views()  # which lists the parts
    for part in reversed(run.speaker.parts):
        for name, _, _ in part.names():
            if points := part.points(name, step + 1, None):
                doubtful = PROVISIONAL if name.startswith("system/") else PROVISIONAL | WRITE
                later = points.take((points.steps > step) & (points.flags & doubtful == 0))
                if any(missing is None for missing in later.missing):
                    return True
    return False


def _newest(views: list[View], name: str) -> tuple[int, float] | None:
    """The step and value of the last point, if that is a number."""
    for attempt, horizon in reversed(views):
        for part in reversed(attempt.parts):
            points = part.points(name, None, None)
            if points and len((points := points.within(horizon)).steps):
                last = np.flatnonzero(points.steps == points.steps.max())[-1]
                step, number = int(points.steps[last]), float(points.numbers[last])
                return (step, number) if points.others[last] is None else None
    return None
