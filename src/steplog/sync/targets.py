"""Replays a stored run through a service's logger.

Nothing records what was sent. Each target is asked what it holds, so a sync is right whoever sent
the rest, and wherever they were cut off. Each function returns the points sent, and where to.
"""

import contextlib
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from steplog.importers import Source, SourceError, convert
from steplog.loggers import MLflowLogger, TensorBoardLogger, WandbLogger
from steplog.loggers.mlflow import as_file, as_numbers
from steplog.loggers.renaming import WANDB_STEP, as_path, for_wandb
from steplog.loggers.wandb import STATUS, bins
from steplog.store.format.files import without_password
from steplog.store.read.reader import RunReader, open_run
from steplog.sync.points import Held, Points, absent, committed, digest, rows
from steplog.values import Histogram, Image


@dataclass
class Stored:
    """Stands for the `Run` in a logger's `setup`."""

    reader: RunReader
    model_dir: Path
    _config: dict[str, Any]
    _name: str
    status: str
    global_step: int = 0
    device: str = "cpu"


def to_tensorboard(run: Stored) -> tuple[int, str]:
    """TensorBoard cannot fill a gap, so this restarts at the first step that differs."""
    logger = TensorBoardLogger(run.model_dir)
    series = list(committed(run.reader))
    with tempfile.TemporaryDirectory(prefix="steplog-") as scratch:
        shown = {points.name: points for points in _events(run.model_dir, Path(scratch, "run"))}
    firsts: list[int] = []
    for points in series:
        if (there := shown.get(points.name)) is None:
            firsts += points.steps[:1].tolist()
            continue
        ours, theirs = ((each.steps, _tensorboard_marks(each)) for each in (points, there))
        firsts += points.steps[absent(*ours, *theirs)][:1].tolist()
        firsts += there.steps[absent(*theirs, *ours)][:1].tolist()
    if not firsts:
        return 0, str(run.model_dir)
    first = min(firsts)
    series = [points.take(points.steps >= first) for points in series]
    logger.setup(run)
    try:
        logger._restart(first - 1 if first else None)
        for step, when, row in rows(series):
            logger._log_at(row, step, when)
        logger.flush()
    finally:
        logger.finalize(run)
    return sum(len(points.steps) for points in series), str(run.model_dir)


def _events(folder: Path, scratch: Path) -> Iterator[Points]:
    source = Source(folder, folder.name, "tensorboard")
    if folder.is_dir() and source.files():
        try:
            convert(source, scratch)
        except SourceError:  # They hold no point that could be shown twice.
            return
        yield from committed(open_run(scratch))


def _tensorboard_marks(points: Points) -> np.ndarray:
    """Events hold numbers as float32. Of another value, it is enough that it is there."""
    marks = points.marks(lambda value: value if isinstance(value, int | float) else 0.0)
    with np.errstate(over="ignore"):
        return marks.astype(np.float32)


def to_wandb(run: Stored, project: str | None, id: str | None) -> tuple[int, str]:
    logger = WandbLogger(project, id=id, settings={"finish_timeout": 0})  # A backlog takes time.
    logger.setup(run)
    address, offline = logger._address(), logger._is_offline()
    if logger._library.setup().settings.mode == "disabled":
        raise ValueError("W&B is disabled, and would drop all it gets. Set WANDB_MODE=online.")
    logger._options["id"] = address["id"]
    held, summary = Held(), dict[str, Any]()
    if offline:
        folders = {run.model_dir, *(Path(k["dir"]) for k in logger._recall() if "dir" in k)}
        history = _offline_history(folders, address["id"], summary)
    else:
        logger._log_in()
        api = logger._library.Api()
        # Named outright, since the default of `wandb.init` depends on the working directory.
        place = {
            "entity": address.get("entity") or api.settings["entity"] or api.default_entity,
            "project": address.get("project") or api.settings["project"] or "uncategorized",
        }
        logger._options |= place
        history = _online_history(api, "/".join([*place.values(), address["id"]]), summary)
    for row in history:
        if isinstance(step := row.get(WANDB_STEP), int | float):
            for key, value in row.items():
                if not key.startswith("_") and value is not None:
                    held.add(key, int(step), _wandb_mark(value))
    series = []
    for points in committed(run.reader):
        marks, lacking = points.marks(_wandb_mark), np.ones(len(points.steps), bool)
        for key in {for_wandb(points.name), for_wandb(points.name, True)}:
            lacking &= held.lacks(key, points.steps, marks)
        series.append(points.take(lacking))
    sent = sum(len(points.steps) for points in series)
    if sent or summary.get(STATUS) != run.status:
        for step, when, values in rows(series):
            logger._log_at(values, step, when)
        logger._end(run.status)
    return sent, f"{'offline ' * offline}W&B run {address['id']}"


