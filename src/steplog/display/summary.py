"""A run, its values and its settings as plain text."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from rich.cells import cell_len

from steplog._base.escaping import printable
from steplog._base.formatting import format_number
from steplog.analysis.configs import spell_setting
from steplog.analysis.failure import failure
from steplog.analysis.health.verdicts import verdict
from steplog.analysis.labels import label
from steplog.analysis.overview import describe_attempts, describe_parent, own_steps
from steplog.store.read.series import Series
from steplog.store.read.snapshot import Snapshot
from steplog.values import type_of

Config = Mapping[str, Any]  # under dotted keys

_HEADER = ("series", "points", "last", "min", "max", "")
_NAME_WIDTH = 60  # A longer name is shown whole, but does not widen the other lines.
_TEXT_WIDTH = 32


def summarize(run: Snapshot) -> str:
    """For `Snapshot.read`."""
    rows, ends, attempts, apart = [], [], describe_attempts(run), own_steps(run)
    for one in (points.as_series(name) for name, points in run.everything()):
        if len(one):
            numbers = *statistics(one.values), nonfinite(one.values)
            rows.append((printable(one.name), f"{len(one):,}", *numbers))
            ends += [] if one.name.startswith(apart) else [one.steps[0], one.steps[-1]]
    facts = {
        "Run": label(run.given_name, run.path),
        "Where": run.path,
        "Parent": describe_parent(run),
        "Status": run.status + (f" ({attempts})" if attempts else ""),
        "Error": failed.brief if (failed := failure(run)) else "",
        "Health": f"{found.health}: {found.reason}" if (found := verdict(run)) else "",
        "Tags": ", ".join(run.tags),
        "Notes": run.notes or "",
        "Steps": f"{min(ends):,} to {max(ends):,}" if ends else "none",
    }
    lines = [f"{what:<8}{printable(text)}" for what, text in facts.items() if text]
    if rows:
        lines += ["", *_table([_HEADER, *rows])]
    return "\n".join(lines)


def statistics(values: np.ndarray) -> tuple[str, str, str]:
    """The last value, and the lowest and highest finite one: a NaN must not hide a spike."""
    if values.dtype == object:
        return cell(values[-1]), "", ""
    if not len(finite := values[np.isfinite(values)]):
        return cell(values[-1]), "-", "-"
    return cell(values[-1]), cell(finite.min()), cell(finite.max())


def nonfinite(values: np.ndarray) -> str:
    """What `statistics` leaves out, such as "2 nan, 1 inf"."""
    if values.dtype == object:
        return ""
    counts = {"nan": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def cell(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    return printable(value, _TEXT_WIDTH) if isinstance(value, str) else type(value).__name__


def best_cell(value: float, last: float) -> str:
    """A run that diverged must not pass for its best value."""
    diverged = math.isfinite(value) and not math.isfinite(last)
    return cell(value) + (f" (now {cell(last)})" if diverged else "")


def setting(config: Config, key: str) -> str:
    """A config value on one line."""
    return spell_setting(config[key]) if key in config else "-"


def kinds(series: Series) -> str:
    """What it holds besides numbers, such as "histograms"."""
    return " and ".join({kind.plural: None for kind in map(type_of, series.values) if kind})


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [min(max(map(cell_len, column)), _NAME_WIDTH) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]
        lines.append("  ".join(cells).rstrip())
    return lines
