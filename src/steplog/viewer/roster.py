"""What `analysis` says of the runs in the table: their labels, groups, and who passes a filter."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

from steplog.analysis.filter import Candidate, matching
from steplog.analysis.labels import distinct, label, natural, shorten
from steplog.analysis.seeds import (
    group_labels,
    in_order,
    key_groups,
    seed_groups,
    swept,
    telling_keys,
)
from steplog.viewer.catalog import RunIndex

Json = dict[str, Any]

_MOST_KEYS = 200  # To group by.

shortened = lru_cache(16)(shorten)  # The same labels are asked for at each key that is typed.


class Grouping:
    """The groups that `by` makes: `seeds`, or some of `key:KEY`."""

    def __init__(self, by: Sequence[str], configs: Sequence[Mapping[str, Any]]) -> None:
        self.by = by
        self.keys = [one[4:] for one in dict.fromkeys(by) if one.startswith("key:")]
        self.of: Sequence[str | None] = [None] * len(configs)  # Each run's group.
        if self.keys:
            self.of = key_groups(configs, *self.keys)
        elif "seeds" in by:
            self.of, self.keys = seed_groups(configs), telling_keys(configs)
        self.named = in_order(self.of, configs, self.keys)
        self.labels = lru_cache(8)(partial(group_labels, self.named, self.keys))


class RunList:
    """All runs at one moment, newest first. A run's `folder` is its id."""

    def __init__(self, version: str, runs: list[Candidate], unread: int = 0) -> None:
        self.version, self.runs = version, runs
        self.unread = unread  # Other tools' logs, whose configs are still to come.
        self._configs = [run.config for run in runs]
        self._grouping = Grouping([], self._configs)  # The last one, kept while a filter is typed.

    @cached_property
    def keys(self) -> list[str]:
        return swept(self._configs)[:_MOST_KEYS]

    def selection(self, find: str, by: Sequence[str], widths: Sequence[int]) -> Json:
        runs = self.runs
        folders = [run.home or run.folder for run in runs]
        labels = tuple(distinct([run.name for run in runs], folders))
        order = {t: i for i, t in enumerate(sorted(labels, key=lambda t: natural(t.casefold())))}
        passed, problems = matching(find, runs, all_read=not self.unread)
        if self.unread and find.strip():
            logs = "1 log is" if self.unread == 1 else f"{self.unread:,} logs are"
            problems = [f"{logs} still being read, so more runs may match.", *problems]
        if (groups := self._grouping).by != by:
            groups = self._grouping = Grouping(by, self._configs)
        short_labels = [shortened(labels, width) for width in widths]
        short_groups = [groups.labels(width) for width in widths]
        return {
            "roster": self.version,
            "problems": problems,
            "keys": self.keys,
            "by": groups.keys,
            "runs": [
                {"id": run.folder, "label": labels[i], "short": [each[i] for each in short_labels]}
                | {"passed": passed[i], "group": groups.of[i], "order": order[labels[i]]}
                for i, run in enumerate(runs)
            ],
            "groups": {g: [each[i] for each in short_groups] for i, g in enumerate(groups.named)},
        }


class Roster:
    """Follows the table's answers, so that a filter never waits for a search of the disk."""

    def __init__(self, catalog: RunIndex) -> None:
        self._catalog = catalog
        self._lock = threading.Lock()
        self._rows: dict[str, tuple[float, Candidate]] = {}
        self._listed = RunList("", [])  # Replaced whole: read without the lock.

    def table(self, since: str) -> Json:
        with self._lock:
            table = self._catalog.table(since)
            rows = {} if table["whole"] else dict(self._rows)
            rows |= {row["id"]: (-(row["created"] or 0), _candidate(row)) for row in table["runs"]}
            unread = table["unread"]
            if rows != self._rows or unread != self._listed.unread or not self._listed.version:
                ids = sorted(rows, key=lambda id: (rows[id][0], id))
                # Rows are compared with NaN as text, which equals itself.
                runs = [rows[id][1]._replace(config=self._catalog.config(id)) for id in ids]
                self._rows, self._listed = rows, RunList(os.urandom(8).hex(), runs, unread)
            return table | {"roster": self._listed.version}

    def listed(self, with_configs: bool = False) -> RunList:
        """`with_configs` waits a moment for other tools' logs that have not been read."""
        if not self._listed.version:
            self.table("")
        if with_configs and self._listed.unread and self._catalog.await_configs():
            self.table("")
        return self._listed


def _candidate(row: Json) -> Candidate:
    name, damaged = label(row["name"], row["path"]), bool(row["damage"])
    return Candidate(
        name,
        row["id"],
        row["status"],
        row["config"],
        damaged,
        row["health"],
        row["tags"],
        row.get("home"),
    )
