"""What `analysis` says of the runs in the table: their labels, groups, and who passes a filter."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from steplog.analysis.filter import Candidate, matching
from steplog.analysis.labels import distinct, label, shorten
from steplog.analysis.seeds import key_groups, seed_groups

Json = dict[str, Any]

shortened = lru_cache(16)(shorten)  # The same labels are asked for at each key that is typed.


class Roster:
    """Follows the table's answers, so that a filter never waits for a search of the disk."""

    def __init__(self, table: Callable[[str], Json]) -> None:
        self._table = table
        self._lock = threading.Lock()
        self._rows: dict[str, tuple[float, Candidate]] = {}
        self._listed: tuple[str, list[Candidate]] = "", []  # Replaced whole: read without the lock.

    def table(self, since: str) -> Json:
        with self._lock:
            table = self._table(since)
            rows = {} if table["whole"] else dict(self._rows)
            for row in table["runs"]:
                name, damaged = label(row["name"], row["path"]), bool(row["damage"])
                run = Candidate(
                    name, row["id"], row["status"], row["config"], damaged, row["health"]
                )
                rows[run.folder] = -(row["created"] or 0), run
            if rows != self._rows or not self._listed[0]:
                ids = sorted(rows, key=lambda id: (rows[id][0], id))
                self._rows, self._listed = rows, (os.urandom(8).hex(), [rows[id][1] for id in ids])
            return table | {"roster": self._listed[0]}

    def selection(self, find: str, group: str, widths: Sequence[int]) -> Json:
        if not self._listed[0]:
            self.table("")
        version, runs = self._listed
        labels = tuple(distinct([run.name for run in runs], [run.folder for run in runs]))
        passed, problems = matching(find, runs)
        groups = _groups(group, runs)
        named = tuple(dict.fromkeys(filter(None, groups)))
        short_labels = [shortened(labels, width) for width in widths]
        short_groups = [shortened(named, width) for width in widths]
        return {
            "roster": version,
            "problems": problems,
            "runs": [
                {"id": run.folder, "label": labels[i], "short": [each[i] for each in short_labels]}
                | {"passed": passed[i], "group": groups[i]}
                for i, run in enumerate(runs)
            ],
            "groups": {name: [each[i] for each in short_groups] for i, name in enumerate(named)},
        }


def _groups(group: str, runs: Sequence[Candidate]) -> Sequence[str | None]:
    configs = [run.config for run in runs]
    if group.startswith("key:"):
        return key_groups(configs, group.removeprefix("key:"))
    return seed_groups(configs) if group == "seeds" else [None] * len(runs)
