"""What a run's health costs `ls`, the viewer's poll and `check`, and how soon a kill is noticed.

A run of 100,000 steps and 20 series is written by a real `Run`, and linked under 60 names. One kind
was checked as it trained, one was resumed half-way, and one has `health=False`, so it is judged
from its series like an imported run. The figures are CPU time, beside that of `ls` with no verdict.
The last is wall time, from a SIGKILL until a waiting `steplog check --wait` has exited.
"""

import os
import shutil
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator

import numpy as np

import steplog as sl
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row
from steplog.analysis.health.diagnosis import troubles
from steplog.analysis.health.verdicts import verdict
from steplog.analysis.overview import overview
from steplog.store.read.search import runs_below
from steplog.viewer.catalog import RunIndex

RUNS, STEPS = 60, 100_000
NAMES = ["train/loss", "grad_norm", "val/loss", *(f"other/{i}" for i in range(17))]
KINDS = ("checked live", "resumed", "not checked")


def _write(kind: str) -> None:
    table = np.random.default_rng(0).normal(1, 0.03, (STEPS, len(NAMES)))
    for part, rows in enumerate(np.array_split(table, 1 + (kind == "resumed"))):
        with sl.Run("runs/0", loggers=[], health=kind != "not checked") as run:
            if part:
                run.rewind(STEPS - len(rows))
            for i, row in enumerate(rows.tolist()):
                sl.log_dict(dict(zip(NAMES, row, strict=True)))
                run.step()
                if i % 5000 == 0:  # Or the steps of so quick a loop would be coalesced.
                    run.flush()
    for i in range(1, RUNS):
        shutil.copytree("runs/0", f"runs/{i}", copy_function=os.link)


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def many(kind: str) -> Figures:
    def ls(judge: Callable) -> None:
        for run in runs_below("runs"):
            assert overview(run, judge).is_healthy
            assert "val/loss" in run.names()
            assert len(run.series("val/loss")) == STEPS

    _write(kind)
    ls(lambda _: None)  # The imports, and the page cache.
    index, (one,) = RunIndex(["runs"]), runs_below("runs/0")
    return {
        "plain": _seconds(lambda: ls(lambda _: None)),
        "ls": _seconds(lambda: ls(verdict)),
        "poll": max(_seconds(lambda: index.table("")) for _ in range(5)),
        "check": _seconds(lambda: troubles(one, "finished")),
    }


def killed() -> Figures:
    script = "import steplog as sl; run = sl.Run('run', loggers=[]); run.step(); input()"
    command = [sys.executable, "-m", "steplog", "check", "--wait", "--timeout", "60", "run"]
    with subprocess.Popen(command) as check:
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as job:
            time.sleep(5)
            job.kill()
            start = time.monotonic()
        assert check.wait() == 3
    return {"noticed": time.monotonic() - start}


def rows(options: Namespace) -> Iterator[Row]:
    ways = {kind: fresh(many, kind) for kind in KINDS} | {"killed": fresh(killed)}
    got = medians(ways, options.repeats)
    for kind in KINDS:
        yield Row(
            f"ls, {RUNS} runs, {kind}", got[kind]["ls"], "s", ("no verdict", got[kind]["plain"])
        )
        yield Row(f"the viewer's slowest poll, {RUNS} runs, {kind}", got[kind]["poll"], "s")
        yield Row(f"check's findings, one run, {kind}", got[kind]["check"], "s")
    yield Row("check --wait after a SIGKILL", got["killed"]["noticed"], "s", at_most=2)
