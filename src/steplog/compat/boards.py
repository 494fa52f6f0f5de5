"""Which run a `SummaryWriter` writes to. All writers of a folder in one process share one."""

from __future__ import annotations

import os
import weakref
from pathlib import Path

from steplog import ranks
from steplog.compat.running import QuietRun, open_runs
from steplog.runtime import process
from steplog.store.format.schema import attempts_in


class BoardRun(QuietRun):
    """It takes no steps, so the rules for scripts that only write say what it hides."""

    def __init__(self, folder: Path, mirror: str | None, append: bool) -> None:
        super().__init__(folder, mirror=mirror, append=append)
        self.writers: weakref.WeakSet[object] = weakref.WeakSet()


def join(writer: object, folder: Path, mirror: str | None, *, is_new: bool) -> QuietRun:
    """Return the folder's open run, which may be a W&B run's, or open one.

    A new writer ends the attempt of an earlier one, as when a notebook's cell is run again: the
    values of two experiments must not make one mean.
    """
    with process.lock:
        run = next((run for run in open_runs() if run.folder == folder), None)
        if is_new and isinstance(run, BoardRun):
            run.end(None)
        if run is None or not run.is_open:
            is_shared = _rank() > 0 and folder.is_dir() and attempts_in(os.listdir(folder))
            run = BoardRun(folder, mirror, append=not is_new)
            if is_shared:
                run.warn(
                    "ranks",
                    f"Rank {_rank()} writes to {folder}, which already has a run. Writers do not "
                    "merge ranks: where two give one tag and step, one value shows. Write on one "
                    "rank, or use steplog.Run and log_averaged on all.",
                )
        if isinstance(run, BoardRun):
            run.writers.add(writer)
        return run


def end_forgotten() -> None:
    """End the runs whose writers were dropped without `close`, so that no later crash is theirs.

    No finalizer does it, since one may run on the worker, for which closing waits.
    """
    for run in open_runs():
        if isinstance(run, BoardRun) and not run.writers:
            run.end(None)


def is_first_rank() -> bool:
    return not _rank()


def _rank() -> int:
    try:
        return ranks.get_rank()
    except (ValueError, RuntimeError):  # A malformed launcher setting, which no writer needs.
        return 0
