"""Reads a run folder, also while it is being written.

Every call looks at the folder again and reads only what it needs. Nothing is ever written, and
what is returned is the caller's own copy.
"""

from __future__ import annotations

import difflib
import functools
import logging
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

from steplog.analysis import health
from steplog.display.summary import summarize
from steplog.store.format import roles
from steplog.store.format.crashes import Crashes
from steplog.store.format.files import Folder, open_folder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import (
    GROUP,
    PROVISIONAL,
    WRITE,
    Event,
    LogRecord,
    Manifest,
    NewerFormatError,
    Status,
    attempts_in,
)
from steplog.store.read.attempt import Attempt
from steplog.store.read.parts import Moved
from steplog.store.read.series import Points, Series

if TYPE_CHECKING:
    import pyarrow
    from bokeh.plotting import figure

_DAMAGE_REPORTS = 1000
_LOOKS = 100

P = ParamSpec("P")
T = TypeVar("T")
Views = list[tuple[Attempt, Horizon]]


def _again_if_moved(method: Callable[P, T]) -> Callable[P, T]:
    """Start over when a journal was sealed between listing and reading it."""

    @functools.wraps(method)
    def patient(*arguments: P.args, **options: P.kwargs) -> T:
        for _ in range(_LOOKS):
            with suppress(Moved):
                return method(*arguments, **options)
        return method(*arguments, **options)

    return patient


