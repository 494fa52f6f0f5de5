"""From what the user typed to runs and names."""

from __future__ import annotations

import difflib
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import takewhile

from steplog.cli.errors import say
from steplog.store.format.files import open_folder, without_password
from steplog.store.read.overview import overview
from steplog.store.read.reader import RunReader, list_runs, open_run


def find_runs(paths: Sequence[str]) -> list[RunReader]:
    """All runs at or below the paths, each once. A path that does not exist is a mistake."""
    runs: dict[str, RunReader] = {}
    for path in paths:
        try:
            found = list_runs(path)
            if not found:
                open_folder(path).folders()
        except FileNotFoundError:
            raise ValueError(f"There is no folder {path}. Pass one that holds runs.") from None
        except NotADirectoryError:
            if len(paths) > 1:  # As from `runs/*`.
                say(f"skipping {path}, which is a file")
                continue
            raise ValueError(
                f"{path} is a file. Pass a run's folder, or convert it with `steplog import`."
            ) from None
        runs |= {run.path: run for run in found}
    return list(runs.values())


def find_run(path: str, *, or_newest: bool) -> RunReader:
    try:
        return open_run(path)
    except FileNotFoundError:
        runs = find_runs([path])
    if not runs:
        raise ValueError(no_runs([path]))
    newest = max(runs, key=lambda run: overview(run).updated)
    if len(runs) > 1:
        if not or_newest:
            raise ValueError(f"{path} holds {len(runs):,} runs. Name one, such as {place(newest)}.")
        say(f"{place(newest)} is the newest of {len(runs):,} runs")
    return newest


def no_runs(paths: Sequence[str]) -> str:
    cure = "`steplog view` shows other tools' logs, and `steplog import` converts them"
    return f"There are no runs in {', '.join(paths)}. {cure}."


def place(run: RunReader) -> str:
    """Where the run is, as the user could type it."""
    return without_password(run.path).removeprefix(os.path.join(os.getcwd(), ""))


def labels(runs: Sequence[RunReader]) -> list[str]:
    """Their paths below the folder that they share. Unlike names, these are all different."""
    paths = [without_password(run.path).split("/") for run in runs]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return ["/".join(parts[shared:]) for parts in paths]


def choose(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that the patterns match, in the patterns' order. All, if there is no pattern."""
    chosen: list[str] = []
    for pattern in patterns:
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"No series matches {pattern!r}. {hint(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen if patterns else names))


def hint(wanted: str, names: Sequence[str]) -> str:
    near = [name for name in names if wanted.lower() in name.lower()][:4]
    if near := near or difflib.get_close_matches(wanted, names, n=4):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    some = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"There are: {some}." if names else "There are none yet."
