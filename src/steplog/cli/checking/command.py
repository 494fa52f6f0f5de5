"""Finds the run, waits for it if asked to, and says how it is."""

from __future__ import annotations

import math
from contextlib import ExitStack

import typer

from steplog._base.settings import DEFAULT, Settings
from steplog.analysis.overview import overview
from steplog.cli.arguments import NoRunError, find_run
from steplog.cli.checking.subjects import OtherLog, OwnFolder, Subject, find_log
from steplog.cli.checking.telling import tell
from steplog.cli.checking.waiting import Vigil
from steplog.cli.errors import UNHEALTHY, closed_pipe_allowed, say


def check_run(
    path: str, wait: bool, timeout: float | None, json: bool, settings: Settings = DEFAULT
) -> None:
    if timeout is not None and math.isnan(timeout):
        raise typer.BadParameter("expected a number of seconds.", param_hint="--timeout")
    vigil = Vigil(settings, timeout if wait or timeout is not None else 0.0)
    with ExitStack() as stack:
        subject = _find(path, vigil, settings, stack)
        run = vigil.until_news(subject) if vigil.waits else subject.look()
        facts = overview(run)
        with closed_pipe_allowed():  # The exit code holds also behind `| head -1`.
            tell(run, facts, subject, json)
    if not facts.is_healthy:
        raise typer.Exit(UNHEALTHY)


def _find(path: str, vigil: Vigil, settings: Settings, stack: ExitStack) -> Subject:
    is_first_look = True
    while True:
        try:
            return OwnFolder(find_run(path, or_newest=True))
        except NoRunError as error:
            # What appears in a folder later may be the awaited job's, just ahead of its run.
            if source := find_log(path, in_folder=is_first_look):
                return OtherLog(path, source, settings, stack, vigil.waits)
            if not vigil.waits:
                raise
            if is_first_look:
                say(f"waiting for a run in {path}")
            if not vigil.pause(path):
                raise ValueError(f"No run began within {vigil.timeout:g} s. {error}") from None
        is_first_look = False
