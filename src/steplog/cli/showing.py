"""`steplog show`."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import msgspec
import numpy as np
from rich.cells import chop_cells

from steplog.cli.finding import choose, find_run, place
from steplog.cli.screen import GAP, Cell, Screen, ago, as_json, status_style
from steplog.display.notebook import setting
from steplog.display.sparkline import ASCII, BLOCKS, NONFINITE, sparkline
from steplog.display.summary import cell, statistics
from steplog.store.format.files import without_password
from steplog.store.read.overview import Overview, condition, flattened, overview
from steplog.store.read.reader import RunReader
from steplog.store.read.series import Series

_MOST_SERIES, _MOST_EVENTS = 60, 10
_LEAST_SPARK, _MOST_SPARK = 16, 60
_NUMBER_WIDTH = 11


def show_run(path: str, patterns: list[str], ascii: bool, json: bool) -> None:
    run = find_run(path, or_newest=True)
    names = choose(run.names(), patterns)
    if json:
        print(as_json(_plain(run, names), indent=2))
        return
    screen, facts = Screen(ascii), overview(run)
    _headline(screen, run, facts)
    names = names if patterns else sorted(names, key=lambda name: name.startswith("system/"))
    _series(screen, run, names if patterns else names[:_MOST_SERIES])
    if not patterns and len(names) > _MOST_SERIES:
        more = f"and {len(names) - _MOST_SERIES:,} more; choose with -m PATTERN, or -m '*' for all"
        _paragraph(screen, more, "dim")
    if config := flattened(run.config):
        _heading(screen, "Config")
        _pairs(screen, [(key, setting(value)) for key, value in config.items()])
    # What went wrong comes last, where it stays in sight.
    if events := [event for event in run.events() if not event.abandoned]:
        _heading(screen, "Health")
        shown = events[:_MOST_EVENTS]
        _pairs(screen, [(f"{e.kind} at {e.step:,}", e.message) for e in shown], "yellow")
        if len(events) > len(shown):
            _paragraph(screen, f"  and {len(events) - len(shown):,} more; see --json", "dim")
    _losses(screen, run, facts)
    if error := run.error:
        _heading(screen, "Error")
        for line in error.strip("\n").split("\n"):
            print("  " + screen.paint(line.expandtabs(), "red"))


def _losses(screen: Screen, run: RunReader, facts: Overview) -> None:
    counts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in facts.dropped.items()]
    pairs = [("dropped", f"{', '.join(counts)} could not be stored")] if counts else []
    damage = [without_password(text.removeprefix(run.path)[1:]) for text in run.damage]
    pairs += [("damaged", text) for text in damage[:_MOST_EVENTS]]
    if pairs:
        _heading(screen, "Missing data")
        _pairs(screen, pairs, "red")
    if len(damage) > _MOST_EVENTS:
        _paragraph(screen, f"  and {len(damage) - _MOST_EVENTS:,} more; see --json", "dim")


def _headline(screen: Screen, run: RunReader, facts: Overview) -> None:
    status, attempts = condition(run.status, facts), len(run.attempts)
    step = "before its first step" if facts.step is None else f"at step {facts.step:,}"
    name = screen.fit(run.name, max(screen.width - len(status + step) - 3, 12))
    print(f"{screen.paint(name, 'bold')}  {screen.paint(status, status_style(status))} {step}")
    print(screen.paint(shlex.quote(place(run)), "dim"))
    details = [
        f"updated {ago(facts.updated)}" if facts.updated else "",
        f"{attempts} attempts" if attempts > 1 else "",
        f"{facts.world_size} ranks" if facts.world_size > 1 else "",
        f"host {facts.host}" if facts.host else "",
        f"commit {facts.git_commit[:8]}" if facts.git_commit else "",
    ]
    _paragraph(screen, ", ".join(filter(None, details)), "dim")


def _series(screen: Screen, run: RunReader, names: list[str]) -> None:
    if not names:
        return
    longest = max(screen.measure(name) for name in ["series", *names])
    room = screen.width - 3 * (_NUMBER_WIDTH + GAP) - GAP
    spark = min(max(room - longest, _LEAST_SPARK), _MOST_SPARK)
    rows: list[list[Cell]] = [[(text, "bold") for text in ("series", "last", "min", "max", "")]]
    for series in filter(len, map(run.series, names)):
        if series.values.dtype == object:
            numbers, line = ["", "", ""], (_last_object(series), "dim")
        else:
            numbers = [_short(text) for text in statistics(series.values)]
            drawn = sparkline(series, spark, BLOCKS if screen.unicode else ASCII)
            line = drawn, "red" if NONFINITE in drawn else "cyan"
        rows.append([(series.name, ""), *((text, "") for text in numbers), line])
    widths = [*screen.widths(rows)[:-1], spark]
    widths[0] = min(widths[0], max(screen.width - sum(w + GAP for w in widths[1:]), 8))
    print()
    screen.table(rows, widths, right=range(1, 4))
    if any(row[-1][1] == "red" for row in rows):
        print(screen.paint(f"{NONFINITE} marks NaN or infinity", "dim"))


def _short(number: str) -> str:
    return number if len(number) <= _NUMBER_WIDTH else f"{float(number.replace(',', '')):.4g}"


def _last_object(series: Series) -> str:
    last = series.values[-1]
    if isinstance(last, str | float):
        return cell(last)
    return f"{len(series):,} {type(last).__name__.lower()}{'s' * (len(series) > 1)}"


def _heading(screen: Screen, text: str) -> None:
    print("\n" + screen.paint(text, "bold"))


def _pairs(screen: Screen, pairs: list[tuple[str, str]], style: str = "") -> None:
    width = min(max(screen.measure(key) for key, _ in pairs), screen.width // 2)
    for key, text in pairs:
        key = screen.fit(key, width)
        lead = screen.paint(key, style) + " " * (width - screen.measure(key))
        for line in _wrapped(screen, text, screen.width - width - 2 * GAP):
            print(f"  {lead}  {line}".rstrip())
            lead = " " * width


def _paragraph(screen: Screen, text: str, style: str) -> None:
    for line in _wrapped(screen, text, screen.width):
        print(screen.paint(line, style))


def _wrapped(screen: Screen, text: str, width: int) -> Iterable[str]:
    line = None
    for word in screen.clean(text).split(" "):
        if line is not None and screen.measure(f"{line} {word}") <= width:
            line += f" {word}"
            continue
        if line is not None:
            yield line
        *whole, line = chop_cells(word, width) or [""]
        yield from whole
    yield line or ""


def _plain(run: RunReader, names: list[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "path": without_password(run.path),
        "status": run.status,
        **asdict(overview(run)),
        "attempts": run.attempts,
        "series": {s.name: _plain_series(s) for s in filter(len, map(run.series, names))},
        "config": run.config,
        "events": msgspec.to_builtins(run.events()),
        "error": run.error,
        "damage": [without_password(text) for text in run.damage],
    }


def _plain_series(series: Series) -> dict[str, Any]:
    values, last = series.values, series.values[-1]
    facts: dict[str, Any] = {
        "kind": "number" if isinstance(last, float) else type(last).__name__.lower(),
        "points": len(series),
        "first_step": int(series.steps[0]),
        "last_step": int(series.steps[-1]),
        "last": last if isinstance(last, str | float) else None,
    }
    if isinstance(last, str):
        facts["kind"] = "text"
    if values.dtype != object:
        finite = values[np.isfinite(values)]
        low, high = (finite.min(), finite.max()) if len(finite) else (None, None)
        facts |= {"min": low, "max": high, "nonfinite": len(values) - len(finite)}
    return facts
