"""`open_run`, `list_runs`, the reader that they give, and `load_table`.

Every call takes a new snapshot of the run, and what it returns is the caller's own copy.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from steplog._base.python310 import level_names
from steplog.analysis.filter import choose, hint
from steplog.analysis.labels import label
from steplog.store.format.files import open_folder
from steplog.store.format.paths import default_root
from steplog.store.format.schema import Event, LogRecord, Status
from steplog.store.read import environment
from steplog.store.read.messages import level_number, ranks_of
from steplog.store.read.search import runs_below
from steplog.store.read.series import Series, StoredPoints, long_table
from steplog.store.read.snapshot import Parent, Snapshot, StoredRun

if TYPE_CHECKING:
    import pyarrow
    from bokeh.plotting import figure


class RunReader:
    """A stored run. `open_run` and `list_runs` make these."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run

    @property
    def path(self) -> str:
        """The folder or URL."""
        return str(self._run.folder)

    @property
    def name(self) -> str:
        """The name last given to the trainer, or else its folder's."""
        return label(self._run.snapshot().given_name, self.path)

    @property
    def attempts(self) -> list[int]:
        """The numbers that `series(attempt=...)` takes."""
        return [attempt.number for attempt in self._run.snapshot().attempts]

    @property
    def status(self) -> Status:
        """One of "running", "finished", "failed", "interrupted" and "lost"."""
        return self._run.snapshot().status

    @property
    def error(self) -> str | None:
        """The traceback that goes with `status`, if there is one."""
        return self._run.snapshot().error

    @property
    def config(self) -> dict[str, Any]:
        """The trainer's config, with the keys that `update_config` has set."""
        return self._run.snapshot().config

    @property
    def tags(self) -> list[str]:
        """Those of `Run(tags=...)` and `steplog tag`, in the order added."""
        return self._run.snapshot().tags

    @property
    def notes(self) -> str | None:
        """The newest of `Run(notes=...)` and `steplog tag --note`."""
        return self._run.snapshot().notes

    @property
    def environment(self) -> dict[str, Any]:
        """What the trainer ran with: argv, cwd, python, packages, hardware, job and git."""
        return environment.as_dict(self._run.snapshot())

    @property
    def parent(self) -> Parent | None:
        """Of a fork: the `path` of the run that it came from, and the `step` at which it did."""
        return self._run.snapshot().parent

    @property
    def damage(self) -> list[str]:
        """What ended attempts lack, and what calls have skipped so far, each with its file."""
        with suppress(OSError):
            return self._run.snapshot().damage()
        return list(self._run.damage)

    def names(self) -> list[str]:
        """The names that have a visible point, in order of their first step."""
        return self._run.snapshot().names()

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
        run, points = self._run.snapshot(), StoredPoints.empty()
        if isinstance(name, str):
            points = run.only(attempt).points(name, start, stop)
        if not len(points.steps) and not run.has(name):
            raise KeyError(f"No series {name!r} in {self.path}. {hint(str(name), run.names())}")
        if attempt is not None and attempt not in (numbers := [a.number for a in run.attempts]):
            raise ValueError(f"series({name!r}): no attempt {attempt!r}; there are {numbers}.")
        return (points if max_points is None else points.thinned(max_points)).as_series(name)

    def logs(self, level: str | int | None = None, rank: int | None = None) -> list[LogRecord]:
        """The messages of all attempts, as written, at `level` or above."""
        levels = level_names()
        least = levels.get(level, levels.get(level.upper())) if isinstance(level, str) else level
        if level is not None and not isinstance(least, int):
            raise ValueError(f"logs: unknown level {level!r}. Pass a number or one of {[*levels]}.")
        return [
            record
            for record in self._run.snapshot().logs()
            if (rank is None or rank in ranks_of(record))
            and (least is None or level_number(record.level, levels) >= least)
        ]

    def events(self) -> list[Event]:
        """The findings of the health checks in all attempts, abandoned ones too."""
        return self._run.snapshot().events()

    def table(self) -> pyarrow.Table:
        """All visible numeric points as step, time, name and value, in order of step."""
        return _table(self._run.snapshot(), None)

    def plot(self, names: str | Iterable[str] | None = None) -> figure:
        """A Bokeh figure of these series, or of the first ten numeric ones outside system/."""
        from steplog.display.charts import MAX_POINTS, plot

        wanted = [names] if isinstance(names, str) else names
        if wanted is None:
            wanted = (name for name in self.names() if not name.startswith("system/"))
        found = (self.series(name, max_points=MAX_POINTS) for name in wanted)
        return plot(
            islice((s for s in found if s.values.dtype != object), 10) if names is None else found
        )

    def _repr_html_(self) -> str:
        from steplog.display.notebook import as_html

        return as_html(self._run.snapshot())

    def __repr__(self) -> str:
        return f"RunReader({self.path!r})"

    def __str__(self) -> str:
        from steplog.display.summary import summarize

        return self._run.snapshot().read(summarize)