class RunReader:
    """A stored run. `open_run` and `list_runs` make these."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        self._known: dict[str, Attempt] = {}
        self._listed: list[Attempt] = []  # While pinned.
        self._damage: dict[str, None] = {}
        self._damaged_files: set[str] = set()
        self._crashes = Crashes(folder, self._report)
        self._attempts()

    @property
    def path(self) -> str:
        """The folder or URL."""
        return str(self._folder)

    @property
    def name(self) -> str:
        """The name last given to the trainer, or else its folder's."""
        return roles.name(self._manifests()) or os.path.basename(self.path)

    @property
    def attempts(self) -> list[int]:
        """The numbers that `series(attempt=...)` takes."""
        return [attempt.number for attempt in self._attempts()]

    @property
    def status(self) -> Status:
        """One of "running", "finished", "failed", "interrupted" and "lost"."""
        return roles.status(roles.speaker(self._manifests()))

    @property
    def error(self) -> str | None:
        """The traceback that goes with `status`, if there is one."""
        with self._lock:
            return roles.error(self._manifests(), self._crashes.all)

    @property
    def config(self) -> dict[str, Any]:
        """The trainer's config, with the keys that `update_config` has set."""
        return roles.config(self._manifests())

    @property
    def damage(self) -> list[str]:
        """What ended attempts lack, and what calls have skipped so far, each with its file."""
        with self._lock:
            with suppress(OSError):
                for attempt in self._attempts():
                    attempt.check()
            return list(self._damage)

    @_again_if_moved
    def names(self) -> list[str]:
        """The names that have a visible point, in order of their first step."""
        with self._lock:
            return _visible_names(self._views())

    @_again_if_moved
    def series(
        self,
        name: str,
        *,
        start: int | None = None,
        stop: int | None = None,
        max_points: int | None = None,
        attempt: int | None = None,
    ) -> Series:
        """The points of `name` with `start <= step < stop`.

        `max_points` thins them, keeping each bucket's extremes and NaNs. `attempt` gives that
        attempt's own points, hidden ones included.
        """
        if max_points is not None and operator.index(max_points) < 1:
            raise ValueError(f"series({name!r}): max_points must be 1 or more, got {max_points}.")
        with self._lock:
            views = chosen = self._views()
            if attempt is not None:
                chosen = [(a, Horizon()) for a, _ in views if a.number == attempt]
            points = _points(chosen, name, start, stop) if isinstance(name, str) else Points.empty()
            if not len(points.steps) and not any(name in a.firsts() for a, _ in views):
                raise KeyError(self._unknown(name, _visible_names(views)))
            if not chosen:
                raise ValueError(
                    f"series({name!r}): no attempt {attempt!r}; there are {self.attempts}."
                )
        if max_points is not None:
            points = points.thinned(max_points)
        return points.as_series(name)

    def logs(self, level: str | int | None = None, rank: int | None = None) -> list[LogRecord]:
        """The messages of all attempts, as written, at `level` or above."""
        levels = logging.getLevelNamesMapping()
        least = levels.get(level, levels.get(level.upper())) if isinstance(level, str) else level
        if level is not None and not isinstance(least, int):
            raise ValueError(f"logs: unknown level {level!r}. Pass a number or one of {[*levels]}.")
        with self._lock:
            records: list[LogRecord] = []
            for attempt in self._attempts():
                records += attempt.logs()
            records = self._crashes.merged_into(records)
        if rank is not None:
            records = [record for record in records if rank in (record.ranks or (record.rank,))]
        if least is not None:
            records = [r for r in records if _level_number(r.level, levels) >= least]
        return records

    def events(self) -> list[Event]:
        """The findings of the health checks in all attempts, abandoned ones too."""
        with self._lock:
            return health.events(self._attempts())

    @_again_if_moved
    def table(self) -> pyarrow.Table:
        """All visible numeric points as step, time, name and value, in order of step."""
        import pyarrow as pa

        from steplog.store.format.arrow import from_numbers, from_texts

        names: list[bytes] = []
        columns = zip(("step", "time", "value"), Points.empty(), strict=False)
        parts: dict[str, list[np.ndarray]] = {name: [empty] for name, empty in columns}
        with self._lock:
            for name, points in _everything(self._views()):
                if (other := points.is_other()).any():
                    points = points.take(~other)
                names.append(name.encode())
                for column, values in zip(parts.values(), points, strict=False):
                    column.append(values)
        sizes = list(map(len, parts["step"][1:]))
        order = np.argsort(np.concatenate(parts["step"]), kind="stable")
        # One column at a time, so that each can use the memory of the one before.
        step, time, value = (from_numbers(np.concatenate(parts.pop(c))[order]) for c in [*parts])
        ids = np.repeat(np.arange(len(names), dtype=np.int32), sizes)[order]
        del order
        words = from_texts(names).take(from_numbers(ids))
        return pa.table({"step": step, "time": time, "name": words, "value": value})

    def plot(self, names: str | Iterable[str] | None = None) -> figure:
        """A Bokeh figure of these series, or of the first ten numeric ones outside system/."""
        from steplog.display.notebook import plot

        return plot(self, names)

    def _repr_html_(self) -> str:
        from steplog.display.notebook import as_html

        return as_html(self)

    def __repr__(self) -> str:
        return f"RunReader({self.path!r})"

    @_again_if_moved
    def __str__(self) -> str:
        with self._lock:
            views = self._views()
            series = (points.as_series(name) for name, points in _everything(views))
            return summarize(self.name, self.path, self.status, self.error, len(views), series)

    @contextmanager
    def _pinned(self) -> Iterator[list[Attempt]]:
        """Hold the lock, and list the attempts once for all calls inside."""
        with self._lock:
            outer, self._listed = self._listed, self._attempts()
            try:
                yield self._listed
            finally:
                self._listed = outer

    def _attempts(self) -> list[Attempt]:
        """All attempts, oldest first, with their manifests up to date."""
        with self._lock:
            if self._listed:
                return self._listed
            attempts = []
            for number, name in attempts_in(self._folder.folders()):
                if name not in self._known:
                    self._known[name] = Attempt(number, self._folder.child(name), self._report)
                attempts.append(self._known[name])
                attempts[-1].read_manifest()
            attempts = [attempt for attempt in attempts if attempt.exists]
            if not attempts and self._crashes.all():  # Rank 0 never got as far as an attempt.
                attempts = [Attempt(0, self._folder, self._report)]
                attempts[0].manifest.status = "failed"
            if not attempts:
                raise FileNotFoundError(f"There is no run in {self._folder}.")
            return attempts

    def _views(self) -> Views:
        """All attempts with their parts up to date, and how much of each is visible."""
        attempts = self._attempts()
        for attempt in attempts:
            attempt.list_parts()
            attempt.read_manifest()  # Again: rows just listed may belong to a start just recorded.
        views, horizon = [], Horizon()
        for attempt in reversed(attempts):
            views.append((attempt, horizon))
            horizon = horizon.behind(attempt.manifest)
        return views[::-1]

    def _manifests(self) -> list[Manifest]:
        return [attempt.manifest for attempt in self._attempts()]

    def _unknown(self, name: str, names: list[str]) -> str:
        wanted = str(name).lower()
        near = [n for n in names if wanted in n.lower()][:5]
        near = near or difflib.get_close_matches(str(name), names, n=5)
        hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "See names()."
        return f"No series {name!r} in {self.path}. {hint}"

    def _report(self, file: str, problem: str) -> None:
        if len(self._damage) < _DAMAGE_REPORTS:
            self._damage[f"{file}: {problem}"] = None
        if file not in self._damaged_files:
            self._damaged_files.add(file)
            warnings.warn(f"{file}: {problem}. The rest is read.", RuntimeWarning, stacklevel=2)


