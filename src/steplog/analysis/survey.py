"""Several runs side by side, as `ls` and the report compare them.

One that cannot be read warns, and does not keep the others from the list.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from steplog.analysis.best import Best, Goal, best_of
from steplog.analysis.filter import Candidate, matching
from steplog.analysis.labels import distinct
from steplog.analysis.overview import Overview, overview
from steplog.store.format.schema import leaves
from steplog.store.read.snapshot import Snapshot


@dataclass
class Compared:
    run: Snapshot
    facts: Overview
    config: dict[str, Any]  # under dotted keys
    names: list[str] = field(default_factory=list)
    label: str = ""
    folder: str = ""  # Its path, without what all the runs' paths begin with.
    best: dict[Goal, Best] = field(default_factory=dict)


def survey(runs: Sequence[Snapshot], *, series: bool = True, where: str = "") -> list[Compared]:
    """Those that pass the filter `where`. A run's label does not depend on it."""
    found = []
    for run in runs:
        try:
            found.append(Compared(run, overview(run), dict(leaves(run.config))))
        except (OSError, ValueError) as error:
            _skip(run, error)
    paths = [one.facts.path.split("/") for one in found]
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 - lists
    folders = ["/".join(parts[shared:]) for parts in paths]
    labels = distinct([one.facts.name for one in found], folders)
    for one, text, folder in zip(found, labels, folders, strict=True):
        one.label, one.folder = text, folder
    found = _passing(found, where) if where else found
    return list(filter(_read_names, found)) if series else found


def _passing(runs: list[Compared], where: str) -> list[Compared]:
    def candidate(one: Compared) -> Candidate:
        facts, damaged = one.facts, "damaged" in where and bool(one.run.damage())
        return Candidate(
            facts.name, one.folder, facts.status, one.config, damaged, facts.health, facts.tags
        )

    passed, problems = matching(where, list(map(candidate, runs)))
    if problems:
        raise ValueError(f"The filter is not understood. {' '.join(problems)}")
    return list(compress(runs, passed))


def _read_names(one: Compared) -> bool:
    try:
        one.names = one.run.names()
    except (OSError, ValueError) as error:
        _skip(one.run, error)
        return False
    return True


def _skip(run: Snapshot, error: Exception) -> None:
    warnings.warn(f"skipping {run.path}: {error}", RuntimeWarning, stacklevel=1)


def count_names(runs: Sequence[Compared]) -> Counter[str]:
    return Counter(name for one in runs for name in one.names)


def measure(runs: Sequence[Compared], wanted: Sequence[Goal]) -> None:
    for one in runs:
        for goal in wanted:
            try:
                if goal.name in one.names and (best := best_of(one.run, goal)):
                    one.best[goal] = best
            except OSError as error:  # Removed since the survey.
                problem = f"cannot read {goal.name} of {one.run.path}: {error}"
                warnings.warn(problem, RuntimeWarning, stacklevel=1)
