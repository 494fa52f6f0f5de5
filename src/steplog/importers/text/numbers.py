"""Numbers as people and spreadsheets write them in cells.

A file has one decimal mark. It is taken from the cells that can be read in only one way; if there
are none, a cell such as `1,234` stops the import.
"""

from __future__ import annotations

import re
from contextlib import suppress
from decimal import Decimal

from steplog.importers.source import SourceError, shown
from steplog.importers.text.sheet import CONFIG, Cells, Sheet

MISSING = frozenset(
    {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "\u2013", "\u2014"}
)
_WORDS = {"true": True, "false": False, "\u221e": float("inf"), "-\u221e": float("-inf")}
_SIGNS = str.maketrans("\u2212\u2013\u00a0\u202f\u2009\u2019", "--   '")
_SIGNS |= {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}  # Full-width forms.
_FORMS = {
    mark: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+|(?=[{mark}]\d))"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d{{1,4}})?(?: ?%)?"
    )
    for mark, group in (".,", ",.")
}
# What str() makes of a tensor or a NumPy scalar, when a script forgets .item().
_WRAPPED = re.compile(r"(?:tensor|np\.(?:float|int)\d+)\(([^,()\[\]]+)(?:, \w+=.*)?\)")


def read_cell(cell: str, mark: str) -> float | int | str:
    """The number, or the cell itself if it is none."""
    text = cell.translate(_SIGNS).removeprefix("'")
    if _FORMS[mark].fullmatch(text):
        digits = re.sub(r"[., '%]", lambda m: "." if m[0] == mark else "", text)
        if text.endswith("%"):
            return float(Decimal(digits).scaleb(-2))
        return int(digits) if len(digits) <= 20 and digits.lstrip("+-").isdigit() else float(digits)
    if wrapped := _WRAPPED.fullmatch(text):
        with suppress(ValueError):
            return float(wrapped[1])
    if text.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        with suppress(ValueError):
            return float(text)
    return _WORDS.get(text.lower(), cell)


def read_numbers(table: Sheet, mark: str | None, keys: list[str]) -> None:
    """Replace the cells that are numbers. In the columns `keys`, which name runs, "None" stays."""
    if table.delimiter is None:
        for name, column in table.columns.items():
            if name not in keys and not name.startswith(CONFIG):
                _read_quoted(column)
        return
    mark = mark or _decimal_mark(table, table.delimiter)
    for name, column in table.columns.items():
        missing = () if name in keys else MISSING
        if not (mark == "." and _read_plain(column)):
            cells = zip(column.rows, column.values, strict=True)
            kept = [(row, cell) for row, cell in cells if cell.lower() not in missing]
            column.rows = [row for row, _ in kept]
            column.values = [read_cell(cell, mark) for _, cell in kept]


def _read_quoted(column: Cells) -> None:
    """Read JSON's numbers in quotes, such as "NaN", in a column that holds no other text."""
    kinds = set(map(type, column.values))
    if str in kinds:
        cells = [
            (row, _unquoted(value) if isinstance(value, str) else value)
            for row, value in zip(column.rows, column.values, strict=True)
            if not (isinstance(value, str) and value.strip().lower() in MISSING)
        ]
        if len(kinds) > 1 or not any(isinstance(value, str) for _, value in cells):
            column.rows, column.values = [c[0] for c in cells], [c[1] for c in cells]


def _unquoted(text: str) -> float | int | str:
    number = text if "," in text else read_cell(text.strip(), ".")
    return text if isinstance(number, str) else number


def _read_plain(column: Cells) -> bool:
    if "_" not in "".join(column.values):  # Python would read 2024_01 as a number.
        with suppress(ValueError):
            if max(map(len, column.values), default=0) <= 20:
                with suppress(ValueError):
                    column.values = list(map(int, column.values))
                    return True
            column.values = list(map(float, column.values))
            return True
    return False


def _decimal_mark(table: Sheet, delimiter: str) -> str:
    commas = any("," in "".join(column.values) for column in table.columns.values())
    if not commas and delimiter != ";":
        return "."
    evidence: dict[str, tuple[int, str]] = {}
    doubt = None
    for column in table.columns.values():
        for row, cell in zip(column.rows, column.values, strict=True):
            if "." in cell or "," in cell:
                text = cell.translate(_SIGNS)
                marks = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
                if len(marks) == 1:
                    evidence.setdefault(marks[0], (table.lines[row], cell))
                elif marks:
                    doubt = doubt or (table.lines[row], cell)
    if len(evidence) == 2:
        (line, cell), (later, other) = sorted(evidence.values())
        raise SourceError.at(
            table.path,
            later,
            f"{shown(other)} has another decimal mark than {shown(cell)} on line {line}. "
            "Use one mark throughout.",
        )
    if doubt and not evidence:
        raise SourceError.at(
            table.path,
            doubt[0],
            f"the mark in {shown(doubt[1])} may stand for decimals or for thousands. "
            "Pass --decimal . or --decimal , to say which is the decimal mark.",
        )
    return next(iter(evidence), ".")
