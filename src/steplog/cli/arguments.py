"""From what the user typed to runs."""

from __future__ import annotations

import os
from collections.abc import Sequence

from steplog.analysis.labels import label
from steplog.cli.errors import say
from steplog.store.format.files import open_folder, without_password
from steplog.store.format.paths import default_root
from steplog.store.read.search import runs_below
from steplog.store.read.snapshot import Snapshot, StoredRun


class NoRunError(ValueError):
    """A path leads to no run, or not yet."""


def find_runs(paths: Sequence[str]) -> list[Snapshot]:
    """All runs at or below the paths, each once. A path that does not exist is a mistake."""
    runs: dict[str, Snapshot] = {}
    for path in paths:
        try:
            found = runs_below(path)
            if not found:
                open_folder(path).folders()
        except FileNotFoundError:
            raise NoRunError(f"There is no folder {path}. Pass one that holds runs.") from None
        except NotADirectoryError:
            if len(paths) > 1:  # As from `runs/*`.
                say(f"skipping {path}, which is a file")
                continue
            raise NoRunError(
                f"{path} is a file. Pass a run's folder, or convert it with `steplog import`."
            ) from None
        runs |= {run.path: run for run in found}
    return list(runs.values())


def run_or_runs(path: str) -> list[Snapshot]:
    """The run at `path`, or else those below it, or else the one that has it as its name."""
    try:
        return [StoredRun(open_folder(path)).snapshot()]
    except (FileNotFoundError, NotADirectoryError):
        return _named(path) or find_runs([path])


def _named(name: str) -> list[Snapshot]:
    """`ls` shows a run by its name, while its folder may be a random id."""
    if "://" in name or os.path.lexists(os.path.expanduser(name)):
        return []
    runs = [run for run in runs_below(default_root()) if label(run.given_name, run.path) == name]
    if len(runs) > 1:
        some = " or ".join(place(run.path) for run in runs[:2])
        raise ValueError(f"{len(runs):,} runs are called {name}. Name a folder, such as {some}.")
    return runs


def find_run(path: str, *, or_newest: bool) -> Snapshot:
    if not (runs := run_or_runs(path)):
        raise NoRunError(no_runs([path]))
    newest = max(runs, key=lambda run: run.updated)
    if len(runs) > 1:
        where = place(newest.path)
        if not or_newest:
            raise ValueError(f"{path} holds {len(runs):,} runs. Name one, such as {where}.")
        say(f"{where} is the newest of {len(runs):,} runs")
    return newest


def no_runs(paths: Sequence[str]) -> str:
    cure = "`steplog view` shows other tools' logs, and `steplog import` converts them"
    return f"There are no runs in {', '.join(paths)}. {cure}."


def none_passes(runs: Sequence[Snapshot], where: str) -> str:
    return f"No run passes the filter {where!r}, of {len(runs):,} found."


def place(path: str) -> str:
    """Where a run is, as the user could type it."""
    return without_password(path).removeprefix(os.path.join(os.getcwd(), ""))
