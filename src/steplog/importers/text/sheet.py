"""A text log as rows of named cells, whatever its syntax, and the names that tell a step."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steplog.importers.source import SourceError, shown

# In order of preference, as `plain` spells them. A step may start again within one of the first.
EPOCH_NAMES = ("epoch", "episode", "generation", "round")
STEP_NAMES = (
    *("globalstep", "trainerglobalstep", "trainglobalstep", "step", "steps", "currentsteps"),
    *("trainstep", "trainingstep", "numupdates", "iteration", "iter"),
    "trainingiteration",  # Ray Tune and RLlib
    "timetotaltimesteps",  # Stable-Baselines3
    *("epoch", "totaltimesteps", "misctotaltimesteps", "timestepstotal"),
    *EPOCH_NAMES[1:],
)
ROW = "row"  # As --step, it numbers the rows of a table that has no column of this name.
TIME_NAMES = ("walltime", "timestamp", "time", "datetime", "date")
LABEL_NAMES = ("name", "tag", "metric", "key", "variable")
SPLIT_NAMES = ("split", "phase", "mode", "stage")
CONFIG = "config/"  # How the names of the columns that hold settings start.


@dataclass(slots=True)
class Cells:
    """The cells that are not empty: numbers or text, and the row of each."""

    rows: list[int] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)


class Skips:
    """What was left out of a file. Each run that the file gives reports it."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, str] = {}
        self.damaged: set[str] = set()  # The causes that are faults of the file.

    def add(self, cause: str, where: str, *, damaged: bool = False) -> None:
        if damaged:
            self.damaged.add(cause)
        self.counts[cause] += 1
        self.firsts.setdefault(cause, where)


@dataclass
class Sheet:
    path: Path
    lines: list[int] = field(default_factory=list)  # Of each row.
    columns: dict[str, Cells] = field(default_factory=dict)
    titles: dict[int, str] = field(default_factory=dict)  # The text above the header, by line.
    skips: Skips = field(default_factory=Skips)
    notes: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    delimiter: str | None = None  # Of a CSV file, whose cells start out as text.
    step: str | None = None  # Its column, where the format says which.
    bounds: dict[str, tuple[Cells, Cells]] = field(default_factory=dict)  # A column's low and high.

    def number_rows(self) -> None:
        rows = list(range(len(self.lines)))
        self.columns[ROW] = Cells(rows, rows.copy())
        self.notes.append("The steps are the rows' numbers, from 0.")

    def share(self, lines: list[int], columns: dict[str, Cells]) -> Sheet:
        """The sheet of one of its runs."""
        return Sheet(self.path, lines, columns, {**self.titles}, self.skips, [*self.notes])


def plain(name: str) -> str:
    """A name without case, spaces or punctuation, so that `Global Step` is `global_step`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def step_names(names: Iterable[str], wanted: str | None = None) -> list[str]:
    """Those of `names` that may be the step, the likeliest first."""
    choices = STEP_NAMES if wanted is None else (plain(wanted),)
    found = [name for name in names if plain(name) in choices]
    return sorted(found, key=lambda n: (n != wanted, choices.index(plain(n)), n.startswith("_")))


def names_a_result(names: Iterable[str]) -> bool:
    return any(re.search("loss|acc|reward|return|score|fitness", name.lower()) for name in names)


def may_be_data(names: Collection[str], wanted: str | None) -> bool:
    """Data sets have episodes and rounds too, so for a search those tell a log only by a result."""
    steps = step_names(names) if wanted is None else []
    return bool(steps) and plain(steps[0]) in EPOCH_NAMES[1:] and not names_a_result(names)


def no_step(path: Path, line: int, names: Iterable[str], wanted: str | None) -> SourceError:
    names = list(names)[:12]
    if step_names(names, wanted):
        problem = "there is a step, and no name beside it. Give each column of values a name."
        return SourceError.at(path, line, problem)
    found = ", ".join(map(shown, names)) or "nothing"
    sought = "step, global_step, iteration or epoch" if wanted is None else shown(wanted)
    cure = f"Name the step with --step. To number the rows, pass --step {ROW}."
    return SourceError.at(path, line, f"nothing is called {sought}; found {found}. {cure}")
