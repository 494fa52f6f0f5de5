"""JSON Lines, a JSON list of objects, and Hugging Face's trainer_state.json.

The standard library parses them, since it takes the bare NaN and Infinity that Python writes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, SourceError, shown
from steplog.importers.text import runs
from steplog.importers.text.dialects import dialect_of
from steplog.importers.text.numbers import read_numbers
from steplog.importers.text.sheet import (
    CONFIG,
    ROW,
    Cells,
    Sheet,
    may_be_data,
    names_a_result,
    step_names,
)
from steplog.importers.text.sweeps import take_config
from steplog.importers.text.table import add_table
from steplog.importers.text.textfiles import read_text

MAX_DEPTH = 32
MAX_TORN_LINES = 1000
_TORN = "A torn line"
_COLUMN = r'"([^"\n]{1,40})"\s*:\s*\[\s*-?[0-9]'
_GAP = re.compile(r"[\s,\x1e]*")
_NEXT_ROW = re.compile(r"\s*(\{|\Z)")


def is_log(start: str, step: str | None = None) -> bool:
    """By keys with numbers for values, as the first row may be longer than `start`.

    One object alone is a log's first row only if it is a whole line, unlike a file of settings.
    """
    start = start.lstrip()
    if not re.match(r"(\[\s*)?\{", start):
        return False
    keys = re.findall(r'"([^"\n]{1,40})"\s*:\s*"?-?[0-9]', start)
    steps = set(keys if step == ROW else step_names(set(keys), step))
    if is_by_columns(start, step):
        return True
    if may_be_data(set(keys), step):
        return False
    if start[0] == "[":  # So is many a data set, which has no fractions.
        is_repeated = sum(key in steps for key in keys) > 1
        return is_repeated and re.search(r'"\s*:\s*-?[0-9]+\.[0-9]', start) is not None
    if not steps:
        return False
    try:
        end = json.JSONDecoder().raw_decode(start)[1]
    except (ValueError, RecursionError):  # It is longer than `start`, or damaged.
        return not start.startswith("{\n")
    return "{" in start[end:] or ("\n" in start[end:] and "\n" not in start[:end])


def is_by_columns(start: str, step: str | None) -> bool:
    """Whether it is one object with a list of numbers for each column.

    One of them must sound like a result, since a grid of settings has the same shape.
    """
    if not re.match(rf"\s*\{{\s*{_COLUMN}", start) or "\n{" in start.lstrip():
        return False
    names = re.findall(_COLUMN, start)
    has_step = step == ROW or step_names(names, step) or (not step and dialect_of(names).has_step)
    return bool(has_step) and names_a_result(names)


def _parse(path: Path, text: str, step: str | None, progress: Callable[[float], None]) -> Sheet:
    table, by_columns = Sheet(path), is_by_columns(text[: 2**22], step)
    for count, (line, place, record) in enumerate(_values(table, text), 1):
        if by_columns and count == 1:
            record = _as_rows(table, record, step)
        for item in record if isinstance(record, list) else [record]:
            _add_row(table, line, item)
        if count % 10_000 == 0:
            progress(place / len(text))
    return table


def _as_rows(table: Sheet, record: dict[str, Any], step: str | None) -> list[dict[str, Any]]:
    columns = {key: value for key, value in record.items() if isinstance(value, list)}
    size = next((len(columns[name]) for name in step_names(columns, step)), None)
    for key in record:
        if key not in columns or size not in (None, len(columns[key])):
            table.skips.add("A key that has no list as long as the steps", shown(key))
            columns.pop(key, None)
    return [dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values())]


def _names(start: str, step: str | None) -> list[str]:
    return list(dict.fromkeys(re.findall(r'"([^"\n]{1,40})"\s*:', start)))


_SYNTAX = runs.Syntax(_parse, _names)
read_json_lines = partial(runs.read_run, _SYNTAX)
find_runs = partial(runs.find_runs, _SYNTAX)


def read_trainer_state(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    path = source.path
    text, table, size = read_text(path, points), Sheet(path), path.stat().st_size
    try:
        state, end = _decode(path, text, len(text) - len(text.lstrip()))
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, len(text) - len(text[end:].lstrip()))
    except json.JSONDecodeError as error:
        raise _not_json(path, error, "Correct it, or import an earlier checkpoint.") from None
    if not isinstance(state, dict) or not isinstance(state.get("log_history"), list):
        problem = "it has no list called log_history. Pass the file that a Trainer saved."
        raise SourceError.at(path, 1, problem)
    lines = _entry_lines(text)
    for entry in state["log_history"]:
        _add_row(table, next(lines, 1), entry)
    read_numbers(table, None, [])
    take_config(table)
    add_table(table, points, options.step)
    settings = ("max_steps", "num_train_epochs", "train_batch_size")
    for name in (*settings, "logging_steps", "eval_steps", "save_steps", "trial_name"):
        if isinstance(state.get(name), int | float | str):
            points.config[name] = state[name]
    options.progress(size, size)


def _pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if repr(value) != repr(record[key]):
                raise KeyError(key)
    return record


_decoder = json.JSONDecoder(
    object_pairs_hook=_pairs,
    parse_int=lambda digits: int(digits) if len(digits) <= 20 else float(digits),
)


def _decode(path: Path, text: str, place: int) -> tuple[Any, int]:
    try:
        return _decoder.raw_decode(text, place)
    except RecursionError:
        raise _too_deep(path, text.count("\n", 0, place) + 1) from None
    except KeyError as error:
        problem = f"the object that starts here has {shown(error.args[0])} twice. Keep one."
        raise SourceError.at(path, text.count("\n", 0, place) + 1, problem) from None


def _values(table: Sheet, text: str) -> Iterator[tuple[int, int, Any]]:
    """Each value, after its line and place. A value may span lines, as when pretty-printed."""
    path, line, counted, place = table.path, 1, 0, 0
    while (gap := _GAP.match(text, place)) and (place := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = _decode(path, text, place)
        except json.JSONDecodeError as error:
            if text[place] == "{" and text.find("\n", place) < 0:
                table.skips.add("An unfinished last line", f"line {line}")
                return
            after = _after_tear(text, place)
            if after is not None and table.skips.counts[_TORN] < MAX_TORN_LINES:
                table.skips.add(_TORN, f"line {line}", damaged=True)
                place = after
                continue
            # A line that is cut short shows its fault only on the next one.
            whole = text[place : place + 2] in ("{\n", "[\n", "[{")
            raise _not_json(path, error, "Correct or remove it.", None if whole else line) from None
        yield line, place, value


def _after_tear(text: str, place: int) -> int | None:
    """Where the rows go on, if a killed job cut the one at `place` short. None for other faults."""
    end = text.find("\n", place)
    if text[place] != "{" or not _NEXT_ROW.match(text, end):
        return None
    line = text[place:end].rstrip()
    for brace in re.finditer(r'(?<=.)\{\s*"', line):  # The next job appends to the same line.
        with suppress(ValueError, KeyError, RecursionError):
            if _decoder.raw_decode(line, brace.start())[1] == len(line):
                return place + brace.start()
    try:
        _decoder.raw_decode(line)
    except json.JSONDecodeError as error:  # It is sound but for its last word.
        if error.msg.startswith("Unterminated") or not re.search(r"[]:,}]", line[error.pos :]):
            return end
    return None


def _entry_lines(text: str) -> Iterator[int]:
    if start := re.search(r'"log_history"\s*:\s*\[', text):
        line, counted, place = 1, 0, start.end()
        while (gap := _GAP.match(text, place)) and text[(place := gap.end())] != "]":
            line, counted = line + text.count("\n", counted, place), place
            yield line
            place = _decoder.raw_decode(text, place)[1]


def _add_row(table: Sheet, line: int, record: Any) -> None:
    if not isinstance(record, dict):
        problem = f'{shown(record)} is no object. Write each row as {{"step": 1, "loss": 2.5}}.'
        raise SourceError.at(table.path, line, problem)
    table.lines.append(line)
    _add_cells(table, record, "", 1)


def _add_cells(table: Sheet, record: dict[str, Any], prefix: str, depth: int) -> None:
    row, line = len(table.lines) - 1, table.lines[-1]
    if depth > MAX_DEPTH:
        raise _too_deep(table.path, line)
    is_setting = prefix.startswith(CONFIG)  # Which may be a list, null or empty.
    for key, value in record.items():
        name = prefix + key.strip()
        if isinstance(value, list) and not is_setting:
            if len(value) != 1 or not isinstance(value[0], int | float):
                table.skips.add(f"A list in {shown(name)}", f"line {line}")
                continue
            value = value[0]
        if isinstance(value, dict) and (value or not is_setting):
            _add_cells(table, value, name + "/", depth + 1)
        elif value is not None or is_setting:
            column = table.columns.get(name) or table.columns.setdefault(name, Cells())
            if column.rows and column.rows[-1] == row:
                problem = f"two keys give the name {shown(name)}. Rename one."
                raise SourceError.at(table.path, line, problem)
            column.rows.append(row)
            column.values.append(value)


def _too_deep(path: Path, line: int) -> SourceError:
    return SourceError.at(path, line, f"it nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _not_json(
    path: Path, error: json.JSONDecodeError, cure: str, line: int | None = None
) -> SourceError:
    near = shown(error.doc[max(0, error.pos - 15) : error.pos + 25])
    problem = f"this is not JSON ({error.msg}, near {near}). {cure}"
    return SourceError.at(path, line or error.lineno, problem)
