"""Which attempt's environment is a run's."""

from __future__ import annotations

from typing import Any

import msgspec

from steplog.store.format import roles
from steplog.store.format.environment import Environment, read_environment
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot


def of_attempt(run: Snapshot, attempt: Attempt) -> Environment | None:
    place = attempt.place
    with run.run.lock:
        return read_environment(place.folder, lambda name: place.damaged(name, "it is damaged"))


def of_run(run: Snapshot) -> Environment | None:
    """That of the newest attempt that made the curves."""
    return of_attempt(run, run.attempt_of(roles.owners(run.manifests)[-1]))


def as_dict(run: Snapshot) -> dict[str, Any]:
    """Empty if the run has none."""
    return dict(msgspec.to_builtins(of_run(run) or {}))
