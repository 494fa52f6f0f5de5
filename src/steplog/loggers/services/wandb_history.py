"""What a W&B run holds: on its server, or in its offline logs."""

import hashlib
import json
import sys
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from steplog.loggers.base import Columns
from steplog.loggers.holdings import absent, marks_of
from steplog.loggers.services.renaming import WANDB_STEP, for_wandb
from steplog.values import Histogram, Image

_MAX_BINS = 512


def missing(series: Columns, history: Iterator[dict[str, Any]]) -> dict[str, np.ndarray]:
    # By key, the steps and marks: 16 bytes a point.
    held: dict[str, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    for row in history:
        if isinstance(step := row.get(WANDB_STEP), int | float):
            for key, value in row.items():
                if not key.startswith("_") and value is not None:
                    held[key][0].append(int(step))
                    held[key][1].append(_mark(value))
    lacking = {}
    for name, (steps, values) in series.items():
        marks, keys = marks_of(values, _mark), {for_wandb(name), for_wandb(name, True)}
        lacking[name] = np.all([absent(steps, marks, *held[key]) for key in keys], axis=0)
    return lacking


def online(api: Any, path: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    try:
        remote = api.run(path)
    except Exception as error:  # W&B wraps "not found" in the same type as an outage.
        if "Could not find run" not in str(error):
            raise
        return
    summary.update(remote.summary_metrics)
    if remote.lastHistoryStep >= 0:  # A scan of no rows is an error.
        yield from remote.scan_history(use_cache=False)


def offline(folders: set[Path], id: str, summary: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The rows of a run's offline logs, by W&B's own reader."""
    import subprocess  # here, to keep `import steplog` quick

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


def _mark(value: Any) -> float:
    """The same for one of our values and for what W&B gives back for it."""
    if isinstance(value, Image):
        value = {"sha256": hashlib.sha256(value.to_png()).hexdigest()}
    elif isinstance(value, Histogram):
        value = {"values": bins(value)[0]}
    if isinstance(value, dict):
        value = value.get("sha256") or [int(n) for n in value.get("values") or ()]
    elif isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity"):
        return float(value)
    digest = hashlib.sha256(str(value).encode(errors="replace")).digest()
    return float(int.from_bytes(digest[:6], "big"))


def bins(histogram: Histogram) -> tuple[list[int], list[float]]:
    """Counts and edges, with neighbours joined until W&B takes them."""
    counts, edges = histogram.counts, histogram.edges
    if not counts:
        return [0], [0.0, 0.0]
    width = -(-len(counts) // _MAX_BINS)
    starts = range(0, len(counts), width)
    return [sum(counts[i : i + width]) for i in starts], [*(edges[i] for i in starts), edges[-1]]
