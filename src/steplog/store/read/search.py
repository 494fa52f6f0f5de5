"""Which folders are runs."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator

from steplog.store.format.crashes import crashes_in
from steplog.store.format.files import Folder, open_folder
from steplog.store.format.schema import NewerFormatError, attempts_in
from steplog.store.read.snapshot import Snapshot, StoredRun

# Large trees that hold no run, and what an import has not finished.
_PASSED_OVER = re.compile(r"\.(git|venv|importing-.*)")


def walk(
    root: Folder, seen: set[str], failed: Callable[[Folder, Exception], None]
) -> Iterator[tuple[Folder, bool]]:
    """Each folder at or below `root` that is not `seen`, and whether it is a run."""
    waiting = [root]
    while waiting:
        folder = waiting.pop()
        try:
            if (identity := folder.identity()) in seen:  # Symbolic links may form a loop.
                continue
            seen.add(identity)
            names = folder.folders()
            attempts = {name for _, name in attempts_in(names)}
            others = (n for n in names if n not in attempts and not _PASSED_OVER.fullmatch(n))
            waiting += map(folder.child, sorted(others, reverse=True))
            # A run whose rank 0 never began has only the other ranks' crash files.
            is_run = bool(attempts or crashes_in(folder.files()))
        except FileNotFoundError:
            continue
        except Exception as error:  # Each file system has errors of its own.
            failed(folder, error)
            continue
        yield folder, is_run


def runs_below(root: str | os.PathLike[str]) -> list[Snapshot]:
    """Sorted by path. One that cannot be opened warns, unless there is nothing else to try."""
    top, runs = open_folder(root), []

    def skip(folder: Folder, error: Exception) -> None:
        if not isinstance(error, OSError | NewerFormatError) or (folder is top and not found[1:]):
            raise error
        warnings.warn(f"Skipping {folder}: {error}", RuntimeWarning, stacklevel=2)

    found: list[tuple[Folder, bool]] = []
    found += walk(top, set(), skip)
    for folder in (folder for folder, is_run in found if is_run):
        try:
            runs.append(StoredRun(folder).snapshot())
        except FileNotFoundError:
            continue
        except (OSError, NewerFormatError) as error:
            skip(folder, error)
    return sorted(runs, key=lambda run: run.path)
