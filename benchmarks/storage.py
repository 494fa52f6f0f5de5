"""Bytes on disk, and the time to read them back.

Values are random float64. The modest run is logged through `Run`. The large ones go to the store's
writer in batches, with times a second apart and jittered. "Cold" is a new reader in a process that
has read nothing but has imported pyarrow; the files are in the operating system's cache. Reading is
taken to be linear if a point costs at most 1.5 times as much at ten times the size, and the
writer's memory to be flat if it grows by at most 10% from the second fifth of a run to the last.
Every run is written once, whatever `--repeats` says, and what is read is checked.
"""

import importlib
import importlib.util
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import steplog as sl
from benchmarks import workload
from benchmarks.memory import _resident_bytes
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer

MODEST, TENTH, LARGE = (10_000, 20), (100_000, 20), (1_000_000, 20)
WIDE, LONG = (500, 10_000), (10_000_000, 1)
BATCH_POINTS = 10_000


def _bytes_a_point(path: str, points: int) -> float:
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file()) / points


def logged(path: str) -> Figures:
    table = workload.values(*MODEST)
    with sl.Run(path, loggers=[]) as run:
        for row in workload.as_dicts(table):
            sl.log_dict(row)
            run.step()
    return {"bytes": _bytes_a_point(path, table.size), "sum": table[:, -1].sum()}


def written(path: str, steps: int, count: int) -> Figures:
    writer = Writer(path, name=None, config={}, rank_count=1, append=False, warn=print)
    names, size = workload.metric_names(count), BATCH_POINTS // count
    total, resident = 0.0, []
    for first in range(1, steps + 1, size):
        table, span = workload.values(size, count, seed=first), np.arange(first, first + size)
        numbers, total = table.ravel(), total + table[:, -1].sum()
        batch = Rows(
            steps=span,
            times=1.8e9 + span + np.random.default_rng(first).random(size) / 10,
            values=workload.as_dicts(table),
            names=names,
            offsets=np.arange(size + 1) * count,
            ids=np.tile(np.arange(count), size),
            numbers=numbers,
            low=numbers,
            high=numbers,
            high_rank=np.full(table.size, -1, np.int32),
        )
        writer.add_rows(batch)
        writer.barrier(False).wait()
        resident.append(_resident_bytes())
    writer.close("finished").wait()
    _, early, _, _, late = (int(part.max()) for part in np.array_split(resident, 5))
    return {"bytes": _bytes_a_point(path, steps * count), "sum": total, "memory": [early, late]}


def read(path: str, what: str, steps: int, count: int, total: float) -> Figures:
    importlib.import_module("pyarrow.parquet")
    if what == "table":
        importlib.import_module("pyarrow.compute")
    name = workload.metric_names(count)[-1]
    start = time.perf_counter()
    run = sl.open_run(path)
    if what == "series":
        got = run.series(name)
    elif what == "thinned":
        got = run.series(name, max_points=2000)
    elif what == "zoom":
        got = run.series(name, start=steps // 2, stop=steps // 2 + steps // 100, max_points=2000)
    else:
        got = run.names() if what == "names" else run.table()
    seconds = time.perf_counter() - start
    if what == "series":
        np.testing.assert_allclose([len(got), got.values.sum()], [steps, total], rtol=1e-9)
    elif what in ("names", "table"):
        np.testing.assert_equal(len(got), count if what == "names" else steps * count)
    else:
        whole = run.series(name, start=got.steps[0], stop=got.steps[-1] + 1)
        np.testing.assert_equal(got.values.max(), whole.values.max())
    return {"seconds": seconds}


def tensorboard() -> Figures:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    table = workload.values(*MODEST)
    Path("events").mkdir()
    with open("events/events.out.tfevents.1.bench", "wb") as file:
        records = RecordWriter(file)
        for step, row in enumerate(workload.as_dicts(table)):
            for name, value in row.items():  # One event a value, as `add_scalar` writes.
                summary = Summary(value=[Summary.Value(tag=name, simple_value=value)])
                event = Event(wall_time=time.time(), step=step, summary=summary)
                records.write(event.SerializeToString())
    start = time.perf_counter()
    events = EventAccumulator("events", size_guidance={"scalars": 0}).Reload()
    points = sum(len(events.Scalars(name)) for name in workload.NAMES)
    seconds = time.perf_counter() - start
    np.testing.assert_equal(points, table.size)
    return {"seconds": seconds, "bytes": _bytes_a_point("events", points)}


def rows(options: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="steplog-storage-") as folder:
        paths = {s: f"{folder}/{s[0]}x{s[1]}" for s in (MODEST, TENTH, LARGE, WIDE, LONG)}
        made = {MODEST: fresh(logged, paths[MODEST])()}
        made |= {s: fresh(written, path, *s)() for s, path in paths.items() if s != MODEST}

        def label(shape: tuple[int, int]) -> str:
            return f"{shape[0]:,} steps x {shape[1]:,}"

        def seconds(what: str, shape: tuple[int, int]) -> float:
            way = fresh(read, paths[shape], what, *shape, made[shape]["sum"])
            return statistics.median(way()["seconds"] for _ in range(options.repeats))

        peer = None
        if importlib.util.find_spec("tensorboard"):
            peer = medians({0: fresh(tensorboard)}, options.repeats)[0]
        for shape in paths:
            theirs = ("TensorBoard", peer["bytes"]) if peer and shape == MODEST else None
            yield Row(f"{label(shape)}, a point", made[shape]["bytes"], "bytes", theirs, at_most=12)
        early, late = (size / 1e6 for size in made[LARGE]["memory"])
        yield Row("writer's memory, late", late, "MB", ("early", early), ratio_at_most=1.1)

        for what, shape, limit in (
            ("series", LARGE, 0.1),
            ("names", LARGE, None),
            ("series", WIDE, None),
            ("names", WIDE, None),
            ("thinned", LONG, 0.5),
            ("zoom", LONG, 0.1),
        ):
            yield Row(f"{label(shape)}, {what}, cold", seconds(what, shape), "s", at_most=limit)
        work = f"{label(MODEST)}, table, cold"
        if peer:
            theirs = ("EventAccumulator", peer["seconds"])
            yield Row(work, seconds("table", MODEST), "s", theirs, times_less=50)
        else:
            yield Row(work, "skipped: tensorboard is not installed")
        tenth, large = (seconds("table", s) / (s[0] * s[1]) * 1e9 for s in (TENTH, LARGE))
        work = f"{label(LARGE)}, table, a point"
        yield Row(work, large, "ns", ("at a tenth", tenth), ratio_at_most=1.5)