def _online_history(api: Any, path: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        remote = api.run(path)
    except Exception as error:  # W&B wraps "not found" in the same type as an outage.
        if "Could not find run" not in str(error):
            raise
        return
    summary.update(remote.summary_metrics)
    if remote.lastHistoryStep >= 0:  # A scan of no rows is an error.
        yield from remote.scan_history(use_cache=False)


def _offline_history(
    folders: set[Path], id: str, summary: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """The rows of a run's offline logs, by W&B's own reader."""
    logs = {log.resolve() for each in folders for log in each.glob("wandb/offline-run-*/*.wandb")}
    for log in sorted(logs, key=lambda log: log.parent.name):
        if log.name != f"run-{id}.wandb" or not log.stat().st_size:
            continue
        command = [sys.executable, "-P", "-m", "wandb", "leet", "inspect", "--json", str(log)]
        with tempfile.TemporaryFile() as errors:
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors) as reader:
                for record in map(json.loads, reader.stdout or ()):
                    if "history" in record:
                        yield _nested(record["history"].get("item", {}))
                    elif "summary" in record:
                        summary.update(record["summary"].get("update", {}))
            if reader.returncode:
                errors.seek(0)
                raise ValueError(f"W&B cannot read {log}: {errors.read(500).decode().strip()}")


def _nested(row: dict[str, Any]) -> dict[str, Any]:
    """Undo the reader's spelling of a histogram's or a picture's fields as `name.field`."""
    for name in [key.removesuffix("._type") for key in row if key.endswith("._type")]:
        row[name] = {field: row.get(f"{name}.{field}") for field in ("sha256", "values", "bins")}
    return row


def _wandb_mark(value: Any) -> float:
    """The same for one of our values and for what W&B gives back for it."""
    if isinstance(value, Image):
        value = {"sha256": hashlib.sha256(value.to_png()).hexdigest()}
    elif isinstance(value, Histogram):
        value = {"values": bins(value)[0]}
    if isinstance(value, dict):
        return digest(value.get("sha256") or str([int(n) for n in value.get("values") or ()]))
    if isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    return digest(str(value))


def to_mlflow(run: Stored, experiment: str | None, id: str | None) -> tuple[int, str]:
    logger = MLflowLogger(experiment, run_id=id)
    logger.setup(run)
    mlflow = logger._library
    is_named = mlflow.is_tracking_uri_set() or any(map(os.path.exists, ("mlflow.db", "mlruns")))
    if logger._recall() and not is_named:
        raise ValueError(
            "This run has been sent to MLflow before, but there is no MLflow store here. Set "
            "MLFLOW_TRACKING_URI to the one that it went to, or to a new one."
        )
    # MLflow prints links of its own, and only the result belongs on stdout.
    with logger._outages(), contextlib.redirect_stdout(sys.stderr):
        logger._open()
        sent = sum(_fill_mlflow(logger, points) for points in committed(run.reader))
        logger._end(run.status)
    return sent, f"MLflow run {logger._id} at {without_password(mlflow.get_tracking_uri())}"


def _fill_mlflow(logger: MLflowLogger, points: Points) -> int:
    client, run_id = logger._client, logger._id
    sent = np.zeros(len(points.steps), bool)
    metrics: dict[str, tuple[Any, Any]] = {}  # By key: the indices of points, and their numbers.
    if points.values.dtype != object:
        metrics[as_path(points.name)] = np.arange(len(sent)), points.values
    else:
        metrics = defaultdict(lambda: ([], []))
        files = {file.path for file in client.list_artifacts(run_id, as_path(points.name))}
        for i, value in enumerate(points.values):
            if not isinstance(value, str | Image):
                for key, number in as_numbers(points.name, value):
                    metrics[key][0].append(i)
                    metrics[key][1].append(number)
            elif (file := as_file(points.name, value, int(points.steps[i])))[0] not in files:
                logger._upload(*file)
                sent[i] = True
    for key, columns in metrics.items():
        indices, numbers = map(np.asarray, columns)
        history = client.get_metric_history(run_id, logger._keys.place(key))
        held = [point.step for point in history], _finite([point.value for point in history])
        lacking = absent(points.steps[indices], _finite(numbers), *held)
        for i, number in zip(indices[lacking], numbers[lacking], strict=True):
            logger._add([(key, float(number))], int(points.steps[i]), points.times[i])
        sent[indices[lacking]] = True
    return int(sent.sum())


def _finite(numbers: Any) -> Any:
    """MLflow's databases keep infinity as the largest float."""
    return np.nan_to_num(np.asarray(numbers, np.float64), nan=math.nan)
