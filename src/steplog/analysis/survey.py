"""Several runs side by side, as `ls` and the report compare them.

One that cannot be read warns, and does not keep the others from the list.
"""

from __future__ import annotations

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from steplog.analysis.best import Best, Goal, best_of
from steplog.analysis.labels import distinct
from steplog.analysis.overview import Overview, overview
from steplog.store.format.schema import leaves
from steplog.store.read.snapshot import Snapshot


@dataclass
class Compared:
    run: Snapshot
    facts: Overview
    config: dict[str, Any]  # under dotted keys
    names: list[str]
    label: str = ""
    best: dict[Goal, Best] = field(default_factory=dict)


def survey(runs: Sequence[Snapshot], *, series: bool = True) -> list[Compared]:
    found = []
    for run in runs:
        try:
            names = run.names() if series else []
            found.append(Compared(run, overview(run), dict(leaves(run.config)), names))
        except (OSError, ValueError) as error:
            warnings.warn(f"skipping {run.path}: {error}", RuntimeWarning, stacklevel=1)
    paths = [one.facts.path.split("/") for one in found]
    shared = len(os.path.commonprefix([parts[:-1] for parts in paths]))  # noqa: RUF071 - lists
    labels = distinct([one.facts.name for one in found], ["/".join(p[shared:]) for p in paths])
    for one, text in zip(found, labels, strict=True):
        one.label = text
    return found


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
