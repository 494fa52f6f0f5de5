"""Importing TensorBoard scalars, beside loading them with `EventAccumulator`.

The file has 40,000 steps of 5 series, as TensorBoard's own message classes encode them, in the old
style (as PyTorch writes) and the tensor style. steplog checks every record and writes a synced run;
`EventAccumulator` keeps every point and only loads, and without TensorFlow it computes checksums
in Python. Importing modules is not timed. Both must give the same sum.
"""

import importlib
import math
import struct
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.table import Row
from steplog.importers import convert, find_sources

STEPS, SERIES = 40_000, 5


def written(folder: str, style: str) -> Figures:
    from google_crc32c import value as crc
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(data: bytes) -> bytes:
        raw = crc(data)
        return data + struct.pack("<I", ((raw >> 15 | raw << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def events() -> Iterator[Event]:
        yield Event(wall_time=1.8e9, file_version="brain.Event:2")
        for step, row in enumerate(workload.values(STEPS, SERIES).tolist()):
            for i, number in enumerate(row):
                event = Event(wall_time=1.8e9 + step / 7, step=step)
                value = event.summary.value.add(tag=f"train/metric_{i}")
                if style == "old":
                    value.simple_value = number
                else:
                    value.tensor.dtype, value.tensor.tensor_content = 1, struct.pack("<f", number)
                    value.metadata.plugin_data.plugin_name = "scalars"
                yield event

    with Path(folder, "events.out.tfevents.1800000000.host").open("wb") as file:
        for event in events():
            data = event.SerializeToString()
            file.write(checked(struct.pack("<Q", len(data))) + checked(data))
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


def rows(options: Namespace) -> Iterator[Row]:
    for style in ("old", "tensor"):
        with tempfile.TemporaryDirectory(prefix="steplog-bench-") as folder:
            fresh(written, folder, style)()
            got = medians({way: fresh(way, folder) for way in (ours, theirs)}, options.repeats)
        if not math.isclose(got[ours]["sum"], got[theirs]["sum"], rel_tol=1e-9):
            raise Failed(f"The sums differ: {got[ours]['sum']} and {got[theirs]['sum']}.")
        work, peer = f"{STEPS * SERIES:,} {style}-style scalars", got[theirs]["s"]
        yield Row(work, got[ours]["s"], "s", ("EventAccumulator", peer), times_less=10)
