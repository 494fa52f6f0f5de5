"""CPU time of the drop-ins beside the real libraries, for steps of 20 floats, back to back.

The times are taken as in `cost`. W&B runs offline, and its figures leave out its service process.
"""

import os
import time
from argparse import Namespace
from collections.abc import Iterator

from benchmarks import ways, workload
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row
from steplog import compat

STEPS = 2000
PEERS = {"wandb": "W&B", "writer": "SummaryWriter"}


def _drop_in(way: str) -> ways.Way:
    if way == "wandb":
        run = compat.wandb.init()
        os.symlink(run.dir, "run")
        return ways.Way(lambda step, row: run.log(row, step=step), run.finish)
    writer = compat.SummaryWriter("run")

    def add(step: int, row: dict[str, float]) -> None:
        for name, value in row.items():
            writer.add_scalar(name, value, step)

    return ways.Way(add, writer.close)


def measure(way: str, is_real: bool) -> Figures:
    if is_real:
        ways.import_library(way)
    prepared, process = workload.as_dicts(workload.values(STEPS)), time.process_time()
    log, close = ways.start(way) if is_real else _drop_in(way)
    thread = time.thread_time()
    for step, row in enumerate(prepared, 1):
        log(step, row)
    thread = time.thread_time() - thread
    close()
    process = time.process_time() - process
    ways.check(way if is_real else "drop-in", STEPS)
    return {"training thread": thread / STEPS * 1e6, "whole process": process / STEPS * 1e6}


def rows(options: Namespace) -> Iterator[Row]:
    for way, peer in PEERS.items():
        runs = {"ours": fresh(measure, way, False), "real": fresh(measure, way, True)}
        got = medians(runs, options.repeats)
        for part, ours in got["ours"].items():
            yield Row(
                f"{peer} drop-in, {part}", ours, "us", (peer, got["real"][part]), times_less=1
            )
