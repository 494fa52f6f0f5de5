"""Text files to runs. A file may hold several, and TensorBoard's page gives a file a series."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steplog.importers.points import SourcePoints, order_by_time
from steplog.importers.remembering import remembered, version_of
from steplog.importers.source import (
    ReadOptions,
    SearchScope,
    Sighting,
    Source,
    SourceError,
    as_folder_name,
    reading,
    shown,
)
from steplog.importers.text import dialects, sweeps
from steplog.importers.text.numbers import read_numbers
from steplog.importers.text.sheet import ROW, Sheet, step_names
from steplog.importers.text.table import add_table
from steplog.importers.text.textfiles import read_ends, read_start, read_text
from steplog.store.format.schema import StoredObject


class Syntax(NamedTuple):
    """How one kind of text file spells a table."""

    #: From a file's path and text, and --step. The last argument is told the share that is done.
    parse: Callable[[Path, str, str | None, Callable[[float], None]], Sheet]
    names: Callable[[str, str | None], list[str]]  # Of the columns, by the file's start.


def find_runs(syntax: Syntax, seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    found: list[Sighting] = []
    charts: dict[Path, list[Path]] = {}
    for one in seen:
        is_chart, parts = _survey(one.path, syntax, scope.step)
        if is_chart and (run := dialects.tensorboard_names(one.path)[0]) is not None:
            home = one.path.parent / ("" if run in ("", ".") else as_folder_name(run))
            charts.setdefault(home, []).append(one.path)
        else:
            homes = (one.home / as_folder_name(part) for part in parts)
            found += [Sighting(one.path, *run) for run in zip(homes, parts, strict=True)] or [one]
    for home, paths in charts.items():
        found.append(Sighting(paths[0], home, members=tuple(paths) if paths[1:] else ()))
    return found


@remembered
def _survey(path: Path, syntax: Syntax, step: str | None) -> tuple[bool, tuple[str, ...]]:
    """Whether it is from TensorBoard's page, and its runs if it has several."""
    try:
        names = syntax.names(read_start(path), step)
        return dialects.is_tensorboard_chart(names), _parts(path, names, syntax, step)
    except SourceError:  # Reading it will say so.
        return False, ()


def _parts(path: Path, names: list[str], syntax: Syntax, step: str | None) -> tuple[str, ...]:
    if dialects.dialect_of(names).owner is None:
        if not any(map(sweeps.may_name_run, names)) and not sweeps.may_be_swept(names):
            return ()
        # A long log that only repeats its seed is not read whole each time that it grows.
        with suppress(SourceError):
            if ends := read_ends(path):
                sheet = _parse(path, ends, syntax, step)
                if not sweeps.run_columns(sheet) and not sweeps.swept(sheet, step, strays=True):
                    return ()
    sheet = _parse(path, read_text(path, SourcePoints(path, path.parent)), syntax, step)
    if owner := dialects.dialect_of(sheet.columns).owner:
        return tuple(dialects.side_by_side(sheet, owner))
    return tuple(dict.fromkeys(sweeps.run_of_each_row(sheet, step)[1]))


def _parse(
    path: Path,
    text: str,
    syntax: Syntax,
    step: str | None,
    progress: Callable[[float], None] = lambda share: None,
) -> Sheet:
    sheet = syntax.parse(path, text, step, progress)
    dialects.drop_ignored(sheet, dialects.dialect_of(sheet.columns))
    return sheet


def read_run(syntax: Syntax, source: Source, points: SourcePoints, options: ReadOptions) -> None:
    if source.members:
        _join(syntax, source, points, options)
        return
    with reading(source.path):
        size = source.path.stat().st_size
    read = partial(_read_runs, syntax, source, points, options, size)
    if source.part is None or points.excerpt is not None:
        sheet = read().get(source.part or "")
    else:
        version = source.path, version_of(source.path), options.step, options.decimal
        sheet = _UNCONVERTED.take(version, source.part, read)
    if sheet is None:
        problem = f"it holds no run called {shown(source.part)} any more. Import it again."
        raise SourceError.at(source.path, None, problem)
    dialects.dialect_of(sheet.columns).adapt(sheet)
    if options.step == ROW and not step_names(sheet.columns, ROW):
        sheet.number_rows()
    sweeps.take_config(sheet)
    add_table(sheet, points, options.step)
    options.progress(size, size)


def _read_runs(
    syntax: Syntax, source: Source, points: SourcePoints, options: ReadOptions, size: int
) -> dict[str, Sheet]:
    """By `Source.part`, which for the whole file is empty here."""
    path, own = source.path, SourcePoints(points.source, points.scratch)
    own.excerpt = points.excerpt
    text = read_text(path, own)
    sheet = _parse(
        path, text, syntax, options.step, lambda s: options.progress(int(s * size), size)
    )
    sheet.notes += own.notes
    # Runs are told apart by the cells as written, in which 1.1 is not 1.10.
    owner = dialects.dialect_of(sheet.columns).owner
    keys, runs = ([], []) if owner else sweeps.run_of_each_row(sheet, options.step)
    read_numbers(sheet, options.decimal, keys)
    if source.part is None:
        return {"": sheet}
    if owner:
        return dialects.side_by_side(sheet, owner)
    return sweeps.share_rows(sheet, keys, runs, options.step) if keys else {}


class _Unconverted:
    """The runs of the last file that are yet to be converted, so that it is read only once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._version: Hashable = None
        self._sheets: dict[str, Sheet] = {}

    def take(
        self, version: Hashable, part: str, read: Callable[[], dict[str, Sheet]]
    ) -> Sheet | None:
        with self._lock:
            if version != self._version or part not in self._sheets:
                self._sheets = {}
                self._version, self._sheets = version, read()
            return self._sheets.pop(part, None)


_UNCONVERTED = _Unconverted()


def _join(syntax: Syntax, source: Source, points: SourcePoints, options: ReadOptions) -> None:
    """The points of several files, in the order of their times, as a restart would show it."""
    parts, lines, first = [], [], 0
    texts: dict[int, StoredObject] = {}
    for path in source.members:
        own = SourcePoints(path, points.scratch)
        read_run(syntax, replace(source, path=path, members=()), own, options)
        points.notes += [note for note in own.notes if note not in points.notes]
        for cause in own.skipped():
            points.skip(cause.removesuffix("."), path.name)
        part = own.all().copy()
        part["id"] = points.ids_of(own.ids)[part["id"]]
        texts |= {first + place: text for place, text in own.objects.items()}
        parts.append(part)
        first += len(part)
        lines.append(np.array(own.lines, np.int64))
    order = order_by_time(part["time"] for part in parts)
    places = np.argsort(order)
    points.extend(np.concatenate(parts)[order], {int(places[i]): t for i, t in texts.items()})
    points.lines.frombytes(np.concatenate(lines)[order].tobytes())
