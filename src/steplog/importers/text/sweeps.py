"""A table with a column that names the run gives several runs, and their settings."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import compress, pairwise
from operator import ne
from typing import Any
from unicodedata import normalize

from steplog.importers.source import SourceError, listed
from steplog.importers.text.numbers import MISSING, read_cell
from steplog.importers.text.sheet import (
    CONFIG,
    LABEL_NAMES,
    SPLIT_NAMES,
    TIME_NAMES,
    Cells,
    Sheet,
    plain,
    step_names,
)

MAX_RUNS = 10_000
# As `plain` spells them. The first kind names a run outright, the second only if steps repeat.
_RUN_NAMES = tuple(
    word + end for word in ("run", "trial", "experiment", "exp") for end in ("", "id", "name")
)
_SETTING_NAMES = (
    *("name", "model", "modelname", "arch", "architecture", "method", "algorithm", "algo"),
    *("optimizer", "variant", "config", "version", "seed", "fold", "rank"),
)
# These name runs only where they are swept. So does any column before the step's.
_HYPERPARAMETERS = (
    *("lr", "learningrate", "batchsize", "weightdecay", "momentum", "dropout", "activation"),
    *("hiddensize", "hiddendim", "layers", "numlayers", "dataset", "task", "env"),
)
_ROLES = (*LABEL_NAMES, *SPLIT_NAMES, *TIME_NAMES, "value")
_MOST_SWEPT = 1000  # More passes than these are episodes.


def may_name_run(name: str) -> bool:
    return plain(name) in _RUN_NAMES + _SETTING_NAMES and not name.startswith(CONFIG)


def run_columns(sheet: Sheet) -> list[str]:
    """Those that may name the run and that vary, the likeliest first."""
    names = list(filter(may_name_run, sheet.columns))
    if any(plain(name) == "value" for name in sheet.columns):
        names = [name for name in names if plain(name) not in LABEL_NAMES]
    names.sort(key=lambda name: (_RUN_NAMES + _SETTING_NAMES).index(plain(name)))
    return [name for name in names if len(set(sheet.columns[name].values)) > 1]


def may_be_swept(names: list[str]) -> list[str]:
    steps = step_names(names)
    first = min(map(names.index, steps), default=0)
    return [
        name
        for place, name in enumerate(names)
        if (place < first or plain(name) in _HYPERPARAMETERS)
        and plain(name) not in _ROLES
        and name
        and not may_name_run(name)
        and not name.startswith(CONFIG)
    ]


def swept(sheet: Sheet, wanted: str | None, strays: bool = False) -> dict[str, list[Any]]:
    """The columns that change where the step starts over, and nowhere else, with each row's value.

    With `strays`, the sheet is a file's two ends, so that one other change is allowed.
    """
    size, steps = len(sheet.lines), step_names(sheet.columns, wanted)
    if not steps or not size or not (names := may_be_swept(list(sheet.columns))):
        return {}
    counts = _filled(sheet.columns[steps[0]], size)
    overs = {row for row in _changes(counts) if counts[row] == counts[0]}
    if not 0 < len(overs) < _MOST_SWEPT:
        return {}
    found, edges = {}, [0, *sorted(overs), size]
    for name in names:
        column = sheet.columns[name]
        if 2 * len(column.rows) > size and not _is_constant(column.values):  # No result at the end.
            changes = _changes(cells := _filled_by_pass(column, edges))
            if changes & overs and len(changes - overs) <= strays:
                found[name] = cells
    return found


def _filled_by_pass(column: Cells, edges: list[int]) -> list[Any]:
    """A cell without a value takes that of its neighbours between the same two `edges`."""
    cells: list[Any] = [None] * edges[-1]
    for row, value in zip(column.rows, column.values, strict=True):
        cells[row] = value
    for first, stop in pairwise(edges):
        held = _first_value(cells[first:stop])
        for row in range(first, stop):
            held = cells[row] = held if _is_missing(cells[row]) else cells[row]
    return cells


def _first_value(cells: list[Any]) -> Any:
    """If all say "None" or the like, that is the setting."""
    return next((cell for cell in cells if not _is_missing(cell)), cells[0])


def _is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.lower() in MISSING)


def _changes(values: list[Any]) -> set[int]:
    return set(compress(range(1, len(values)), map(ne, values[1:], values)))


def run_of_each_row(sheet: Sheet, wanted: str | None) -> tuple[list[str], list[str]]:
    """The columns that tell the runs apart, and each row's run. Empty if it is all one run."""
    size, steps = len(sheet.lines), step_names(sheet.columns, wanted)
    candidates = {name: _filled(sheet.columns[name], size) for name in run_columns(sheet)}
    candidates |= swept(sheet, wanted)
    if not candidates or not steps:
        return [], []
    # What a row is about. Two rows about the same cannot both show in one run.
    about = [*steps, *(n for n in sheet.columns if plain(n) in LABEL_NAMES + SPLIT_NAMES)]
    columns = (_filled(sheet.columns[n], size) for n in about if n not in candidates)
    subjects = _numbered(list(zip(*columns, strict=True)) or [()] * size)
    keys, runs, distinct = list[str](), [""] * size, len(set(subjects))
    for name, cells in candidates.items():
        labels = {cell: _label(name, cell) for cell in set(cells)}
        finer = [
            f"{run},{labels[c]}" if run else labels[c] for run, c in zip(runs, cells, strict=True)
        ]
        count = len(set(zip(finer, subjects, strict=True)))
        are_long = count >= 1.5 * len(set(finer))
        # A seed for each episode tells rows apart too, and so does a trial that counts them.
        tells_apart = count > distinct and (are_long or plain(name) != "seed")
        if tells_apart or (are_long and not keys and plain(name) in _RUN_NAMES):
            keys, runs, distinct = [*keys, name], finer, count
    if len(set(runs)) > MAX_RUNS:
        problem = f"{listed(keys)} names more than the limit of {MAX_RUNS:,} runs."
        raise SourceError.at(sheet.path, None, f"{problem} Split the file, or rename the column.")
    return (keys, runs) if keys else ([], [])


