"""Resident memory over a million steps with tensor values.

One process logs a new CPU tensor with an autograd graph at each step, as fast as it can, and their
total is checked. Its resident size is read after a `flush()` at 100,000, 1,000,000 and 2,000,000
steps. The first is before any journal is sealed, which loads pyarrow once. Memory is taken to be
flat if the second million adds at most 10%. Most of it is PyTorch, so that growth is also shown in
bytes a step. There is one run, whatever `--repeats` says.
"""

import os
import subprocess
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import steplog as sl
from benchmarks.processes import Figures, fresh
from benchmarks.table import Row

FIRST, EARLY, LATE = 100_000, 1_000_000, 2_000_000


def _resident_bytes() -> int:
    if (pages := Path("/proc/self/statm")).exists():
        return int(pages.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) * 1024


def long_run() -> Figures:
    import torch

    parameter = torch.tensor(-3.0, requires_grad=True)
    sizes = {}
    with sl.Run("run") as run:
        for label, stop in (("first", FIRST), ("early", EARLY), ("late", LATE)):
            for _ in range(stop - run.global_step):
                sl.log_summed("tokens", -parameter, reset=False)
                run.step()
            run.flush()
            sizes[label] = _resident_bytes()
        if (total := run.compute()["tokens"]) != 3 * LATE:
            raise AssertionError(f"The total is {total}, not {3 * LATE}.")
    return sizes


def rows(options: Namespace) -> Iterator[Row]:
    got = fresh(long_run)()
    yield Row(f"after {FIRST:,} steps", got["first"] / 1e6, "MB")
    peer = (f"after {EARLY:,}", got["early"] / 1e6)
    yield Row(f"after {LATE:,} steps", got["late"] / 1e6, "MB", peer, ratio_at_most=1.1)
    yield Row("growth a step", (got["late"] - got["early"]) / (LATE - EARLY), "bytes")
