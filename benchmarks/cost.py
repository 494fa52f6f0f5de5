"""CPU time of a step with 20 float metrics, in one process.

Every way logs the same prepared rows, back to back, with its default settings. The training
thread's time is `time.thread_time` over the loop. The whole process's is `time.process_time` from
before opening until after closing, so it includes other threads and whatever is imported on first
use, but not the import of the library itself. Slower peers take fewer steps (`STEPS`). Afterwards
each way's files are read back: a step that is missing, or coalesced, fails the measurement.

A shared core can run at half speed for a second at a time. So within each process the JSON line
takes turns with the way that is measured, in `BLOCKS` blocks each, and its time is taken out of
that way's. A ratio to JSON is of the same process, the median of `--repeats`. A peer's
figure is its own ratio to JSON, times the JSON time beside steplog.

The JSON line is buffered and never flushed. trackio runs locally, without its dashboard, system
monitors, console capture and provenance.

Back-to-back steps let a worker batch many at a time, so the last row takes steps 20 ms apart. It
covers the steady state, from after a first flush until a second, and includes the sleep's own cost.
"""

import gc
import json
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row

BLOCKS = 25
STEPS = {"log_dict": 200_000, "calls": 200_000, "json": 25_000, "trackio": 10_000, "writer": 500}
PACED_STEPS, PACE = 100, 0.02


class Way(NamedTuple):
    log: Callable[[int, dict[str, float]], Any]
    close: Callable[[], Any]
    flush: Callable[[], Any] = lambda: None


def _open(way: str) -> Way:
    if way == "json":
        file = open("rows.jsonl", "w")  # noqa: SIM115
        return Way(lambda step, row: file.write(json.dumps(row) + "\n"), file.close, file.flush)
    if way == "trackio":
        import trackio

        quiet = dict.fromkeys(("embed", "auto_log_gpu", "auto_log_cpu", "capture_console"), False)
        trackio.init(project="bench", name="run", **quiet)
        return Way(lambda step, row: trackio.log(row, step=step), trackio.finish)
    if way == "writer":
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("events")

        def add_scalars(step: int, row: dict[str, float]) -> None:
            for name, value in row.items():
                writer.add_scalar(name, value, step)

        return Way(add_scalars, writer.close)
    run = sl.Run("run")

    def log_dict(step: int, row: dict[str, float]) -> None:
        sl.log_dict(row)
        run.step()

    def calls(step: int, row: dict[str, float]) -> None:
        for name, value in row.items():
            sl.log_averaged(name, value)
        run.step()

    return Way(log_dict if way == "log_dict" else calls, run.close, run.flush)


def _check(way: str, steps: int) -> None:
    if way == "json":
        stored = len(Path("rows.jsonl").read_text().splitlines())
    elif way == "trackio":
        from trackio.sqlite_storage import SQLiteStorage

        stored = SQLiteStorage.get_log_count("bench", "run")
    elif way == "writer":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        stored = len(EventAccumulator("events").Reload().Scalars(workload.NAMES[-1]))
    else:
        workload.check_stored(workload.values(steps))
        return
    if stored != steps:
        raise AssertionError(f"{way} stored {stored} of {steps} steps.")


def _timed(log: Callable[[int, dict[str, float]], Any], rows: list[Any], first: int) -> float:
    start = time.thread_time()
    for step, row in enumerate(rows, first):
        log(step, row)
    return time.thread_time() - start


def back_to_back(way: str) -> Figures:
    if peer := {"trackio": "trackio", "writer": "torch.utils.tensorboard"}.get(way):
        __import__(peer)
    steps, json_steps = STEPS[way], min(STEPS[way], STEPS["json"])
    prepared = workload.as_dicts(workload.values(steps))
    gc.freeze()  # No way should pay for scanning the prepared rows.
    line = _open("json")
    process = time.process_time()
    log, close, _ = _open(way)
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
    _check(way, steps)
    thread, process, lines = thread / steps * 1e6, process / steps * 1e6, lines / json_steps * 1e6
    return {"json": lines, "thread": thread / lines, "process": process / lines}


def paced(way: str) -> Figures:
    first, *prepared = workload.as_dicts(workload.values(PACED_STEPS + 1))
    log, close, flush = _open(way)
    log(1, first)
    flush()
    process = time.process_time()
    for step, row in enumerate(prepared, 2):
        time.sleep(PACE)
        log(step, row)
    flush()
    process = time.process_time() - process
    close()
    _check(way, PACED_STEPS + 1)
    return {"process": process / PACED_STEPS * 1e6}


def rows(options: Namespace) -> Iterator[Row]:
    ways = {way: fresh(back_to_back, way) for way in STEPS if way != "json"}
    got = medians(ways, options.repeats)
    for way, label in (("log_dict", "log_dict"), ("calls", "20 calls")):
        line = got[way]["json"]
        thread, ours = got[way]["thread"] * line, got[way]["process"] * line
        yield Row(f"{label}, training thread", thread, "us", ("json", line), ratio_at_most=0.5)
        work = f"{label}, whole process"
        yield Row(work, ours, "us", ("json", line), ratio_at_most=1.5)
        for peer, name, times in (("trackio", "trackio", 4), ("writer", "SummaryWriter", 40)):
            theirs = got[peer]["process"] * line
            yield Row(work, ours, "us", (name, theirs), times_less=times)
    got = medians({way: fresh(paced, way) for way in ("log_dict", "json")}, options.repeats)
    peer = ("json", got["json"]["process"])
    yield Row("log_dict, whole process, 20 ms apart", got["log_dict"]["process"], "us", peer)