def open_run(path_or_url: str | os.PathLike[str]) -> RunReader:
    """Open the run in a folder, or at an fsspec URL, for reading."""
    run = StoredRun(open_folder(path_or_url))
    try:
        run.snapshot()
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(
            f"There is no run in {run.folder}. Pass the folder that holds attempt-0001, or find "
            "the runs below a folder with list_runs."
        ) from None
    return RunReader(run)


def list_runs(root: str | os.PathLike[str]) -> list[RunReader]:
    """Open the runs at or below `root`, sorted by path. One that cannot be opened warns."""
    return [RunReader(found.run) for found in runs_below(root)]


def load_table(
    *paths: str | os.PathLike[str],
    names: str | Iterable[str] | None = None,
    where: str | None = None,
) -> pyarrow.Table:
    """The numeric points of all runs at or below `paths` that pass the filter `where`.

    The columns are run, label, step, time, name, value, and `config.<key>` for each key. `names`
    takes names, or patterns such as "val/*". With no path, it reads `$STEPLOG_DIR` or `./runs`.
    """
    from steplog.analysis.survey import count_names, survey
    from steplog.analysis.tables import RunColumns
    from steplog.store.format.arrow import pa

    runs: dict[str, Snapshot] = {}
    for path in paths or [default_root()]:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"load_table: expected paths, got {path!r:.60}. For a list, pass *paths."
            )
        if paths[1:] and os.path.isfile(path):  # As from a glob.
            continue
        if not (found := runs_below(path)):
            raise FileNotFoundError(f"load_table: there is no run at or below {os.fspath(path)}.")
        runs |= {run.run.folder.identity(): run for run in found}
    if not isinstance(where, str | None):
        raise TypeError(f'load_table: where takes a filter such as "lr>1e-4", got {where!r:.60}.')
    chosen = survey(list(runs.values()), where=where or "")
    if not chosen:  # The columns are still there.
        beside = RunColumns(survey(list(runs.values()), series=False))
        return beside.around(long_table([]), 0)
    patterns = [names] if isinstance(names, str) else None if names is None else list(names)
    wanted = [] if patterns == [] else choose(list(count_names(chosen)), patterns or [])
    beside, tables = RunColumns(chosen), []
    for i, one in enumerate(chosen):
        own = [*filter({*one.names}.__contains__, wanted)]
        tables.append(beside.around(_table(one.run, own), i))
    if patterns and not any(map(len, tables)):
        raise ValueError(
            f"load_table: {wanted[0]!r} holds no numbers. Read it with open_run(...).series, "
            "or a table's rows with `steplog export -m NAME`."
        )
    return pa.concat_tables(tables)


def _table(run: Snapshot, names: list[str] | None) -> pyarrow.Table:
    return run.read(lambda _: long_table(run.everything(names)))
