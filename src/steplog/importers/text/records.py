"""JSON Lines, a JSON list of objects, and Hugging Face's trainer_state.json.

The standard library parses them, since it takes the bare NaN and Infinity that Python writes.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, Source, SourceError, shown
from steplog.importers.text.numbers import MISSING, read_cell
from steplog.importers.text.table import Cells, Sheet, add_table, step_names
from steplog.importers.text.textfiles import read_text

MAX_DEPTH = 32
_GAP = re.compile(r"[\s,\x1e]*")


def is_log(start: str) -> bool:
    """By keys with numbers for values, as the first line may be longer than `start`."""
    keys = re.findall(r'"([^"\n]{1,40})"\s*:\s*"?-?[0-9]', start)
    return start.lstrip().startswith("{") and bool(step_names(set(keys)))


def read_json_lines(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    path = source.path
    text, table, size = read_text(path, points), Sheet(path), path.stat().st_size
    for count, (line, place, record) in enumerate(_values(path, text, points), 1):
        for item in record if isinstance(record, list) else [record]:
            _add_row(table, line, item, points)
        if count % 10_000 == 0:
            options.progress(size * place // len(text), size)
    _finish(table, points, options.step)
    options.progress(size, size)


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
        _add_row(table, next(lines, 1), entry, points)
    _finish(table, points, options.step)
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


def _values(path: Path, text: str, points: SourcePoints) -> Iterator[tuple[int, int, Any]]:
    """Each value, after its line and place. A value may span lines, as when pretty-printed."""
    line, counted, place = 1, 0, 0
    while (gap := _GAP.match(text, place)) and (place := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, place), place
        try:
            value, place = _decode(path, text, place)
        except json.JSONDecodeError as error:
            if text[place] == "{" and text.find("\n", place) < 0:
                points.skip("An unfinished last line", f"line {line}")
                return
            # A line that is cut short shows its fault only on the next one.
            whole = text[place : place + 2] in ("{\n", "[\n", "[{")
            raise _not_json(path, error, "Correct or remove it.", None if whole else line) from None
        yield line, place, value


def _entry_lines(text: str) -> Iterator[int]:
    if start := re.search(r'"log_history"\s*:\s*\[', text):
        line, counted, place = 1, 0, start.end()
        while (gap := _GAP.match(text, place)) and text[(place := gap.end())] != "]":
            line, counted = line + text.count("\n", counted, place), place
            yield line
            place = _decoder.raw_decode(text, place)[1]


def _add_row(table: Sheet, line: int, record: Any, points: SourcePoints) -> None:
    if not isinstance(record, dict):
        problem = f'{shown(record)} is no object. Write each row as {{"step": 1, "loss": 2.5}}.'
        raise SourceError.at(table.path, line, problem)
    table.lines.append(line)
    _add_cells(table, record, "", 1, points)


def _add_cells(
    table: Sheet, record: dict[str, Any], prefix: str, depth: int, points: SourcePoints
) -> None:
    row, line = len(table.lines) - 1, table.lines[-1]
    if depth > MAX_DEPTH:
        raise _too_deep(table.path, line)
    for key, value in record.items():
        name = prefix + key.strip()
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], int | float):
            value = value[0]
        if isinstance(value, dict):
            _add_cells(table, value, name + "/", depth + 1, points)
        elif isinstance(value, list):
            points.skip(f"A list in {shown(name)}", f"line {line}")
        elif value is not None:
            column = table.columns.get(name) or table.columns.setdefault(name, Cells())
            if column.rows and column.rows[-1] == row:
                problem = f"two keys give the name {shown(name)}. Rename one."
                raise SourceError.at(table.path, line, problem)
            column.rows.append(row)
            column.values.append(value)


def _finish(table: Sheet, points: SourcePoints, step: str | None) -> None:
    """Read numbers in quotes, such as "NaN", in columns that hold no other text."""
    for column in table.columns.values():
        kinds = set(map(type, column.values))
        if str in kinds:
            cells = [
                (row, _unquoted(value) if isinstance(value, str) else value)
                for row, value in zip(column.rows, column.values, strict=True)
                if not (isinstance(value, str) and value.strip().lower() in MISSING)
            ]
            if len(kinds) > 1 or not any(isinstance(value, str) for _, value in cells):
                column.rows, column.values = [c[0] for c in cells], [c[1] for c in cells]
    add_table(table, points, step)


def _unquoted(text: str) -> float | int | str:
    number = text if "," in text else read_cell(text.strip(), ".")
    return text if isinstance(number, str) else number


def _too_deep(path: Path, line: int) -> SourceError:
    return SourceError.at(path, line, f"it nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _not_json(
    path: Path, error: json.JSONDecodeError, cure: str, line: int | None = None
) -> SourceError:
    near = shown(error.doc[max(0, error.pos - 15) : error.pos + 25])
    problem = f"this is not JSON ({error.msg}, near {near}). {cure}"
    return SourceError.at(path, line or error.lineno, problem)
