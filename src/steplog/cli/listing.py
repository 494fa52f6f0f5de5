"""`steplog ls`."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from steplog._base.escaping import printable
from steplog.analysis.best import Goal, goals
from steplog.analysis.configs import abridged, differing
from steplog.analysis.filter import hint
from steplog.analysis.labels import natural
from steplog.analysis.survey import Compared, count_names, measure, survey
from steplog.cli.arguments import find_runs, no_runs, none_passes
from steplog.cli.errors import say
from steplog.cli.screen import GAP, Cell, Printer, ago, as_json, status_style
from steplog.display.summary import Config, best_cell, setting

_SETTING_WIDTH = 24
_LEAST_RUN_WIDTH = 16


def list_them(
    paths: list[str],
    where: str,
    metrics: list[str],
    brief: bool,
    sort: str,
    reverse: bool,
    json: bool,
) -> None:
    if brief and metrics:
        raise ValueError("--brief reads no series. Leave out either it or --metric.")
    entries = survey(runs := find_runs(paths), series=not brief, where=where)
    if not entries:
        say(none_passes(runs, where) if runs and where else no_runs(paths))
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
    sort: str, entries: list[Compared], wanted: list[Goal], names: Counter[str]
) -> Callable[[Compared], Any]:
    """Gives None for a run that lacks the key. Sorting by a series adds it to `wanted`."""
    fixed: dict[str, Callable[[Compared], Any]] = {
        "updated": lambda entry: -entry.facts.updated,
        "run": lambda entry: natural(entry.label),
        "status": lambda entry: entry.facts.status,
        "step": lambda entry: None if entry.facts.step is None else -entry.facts.step,
    }
    keys = list(dict.fromkeys(key for entry in entries for key in entry.config))
    if sort in fixed:
        return fixed[sort]
    if sort in keys:
        return lambda entry: _by_setting(entry.config, sort)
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

    def by_value(entry: Compared) -> float | None:
        if goal not in entry.best or not math.isfinite(value := entry.best[goal].value):
            return None
        return value if goal.direction == "min" else -value

    return by_value


def _by_setting(config: Config, key: str) -> tuple[int, Any] | None:
    """Numbers, then the rest as text."""
    if isinstance(value := config.get(key), int | float) and value == value:
        return 0, value
    return (1, natural(setting(config, key))) if key in config else None


def _plain(entry: Compared) -> dict[str, Any]:
    return {
        **asdict(entry.facts),
        "best": [goal._asdict() | best._asdict() for goal, best in entry.best.items()],
        "config": entry.run.config,
    }


def _print(entries: list[Compared], wanted: list[Goal], sort: str) -> None:
    screen = Printer()
    varied = sorted(differing(entry.config for entry in entries), key=lambda key: key != sort)
    keys, notes = abridged(varied)
    tagged = any(entry.facts.tags for entry in entries)
    header = ["run", "status", "step", "updated", *map(str, wanted), *["tags"] * tagged]
    header, fixed = [*header, *keys], len(header)
    header = screen.fit_all(header, _SETTING_WIDTH) if screen.terminal else header
    rows: list[list[Cell]] = [[(text, "bold") for text in header]]
    for entry in entries:
        step = "-" if entry.facts.step is None else f"{entry.facts.step:,}"
        style = status_style(entry.facts.health or entry.facts.status)
        row = [(entry.label, ""), (entry.facts.condition, style), (step, "")]
        row.append((ago(entry.facts.updated), "dim"))
        row += [(best_cell(b.value, b.last) if b else "-", "") for b in map(entry.best.get, wanted)]
        row += [(", ".join(entry.facts.tags) or "-", "")] * tagged
        row += [(setting(entry.config, key), "") for key in keys]
        rows.append(row)
    widths = screen.widths(rows)
    if screen.terminal:  # A pipe gets everything, uncut.
        widths[1:] = [min(width, _SETTING_WIDTH) for width in widths[1:]]
        room = screen.width - sum(width + GAP for width in widths[1:fixed])
        widths[0] = min(widths[0], max(room, _LEAST_RUN_WIDTH))
        while len(widths) > fixed and sum(widths) + GAP * (len(widths) - 1) > screen.width:
            widths.pop()
    screen.table(rows, widths, right=range(2, fixed - tagged))
    if left := [*keys[len(widths) - fixed :], *notes]:
        note = f"Also differing (see --json): {', '.join(left)}"
        if screen.terminal:
            screen.note(printable(note, screen.width))
        else:
            say(note)
