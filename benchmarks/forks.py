"""Forking a small and a large parent: what the script waits for, and the copy behind it.

The parents have 20 series of random float64, and are forked at their last step but one. "Opening"
is `Run()`, `rewind` and the first `step()`, in a process that has had a run before. The copy is
timed from there until `flush()` returns, and the child's series is then checked by its sum.
"""

import resource
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.storage import written
from benchmarks.table import Row

SMALL, LARGE, SERIES = 5_000, 500_000, 20


def forked(parent: str, steps: int) -> Figures:
    with sl.Run("earlier", loggers=[]) as run:
        run.step()
    start = time.perf_counter()
    with sl.Run("child", parent=parent, loggers=[]) as run:
        run.rewind(steps - 1)
        run.step()
        opened = time.perf_counter()
        run.flush()
        copied = time.perf_counter()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    name = workload.metric_names(SERIES)[-1]
    sums = {sl.open_run(each).series(name, stop=steps).values.sum() for each in (parent, "child")}
    if len(sums) > 1:
        raise Failed("the child's history differs from its parent's")
    return {"open": 1e3 * (opened - start), "copy": copied - opened, "peak": peak}


def rows(options: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="steplog-bench-") as root:
        for steps in (SMALL, LARGE):
            fresh(written, f"{root}/{steps}", steps, SERIES)()
        ways = {steps: fresh(forked, f"{root}/{steps}", steps) for steps in (SMALL, LARGE)}
        small, large = medians(ways, options.repeats).values()
    points, peer = f"{LARGE * SERIES:,} points", f"at {SMALL * SERIES:,}"
    yield Row(f"Opening a fork of {points}", large["open"], "ms", (peer, small["open"]))
    yield Row("Its copy, in the background", large["copy"], "s", (peer, small["copy"]))
    yield Row("The process's peak memory", large["peak"], "MiB", (peer, small["peak"]))
