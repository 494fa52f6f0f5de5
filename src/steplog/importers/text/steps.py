"""Which column of a table is the step, and each row's step."""

from __future__ import annotations

import re
from itertools import pairwise
from typing import Any

import numpy as np

from steplog.importers.points import SourcePoints
from steplog.importers.source import SourceError, shown
from steplog.importers.text.sheet import EPOCH_NAMES, Cells, Sheet, no_step, plain, step_names

_BATCH_NAMES = ("batch", "batchidx", "batchindex", "batchid", "batchnum", "minibatch")
_OUT_OF = re.compile(r"\[?(\d{1,18}) ?/ ?\d+\]?")  # Epoch 3/10


def take_steps(
    table: Sheet, points: SourcePoints, wanted: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's step, and whether it has one. The step's column is taken out of the table."""
    names = step_names(table.columns, wanted)
    if not names:
        raise no_step(table.path, table.lines[0], table.columns, wanted)
    batches = [name for name in table.columns if plain(name) in _BATCH_NAMES]
    table.columns |= {name: _counted(table.columns[name]) for name in names + batches}
    name = names[0] if wanted else _choose(table, names, batches)
    rivals = [other for other in names if other != name and plain(other) not in EPOCH_NAMES]
    if not wanted and (rivals or name != names[0] or plain(name) in EPOCH_NAMES):
        points.notes.append(f"The step is {shown(name)}. To use another, pass --step.")
    column = table.columns.pop(name)
    for other in rivals:  # One key spelled in two ways, such as "Step" on some lines.
        twin = table.columns[other]
        if plain(other) == plain(name) and set(twin.rows).isdisjoint(column.rows):
            column = Cells(column.rows + twin.rows, column.values + twin.values)
            del table.columns[other]
    for row, value in zip(column.rows, column.values, strict=True):
        if not _is_step(value):
            raise SourceError.at(
                table.path,
                table.lines[row],
                f"{shown(name)} is {shown(value)}, and a step must be a whole number of 64 bits. "
                "Correct or remove the line, or name another step with --step.",
            )
    steps, stepped = np.zeros(len(table.lines), np.int64), np.zeros(len(table.lines), bool)
    steps[column.rows], stepped[column.rows] = list(map(int, column.values)), True
    if not stepped.all() and _place_summaries(table, steps, stepped):
        points.notes.append(f"A row with an epoch and no {shown(name)} has that of the row before.")
    if len(lacking := np.flatnonzero(~stepped)):
        points.skip(f"A row with no {shown(name)}", f"line {table.lines[lacking[0]]}", len(lacking))
    return steps, stepped


def _choose(table: Sheet, names: list[str], batches: list[str]) -> str:
    """The likeliest by its name, unless the rows show that another column counts them."""
    name = names[0]
    for outer in names[1:]:
        # In a row for each episode, `steps` is the episode's length. Epochs are counted through.
        if plain(outer) in EPOCH_NAMES[1:]:
            moves = _moves(table, outer, name)
            if not any(goes == 0 for goes, _ in moves) and any(a > 0 >= b for a, b in moves):
                return outer
    if plain(name) in EPOCH_NAMES:
        for batch in batches:
            within = [b > 0 for a, b in _moves(table, name, batch) if a == 0]
            if 2 * sum(within) > len(within):  # A batch's size does not rise.
                return batch
    return name


def _moves(table: Sheet, first: str, second: str) -> list[tuple[int, int]]:
    """How two columns change between the rows that have both. Empty unless both could be steps."""
    one, other = table.columns[first], table.columns[second]
    if not all(map(_is_step, one.values + other.values)):
        return []
    by_row = dict(zip(other.rows, other.values, strict=True))
    both = [(v, by_row[row]) for row, v in zip(one.rows, one.values, strict=True) if row in by_row]
    return [(c - a, d - b) for (a, b), (c, d) in pairwise(both)]


def _counted(column: Cells) -> Cells:
    """`3/10` is 3, if the whole column is written so."""
    counts = []
    for value in column.values:
        if not isinstance(value, str) or not (match := _OUT_OF.fullmatch(value)):
            return column
        counts.append(int(match[1]))
    return Cells(column.rows, counts)


def _is_step(value: Any) -> bool:
    return not isinstance(value, str | bool) and -(2**63) <= value < 2**63 and not value % 1


def _place_summaries(table: Sheet, steps: np.ndarray, stepped: np.ndarray) -> bool:
    """A row that has only its epoch sums that up, so it gets the last step that was logged."""
    is_summary = np.zeros(len(steps), bool)
    for name, column in table.columns.items():
        if plain(name) in EPOCH_NAMES:
            is_summary[column.rows] = True
    latest = np.maximum.accumulate(np.where(stepped, np.arange(len(steps)), -1))
    is_summary &= ~stepped & (latest >= 0)
    steps[is_summary], stepped[is_summary] = steps[latest[is_summary]], True
    return bool(is_summary.any())
