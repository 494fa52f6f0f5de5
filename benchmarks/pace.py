"""What logging 20 metrics costs at the pace of real training.

Paced steps: each way has a process of its own, and all run at the same time, each at its own phase,
so that a change in the machine's speed reaches all alike. A step is a sleep, then a row of floats.
The figure is the CPU time of the process (for W&B, with its child's) over `SECONDS` that follow
`WARM_UP`, less that of a loop that only sleeps. So it holds a default run's health checks and
heartbeat, and leaves out starting, sealing and closing, which the topic `cost` includes. The JSON
line is flushed. Standard output is a file, except where a terminal is named. Afterwards each way's
files are read back.

An idle run has taken one step, and is open for `SECONDS`.

The loop that is bound by the GIL makes as many calls on tensors of 16 elements as take 20 ms, and
logs 20 tensors. Blocks of `BLOCK` steps with logging and without take turns in one process, with a
pause between them in which the worker finishes. The figures are of wall time: the median ratio of
neighbouring blocks, and the 99th percentiles of all steps, each step over its block's median. A
second kind of block without logging shows how far two equal loops differ on this machine.
"""

import os
import statistics
import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import steplog as sl
from benchmarks import ways, workload
from benchmarks.processes import Figures, announce, fresh, medians, receive, sleep_until, together
from benchmarks.table import Row

WARM_UP, SECONDS = 3.0, 20.0
PEERS = {"trackio": "trackio", "wandb": "W&B offline", "writer": "SummaryWriter"}
WAYS = ("empty", "flushed", "log_dict", "terminal", "write", *PEERS)
BLOCK, TURNS = 12, 40


def _cpu_time(way: str) -> float:
    children = psutil.Process().children(recursive=True) if way == "wandb" else []
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


def _print_to_a_terminal() -> None:
    screen, terminal = os.openpty()
    subprocess.Popen(["cat"], stdin=screen, stdout=subprocess.DEVNULL)  # It ends with this process.
    os.dup2(terminal, 1)
    os.environ["TERM"] = "xterm"


def paced(way: str, pace: float) -> Figures:
    shared = Path.cwd()
    os.mkdir(way)
    os.chdir(way)
    early, steps = round(WARM_UP / pace), round(SECONDS / pace)
    prepared = workload.as_dicts(workload.values(early + steps))
    if way == "terminal":
        _print_to_a_terminal()
    log, close = (lambda step, row: None, lambda: None) if way == "empty" else ways.start(way)
    announce(f"{shared}/ready-{way}", time.monotonic())
    begin = max(receive(f"{shared}/ready-{each}") for each in WAYS)
    begin += pace * WAYS.index(way) / len(WAYS)
    for step, row in enumerate(prepared, 1):
        sleep_until(begin + step * pace)
        log(step, row)
        if step == early:
            process, thread = _cpu_time(way), time.thread_time()
    thread, process = time.thread_time() - thread, _cpu_time(way) - process
    time.sleep(1)  # Closing is heavy, and the others are still being measured.
    close()
    if way != "empty":
        ways.check(way, len(prepared))
    os.chdir(shared)
    return {way: process / steps * 1e6, f"{way} thread": thread / steps * 1e6}


def _all_paced(pace: float) -> Figures:
    got = together(*(partial(paced, way, pace) for way in WAYS))
    net = {way: got[way] - got["empty"] for way in WAYS}
    net["thread"] = got["log_dict thread"] - got["empty thread"]
    return {"json": net["flushed"]} | {key: each / net["flushed"] for key, each in net.items()}


def idle(on_terminal: bool) -> Figures:
    if on_terminal:
        _print_to_a_terminal()
    with sl.Run("run") as run:
        sl.log_averaged("loss", 1.0)
        run.step()
        time.sleep(WARM_UP)
        spent = time.process_time()
        time.sleep(SECONDS)
        return {str(on_terminal): (time.process_time() - spent) / SECONDS * 100}


def bound_by_the_gil(turns: int) -> Figures:
    import torch

    small, row = torch.rand(16), {name: torch.rand(()) for name in workload.NAMES}

    def block(calls: int, run: sl.Run | None) -> list[float]:
        ends = [time.perf_counter()]
        for _ in range(BLOCK):
            for _ in range(calls):
                torch.add(small, small).relu_()
            if run is not None:
                sl.log_dict(row)
                run.step()
            ends.append(time.perf_counter())
        time.sleep(0.1)
        return [float(seconds) * 1e3 for seconds in np.diff(ends)]

    calls = round(1000 * 20 / statistics.median(block(1000, None)))
    kinds = ("none", "logged", "none again")
    blocks: dict[str, list[list[float]]] = {kind: [] for kind in kinds}
    with sl.Run("run") as run:
        block(calls, run)
        for turn in range(turns):
            for kind in np.roll(kinds, turn):
                blocks[kind].append(block(calls, run if kind == "logged" else None))
    if len(sl.open_run("run").series(workload.NAMES[-1])) != run.global_step:
        raise AssertionError("Steps are missing.")
    times = {kind: np.array(each) for kind, each in blocks.items()}
    usual = float(np.median(times["none"]))
    figures = {}
    for kind, each in times.items():
        slower = float(np.median(each.sum(axis=1) / times["none"].sum(axis=1)))
        typical = np.median(each, axis=1, keepdims=True)
        shift = float(np.median(typical / np.median(times["none"], axis=1, keepdims=True)))
        figures[kind] = usual * slower
        figures[f"{kind} p99"] = usual * shift * float(np.percentile(each / typical, 99))
    return figures


def rows(options: Namespace) -> Iterator[Row]:
    paces = (0.02, 0.2)
    all_got = medians({pace: partial(_all_paced, pace) for pace in paces}, options.repeats)
    for pace, got in all_got.items():
        line, at = got["json"], f"{pace * 1e3:.0f} ms steps"
        yield Row(f"{at}, training thread", got["thread"] * line, "us", ("json", line))
        work, ours = f"{at}, whole process", got["log_dict"] * line
        yield Row(work, ours, "us", ("json", line), ratio_at_most=2)
        for way, name in PEERS.items():
            yield Row(work, ours, "us", (name, got[way] * line), times_less=4)
        for way, how in (("terminal", "on a terminal"), ("write", "by run.write")):
            yield Row(f"{work}, {how}", got[way] * line, "us", ("json", line))
    got = together(partial(idle, False), partial(idle, True))
    yield Row("an idle run, of a core", got["False"], "%", at_most=0.2)
    yield Row("an idle run, of a core, on a terminal", got["True"], "%", at_most=0.2)
    got = fresh(bound_by_the_gil, TURNS * options.repeats)()
    for figure, label, target in (("", "a step", 1.01), (" p99", "p99 step", 1.05)):
        peer = ("no logging", got[f"none{figure}"])
        work = f"bound by the GIL, {label}"
        yield Row(work, got[f"logged{figure}"], "ms", peer, ratio_at_most=target)
        yield Row(f"{work}, no logging again", got[f"none again{figure}"], "ms", peer)
