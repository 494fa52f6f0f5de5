"""The time of each row, from a column of Unix times, of dates, or of a spreadsheet's serials."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from steplog._base.python310 import from_iso_format
from steplog.importers.source import shown
from steplog.importers.text.sheet import TIME_NAMES, Sheet, plain

_DAY_ZERO = datetime(1899, 12, 30)  # Of a spreadsheet, in local time.
_SERIAL_DAYS = (36_526, 73_051)  # The years 2000 to 2099.
# What spreadsheets make of ISO 8601.
_DAYS = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d/%m/%y", "%d %b %Y")
_CLOCKS = (" %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")


def take_times(table: Sheet, notes: list[str]) -> np.ndarray:
    """Each row's time. A row without one takes that of the row before."""
    names = {name: plain(name) for name in table.columns}
    for name in [name for choice in TIME_NAMES for name in names if names[name] == choice]:
        column = table.columns[name]
        if column.values and (found := _unix_seconds(name, column.values, notes)) is not None:
            del table.columns[name]
            before = np.searchsorted(column.rows, np.arange(len(table.lines)), side="right") - 1
            return found.take(before, mode="clip")
    return np.full(len(table.lines), table.path.stat().st_mtime)


def _unix_seconds(name: str, values: list[Any], notes: list[str]) -> np.ndarray | None:
    """None if these are no dates: a column called `time` often holds durations."""
    if isinstance(values[0], str):
        return _written_dates(name, values, notes)
    try:
        numbers = np.array(values, np.float64)
    except (ValueError, OverflowError):
        return None
    for unit in (1, 1e3, 1e6, 1e9):
        if ((numbers >= 1e9 * unit) & (numbers < 5e9 * unit)).all():
            return numbers / unit
    if ((numbers >= _SERIAL_DAYS[0]) & (numbers < _SERIAL_DAYS[1])).all():
        return _serial_dates(name, numbers, notes)
    return None


def _written_dates(name: str, cells: list[Any], notes: list[str]) -> np.ndarray | None:
    readings = []
    with suppress(ValueError, TypeError):
        readings.append(list(map(from_iso_format, cells)))
    for form in [] if readings else [day + clock for day in _DAYS for clock in _CLOCKS]:
        with suppress(ValueError, TypeError):
            readings.append([datetime.strptime(cell, form) for cell in cells])
    problem = "is not all dates"
    if any(other != readings[0] for other in readings):
        problem = f"does not tell its days from its months, as in {shown(cells[0])}"
    elif readings:
        with suppress(ValueError, OverflowError, OSError):
            seconds = np.array([date.timestamp() for date in readings[0]])
            if any(date.tzinfo is None for date in readings[0]):
                notes.append(f"{shown(name)} has no time zone: read as local time.")
            return seconds
    notes.append(f"{shown(name)} {problem}, so it is kept as text. Write times in ISO 8601.")
    return None


def _serial_dates(name: str, days: np.ndarray, notes: list[str]) -> np.ndarray | None:
    dates = [_DAY_ZERO + timedelta(milliseconds=round(day * 86_400_000)) for day in days.tolist()]
    example = f"{days[0]:.11g} is {dates[0]:%Y-%m-%d %H:%M:%S}"
    # Durations of that size go up and down, or add up to more than a year's days.
    if plain(name) == "time" and ((np.diff(days) < 0).any() or days[-1] - days[0] > 366):
        notes.append(
            f"{shown(name)} is kept as a series. If it holds a spreadsheet's serial dates "
            f"({example}), call it timestamp."
        )
        return None
    notes.append(
        f"{shown(name)} holds a spreadsheet's serial dates ({example}): read as local time. "
        "If they are durations, rename the column."
    )
    return np.array([date.timestamp() for date in dates])
