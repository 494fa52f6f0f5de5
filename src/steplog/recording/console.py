"""`log` and `logAccuracy`: a line for the console that the run keeps too."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import sys
import weakref
from collections.abc import Mapping
from typing import Any, SupportsFloat

from steplog import meters, ranks
from steplog._base.console import say
from steplog._base.notices import general
from steplog.recording import writes
from steplog.recording.compile.tracing import outside_graph
from steplog.recording.run import Run
from steplog.runtime import process, scope
from steplog.runtime.names import named
from steplog.runtime.session import Session
from steplog.text import lines, outputs, router


class _DefaultRun(Run):
    """Keeps the lines that are logged with no run open.

    Only rank 0 has it, so it must not become current: groups would then differ between ranks.
    """

    def _make_current(self) -> None:
        pass


_default: _DefaultRun | None = None
_accuracy_counts: weakref.WeakKeyDictionary[Session, itertools.count[int]]
_accuracy_counts = weakref.WeakKeyDictionary()


def _is_first_rank(session: Session | None) -> bool:
    is_known = session is not None and (session.plan.local or session.is_first)
    return is_known or ranks.get_rank() == 0


def _default_session(call: str) -> Session | None:
    """Return the run that keeps rank 0's lines while no other is open."""
    global _default
    if process.forked_from_run:
        general.say(
            f"forked {os.getpid()}",
            f"{call} was called in a forked process: it prints, but the run does not store it. "
            "To store it, first call steplog.attach(dir, name) in this process.",
        )
        return None
    with process.lock:
        if _default is None or _default._session.closed:
            try:
                _default = _DefaultRun(loggers=[], local=True, health=False)
            except OSError as error:
                general.say("default run", f"Lines are printed but not stored: {error}")
                return None
        return _default._session


def _print(text: str) -> None:
    router.write(logging.INFO, "steplog", text)
    try:
        say(lambda: outputs.show(sys.stdout, text + "\n"))
    except (OSError, ValueError) as error:
        with contextlib.suppress(Exception):
            general.say("console", f"Cannot print ({error}); lines are still stored.")


@outside_graph
def log(string: Any) -> None:
    """Print the text as it is, on rank 0 only, and store it in the run."""
    if type(string) is not str and isinstance(string, Mapping):
        raise TypeError("log() takes text, and got a dict. To log its numbers, call log_dict().")
    if _is_first_rank(session := scope.current_run()):
        text = str(string)
        _print(text)
        if (session := session or _default_session("log()")) is not None:
            session.add_text("INFO", "steplog", lines.fit(text))


@outside_graph
def logAccuracy(accuracy: SupportsFloat) -> None:
    """Print rank 0's value, and store it as the series `accuracy`.

    Its step is the current one or, while no step has been taken, 1, 2, 3... Printing a tensor
    waits for its device.
    """
    session = scope.current_run()
    try:
        value = meters.scalar(accuracy) if _is_first_rank(session) else None
    except TypeError as error:
        raise named(error, "logAccuracy", "accuracy") from None
    if value is None:
        return
    text = f"Accuracy: {value}"
    if (session := session or _default_session("logAccuracy()")) is not None:
        step = session.step or next(_accuracy_counts.setdefault(session, itertools.count(1)))
        writes.write(session, {"accuracy": value}, step, "logAccuracy")
        session.add_text("INFO", "steplog", text)
    _print(text)


log_accuracy = logAccuracy
