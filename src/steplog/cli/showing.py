"""`steplog show`."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np

from steplog._base.escaping import printable
from steplog.analysis.configs import abridged
from steplog.analysis.failure import Failure, exception_in, failure
from steplog.analysis.filter import choose
from steplog.analysis.foremost import foremost, trainer_first
from steplog.analysis.health.verdicts import verdict
from steplog.analysis.overview import (
    Attached,
    HiddenSteps,
    Overview,
    attached,
    describe_attempts,
    describe_parent,
    hidden_steps,
    overview,
)
from steplog.cli.arguments import find_run, place
from steplog.cli.screen import GAP, Cell, Printer, ago, as_json, status_style
from steplog.display.sparkline import ASCII, BLOCKS, NONFINITE, sparkline
from steplog.display.summary import cell, setting, statistics
from steplog.store.format.files import without_password
from steplog.store.format.schema import leaves
from steplog.store.read.series import Series
from steplog.store.read.snapshot import Snapshot
from steplog.values import type_of
from steplog.values.layers import layer_series

_MOST_SERIES, _MOST_LISTED = 60, 10
_LEAST_SPARK, _MOST_SPARK = 16, 60
_NUMBER_WIDTH, _LEAST_NAME = 11, 8
_SETTING_LENGTH = 1000


def show_run(path: str, patterns: list[str], ascii: bool, json: bool) -> None:
    run = find_run(path, or_newest=True)
    names = choose(run.names(), patterns)
    if json:
        print(as_json(_plain(run, names), indent=2))
        return
    screen, facts, failed = Printer(ascii), overview(run), failure(run)
    _headline(screen, run, facts, failed)
    if failed:
        screen.heading(f"Error {failed.where}".rstrip())
        screen.block(failed.traceback, "red")
    if facts.notes:
        screen.heading("Notes")
        screen.block(facts.notes)
    layers = {} if patterns else {name: of for name in names if (of := layer_series(name))}
    names = [name for name in names if name not in layers]
    shown = names if patterns else foremost(trainer_first(run, names), _MOST_SERIES, [run])
    _series(screen, run, shown)
    if more := len(names) - len(shown):
        screen.note(f"and {more:,} more; choose with -m PATTERN, or -m '*' for all")
    if layers:
        prefix, stat, _ = next((s for s in layers.values() if s.stat == "grad_norm"), None) or min(
            layers.values()
        )
        how = f"choose with -m {shlex.quote(f'{prefix}/{stat}/*')}, or see `steplog view`"
        screen.note(f"{len(layers):,} layer series left out; {how}")
    if config := dict(leaves(run.config)):
        keys, notes = abridged(config)
        screen.heading("Config")
        screen.pairs([(key, printable(setting(config, key), _SETTING_LENGTH)) for key in keys])
        for note in notes:
            screen.note(f"  and {note}; see --json")
    _section(screen, "Attached", [*map(_attached, attached(run))], "")
    _section(screen, "Hidden steps", [*map(_hidden, hidden_steps(run))][::-1], "")
    now = [(f"{found.health} now", found.reason)] if (found := verdict(run)) else []
    events = [(f"{e.kind} at {e.step:,}", e.message) for e in run.events() if not e.abandoned]
    _section(screen, "Health", now + events, "yellow")
    _section(screen, "Missing data", _losses(run, facts), "red")
    if failed and screen.terminal:  # There, the end is what stays in sight.
        print()
        screen.note(f"Error {failed.brief} (the traceback is above)", "red")


def _section(screen: Printer, heading: str, pairs: list[tuple[str, str]], style: str) -> None:
    if pairs:
        screen.heading(heading)
        screen.pairs(pairs[:_MOST_LISTED], style)
    if more := pairs[_MOST_LISTED:]:
        screen.note(f"  and {len(more):,} more; see --json")


def _attached(one: Attached) -> tuple[str, str]:
    text = one.status + (f" at step {one.last_step:,}" if one.last_step is not None else "")
    text += f", {len(one.attempts):,} attempts" if one.attempts[1:] else ""
    if one.error:
        text += f"; last error: {exception_in(one.error)}"
    return one.name or f"attempt {one.attempts[0]}", text


def _hidden(steps: HiddenSteps) -> tuple[str, str]:
    how = "started afresh" if steps.after is None else f"resumed from step {steps.after:,}"
    text = f"went up to step {steps.last_step:,}, and then attempt {steps.by} {how}"
    return f"attempt {steps.attempt}", text


def _losses(run: Snapshot, facts: Overview) -> list[tuple[str, str]]:
    counts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in facts.dropped.items()]
    pairs = [("dropped", f"{', '.join(counts)} could not be stored")] if counts else []
    return pairs + [
        ("damaged", without_password(t.removeprefix(run.path)[1:])) for t in run.damage()
    ]


def _headline(screen: Printer, run: Snapshot, facts: Overview, failed: Failure | None) -> None:
    status, name = facts.condition, facts.name
    step = "before its first step" if facts.step is None else f"at step {facts.step:,}"
    if failed and failed.step is not None and facts.status == "failed":
        step = failed.where
    if screen.terminal:
        name = screen.fit(name, max(screen.width - len(status + step) - 3, 12))
    print(f"{screen.paint(name, 'bold')}  {screen.paint(status, status_style(status))} {step}")
    print(screen.paint(shlex.quote(place(run.path)), "dim"))
    details = [
        f"updated {ago(facts.updated)}" if facts.updated else "",
        describe_attempts(run),
        f"{facts.world_size} ranks" if facts.world_size > 1 else "",
        f"host {facts.host}" if facts.host else "",
        f"commit {facts.git_commit[:8]}" if facts.git_commit else "",
    ]
    screen.note(", ".join(filter(None, details)))
    if parent := describe_parent(run):
        print(screen.paint(f"forked from {parent}", ""))  # Unwrapped, as the path is.
    if facts.tags:
        screen.note(f"tags: {', '.join(facts.tags)}", "")


def _series(screen: Printer, run: Snapshot, names: list[str]) -> None:
    if not names:
        return
    longest = max(screen.measure(name) for name in ["series", *names])
    room = screen.width - 3 * (_NUMBER_WIDTH + GAP) - GAP
    spark = min(max(room - longest, _LEAST_SPARK), _MOST_SPARK)
    rows = _rows(screen, run, names, spark)
    widths = screen.widths(rows)[:-1]
    if screen.terminal:  # A pipe gets the names uncut.
        room = screen.width - sum(widths[1:]) - 4 * GAP
        widths[0] = min(widths[0], max(room - spark, _LEAST_NAME))
        if widths[0] + spark > room:  # The numbers are unusually long.
            rows = _rows(screen, run, names, spark := max(room - widths[0], _LEAST_SPARK // 2))
    print()
    screen.table(rows, [*widths, spark], right=range(1, 4))
    if any(row[-1][1] == "red" for row in rows):
        screen.note(f"{NONFINITE} marks NaN or infinity, which min and max leave out")


def _rows(screen: Printer, run: Snapshot, names: list[str], spark: int) -> list[list[Cell]]:
    rows: list[list[Cell]] = [[(text, "bold") for text in ("series", "last", "min", "max", "")]]
    for series in filter(len, map(run.series, names)):
        if series.values.dtype == object:
            numbers, line = ("", "", ""), (printable(_last_object(series), spark), "dim")
        else:
            numbers = statistics(series.values)
            drawn = sparkline(series, spark, BLOCKS if screen.unicode else ASCII)
            line = drawn, "red" if NONFINITE in drawn else "cyan"
        rows.append([(series.name, ""), *((text, "") for text in numbers), line])
    return rows


def _last_object(series: Series) -> str:
    kind = type_of(last := series.values[-1])
    if kind is None or isinstance(last, str):
        return cell(last)
    return kind.counted(len(series))


def _plain(run: Snapshot, names: list[str]) -> dict[str, Any]:
    return {
        **asdict(overview(run)),
        "parent": run.parent and run.parent._asdict(),
        "attempts": [attempt.number for attempt in run.attempts],
        "series": {s.name: _plain_series(s) for s in filter(len, map(run.series, names))},
        "config": run.config,
        "events": msgspec.to_builtins(run.events()),
        "attached": [one._asdict() for one in attached(run)],
        "hidden": [steps._asdict() for steps in hidden_steps(run)],
        "error": run.error,
        "failure": failed.plain() if (failed := failure(run)) else None,
        "damage": [without_password(text) for text in run.damage()],
    }


def _plain_series(series: Series) -> dict[str, Any]:
    values, last = series.values, series.values[-1]
    facts: dict[str, Any] = {
        "kind": kind.name if (kind := type_of(last)) else "number",
        "points": len(series),
        "first_step": int(series.steps[0]),
        "last_step": int(series.steps[-1]),
        "last": last if isinstance(last, str | float) else None,
    }
    if values.dtype != object:
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (None, None)
        facts |= {"min": low, "max": high, "nonfinite": len(values) - len(finite)}
    return facts