def open_run(path_or_url: str | os.PathLike[str]) -> RunReader:
    """Open the run in a folder, or at an fsspec URL, for reading."""
    folder = open_folder(path_or_url)
    try:
        return RunReader(folder)
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"There is no run in {folder}. Pass the folder that holds attempt-0001, or find the "
            "runs below a folder with list_runs."
        ) from None


def list_runs(root: str | os.PathLike[str]) -> list[RunReader]:
    """Open the runs at or below `root`, sorted by path. One that cannot be opened warns."""
    top = open_folder(root)
    runs: list[RunReader] = []
    waiting, seen = [top], set()
    while waiting:
        folder = waiting.pop()
        if (identity := folder.identity()) in seen:  # Symbolic links may form a loop.
            continue
        seen.add(identity)
        try:
            names = folder.folders()
            attempts = {name for _, name in attempts_in(names)}
            waiting += map(folder.child, sorted(set(names) - attempts, reverse=True))
            if attempts:
                runs.append(RunReader(folder))
        except (OSError, NewerFormatError) as error:
            if folder is top and not (waiting or isinstance(error, FileNotFoundError)):
                raise
            if not isinstance(error, FileNotFoundError):
                warnings.warn(f"Skipping {folder}: {error}", RuntimeWarning, stacklevel=2)
    return sorted(runs, key=lambda run: run.path)


def _visible_names(views: Views) -> list[str]:
    """By first step; at one step windows, then groups, then writes, each in the order written."""
    places: dict[str, tuple[int, int]] = {}
    for attempt, horizon in views:
        if horizon.hides_all_from(None):
            continue
        whole = horizon == Horizon()
        for name, (step, flags) in attempt.firsts().items():
            if step > horizon.step:
                continue
            # Only its points can tell if a first point that may be hidden or replaced was the last.
            doubtful = not whole and (step > horizon.closing_step or flags & PROVISIONAL)
            if doubtful and not len(_points([(attempt, horizon)], name).steps):
                continue
            place = step, flags & (GROUP | WRITE)
            places[name] = min(place, places.get(name, place))
    return sorted(places, key=places.__getitem__)


def _points(views: Views, name: str, start: int | None = None, stop: int | None = None) -> Points:
    parts = []
    for attempt, horizon in views:
        if not horizon.hides_all_from(start):
            parts.append(attempt.points(name, start, stop).within(horizon))
    return Points.joined(parts).last_by_step().between(start, stop)


def _everything(views: Views) -> Iterator[tuple[str, Points]]:
    found = [(a.everything(), horizon) for a, horizon in views if not horizon.hides_all_from(None)]
    for name in _visible_names(views):
        parts = [points.pop(name).within(horizon) for points, horizon in found if name in points]
        yield name, Points.joined(parts).last_by_step()


def _level_number(name: str, levels: dict[str, int]) -> int:
    if name in levels:
        return levels[name]
    number = name.removeprefix("Level ")  # How `logging` names a level that has no name.
    return int(number) if number.isdecimal() else logging.INFO
