"""What a table, a sound and a video cost the training thread, and whether numbers wait for them.

The first figure is the thread's CPU time to make the value and write it, beside the CPU time that
encoding it takes. The second is the wall time until a number that is written right after the value
has been handed to the disk. A first, small table pays for the imports. All are read back.
"""

import time
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

import steplog as sl
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.table import Row

WORK = {
    "table": "a table of 10,000 rows, 2 kB each",
    "sound": "a minute of sound at 48 kHz",
    "video": "100 frames of 256 x 256",
}


def write(kind: str) -> Figures:
    rng = np.random.default_rng(0)
    rows = [{"prompt": f"{i}", "text": rng.bytes(1000).hex(), "reward": 0.5} for i in range(10_000)]
    samples = rng.random(60 * 48_000, np.float32)
    frames = rng.integers(0, 256, (100, 256, 256, 3), np.uint8)
    make, encode = {
        "table": (lambda: sl.Table(rows), sl.Table.to_parquet),
        "sound": (lambda: sl.Audio(samples, 48_000), sl.Audio.to_bytes),
        "video": (lambda: sl.Video(frames), sl.Video.to_bytes),
    }[kind]
    with sl.Run("run", loggers=[], health=False) as run:
        run.write({"first": sl.Table(rows[:1])})
        run.flush()
        call = time.thread_time()
        run.write({"value": (value := make())})
        call, began = time.thread_time() - call, time.perf_counter()
        run.write({"loss": 1.0})
        run.state_dict()  # It waits for the rows so far, and not for the encoder.
        late = time.perf_counter() - began
    encoding = time.thread_time()
    data = encode(value)
    encoding = time.thread_time() - encoding
    if [encode(each) for each in sl.open_run("run").series("value").values] != [data]:
        raise Failed(f"the stored {kind} differs")
    return {"call": call * 1e3, "encoding": encoding * 1e3, "late": late * 1e3}


def rows(options: Namespace) -> Iterator[Row]:
    for kind, got in medians({kind: fresh(write, kind) for kind in WORK}, options.repeats).items():
        yield Row(f"{WORK[kind]}, the call", got["call"], "ms", ("to encode", got["encoding"]))
        yield Row(f"{WORK[kind]}, the next number", got["late"], "ms", at_most=200)
