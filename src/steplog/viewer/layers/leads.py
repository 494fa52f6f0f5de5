"""A run's findings as the page lists them, each with the series and steps that a click shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from steplog.analysis.findings.layers import speaks_of
from steplog.analysis.health.diagnosis import Trouble, troubles_in_steps
from steplog.analysis.unusual import Anomaly
from steplog.store.read.snapshot import Snapshot
from steplog.values.layers import STATS, layer_series

_MOST = 20
_SEARCHED_STEPS = 20_000  # In a longer run, a spike that no event tells is left to the unusual.
_AROUND = 25  # Points on either side of a finding that the zoom holds, or fewer in a short run.
_RAISED = 1.5  # Times the highest of the points before.

Json = dict[str, Any]


def leads(run: Snapshot) -> list[Json]:
    """The most telling first. A NaN that names no layer is left to the unusual series."""
    found: dict[object, Trouble] = {}
    for one in troubles_in_steps(run, quick=(run.step or 0) > _SEARCHED_STEPS):
        if one.kind in ("spike", "diverged") or (one.kind == "nonfinite" and one.layer):
            found.setdefault((one.kind, one.step), one)
    return [asdict(one) | _sight(run, one) for one in list(found.values())[:_MOST]]


def led_by(found: Sequence[Json], anomalies: list[Anomaly]) -> list[Anomaly]:
    """Where a lead names a layer, that layer's series go first in their episode.

    Many layers go wrong in one step, and the one that stands out most is seldom the first.
    """
    ranked = list(anomalies)
    for lead in found:
        if (source := layer_series(lead["series"])) is None:
            continue
        own = [
            one
            for one in ranked
            if lead["step"] <= one.step <= lead["zoom"][1]
            and (of := layer_series(one.name))
            and (of.prefix, of.layer) == (source.prefix, source.layer)
        ]
        if not own:
            continue
        own.sort(key=lambda one: one.name != lead["series"])
        head, *rest = own
        at = next(i for i, one in enumerate(ranked) if one.name == (head.follows or head.name))
        leader = ranked[at]
        head = replace(head, follows=None, score=leader.score, tied=leader.tied)
        episode = {leader.name, *(one.name for one in own)}
        later = [*rest, *(one for one in ranked[at:] if one not in own)]
        ranked = [*(one for one in ranked[:at] if one not in own), head] + [
            replace(one, follows=head.name, tied=0) if {one.name, one.follows} & episode else one
            for one in later
        ]
    return ranked


def beside_leads(anomalies: list[Json], found: Sequence[Json]) -> list[Json]:
    """Marks those that a lead stands for."""
    return [one | {"told": True} if _is_told(one, found) else one for one in anomalies]


def _is_told(anomaly: Json, found: Sequence[Json]) -> bool:
    """Whether a lead says it already: it is of that series, or names the layer where all began."""
    return any(
        lead["zoom"][0] <= anomaly["step"] <= lead["zoom"][1]
        if anomaly["name"] in (lead["name"], lead["series"])
        else lead["layer"] and lead["step"] <= anomaly["step"] <= lead["zoom"][1]
        for lead in found
    )


def _sight(run: Snapshot, trouble: Trouble) -> Json:
    step, name = trouble.step or 0, trouble.name or ""
    series = _layers_series(run, trouble, step) if trouble.layer else None
    series = name if series is None or layer_series(name) else series
    steps = run.points(series).steps
    at, around = int(steps.searchsorted(step)), min(_AROUND, len(steps) // 8 + 2)
    near = [step - 1, step + 1, *steps[max(at - around, 0) : at + around + 1].tolist()]
    return {"series": series, "zoom": [min(near), max(near)]}


def _layers_series(run: Snapshot, trouble: Trouble, step: int) -> str | None:
    """The one that the message speaks of, else the first to be wrong at that step."""
    layer = trouble.layer
    parts = {name: of for name in run.names() if (of := layer_series(name)) and of.layer == layer}
    names = sorted(parts, key=lambda name: STATS.index(parts[name].stat))
    if spoken := [name for name in names if speaks_of(trouble.message, parts[name])]:
        return spoken[0]
    for name in names:
        points = run.points(name)
        at = int(points.steps.searchsorted(step))
        before, then = points.high[max(at - _AROUND, 0) : at], points.high[at : at + 1]
        if not (then <= _RAISED * before[np.isfinite(before)].max(initial=0)).all():
            return name
    return next(iter(names), None)
