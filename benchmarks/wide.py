"""Rows of 10,000 names: logging them, and exporting them.

The first steps are `STEPS` calls of `log_dict` with new names and tensors, in CPU time of the whole
process from opening until a flush. A block is one tensor under fixed names, logged every 20 ms,
after three steps that declare them; its time includes a flush, but no sealing. JSON is `json.dumps`
and `write` of the same row as floats, in the same process and at the same pace. Ten series are read
back.

`export` writes to a file, from a finished run, and `table()` reads the same run. Each is timed in a
new process, in CPU time, after its imports. The larger run has ten times the names of the smaller.
"""

import json
import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row
from steplog.recording.blocks import ValueBlock

NAMES, STEPS, EXPORTED_STEPS = 10_000, 30, 200


def first_steps(count: int, device: str) -> Figures:
    import torch

    table, names = workload.values(STEPS, count), workload.metric_names(count)
    steps = [dict(zip(names, row, strict=True)) for row in torch.tensor(table, device=device)]
    spent, thread = time.process_time(), []
    with sl.Run("run") as run:
        for row in steps:
            start = time.thread_time()
            sl.log_dict(row)
            run.step()
            thread.append(time.thread_time() - start)
        run.flush()
        spent = time.process_time() - spent
    workload.check_stored(table, every=count // 10)
    return {"all": spent, "thread": float(np.median(thread)) * 1e3}


def _paced(log: Callable[[Any], object], rows: Any, flush: Callable[[], object]) -> Any:
    """Return the CPU time of this thread and of the process, in ms a step."""
    process, thread = time.process_time(), 0.0
    for row in rows:
        time.sleep(0.02)
        start = time.thread_time()
        log(row)
        thread += time.thread_time() - start
    flush()
    return np.array([thread, time.process_time() - process]) / len(rows) * 1e3


def block(device: str) -> Figures:
    import torch

    table, names = workload.values(3 + STEPS, NAMES), ValueBlock(workload.metric_names(NAMES))
    tensors = torch.tensor(table, device=device).unbind()
    with open("rows.jsonl", "w") as file:
        rows = workload.as_dicts(table[3:])
        line, _ = _paced(lambda row: file.write(json.dumps(row) + "\n"), rows, file.flush)
    with sl.Run("run") as run:

        def log(tensor: Any) -> None:
            names.log(tensor)
            run.step()

        _paced(log, tensors[:3], run.flush)
        thread, process = _paced(log, tensors[3:], run.flush)
    workload.check_stored(table, every=NAMES // 10)
    return {"json": line, "thread": thread / line, "process": process / line}


def logging_rows(device: str, repeats: int) -> Iterator[Row]:
    ways = {count: fresh(first_steps, count, device) for count in (NAMES // 10, NAMES)}
    got = medians({**ways, "block": fresh(block, device)}, repeats)
    peer, work = ("1,000 tensors", got[NAMES // 10]["all"]), "log_dict of 10,000 tensors"
    yield Row(f"{work}, first {STEPS} steps", got[NAMES]["all"], "s", peer, ratio_at_most=12)
    yield Row(f"{work}, training thread", got[NAMES]["thread"], "ms")
    line = got["block"]["json"]
    for part, label, target in (
        ("thread", "training thread", 0.2),
        ("process", "whole process", 1),
    ):
        ours, work = got["block"][part] * line, f"a block of 10,000, {label}"
        yield Row(work, ours, "ms", ("json", line), ratio_at_most=target)


def store(folder: str, count: int) -> Figures:
    with sl.Run(folder, loggers=[], health=False) as run:
        for row in workload.as_dicts(workload.values(EXPORTED_STEPS, count)):
            sl.log_dict(row)
            run.step()
            run.flush()
    return {}


def read(folder: str, count: int, shape: str, suffix: str) -> Figures:
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    from steplog.cli.exporting import export_runs

    spent = time.process_time()
    if shape == "table":
        table = sl.open_run(folder).table()
    else:
        export_runs([folder], f"out.{suffix}", None, shape == "wide", [], False)
    spent = time.process_time() - spent
    if shape != "table":
        readers = {"csv": pyarrow.csv.read_csv, "jsonl": pyarrow.json.read_json}
        table = readers.get(suffix, pyarrow.parquet.read_table)(f"out.{suffix}")
    points = len(table) * (table.num_columns - 2 if shape == "wide" else 1)
    if points != count * EXPORTED_STEPS:
        raise AssertionError(f"{shape} has {points} points.")
    return {"seconds": spent}


def rows(options: Namespace) -> Iterator[Row]:
    yield from logging_rows("cpu", options.repeats)
    exports = [
        (shape, suffix) for shape in ("long", "wide") for suffix in ("parquet", "csv", "jsonl")
    ]
    with tempfile.TemporaryDirectory(prefix="steplog-bench-") as top:
        ways = {}
        for count in (NAMES // 10, NAMES):
            fresh(store, folder := os.path.join(top, str(count)), count)()
            for how in [("table", ""), *exports]:
                ways[(count, *how)] = fresh(read, folder, count, *how)
        got = {key: each["seconds"] for key, each in medians(ways, options.repeats).items()}
    for how in exports:
        work, seconds = "export, {} {}".format(*how), got[(NAMES, *how)]
        yield Row(work, seconds, "s", ("table()", got[NAMES, "table", ""]), ratio_at_most=3)
        yield Row(work, seconds, "s", ("a tenth", got[(NAMES // 10, *how)]), ratio_at_most=12)
