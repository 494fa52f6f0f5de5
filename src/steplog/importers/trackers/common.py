"""What the readers of both trackers need."""

from __future__ import annotations

import importlib
import os
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

from steplog._base.escaping import encodable
from steplog.importers.points import SourcePoints
from steplog.importers.source import Sighting, SourceError, as_folder_name, shown
from steplog.store.format.tags import LONGEST_NOTES, LONGEST_TAG, MOST_TAGS

#: Some versions start to report their use as they are imported.
_SILENCE = {
    "mlflow": ("MLFLOW_DISABLE_TELEMETRY", "true"),
    "wandb": ("WANDB_ERROR_REPORTING", "false"),
}
#: A lock each, so that the viewer's search does not wait for the seconds that MLflow takes.
_importing = {extra: threading.Lock() for extra in _SILENCE}


def library(module: str, extra: str, what: str) -> Any:
    """Import a part of a tracker's client, or refuse `what` with the extra to install."""
    name, value = _SILENCE[extra]
    with _importing[extra]:
        was_set = name in os.environ
        os.environ.setdefault(name, value)
        try:
            return importlib.import_module(module)
        except ImportError as error:
            cure = f"Install it with: pip install 'steplog[{extra}]'"
            raise SourceError(f"Reading {what} needs {extra} ({error}). {cure}") from None
        finally:
            if not was_set:
                del os.environ[name]


def describe(points: SourcePoints, tags: Iterable[str], notes: str | None) -> None:
    """Keep as much of the tags and notes as a run may have."""
    for tag in dict.fromkeys(filter(None, map(str.strip, tags))):
        if len(tag) > LONGEST_TAG or not tag.isprintable():
            points.skip(f"A tag that is not one line of up to {LONGEST_TAG} characters", shown(tag))
        elif len(points.tags) >= MOST_TAGS:
            points.skip(f"A tag after the first {MOST_TAGS}", shown(tag))
        else:
            points.tags.append(tag)
    if notes:
        points.description = encodable(notes[:LONGEST_NOTES])
        if len(notes) > LONGEST_NOTES:
            points.skip("The end of the notes", f"after {LONGEST_NOTES:,} characters")


def told_apart(runs: list[tuple[Sighting, str]]) -> list[Sighting]:
    """Runs may share a name, so those that do get the start of their id after it."""
    counts = Counter(str(run.home).casefold() for run, _ in runs)
    return [
        run._replace(home=run.home.with_name(f"{run.home.name}-{as_folder_name(run_id[:8])}"))
        if counts[str(run.home).casefold()] > 1
        else run
        for run, run_id in runs
    ]
