"""A run's health, which stands beside its status and is about the trainer's newest steps.

What a run has recovered from is only listed. A run that was checked while it trained has events
for all that went wrong, so a healthy one costs a listing for each attempt. The others, such as
imported and older ones, are judged from their series.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from steplog.analysis.findings.stored import glimpse
from steplog.analysis.health import nans
from steplog.store.format import roles
from steplog.store.format.processes import is_gone
from steplog.store.format.schema import PROVISIONAL, WRITE, Event, Status
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot

Health = Literal["stalled", "nonfinite", "diverged"]


class Verdict(NamedTuple):
    health: Health
    reason: str


def status_of(run: Snapshot) -> Status:
    """As `run.status`, but on its own host a run that was killed is lost at once."""
    if run.status != "running" or not is_gone(run.speaker.manifest):
        return run.status
    later = run.run.snapshot()  # It may have ended well since the snapshot.
    is_same = later.speaker.number == run.speaker.number and later.status == "running"
    return "lost" if is_same else run.status


def verdict(run: Snapshot) -> Verdict | None:
    """None for a healthy run."""
    return verdict_by_events(run) or verdict_by_series(run)


def verdict_by_events(run: Snapshot) -> Verdict | None:
    """The quick half. It reads rows only to see whether what an event tells is still so."""
    if stall := run.read(lasting_stall):
        return Verdict("stalled", f"No step after {stall.step:,} has ended on all ranks.")
    return run.read(_by_nans)


def _by_nans(run: Snapshot) -> Verdict | None:
    if found := _nonfinite(nans.still_nonfinite(run, trainers(run))):
        return found
    for event in nans.beyond_series(run, trainers(run)):
        reason = f"{event.name!r} was not finite at step {event.step:,}, and has no later point."
        return Verdict("nonfinite", reason)
    return None


def verdict_by_series(run: Snapshot) -> Verdict | None:
    return run.read(_by_series)


def _by_series(run: Snapshot) -> Verdict | None:
    if not was_judged(run) and (bad := _nonfinite(nans.untold_nonfinite(run, trainers(run)))):
        return bad
    if needs_series(run) and (found := glimpse(run)):
        return Verdict("diverged", f"{found.name!r} has not come back since step {found.step:,}.")
    return None


def _nonfinite(found: Iterable[nans.Newest]) -> Verdict | None:
    for name, step, value in found:
        return Verdict("nonfinite", f"{name!r} is {value} at its newest step, {step:,}.")
    return None


def trainers(run: Snapshot) -> list[Attempt]:
    """The attempts that made the curves which are visible."""
    owners = {run.attempt_of(m) for m in roles.owners(run.manifests) if not m.attached}
    return [a for a, horizon in run.horizons() if a in owners and not horizon.hides_all_from(None)]


def was_judged(run: Snapshot) -> bool:
    """Whether all its values were checked as they came, and no event has been lost."""
    for attempt in trainers(run):
        list(attempt.events())  # which notes damage
        manifest = attempt.manifest
        if not manifest.judged or manifest.dropped.get("events") or attempt.place.is_damaged:
            return False
    return True


def needs_series(run: Snapshot) -> bool:
    """Whether only its series tell if it is diverged. Use it inside `read`.

    An event does not say whether the run came back, and after a resume or a fork, the checks began
    without a past.
    """
    attempts = trainers(run)
    diverged = any(event.kind == "diverged" for each in attempts for event in each.events())
    resumed = any(each.manifest.start and each.manifest.start.step for each in attempts)
    return diverged or resumed or not was_judged(run)


def lasting_stall(run: Snapshot) -> Event | None:
    """Use it inside `read`."""
    if run.status == "finished" or run.speaker not in trainers(run):
        return None
    stalls = [event for event in run.speaker.events() if event.kind == "stall"]
    return stalls[-1] if stalls and not _has_passed(run, stalls[-1].step) else None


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
