"""The step at which an attach takes up."""

from __future__ import annotations

from steplog.store.format.files import open_folder
from steplog.store.format.hiding import Horizon
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot, StoredRun


def last_step(where: str, name: str | None) -> int | None:
    """The last visible step of the attaches of that name, or of the trainer if it is None."""
    try:
        run = StoredRun(open_folder(where), warns=False).snapshot()
    except FileNotFoundError:
        return None
    return run.step if name is None else run.read(lambda _: _of_name(run, name))


def _of_name(run: Snapshot, name: str) -> int | None:
    steps = (
        attempt.last_step()
        for attempt, horizon in run.horizons()
        if attempt.manifest.attached
        and attempt.manifest.attached.name == name
        and _shows(attempt, horizon)
    )
    last = max((step for step in steps if step is not None), default=None)
    return _inherited(run, name) if last is None else last


def _inherited(run: Snapshot, name: str) -> int | None:
    """A fork's history has the points of its parent's attaches, but not the attaches."""
    history, horizon = run.horizons()[0]
    if not history.manifest.inherited:
        return None
    history.list_parts()
    own = (series for series in history.firsts() if series.startswith(f"{name}/"))
    found = (history.points(series).within(horizon).steps for series in own)
    return max((int(steps.max()) for steps in found if len(steps)), default=None)


def _shows(attempt: Attempt, horizon: Horizon) -> bool:
    if not horizon.cuts:
        return not horizon.hides_all_from(None)
    attempt.list_parts()
    return any(len(attempt.points(name).within(horizon).steps) for name in attempt.firsts())
