"""Which series are NaN or infinite now, and since when. Use these inside `Snapshot.read`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steplog._base.formatting import name_ranks
from steplog.analysis.findings.names import is_gradient, role_of
from steplog.analysis.findings.stored import first_nonfinite_layer
from steplog.store.format.schema import Event
from steplog.store.read.attempt import Attempt
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot, View
from steplog.values.layers import layer_series

MOST_SERIES = 32  # That are looked through for what no event tells.
# A loss scaler skips steps whose gradient is not finite: a few at a time, and more as it starts.
_SKIPS, _FIRST_SKIPS = 2, 31


class Newest(NamedTuple):
    name: str
    step: int
    value: float


class Spell(NamedTuple):
    """Points in a row that are not finite."""

    event: Event  # As the health checks would have put it.
    after: float  # The step of the point before.
    lasts: bool  # Up to the newest point.


def still_nonfinite(run: Snapshot, trainers: Sequence[Attempt]) -> Iterator[Newest]:
    """The series that an event names, and whose newest point is not finite."""
    # Of any attempt: a name that was reported once may diverge again after a rollback, and older
    # releases put the event into the attempt that a rollback opened.
    events = (e for a in run.attempts if not a.manifest.attached for e in a.events())
    told = {event.name: None for event in events if event.kind == "nonfinite" and event.name}
    return _ending_badly(run, trainers, list(told))


def beyond_series(run: Snapshot, trainers: Sequence[Attempt]) -> list[Event]:
    """The NaNs that are newer than their series: in an open window, or a step cut short."""
    if run.speaker not in trainers or not run.speaker.manifest.judged:
        return []
    events = [event for event in run.speaker.events() if event.kind == "nonfinite"]
    views = [view for view in run.views() if view[0] in trainers] if events else []
    newest = (_newest(views, event.name or "") for event in events)
    return [e for e, last in zip(events, newest, strict=True) if not last or last.step < e.step]


def untold_nonfinite(run: Snapshot, trainers: Sequence[Attempt]) -> Iterator[Newest]:
    """As `still_nonfinite`, for a run whose events cannot be counted on."""
    for newest in _ending_badly(run, trainers, telling_series(run)):
        if not is_gradient(newest.name) or any(s.lasts for s in spells(run, newest.name)):
            yield newest


def _ending_badly(run: Snapshot, trainers: Sequence[Attempt], names: list[str]) -> Iterator[Newest]:
    views = [view for view in run.views() if view[0] in trainers] if names else []
    found = (_newest(views, name) for name in names)
    return (newest for newest in found if newest and not math.isfinite(newest.value))


def telling_series(run: Snapshot) -> list[str]:
    """Losses and gradient norms first. A layer's NaN reaches them, unless a scaler skips it."""
    names = [n for n in run.names() if not n.startswith("system/") and not layer_series(n)]
    order = {"loss": 0, "gradient": 1, None: 2}
    return sorted(names, key=lambda name: order[role_of(name)])[:MOST_SERIES]


def spells(run: Snapshot, name: str, *, skips: bool = False) -> list[Spell]:
    """The first, and the one that lasts. What may be a scaler's doing counts only with `skips`."""
    points = run.points(name)
    bad = ~np.isfinite(points.numbers) & ~points.is_other()
    starts, stops = np.flatnonzero(np.diff(bad, prepend=False, append=False)).reshape(-1, 2).T
    if is_gradient(name) and not skips:
        long = stops - starts > np.where(starts, _SKIPS, _FIRST_SKIPS)
        starts, stops = starts[long], stops[long]
    lasting = starts[stops == len(bad)].tolist()
    return [
        Spell(_event(run, name, points, i), points.steps[i - 1] if i else -math.inf, i in lasting)
        for i in sorted({*starts[:1].tolist(), *lasting})
    ]


def _event(run: Snapshot, name: str, points: StoredPoints, at: int) -> Event:
    step, value, rank = int(points.steps[at]), float(points.numbers[at]), int(points.high_rank[at])
    ranks = (rank,) if rank >= 0 else ()
    where = f" on {name_ranks(ranks)}" if ranks and run.speaker.manifest.world_size > 1 else ""
    message = f'"{name}" became {"NaN" if math.isnan(value) else value} at step {step}{where}.'
    return Event(float(points.times[at]), step, "nonfinite", message, ranks, name)


def with_layer(run: Snapshot, event: Event) -> Event:
    """For one that was found in the series."""
    if (origin := first_nonfinite_layer(run, event.step)) is None:
        return event
    origin = origin._replace(in_loss=role_of(event.name or "") == "loss")
    message, ranks = f"{event.message} {origin.sentence}", event.ranks or origin.ranks
    return Event(event.time, event.step, event.kind, message, ranks, event.name, layer=origin.layer)


def _newest(views: list[View], name: str) -> Newest | None:
    """The last point, if that is a number."""
    for attempt, horizon in reversed(views):
        for part in reversed(attempt.parts):
            points = part.points(name, None, None)
            if points and len((points := points.within(horizon)).steps):
                last = np.flatnonzero(points.steps == points.steps.max())[-1]
                step, number = int(points.steps[last]), float(points.numbers[last])
                return Newest(name, step, number) if points.others[last] is None else None
    return None
