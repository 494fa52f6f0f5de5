"""What storing the environment costs a run, and how long `steplog diff` takes.

The repository has 5,000 files, of which 100 are edited. Each figure stands beside that of the same
run under `STEPLOG_ENVIRONMENT=0`. The run opens, stores a row, steps for 2 s, and closes. It is
the process's second, so that imports do not count. The diff is of 600 series with 3,000 steps each.
"""

import os
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Failed, Figures, fresh, medians
from benchmarks.table import Row

FILES, EDITED, SERIES, STEPS = 5_000, 100, 600, 3_000


def repository() -> None:
    for number in range(FILES):
        Path(f"{number}.py").write_text(f"x = {number}\n")
    who = "-c", "user.name=B", "-c", "user.email=b@example.com", "-c", "gc.auto=0"
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run(["git", *who, *words], check=True)
    for number in range(EDITED):
        Path(f"{number}.py").write_text("x = None\n" * 20)


def one_run(is_stored: bool) -> Figures:
    repository()
    os.environ["STEPLOG_ENVIRONMENT"] = str(int(is_stored))
    for folder in ("first", "run"):
        start, spent = time.perf_counter(), time.process_time()
        run = sl.Run(folder, loggers=[], health=False)
        opened = time.perf_counter()
        sl.log_averaged("loss", 1.0)
        run.step()
        run.flush()
        flushed = time.perf_counter()
        for _ in range(200):
            time.sleep(0.01)
            run.step()
        closing = time.perf_counter()
        run.close()
        closed, spent = time.perf_counter(), time.process_time() - spent
    if is_stored and sl.open_run("run").environment["git"]["diff"].count("diff --git") != EDITED:
        raise Failed("The diff lacks files.")
    seconds = opened - start, flushed - opened, closed - closing, spent
    names = "Opening", "The first row on disk", "Closing", "The process's CPU time"
    return {name: 1e3 * each for name, each in zip(names, seconds, strict=True)}


def diffing() -> Figures:
    from steplog.analysis.diff.comparison import compare
    from steplog.cli.arguments import find_run

    table = workload.values(STEPS, SERIES)
    for folder in "ab":
        with sl.Run(folder, loggers=[], health=False) as run:
            for row in workload.as_dicts(table):
                sl.log_dict(row)
                run.step()
        table[-1] += 1
    start = time.perf_counter()
    found = compare(*(find_run(folder, or_newest=False) for folder in "ab"))
    if [one.first_difference for one in found.series] != [STEPS] * SERIES:
        raise Failed("The runs do not differ in their last step.")
    return {"seconds": time.perf_counter() - start}


def rows(options: Namespace) -> Iterator[Row]:
    ways = {True: fresh(one_run, True), False: fresh(one_run, False), "diff": fresh(diffing)}
    got = medians(ways, options.repeats)
    for name, figure in got[True].items():
        yield Row(name, figure, "ms", ("turned off", got[False][name]))
    yield Row(f"Comparing {SERIES} series of {STEPS:,} steps", got["diff"]["seconds"], "s")
