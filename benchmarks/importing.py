"""Importing beside TensorBoard's `EventAccumulator`, at ten times the size, and following a log.

The file has 40,000 steps of 5 series, as TensorBoard's own message classes encode them, in the old
style (as PyTorch writes) and the tensor style. steplog checks every record and writes a synced run;
`EventAccumulator` keeps every point and only loads, and without TensorFlow it computes checksums
in Python. Importing modules is not timed. Both must give the same sum.

To follow a log, the viewer's server is asked as the page asks it. A step is appended just after a
poll, which is the worst moment, and the figure is the longest of five waits until a series has it.
"""

import importlib
import json
import math
import resource
import struct
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.table import Row
from steplog.importers import convert, find_sources

STEPS, LONG, SERIES = 40_000, 1_000_000, 5
NAMES = [f"train/metric_{i}" for i in range(SERIES)]
POLL, APPENDS = 0.7, 5  # The page's pause between polls, in seconds.
TITLES = {"old": "Event file", "csv": "CSV", "jsonl": "JSON Lines"}
FILES = dict.fromkeys(("old", "tensor"), "events.out.tfevents.1700000000.host")
FILES |= {"csv": "metrics.csv", "jsonl": "metrics.jsonl"}


def encoded(style: str, rows: Iterable[tuple[int, list[float]]]) -> Iterator[bytes]:
    if style == "csv":
        return (f"{step},{','.join(f'{v:.6g}' for v in row)}\n".encode() for step, row in rows)
    if style == "jsonl":
        records = ({"step": step} | dict(zip(NAMES, row, strict=True)) for step, row in rows)
        return (json.dumps(record).encode() + b"\n" for record in records)
    return events(style, rows)


def events(style: str, rows: Iterable[tuple[int, list[float]]]) -> Iterator[bytes]:
    from google_crc32c import value as crc
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(data: bytes) -> bytes:
        raw = crc(data)
        return data + struct.pack("<I", ((raw >> 15 | raw << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    for step, row in rows:
        for name, number in zip(NAMES, row, strict=True):
            event = Event(wall_time=1.7e9 + step / 7, step=step)
            value = event.summary.value.add(tag=name)
            if style == "old":
                value.simple_value = number
            else:
                value.tensor.dtype, value.tensor.tensor_content = 1, struct.pack("<f", number)
                value.metadata.plugin_data.plugin_name = "scalars"
            data = event.SerializeToString()
            yield checked(struct.pack("<Q", len(data))) + checked(data)


def written(folder: str, style: str, steps: int) -> Figures:
    with Path(folder, FILES[style]).open("wb") as file:
        if style == "csv":
            file.write(f"step,{','.join(NAMES)}\n".encode())
        file.writelines(encoded(style, enumerate(workload.values(steps, SERIES).tolist())))
    return {}


def ours(folder: str) -> Figures:
    importlib.import_module("steplog.store.write.segment_writing")
    start = time.perf_counter()
    convert(find_sources(folder)[0], "run")
    seconds, run = time.perf_counter() - start, sl.open_run("run")
    return {"s": seconds, "sum": sum(float(run.series(n).values.sum()) for n in run.names())}


def theirs(folder: str) -> Figures:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    start = time.perf_counter()
    loaded = EventAccumulator(folder, {"scalars": 0, "tensors": 0}).Reload()
    seconds, tags = time.perf_counter() - start, loaded.Tags()
    values = [e.value for tag in tags["scalars"] for e in loaded.Scalars(tag)]
    values += [make_ndarray(e.tensor_proto) for tag in tags["tensors"] for e in loaded.Tensors(tag)]
    return {"s": seconds, "sum": math.fsum(values)}


def sized(folder: str) -> Figures:
    importlib.import_module("steplog.store.write.segment_writing")
    unit = 2**20 if sys.platform == "darwin" else 2**10
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    convert(find_sources(folder)[0], "run")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"s": time.process_time() - start, "MiB": (peak - before) / unit}


def appended(folder: str, style: str, steps: int) -> Figures:
    from starlette.testclient import TestClient

    from steplog.viewer import make_app

    with TestClient(make_app(folder), base_url="http://localhost") as web:
        (run,) = web.get("api/runs").json()["runs"]

        def last_step() -> int:
            asked = {"run": run["id"], "name": NAMES[0]}
            return int(web.get("api/series", params=asked).json()["series"][0]["last_step"][-1])

        if last_step() != steps - 1:
            raise Failed("The log is not shown to its end.")
        seconds = []
        for step in range(steps, steps + APPENDS):
            version = web.get("api/runs").json()["runs"][0]["version"]
            with Path(folder, FILES[style]).open("ab") as file:
                file.writelines(encoded(style, [(step, [0.5] * SERIES)]))
            start = time.perf_counter()
            while True:
                time.sleep(POLL)
                before, version = version, web.get("api/runs").json()["runs"][0]["version"]
                if version != before and last_step() == step:
                    break
            seconds.append(time.perf_counter() - start)
    return {"s": max(seconds)}


@contextmanager
def log(style: str, steps: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="steplog-bench-") as folder:
        fresh(written, folder, style, steps)()
        yield folder


def rows(options: Namespace) -> Iterator[Row]:
    for style in ("old", "tensor"):
        with log(style, STEPS) as folder:
            got = medians({way: fresh(way, folder) for way in (ours, theirs)}, options.repeats)
        if not math.isclose(got[ours]["sum"], got[theirs]["sum"], rel_tol=1e-9):
            raise Failed(f"The sums differ: {got[ours]['sum']} and {got[theirs]['sum']}.")
        work, peer = f"{STEPS * SERIES:,} {style}-style scalars", got[theirs]["s"]
        yield Row(work, got[ours]["s"], "s", ("EventAccumulator", peer), times_less=10)
    for style, title in TITLES.items():
        with log(style, STEPS) as usual, log(style, 10 * STEPS) as large:
            ways = {folder: fresh(sized, folder) for folder in (usual, large)}
            got = medians(ways, options.repeats)
        for unit, what in ("s", "CPU time"), ("MiB", "added memory"):
            work, peer = f"{title}, {10 * STEPS * SERIES:,} points: {what}", got[usual][unit]
            yield Row(work, got[large][unit], unit, ("for a tenth", peer), ratio_at_most=12)
    for style, title in TITLES.items():
        with log(style, LONG) as folder:
            seconds = fresh(appended, folder, style, LONG)()["s"]
        yield Row(f"{title}, {LONG * SERIES:,} points: one more shows", seconds, "s", at_most=2)
