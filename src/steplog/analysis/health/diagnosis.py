"""All that went wrong in a run, in the order in which to tell it.

What is wrong now comes first, from its beginning on, since the first fault explains the later
ones. What the run has recovered from follows.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice

import numpy as np

from steplog.analysis.failure import failure
from steplog.analysis.findings.course import LASTING
from steplog.analysis.findings.stored import divergence, findings, glimpse
from steplog.analysis.health import nans
from steplog.analysis.health.verdicts import lasting_stall, needs_series, trainers, was_judged
from steplog.store.format.schema import Event, Status
from steplog.store.read.snapshot import Snapshot

_RISES = "spike", "diverged"
_USUAL_POINTS = 32  # Before a rise, which tell what coming back would be.


@dataclass(frozen=True)
class Trouble:
    """An event, or a bad end. The fields are those of a finding in `check --json`."""

    kind: str
    step: int | None
    name: str | None
    ranks: tuple[int, ...]
    layer: str | None
    message: str
    recovered: bool


def troubles(run: Snapshot, status: Status) -> list[Trouble]:
    """The most telling first. `status` is that of `status_of`."""
    return sorted([*troubles_in_steps(run), *_ending(run, status)], key=lambda one: one.recovered)


def troubles_in_steps(run: Snapshot, *, quick: bool = False) -> list[Trouble]:
    """As `troubles`, without how it ended. If `quick`, no series is searched for past spikes."""
    lasting, past = run.read(lambda _: _events(run, quick))
    return [_trouble(e, False) for e in lasting] + [_trouble(e, True) for e in past]


def _trouble(e: Event, recovered: bool) -> Trouble:
    return Trouble(e.kind, e.step, e.name, tuple(e.ranks), e.layer, e.message, recovered)


def _ending(run: Snapshot, status: Status) -> list[Trouble]:
    """A run may have an error while it still runs, or is lost: that of a rank other than 0."""
    if failed := failure(run):
        message = f"Error {failed.brief}"
        return [Trouble("failure", failed.step, None, failed.ranks, None, message, False)]
    when = "before its first step" if run.step is None else f"after step {run.step:,}"
    kind, message = {
        "failed": ("failure", f"It failed {when}, and stored no error."),
        "interrupted": ("interrupted", f"It was interrupted {when}, as by Ctrl-C or SIGTERM."),
        "lost": ("lost", f"It fell silent {when}, as when it is killed or its machine goes down."),
    }.get(status, ("", ""))
    return [Trouble(kind, run.step, None, (), None, message, False)] if kind else []


def _events(run: Snapshot, quick: bool) -> tuple[list[Event], list[Event]]:
    """Those that last and those that are past, each by step."""
    events = [event for event in run.events() if not event.abandoned]
    lasting = list(filter(None, [lasting_stall(run)]))
    if needs_series(run):
        lasting += filter(None, [glimpse(run) if quick else divergence(run)])
        if not (quick or was_judged(run)):
            events = [event for event in events if event.kind not in _RISES] + findings(run)
    # A divergence stands also for the spike with which it began.
    onsets = [event.step for event in (*events, *lasting) if event.kind == "diverged"]
    events = [
        event
        for event in events
        if event.kind != "spike" or not any(0 <= step - event.step <= LASTING for step in onsets)
    ]
    found, unending = _nonfinite(run, [event for event in events if event.kind == "nonfinite"])
    events += found
    if unending:
        onset = min(event.step for event in unending)
        unending += [e for e in events if e.kind in _RISES and _leads_to(run, e, onset)]
    lasting += unending
    # At one step, what names a layer says the most. Otherwise they stay in the order logged.
    events += [event for event in lasting if event not in events]
    events.sort(key=lambda event: (event.step, event.layer is None))
    first = min((event.step for event in lasting), default=None)
    is_lasting = [e in lasting or (e.kind == "nonfinite" and e.step == first) for e in events]
    pairs = list(zip(events, is_lasting, strict=True))
    return [e for e, lasts in pairs if lasts], [e for e, lasts in pairs if not lasts]


def _nonfinite(run: Snapshot, stored: list[Event]) -> tuple[list[Event], list[Event]]:
    """The events that only the series tell, and all that last.

    A stored event is a name's first NaN, which need not be the one that lasts.
    """
    judged = was_judged(run)
    untold = [] if judged else nans.untold_nonfinite(run, trainers(run))
    now = {newest.name: None for newest in (*nans.still_nonfinite(run, trainers(run)), *untold)}
    read = dict.fromkeys(
        [*islice(now, nans.MOST_SERIES), *([] if judged else nans.telling_series(run))]
    )
    lasting = [event for event in stored if event.name in now and event.name not in read]
    lasting += nans.beyond_series(run, trainers(run))
    found = []
    for name in read:
        own = [event for event in stored if event.name == name]
        for spell in nans.spells(run, name, skips=name in now):
            told = [event for event in own if spell.after < event.step <= spell.event.step]
            lasts = spell.lasts and name in now
            if lasts or not own:
                found += [] if told else [spell.event]
                lasting += (told or [spell.event]) if lasts else []
    # Only the beginning has a layer that went wrong first.
    if (first := min(lasting or found, key=lambda e: e.step, default=None)) and first in found:
        found[found.index(first)] = placed = nans.with_layer(run, first)
        lasting = [placed if event is first else event for event in lasting]
    return found, lasting


def _leads_to(run: Snapshot, rise: Event, onset: int) -> bool:
    """Whether its series stayed up until the step at which a lasting NaN began."""
    if rise.name is None or not onset >= rise.step:
        return False
    points = run.points(rise.name, None, onset)
    at = int(points.steps.searchsorted(rise.step))
    usual = points.numbers[max(at - _USUAL_POINTS, 0) : at]
    usual = usual[np.isfinite(usual)]
    return bool(len(usual)) and not (points.numbers[at + 1 :] <= usual.max()).any()
