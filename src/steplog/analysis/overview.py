"""The facts of a run that every list, summary and page shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from steplog.analysis.health.verdicts import Health, Verdict, status_of, verdict
from steplog.analysis.labels import label, natural
from steplog.store.format import roles
from steplog.store.format.files import without_password
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import Status
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot


@dataclass(frozen=True)
class Overview:
    """The fields are those of `ls --json` and `show --json`."""

    name: str
    path: str
    status: Status
    step: int | None
    created: float
    updated: float
    world_size: int
    host: str | None
    git_commit: str | None
    health: Health | None
    dropped: dict[str, int]  # What the writers of all attempts could not store, by kind.
    tags: list[str]
    notes: str | None

    @property
    def condition(self) -> str:
        """The status with the health beside it."""
        return f"{self.status} ({self.health})" if self.health else self.status

    @property
    def is_healthy(self) -> bool:
        return self.status in ("running", "finished") and self.health is None


def overview(run: Snapshot, judge: Callable[[Snapshot], Verdict | None] = verdict) -> Overview:
    """Of a run that has ended, only `judge` reads rows."""
    trained, found = roles.owners(run.manifests)[-1], judge(run)
    return Overview(
        name=label(run.given_name, run.path),
        path=without_password(run.path),
        status=status_of(run),
        step=run.step,
        created=run.created,
        updated=run.updated,
        world_size=trained.world_size,
        host=trained.host,
        git_commit=trained.git_commit,
        health=found.health if found else None,
        dropped=dict(sum((Counter(m.dropped) for m in run.manifests), Counter())),
        tags=run.tags,
        notes=run.notes,
    )


class HiddenSteps(NamedTuple):
    attempt: int
    after: int | None  # None: all of its steps.
    last_step: int
    by: int  # The attempt that started afresh, or resumed from `after`.


def hidden_steps(run: Snapshot) -> Iterator[HiddenSteps]:
    """Of the trainer's attempts and side jobs, but not of attaches."""
    views = [view for view in run.horizons() if not view[0].manifest.attached]
    for i, (attempt, horizon) in enumerate(views):
        if horizon == Horizon() or (last := attempt.last_step()) is None or last <= horizon.step:
            continue
        later = (a for a, _ in views[i + 1 :] if Horizon().behind(a.manifest).step == horizon.step)
        after = None if horizon.hides_all_from(None) else horizon.step
        yield HiddenSteps(attempt.number, after, last, next(later).number)


class Attached(NamedTuple):
    """The attaches of one name, as of the newest; or one attach that has no name."""

    name: str | None
    attempts: list[int]
    status: Status
    last_step: int | None
    error: str | None  # The last, also if it has restarted since.


def attached(run: Snapshot) -> list[Attached]:
    """Those in trouble first, and else by name. Wholly hidden ones are left out."""
    alike: dict[str | int, list[Attempt]] = {}
    for attempt, horizon in run.horizons():
        if (own := attempt.manifest.attached) and not horizon.hides_all_from(None):
            alike.setdefault(own.name or attempt.number, []).append(attempt)
    found = []
    for key, attempts in alike.items():
        newest_first, numbers = attempts[::-1], [attempt.number for attempt in attempts]
        steps = (attempt.last_step() for attempt in newest_first)
        step = next((step for step in steps if step is not None), None)
        error = next(filter(None, (attempt.manifest.error for attempt in newest_first)), None)
        name = key if isinstance(key, str) else None
        found.append(Attached(name, numbers, attempts[-1].status, step, error))
    found.sort(key=lambda one: natural(one.name or ""))
    return sorted(found, key=lambda one: (one.status not in ("failed", "lost"), not one.error))


def describe_attempts(run: Snapshot) -> str:
    """Such as "2 attempts, 16 attaches". Empty for a single attempt."""
    attaches = sum(m.attached is not None for m in run.manifests)
    others = sum(not m.inherited for m in run.manifests) - attaches
    parts = f"{others:,} attempts" * (others > 1), f"{attaches:,} attach{'es' * (attaches > 1)}"
    return ", ".join(filter(None, parts if attaches else parts[:1]))


def describe_parent(run: Snapshot) -> str:
    """Such as "/runs/base at step 1,000". Empty unless it is a fork."""
    return f"{parent.path} at step {parent.step:,}" if (parent := run.parent) else ""


def own_steps(run: Snapshot) -> tuple[str, ...]:
    """The prefixes of the series whose steps are not the trainer's."""
    return tuple({f"{m.attached.name}/" for m in run.manifests if m.attached and m.attached.name})
