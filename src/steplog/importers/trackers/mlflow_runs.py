"""What an MLflow run holds, as a steplog run, whichever store it came from."""

from __future__ import annotations

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog.analysis.labels import natural
from steplog.importers.points import POINT, SourcePoints, order_by_time
from steplog.importers.source import PassedOver, as_folder_name
from steplog.importers.text.hparams import SMALL_NUMBER, storable
from steplog.importers.trackers.common import describe
from steplog.store.format.schema import Status

NAME_TAG = "mlflow.runName"
_LITERAL = re.compile(r"(?:'[^'\\]*'|True|False|None|e[-+]|[-0-9.,: ()\[\]{}])+")
_NOTES_TAG = "mlflow.note.content"
#: A folder has the number, and a database the word. Any other run has no recorded end.
_STATUSES: dict[str, Status] = {
    **dict.fromkeys(("3", "FINISHED"), "finished"),
    **dict.fromkeys(("4", "FAILED"), "failed"),
    **dict.fromkeys(("5", "KILLED"), "interrupted"),
}


@dataclass
class MlflowRun:
    name: str | None
    status: str
    start_time: int | None  # Milliseconds.
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    #: Arrays of `POINT`, each in the order logged, with times in milliseconds and no ids.
    metrics: dict[str, np.ndarray] = field(default_factory=dict)


def home_in(store: Path, experiment: str, name: str) -> Path:
    return store / as_folder_name(experiment) / as_folder_name(name)


def deleted(place: Path) -> PassedOver:
    return PassedOver(place, "It was deleted in MLflow. Restore it there to import it.")


def hand_over(run: MlflowRun, points: SourcePoints) -> None:
    points.name = run.tags.get(NAME_TAG) or run.name or None
    points.status = _STATUSES.get(run.status, "lost")
    points.started = (run.start_time or 0) / 1000
    points.config |= {encodable(key): _typed(text) for key, text in sorted(run.params.items())}
    own = sorted(item for item in run.tags.items() if not item[0].startswith("mlflow."))
    describe(points, (f"{k}={v}" if v else k for k, v in own), run.tags.get(_NOTES_TAG))
    if not (metrics := {name: part for name, part in run.metrics.items() if len(part)}):
        return
    for name in sorted(metrics, key=lambda name: (metrics[name]["time"][0], natural(name))):
        part = metrics[name]
        part["id"] = points.id(name)
        if (np.diff(part["step"]) < 0).any() and len(np.unique(part["step"])) == len(part):
            part[:] = part[np.argsort(part["step"])]  # As threads log them. None was done again.
    order = order_by_time(part["time"] for part in metrics.values())
    merged = np.concatenate(list(metrics.values()), dtype=POINT)[order]
    merged["time"] /= 1000
    points.extend(merged, {})


def _typed(text: str) -> Any:
    """MLflow keeps str() of a parameter. A text such as "007" or "1.10" cannot be of a number."""
    if SMALL_NUMBER.fullmatch(text):
        return float(text)
    if _LITERAL.fullmatch(text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if repr(value := ast.literal_eval(text)) == text:
                return storable(json.loads(json.dumps(value)))
    return encodable(text)
