"""What a kill loses, how soon SIGTERM ends a stuck process, and `step()` on a stalled disk.

SIGKILL: each rank logs the time at every step, and all are killed at a seeded random moment. The
loss is the time of the kill less the newest stored one. The figure is the worst of twice
`--repeats` kills. SIGTERM: the main thread waits in libc's `system`, which outlasts signals. The
stall holds up every `os.write` for 30 s, in a loop of 5 ms steps.
"""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import steplog as sl
from benchmarks.processes import Failed, Figures, announce, fresh, host_store, join_store
from benchmarks.table import Row

STALL_SECONDS = 30
LOOPS = {0.0: "pure-Python loop", None: "Python and print", 0.005: "5 ms steps"}


def train(rank: int, world_size: int, pause: float | None) -> None:
    if world_size > 1:
        import torch.distributed as dist

        store = join_store() if rank else host_store()
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
    run = sl.Run("run")
    while True:
        if pause:
            time.sleep(pause)
        else:
            sum(i * i for i in range(1000 if pause == 0 else 50_000))
        if pause is None:  # This lets go of the GIL, too briefly for another thread to take it.
            print(flush=True)
        sl.log_max("time", time.monotonic())
        run.step()
        if run.global_step == 20:
            run.flush()
            announce(f"ready-{rank}", True)


def stick(library: str) -> None:
    sl.Run("run").step()
    getattr(ctypes, library)(None).system(b"touch ready-0; while kill -0 $PPID; do sleep 0.2; done")


def _signal(calls: list[str], delay: float, number: int) -> tuple[float, float]:
    """Start the calls, and signal them `delay` after all are ready. Return then, and their end."""
    commands = [[sys.executable, "-c", f"from {__name__} import *; {call}"] for call in calls]
    children = [subprocess.Popen(command) for command in commands]
    try:
        while not all(os.path.exists(f"ready-{rank}") for rank in range(len(calls))):
            if any(child.poll() is not None for child in children):
                raise Failed("A process ended before it was signalled.")
            time.sleep(0.02)
        time.sleep(delay)
        moment = time.monotonic()
        for child in children:
            child.send_signal(number)
        for child in children:
            child.wait(30)
        return moment, time.monotonic()
    finally:
        for child in children:
            child.kill()


def killed(world_size: int, pause: float | None, seed: int) -> Figures:
    calls = [f"train({rank}, {world_size}, {pause})" for rank in range(world_size)]
    moment, _ = _signal(calls, random.Random(seed).uniform(0.3, 1.3), signal.SIGKILL)
    # The time at which the slowest rank finished the step.
    return {"lost": moment - float(sl.open_run("run").series("time").values[-1])}


def terminated(library: str) -> Figures:
    moment, end = _signal([f"stick({library!r})"], 0.3, signal.SIGTERM)
    return {"seconds": end - moment}


def stalled() -> Figures:
    over, write = threading.Event(), os.write

    def slow(*arguments: Any) -> int:
        over.wait()
        return write(*arguments)

    os.write = slow
    longest, end = 0.0, time.monotonic() + STALL_SECONDS
    with sl.Run("run") as run:
        while time.monotonic() < end:
            time.sleep(0.005)
            sl.log_averaged("loss", 1.0)
            start = time.perf_counter()
            run.step()
            longest = max(longest, time.perf_counter() - start)
        during = sl.open_run("run").table().num_rows
        over.set()
    if during or len(sl.open_run("run").series("loss").steps) != run.global_step:
        raise AssertionError("The disk did not stall, or steps are missing.")
    return {"longest": longest}


def rows(options: Namespace) -> Iterator[Row]:
    for world_size, who, target in ((1, "1 rank", 0.1), (2, "2 ranks", 0.5)):
        for pause, loop in LOOPS.items():
            seeds = range(2 * options.repeats)
            worst = max(fresh(killed, world_size, pause, seed)()["lost"] for seed in seeds)
            yield Row(f"lost at SIGKILL, {who}, {loop}", worst, "s", at_most=target)
    for library, how in (("CDLL", "without"), ("PyDLL", "with")):
        seconds = fresh(terminated, library)()["seconds"]
        yield Row(f"SIGTERM to death, stuck {how} the GIL", seconds, "s", at_most=5)
    yield Row(
        f"longest step() in a {STALL_SECONDS} s stall", fresh(stalled)()["longest"] * 1e3, "ms"
    )
