"""For steplog's own code that drives a user's `Run`: the trainer and the framework adapters."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from steplog.loggers.base import Callback, call_hook
from steplog.recording.run import Run
from steplog.runtime import scope


def is_open(run: Run) -> bool:
    return not run._session.closed


def is_inherited(run: Run) -> bool:
    """Whether this process is a fork of the one that opened it."""
    return run._session.inherited


def is_local(run: Run) -> bool:
    return run._session.plan.local


def known_folder(run: Run) -> Path:
    """Like `model_dir`, but it never waits for rank 0."""
    return Path(run._session.waiters.folder or run._dir)


def awaited_parent(run: Run) -> str | None:
    """The folder or URL of its parent, if it is a fork that has loaded nothing yet."""
    fork = run._session.fork
    return fork.where if fork is not None and not fork.is_loaded else None


def make_current(run: Run) -> None:
    if scope.frames()[0].session is not run._session:
        run._make_current()


def add_config(run: Run, config: Any) -> None:
    """Add to `config=`, which unlike `update_config` leaves another attempt's config alone."""
    run._configure(config, "config")


def callbacks(run: Run) -> list[Callback]:
    """What was given as `loggers`, on the rank that serves them; elsewhere nothing."""
    return [] if run._session.rank else run._target.callbacks


def call_loggers(run: Run, hook: str, *arguments: Any) -> None:
    call_hook(callbacks(run), hook, run._session.notices, *arguments)


def finalize_at_close(run: Run, callback: Callback, trainer: object) -> None:
    run._closer.finalize_later(callback, trainer)


def warn(run: Run, cause: str, message: str) -> None:
    """Warn once for each cause, and keep the warning in the run."""
    run._session.notices.say(cause, message)
