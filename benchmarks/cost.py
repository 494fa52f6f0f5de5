"""CPU time of a step with 20 float metrics, when steps come back to back.

Every way logs the same prepared rows, back to back, with its default settings. The training
thread's time is `time.thread_time` over the loop. The whole process's is `time.process_time` from
before opening until after closing, so it includes other threads and whatever is imported on first
use, but not the import of the library itself. Slower peers take fewer steps (`STEPS`). Afterwards
each way's files are read back: a step that is missing, or coalesced, fails the measurement.

A shared core can run at half speed for a second at a time. So within each process the JSON line
takes turns with the way that is measured, in `BLOCKS` blocks each, and its time is taken out of
that way's. A ratio to JSON is of the same process, the median of `--repeats`. A peer's
figure is its own ratio to JSON, times the JSON time beside steplog.

The JSON line is buffered and never flushed.
"""

import gc
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import ways, workload
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row

BLOCKS = 25
STEPS = {"log_dict": 200_000, "calls": 200_000, "json": 25_000, "trackio": 10_000, "writer": 500}


def _timed(log: Callable[[int, dict[str, float]], Any], rows: list[Any], first: int) -> float:
    start = time.thread_time()
    for step, row in enumerate(rows, first):
        log(step, row)
    return time.thread_time() - start


def back_to_back(way: str) -> Figures:
    ways.import_library(way)
    steps, json_steps = STEPS[way], min(STEPS[way], STEPS["json"])
    prepared = workload.as_dicts(workload.values(steps))
    gc.freeze()  # No way should pay for scanning the prepared rows.
    line = ways.start("json")
    process = time.process_time()
    log, close = ways.start(way)
    thread = lines = 0.0
    size, json_size = steps // BLOCKS, json_steps // BLOCKS
    for block in range(BLOCKS):
        thread += _timed(log, prepared[block * size : (block + 1) * size], block * size + 1)
        # Other rows than the block before or after, which would be in the cache.
        start = (block + BLOCKS // 2) % BLOCKS * size
        lines += _timed(line.log, prepared[start : start + json_size], 1)
    close()
    process = time.process_time() - process - lines
    line.close()
    ways.check(way, steps)
    thread, process, lines = thread / steps * 1e6, process / steps * 1e6, lines / json_steps * 1e6
    return {"json": lines, "thread": thread / lines, "process": process / lines}


def rows(options: Namespace) -> Iterator[Row]:
    runs = {way: fresh(back_to_back, way) for way in STEPS if way != "json"}
    got = medians(runs, options.repeats)
    for way, label in (("log_dict", "log_dict"), ("calls", "20 calls")):
        line = got[way]["json"]
        thread, ours = got[way]["thread"] * line, got[way]["process"] * line
        yield Row(f"{label}, training thread", thread, "us", ("json", line), ratio_at_most=0.5)
        work = f"{label}, whole process"
        yield Row(work, ours, "us", ("json", line), ratio_at_most=1)
        for peer, name, times in (("trackio", "trackio", 4), ("writer", "SummaryWriter", 40)):
            theirs = got[peer]["process"] * line
            yield Row(work, ours, "us", (name, theirs), times_less=times)
