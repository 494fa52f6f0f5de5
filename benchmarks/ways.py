"""Ways to log a row of floats, each with its default settings, and the check of what they stored.

trackio runs locally and W&B offline, without dashboards, system monitors and console capture.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import steplog as sl
from benchmarks import workload

_LIBRARIES = {"trackio": "trackio", "writer": "torch.utils.tensorboard", "wandb": "wandb"}


class Way(NamedTuple):
    log: Callable[[int, dict[str, float]], Any]
    close: Callable[[], Any]


def import_library(way: str) -> None:
    if way in _LIBRARIES:
        __import__(_LIBRARIES[way])


def start(way: str) -> Way:
    if way in ("json", "flushed"):
        file = open("rows.jsonl", "w")  # noqa: SIM115

        def flushed(step: int, row: dict[str, float]) -> None:
            file.write(json.dumps(row) + "\n")
            file.flush()

        if way == "flushed":
            return Way(flushed, file.close)
        return Way(lambda step, row: file.write(json.dumps(row) + "\n"), file.close)
    if way == "trackio":
        import trackio

        quiet = dict.fromkeys(("embed", "auto_log_gpu", "auto_log_cpu", "capture_console"), False)
        trackio.init(project="bench", name="run", **quiet)
        return Way(lambda step, row: trackio.log(row, step=step), trackio.finish)
    if way == "wandb":
        import wandb

        theirs = wandb.init(project="bench")
        return Way(lambda step, row: theirs.log(row, step=step), theirs.finish)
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

    def write(step: int, row: dict[str, float]) -> None:
        run.step()
        run.write(row)

    return Way({"calls": calls, "write": write}.get(way, log_dict), run.close)


def check(way: str, steps: int) -> None:
    """Raise unless the way, once closed, has stored each of `workload.values(steps)`."""
    if way in ("json", "flushed"):
        stored = len(Path("rows.jsonl").read_text().splitlines())
    elif way == "trackio":
        from trackio.sqlite_storage import SQLiteStorage

        stored = SQLiteStorage.get_log_count("bench", "run")
    elif way == "wandb":
        # Its file is cut into blocks, so a few of the values are in two pieces.
        data = next(Path("wandb").glob("offline-*/*.wandb")).read_bytes()
        rows = workload.values(steps).tolist()
        stored = sum(any(repr(value).encode() in data for value in row) for row in rows)
    elif way == "writer":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        stored = len(EventAccumulator("events").Reload().Scalars(workload.NAMES[-1]))
    else:
        workload.check_stored(workload.values(steps))
        return
    if stored != steps:
        raise AssertionError(f"{way} stored {stored} of {steps} steps.")