def share_rows(
    sheet: Sheet, keys: list[str], runs: list[str], wanted: str | None
) -> dict[str, Sheet]:
    """A sheet for each run. A column that is constant within every run becomes their config."""
    parts = {run: sheet.share([], {}) for run in dict.fromkeys(runs)}
    owners, new_rows = [parts[run] for run in runs], []
    for part, line in zip(owners, sheet.lines, strict=True):
        new_rows.append(len(part.lines))
        part.lines.append(line)
    for name, column in sheet.columns.items():
        for row, value in zip(column.rows, column.values, strict=True):
            columns = owners[row].columns
            own = columns.get(name) or columns.setdefault(name, Cells())
            own.rows.append(new_rows[row])
            own.values.append(value)
    settings = dict.fromkeys([*keys, *_constant_columns(sheet, list(parts.values()), keys, wanted)])
    note = f"The file holds {len(parts):,} runs, told apart by {listed(keys)}."
    note += f" Their config has {listed(list(settings))}."
    step = step_names(sheet.columns, wanted)[0]
    for part in parts.values():
        for name in [name for name in part.columns if name in settings]:
            part.config[name] = _first_value(part.columns.pop(name).values)
        part.notes.append(note)
        if not step_names(part.columns, wanted):  # It has only been announced so far.
            part.columns[step] = Cells()
    return parts


def take_config(sheet: Sheet) -> None:
    """The last value of each column below `config`. A number that changes is a series as well."""
    for name in [name for name in sheet.columns if name.startswith(CONFIG)]:
        values = sheet.columns[name].values
        if not all(isinstance(value, int | float) for value in values) or _is_constant(values):
            del sheet.columns[name]
        *above, key = name.split("/")[1:]
        within = sheet.config
        for each in above:
            if not isinstance(within.get(each), dict):
                within[each] = {}
            within = within[each]
        if values and (values[-1] is not None or key not in within):
            within[key] = values[-1]


def _constant_columns(
    sheet: Sheet, parts: list[Sheet], keys: list[str], wanted: str | None
) -> list[str]:
    if all(len(part.lines) == 1 for part in parts):
        return []
    is_long = any(plain(name) == "value" for name in sheet.columns)
    taken = {*keys, *step_names(sheet.columns), *step_names(sheet.columns, wanted)}
    free = [n for n in sheet.columns if n not in taken and not n.startswith(CONFIG)]
    free = [name for name in free if plain(name) not in _ROLES]
    # A result that each run gives once, in its last row, is no setting.
    varying = {
        name
        for part in parts
        for name, column in part.columns.items()
        if len(column.rows) < len(part.lines) or not _is_constant(column.values)
    }
    constant = [name for name in free if name not in varying]
    return constant if is_long or len(constant) < len(free) else []


def _is_constant(values: list[Any]) -> bool:
    return all(value == values[0] for value in values)


def _filled(column: Cells, size: int) -> list[Any]:
    """An empty cell stands for the one above it, as where a spreadsheet merged them."""
    if len(column.rows) == size or not column.rows:
        return column.values or [None] * size
    firsts, stops = [0, *column.rows[1:]], [*column.rows[1:], size]
    spans = zip(column.values, firsts, stops, strict=True)
    return [value for value, first, stop in spans for _ in range(first, stop)]


def _numbered(items: list[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


def _label(column: str, cell: object) -> str:
    text = normalize("NFC", str(cell))
    is_word = any(map(str.isalpha, text)) and isinstance(read_cell(text, "."), str)  # Not 1e-3.
    return text if is_word and cell is not None else f"{column}={text}"
