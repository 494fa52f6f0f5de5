"""`steplog ls`. One run that cannot be read does not keep the others from the list."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from steplog.analysis.best import Best, Goal, best_of, goals
from steplog.cli.errors import say
from steplog.cli.finding import find_runs, hint, labels, no_runs
from steplog.cli.screen import GAP, Cell, Screen, ago, as_json, status_style
from steplog.display.notebook import setting
from steplog.display.summary import cell
from steplog.store.format.files import without_password
from steplog.store.read.overview import Overview, condition, differing, flattened, overview
from steplog.store.read.reader import RunReader

_SETTING_WIDTH = 24
_LEAST_RUN_WIDTH = 16


@dataclass
class Entry:
    run: RunReader
    label: str
    status: str
    facts: Overview
    config: dict[str, Any]  # flattened
    names: list[str]
    best: dict[Goal, Best] = field(default_factory=dict)


def survey(runs: Sequence[RunReader], *, series: bool = True) -> list[Entry]:
    entries = []
    for run, label in zip(runs, labels(runs), strict=True):
        try:
            with run._pinned():
                config = flattened(run.config)
                names = run.names() if series else []
                entries.append(Entry(run, label, run.status, overview(run), config, names))
        except (OSError, ValueError) as error:
            say(f"warning: skipping {run.path}: {error}")
    return entries


def count_names(entries: Sequence[Entry]) -> Counter[str]:
    return Counter(name for entry in entries for name in entry.names)


def measure(entries: Sequence[Entry], wanted: Sequence[Goal]) -> None:
    for entry in entries:
        for goal in wanted:
            try:
                if goal.name in entry.names and (best := best_of(entry.run, goal)):
                    entry.best[goal] = best
            except (OSError, KeyError) as error:  # Removed or started afresh since the survey.
                say(f"warning: cannot read {goal.name} of {entry.run.path}: {error}")


def best_text(best: Best | None) -> str:
    """A run that diverged must not pass for its best value."""
    if best is None:
        return "-"
    diverged = math.isfinite(best.value) and not math.isfinite(best.last)
    return cell(best.value) + (f" (now {cell(best.last)})" if diverged else "")


def list_them(
    paths: list[str], metrics: list[str], brief: bool, sort: str, reverse: bool, json: bool
) -> None:
    if brief and metrics:
        raise ValueError("--brief reads no series. Leave out either it or --metric.")
    entries = survey(find_runs(paths), series=not brief)
    if not entries:
        say(no_runs(paths))
        if json:
            print("[]")
        return
    names = count_names(entries)
    wanted = goals(metrics, names)
    key = _sort_key(sort, entries, wanted, names)
    measure(entries, wanted)
    known = [entry for entry in entries if key(entry) is not None]
    entries = sorted(known, key=key, reverse=reverse) + [e for e in entries if key(e) is None]
    if json:
        print(as_json([_plain(entry) for entry in entries], indent=2))
    else:
        _print(entries, wanted, sort)


def _sort_key(
    sort: str, entries: list[Entry], wanted: list[Goal], names: Counter[str]
) -> Callable[[Entry], Any]:
    """Gives None for a run that lacks the key. Sorting by a series adds it to `wanted`."""
    fixed: dict[str, Callable[[Entry], Any]] = {
        "updated": lambda entry: -entry.facts.updated,
        "run": lambda entry: _natural(entry.label),
        "status": lambda entry: entry.status,
        "step": lambda entry: None if entry.facts.step is None else -entry.facts.step,
    }
    keys = list(dict.fromkeys(key for entry in entries for key in entry.config))
    if sort in fixed:
        return fixed[sort]
    if sort in keys:
        return lambda entry: _natural(entry.config[sort]) if sort in entry.config else None
    if sort == "best":
        if not wanted:
            raise ValueError("--sort best: name the series, as in --metric NAME:min.")
        goal = wanted[0]
    elif sort in names or sort.rpartition(":")[0] in names:
        goal = next((g for g in wanted if g.name == sort), None) or goals([sort], names)[0]
        if goal not in wanted:
            wanted.append(goal)
    else:
        raise ValueError(f"Cannot sort by {sort!r}. {hint(sort, [*fixed, 'best', *keys, *names])}")

    def by_value(entry: Entry) -> float | None:
        if goal not in entry.best or not math.isfinite(value := entry.best[goal].value):
            return None
        return value if goal.direction == "min" else -value

    return by_value


def _natural(value: Any) -> tuple[int, Any]:
    """Numbers, then the rest as text in which run-9 comes before run-10."""
    if isinstance(value, int | float) and value == value:
        return 0, value
    return 1, re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), setting(value))


def _plain(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.run.name,
        "path": without_password(entry.run.path),
        "status": entry.status,
        **asdict(entry.facts),
        "best": [goal._asdict() | best._asdict() for goal, best in entry.best.items()],
        "config": entry.run.config,
    }


def _print(entries: list[Entry], wanted: list[Goal], sort: str) -> None:
    screen = Screen()
    keys = sorted(differing(entry.config for entry in entries), key=lambda key: key != sort)
    header = ["run", "status", "step", "updated", *map(str, wanted)]
    rows: list[list[Cell]] = [[(text, "bold") for text in (*header, *keys)]]
    for entry in entries:
        step = "-" if entry.facts.step is None else f"{entry.facts.step:,}"
        style = status_style(entry.facts.health or entry.status)
        row = [(entry.label, ""), (condition(entry.status, entry.facts), style), (step, "")]
        row.append((ago(entry.facts.updated), "dim"))
        row += [(best_text(entry.best.get(goal)), "") for goal in wanted]
        row += [(setting(entry.config[k]) if k in entry.config else "-", "") for k in keys]
        rows.append(row)
    widths, fixed = screen.widths(rows), len(header)
    if screen.terminal:  # A pipe gets everything, uncut.
        widths[1:] = [min(width, _SETTING_WIDTH) for width in widths[1:]]
        room = screen.width - sum(width + GAP for width in widths[1:fixed])
        widths[0] = min(widths[0], max(room, _LEAST_RUN_WIDTH))
        while len(widths) > fixed and sum(widths) + GAP * (len(widths) - 1) > screen.width:
            widths.pop()
    screen.table(rows, widths, right=range(2, fixed))
    if left := keys[len(widths) - fixed :]:
        note = f"Also differing (see --json): {', '.join(left)}"
        print(screen.paint(screen.fit(note, screen.width), "dim"))
