"""A run's health, which stands beside its status and is about the trainer's newest steps.

What a run has recovered from is only listed among its events. Rows are read only for a run that has
an event, so a healthy one costs a listing for each attempt.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from steplog.store.format import roles
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import PROVISIONAL, WRITE, Event
from steplog.store.read.attempt import Attempt

Health = Literal["stalled", "nonfinite"]


def events(attempts: Sequence[Attempt]) -> list[Event]:
    """All of them, as the caller's own copies. One is abandoned if its step is hidden."""
    return [
        msgspec.structs.replace(e, stacks=dict(e.stacks), abandoned=horizon.hides(e.step, False))
        for attempt, horizon in _horizons(attempts)
        for e in attempt.events()
    ]


def health(attempts: Sequence[Attempt]) -> Health | None:
    manifests = [attempt.manifest for attempt in attempts]
    owners, speaker = set(map(id, roles.owners(manifests))), roles.speaker(manifests)
    views = [(a, horizon) for a, horizon in _horizons(attempts) if id(a.manifest) in owners]
    views = [(a, horizon) for a, horizon in views if not horizon.hides_all_from(None)]
    found = {attempt: list(attempt.events()) for attempt, _ in views}
    for attempt, its in found.items():
        if attempt.manifest is speaker and speaker.status != "finished":
            stalls = [event.step for event in its if event.kind == "stall"]
            if stalls and not _has_passed(attempt, stalls[-1]):
                return "stalled"
    # Abandoned events too: a name is reported once, and may diverge again after a rollback.
    names = {e.name: None for its in found.values() for e in its if e.kind == "nonfinite"}
    if names:
        for attempt in found:
            attempt.list_parts()
    return "nonfinite" if any(name and _ends_nonfinite(views, name) for name in names) else None


def _horizons(attempts: Sequence[Attempt]) -> list[tuple[Attempt, Horizon]]:
    views, horizon = [], Horizon()
    for attempt in reversed(attempts):
        views.append((attempt, horizon))
        horizon = horizon.behind(attempt.manifest)
    return views[::-1]


def _has_passed(attempt: Attempt, step: int) -> bool:
    """Whether all ranks have finished a later step.

    Ranks that run ahead give provisional rows, and a write may name any step. But the `system/`
    series are written at a finished step, also inside a long window.
    """
    if (last := attempt.last_step()) is None or last <= step:
        return False
    attempt.list_parts()
    for part in reversed(attempt.parts):
        for name, _, _ in part.names():
            if points := part.points(name, step + 1, None):
                doubtful = PROVISIONAL if name.startswith("system/") else PROVISIONAL | WRITE
                later = points.take((points.steps > step) & (points.flags & doubtful == 0))
                if any(missing is None for missing in later.missing):
                    return True
    return False


def _ends_nonfinite(views: list[tuple[Attempt, Horizon]], name: str) -> bool:
    for attempt, horizon in reversed(views):
        for part in reversed(attempt.parts):
            points = part.points(name, None, None)
            if points and len((points := points.within(horizon)).steps):
                last = np.flatnonzero(points.steps == points.steps.max())[-1]
                return points.others[last] is None and not math.isfinite(points.numbers[last])
    return False
