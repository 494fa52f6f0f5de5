"""What lists and summaries ask of a run, each at less cost than the reader's public calls."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from steplog.analysis.health import Health, health
from steplog.store.format import roles
from steplog.store.format.schema import LogRecord, leaves
from steplog.store.read.reader import RunReader, _again_if_moved


@dataclass(frozen=True)
class Overview:
    step: int | None  # The trainer's last one that is visible.
    created: float
    updated: float
    world_size: int
    host: str | None
    git_commit: str | None
    health: Health | None
    dropped: dict[str, int]  # What the writers of all attempts could not store, by kind.


@_again_if_moved
def overview(run: RunReader) -> Overview:
    """It reads no rows of a run that has ended and has no events."""
    with run._pinned() as attempts:
        manifests = [attempt.manifest for attempt in attempts]
        by_manifest = {id(attempt.manifest): attempt for attempt in attempts}
        trained = roles.owners(manifests)[-1]
        return Overview(
            step=roles.step(manifests, lambda manifest: by_manifest[id(manifest)].last_step()),
            created=min((m.created for m in manifests if m.created), default=0.0),
            updated=max(max(m.heartbeat, m.created) for m in manifests),
            world_size=trained.world_size,
            host=trained.host,
            git_commit=trained.git_commit,
            health=health(attempts),
            dropped=dict(sum((Counter(m.dropped) for m in manifests), Counter())),
        )


def condition(status: str, facts: Overview) -> str:
    """The status with the health beside it, for display."""
    return f"{status} ({facts.health})" if facts.health else status


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """Nested mappings as dotted keys."""
    return dict(leaves(config))


def differing(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys that not all have with the same value. By `repr`, NaN equals NaN, and 1 not True."""
    configs = list(configs)
    keys = dict.fromkeys(key for config in configs for key in config)
    return [k for k in keys if len({repr(c[k]) if k in c else None for c in configs}) > 1]


class LogCursor:
    """Gives each message of a run once, whichever attempt or crash file it appears in."""

    def __init__(self, run: RunReader) -> None:
        self._begin(run)

    def _begin(self, run: RunReader) -> None:
        self.run = run
        self._created = run._attempts()[0].manifest.created
        self._given: dict[int, int] = {}  # by attempt
        self._crashes = 0
        self._early: set[LogRecord] = set()  # From crash files; rank 0 may yet store them too.

    def advance(self) -> list[LogRecord]:
        # A reader takes ended attempts as final, so only a new one sees a folder made anew.
        fresh = RunReader(self.run._folder)
        if fresh._attempts()[0].manifest.created != self._created:
            self._begin(fresh)
        run, new = self.run, []
        attempts = run._attempts()
        for attempt in attempts:
            key = attempt.number
            records = list(islice(attempt.logs(), given := self._given.get(key, 0), None))
            self._given[key] = given + len(records)
            new += [r for r in records if r not in self._early] if self._early else records
        if (crashes := len(run._crashes.all())) != self._crashes:
            self._crashes = crashes
            stored = [record for attempt in attempts for record in attempt.logs()]
            known = {*stored, *self._early}
            lacking = [r for r in run._crashes.merged_into(stored) if r not in known]
            self._early.update(lacking)
            new = sorted([*new, *lacking], key=lambda record: record.time)
        return new
