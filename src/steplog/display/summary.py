"""A run as plain text for a terminal."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable

import numpy as np

from steplog._base.escaping import printable
from steplog._base.formatting import format_number
from steplog.store.read.series import Series

_HEADER = ("series", "points", "last", "min", "max")
_NAME_WIDTH = 60  # A longer name is shown whole, but does not widen the other lines.
_TEXT_WIDTH = 32


def summarize(
    name: str, path: str, status: str, error: str | None, attempts: int, series: Iterable[Series]
) -> str:
    rows, ends = [], []
    for one in series:
        if len(one):
            rows.append((printable(one.name), f"{len(one):,}", *statistics(one.values)))
            ends += [one.steps[0], one.steps[-1]]
    facts = {
        "Run": name,
        "Where": path,
        "Status": status + (f" ({attempts} attempts)" if attempts > 1 else ""),
        "Error": (error or "").strip().rpartition("\n")[2],
        "Steps": f"{min(ends):,} to {max(ends):,}" if ends else "none",
    }
    lines = [f"{label:<8}{printable(text)}" for label, text in facts.items() if text]
    if rows:
        lines += ["", *_table([_HEADER, *rows])]
    return "\n".join(lines)


def statistics(values: np.ndarray) -> tuple[str, str, str]:
    """The last, lowest and highest value, for display."""
    if values.dtype == object:
        return cell(values[-1]), "", ""
    # As in a series' `high`, NaN is highest: one NaN step must show.
    return cell(values[-1]), cell(np.fmin.reduce(values)), cell(values.max())


def cell(value: object) -> str:
    if isinstance(value, float):
        return format_number(value)
    return printable(value, _TEXT_WIDTH) if isinstance(value, str) else type(value).__name__


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [min(max(map(_width, column)), _NAME_WIDTH) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[0] + gaps[0], *map(str.__add__, gaps[1:], row[1:])]
        lines.append("  ".join(cells).rstrip())
    return lines


def _width(text: str) -> int:
    """In terminal cells."""
    spacing = (c for c in text if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)
