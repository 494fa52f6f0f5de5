"""Importing W&B's and MLflow's runs at ten times the size, and searching a folder full of data.

A run has 40,000 steps of 5 series. W&B's file is made of its own message class, and MLflow's stores
are made by its client and then filled in bulk. The libraries are imported before the clock starts.
The search is the viewer's, in 100,000 small text files beside one log, first and then again.
"""

import importlib
import os
import sqlite3
import struct
import tempfile
import time
import zlib
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import steplog as sl
from benchmarks import workload
from benchmarks.importing import NAMES, SERIES, STEPS, sized
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.table import Row
from steplog.importers import find_sources

OTHER_FILES, BLOCK = 100_000, 2**15
TITLES = {"wandb": "W&B", "mlruns": "MLflow's folder", "sqlite": "MLflow's database"}
LIBRARIES = {
    "wandb": "wandb.proto.wandb_internal_pb2",
    "sqlite": "mlflow.store.tracking.dbmodels.models",
}
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")


def write_wandb(folder: str, rows: list[list[float]]) -> None:
    from wandb.proto.wandb_internal_pb2 import Record

    with Path(folder, "run-a.wandb").open("wb") as file:
        file.write(b":W&B\xe1\xbe\x00")
        for step, row in enumerate(rows):
            record = Record()
            for name, value in (
                *zip(NAMES, row, strict=True),
                ("_step", step),
                ("_timestamp", 2e9),
            ):
                record.history.item.add(nested_key=[name], value_json=repr(value))
            data = record.SerializeToString()
            if (room := -file.tell() % BLOCK) < 7 + len(data):
                file.write(bytes(room))
            file.write(struct.pack("<IHB", zlib.crc32(b"\x01" + data), len(data), 1) + data)


def written(folder: str, store: str, steps: int) -> Figures:
    rows = workload.values(steps, SERIES).tolist()
    if store == "wandb":
        write_wandb(folder, rows)
        return {}
    from mlflow import MlflowClient

    place = Path(folder, "mlruns" if store == "mlruns" else "mlflow.db")
    client = MlflowClient(place.as_uri() if store == "mlruns" else f"sqlite:///{place}")
    run = client.create_run("0").info.run_id
    if store == "mlruns":
        for i, name in enumerate(NAMES):
            (path := place / "0" / run / "metrics" / name).parent.mkdir(exist_ok=True)
            path.write_text("".join(f"{step} {row[i]} {step}\n" for step, row in enumerate(rows)))
        return {}
    with closing(sqlite3.connect(place)) as database, database:
        database.executemany(
            "INSERT INTO metrics (key, value, timestamp, step, run_uuid) VALUES (?, ?, ?, ?, ?)",
            ((n, row[i], s, s, run) for s, row in enumerate(rows) for i, n in enumerate(NAMES)),
        )
    return {}


def imported(folder: str, store: str, steps: int) -> Figures:
    importlib.import_module(LIBRARIES.get(store, "yaml"))
    figures = sized(folder)
    if len(sl.open_run("run").series(NAMES[-1]).steps) != steps:
        raise Failed("Points are missing.")
    return figures


def searched(folder: str) -> Figures:
    times = [time.process_time()]
    for way in (find_sources, find_sources, lambda top: list(os.walk(top))[:1]):
        if len(way(folder)) != 1:
            raise Failed("The log was not found.")
        times.append(time.process_time())
    return {name: times[i + 1] - times[i] for i, name in enumerate(("first", "again", "walk"))}


def rows(options: Namespace) -> Iterator[Row]:
    for store, title in TITLES.items():
        got = []
        for steps in (STEPS, 10 * STEPS):
            with tempfile.TemporaryDirectory(prefix="steplog-bench-") as folder:
                fresh(written, folder, store, steps)()
                got.append(medians({0: fresh(imported, folder, store, steps)}, options.repeats)[0])
        for unit, what in ("s", "CPU time"), ("MiB", "added memory"):
            work = f"{title}, {10 * STEPS * SERIES:,} points: {what}"
            yield Row(work, got[1][unit], unit, ("for a tenth", got[0][unit]), ratio_at_most=12)
    with tempfile.TemporaryDirectory(prefix="steplog-bench-") as folder:
        Path(folder, "metrics.csv").write_text("step,loss\n1,2\n")
        for i in range(OTHER_FILES):
            (path := Path(folder, f"part{i // 1000}", f"{i:06}.txt")).parent.mkdir(exist_ok=True)
            path.write_text("0 0.5 0.5 0.25 0.25\n")
        figures = medians({0: fresh(searched, folder)}, options.repeats)[0]
    for when in ("first", "again"):
        work = f"A search among {OTHER_FILES:,} other files, {when}"
        yield Row(work, figures[when], "s", ("os.walk", figures["walk"]))
