"""Choosing among a run's text messages, and following them."""

from __future__ import annotations

import logging
from itertools import islice
from operator import attrgetter

from steplog.store.format.schema import LogRecord
from steplog.store.read.snapshot import Snapshot, StoredRun


def level_number(name: str, levels: dict[str, int]) -> int:
    if name in levels:
        return levels[name]
    number = name.removeprefix("Level ")  # How `logging` names a level that has no name.
    return int(number) if number.isdecimal() else logging.INFO


def ranks_of(record: LogRecord) -> tuple[int, ...]:
    return record.ranks or (record.rank,)


class LogCursor:
    """Gives each message of a run once, whichever attempt or crash file it appears in."""

    def __init__(self, run: Snapshot) -> None:
        self._begin(run)

    def _begin(self, run: Snapshot) -> None:
        self.run = run  # As of the last `advance`.
        self._given: dict[int, int] = {}  # by attempt
        self._crashes = 0
        self._early: set[LogRecord] = set()  # From crash files; rank 0 may yet store them too.

    def advance(self) -> list[LogRecord]:
        """In order of time, since attempts may overlap."""
        # Ended attempts are taken as final, so only a new `StoredRun` sees a folder made anew.
        fresh = StoredRun(self.run.run.folder).snapshot()
        if fresh.manifests[0].created != self.run.manifests[0].created:
            self._begin(fresh)
        else:
            self.run = self.run.run.snapshot()
        run, new = self.run, []
        for attempt in run.attempts:
            key = attempt.number
            records = list(islice(attempt.logs(), given := self._given.get(key, 0), None))
            self._given[key] = given + len(records)
            new += [r for r in records if r not in self._early] if self._early else records
        if (crashes := len(run.run.crashes.all())) != self._crashes:
            self._crashes = crashes
            known = self._early.union(*(attempt.logs() for attempt in run.attempts))
            lacking = [record for record in run.logs() if record not in known]
            self._early.update(lacking)
            new += lacking
        return sorted(new, key=attrgetter("time"))
