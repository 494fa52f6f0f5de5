"""How every command ends: one line on stderr and an exit code, never a traceback."""

from __future__ import annotations

import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

import typer

from steplog._base.escaping import printable
from steplog.store.format.files import without_password

FAILED, UNHEALTHY, INTERRUPTED = 1, 3, 130

P = ParamSpec("P")


def say(text: str) -> None:
    """Write one line to stderr, which is where all but a command's result goes."""
    print(f"steplog: {printable(without_password(text))}", file=sys.stderr, flush=True)


@contextmanager
def closed_pipe_allowed() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has all it wants. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def guarded(command: Callable[P, object]) -> Callable[P, None]:
    """Commands report a mistake by raising ValueError or OSError with a message for the user."""

    @functools.wraps(command)
    def run(*arguments: P.args, **options: P.kwargs) -> None:
        with warnings.catch_warnings():
            # Damage must be told whatever PYTHONWARNINGS says, and must not end the command.
            warnings.filterwarnings("default", category=RuntimeWarning, module="steplog")
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            try:
                with closed_pipe_allowed():
                    command(*arguments, **options)
            except KeyboardInterrupt:
                raise typer.Exit(INTERRUPTED) from None
            except (typer.Exit, typer.Abort, typer.BadParameter):
                raise
            except Exception as error:  # File systems behind URLs raise types of their own.
                if os.environ.get("STEPLOG_TRACEBACK"):
                    raise
                say(f"error: {_explain(error)}")
                raise typer.Exit(FAILED) from None

    return run


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + (f": {error.filename}" if error.filename else "")
    if isinstance(error, OSError | ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (set STEPLOG_TRACEBACK=1 to see where)"
