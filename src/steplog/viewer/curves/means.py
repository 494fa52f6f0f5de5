"""One line for a group of runs: their mean and sample standard deviation at each x."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from steplog.viewer.curves.smoothing import MOST_EVALUATIONS
from steplog.viewer.tracks.buckets import Vector

Json = dict[str, Any]


def combined(lines: Mapping[str, Json]) -> Json:
    """Of whole lines with their shapes, by run. Each counts only within its own range of x."""
    xs = np.sort(np.concatenate([np.array(line["x"], float) for line in lines.values()]))
    x = xs[np.append(True, xs[1:] > xs[:-1])]
    longest = max(lines, key=lambda run: len(lines[run]["x"]))
    if len(x) > (most := max(len(lines[longest]["x"]), MOST_EVALUATIONS)):
        x = x[np.linspace(0, len(x) - 1, most).round().astype(int)]
    value, deviation, n = _moments([_at(x, line, line["value"]) for line in lines.values()])
    y, spread, _ = _moments([_at(x, line, line["shape"]["y"]) for line in lines.values()])
    nearest = _at(x, lines[longest], range(len(lines[longest]["x"])), None).round().astype(int)
    columns = {"x": x, "value": value, "deviation": deviation, "n": n, "y": y, "spread": spread}
    for name in "since", "step", "last_step":
        columns[name] = np.array(lines[longest][name])[nearest]
    return {name: column.tolist() for name, column in columns.items()} | {
        "run": longest,
        "as_logged": all(line["shape"]["as_logged"] for line in lines.values()),
        "spikes": [
            spike | {"run": run, "index": int(np.abs(x - line["x"][spike["index"]]).argmin())}
            for run, line in lines.items()
            for spike in line["shape"]["spikes"]
        ],
    }


def brief(line: Json) -> Json:
    """What a member's line tells beside its values. A stretch of NaNs has only its first mark."""
    if "step" not in line:
        return line
    marks = line["nonfinite"]
    buckets = np.searchsorted(line["last_step"], [mark["step"] for mark in marks])
    firsts = [marks[i] for i in np.flatnonzero(np.diff(buckets, prepend=-2) > 1)]
    return {"nonfinite": firsts} | {key: line[key] for key in ("provisional", "unplaced")}


def _at(x: Vector, line: Json, values: Any, outside: float | None = np.nan) -> Vector:
    """The line's `values` at `x`. Next to one that is not finite, they are NaN."""
    order = np.argsort(line["x"], kind="stable")
    numbers = np.array(values, float)[order]
    numbers[np.isinf(numbers)] = np.nan
    found: Vector = np.interp(x, np.array(line["x"], float)[order], numbers, outside, outside)
    return found


def _moments(rows: list[Vector]) -> tuple[Vector, Vector, Vector]:
    """The mean, sample deviation and count of the finite values in each column."""
    table = np.array(rows)
    n = (known := np.isfinite(table)).sum(axis=0)
    with np.errstate(all="ignore"):
        mean = np.where(known, table, 0).sum(axis=0) / n
        # Rounding must not give equal runs a mean beside their value, or a spread.
        mean = mean.clip(np.fmin.reduce(table), np.fmax.reduce(table))
        squares = np.where(known, (table - mean) ** 2, 0).sum(axis=0)
        return mean, np.sqrt(squares / np.maximum(n - 1, 1)), n
