"""Logging 20 device scalars a step.

Host time is the wall time of the logging calls and `step()`, with the device idle, so `.item()` has
nothing to wait for: its best case. One more steplog step runs under
`torch.cuda.set_sync_debug_mode("error")`, where a wait fails the measurement.

The transformer is compiled, and returns its loss and 19 statistics, which are logged after the
optimizer's step. Its batch is sized so that a step takes about 20 ms. A block of steps is timed
from one device synchronization to the next. To resolve 1%, the ways share a process and a compiled
model, and take turns block by block, in rotating order; `--repeats` multiplies the blocks. A run is
open only in steplog's blocks, so the others do not pay for its worker.

`watch` is measured on the same transformer, eager and compiled, each beside its own plain step.
After each block, as many steps as `every` says also run in the mode in which a wait fails.

Wide rows are those of the topic `wide`, with their tensors on the device.

`--device cpu` runs the same code on a tiny model, with no targets, to check that it works.
"""

import contextlib
import statistics
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from typing import Any

import steplog as sl
from benchmarks import wide
from benchmarks.processes import Figures, fresh
from benchmarks.table import Row
from benchmarks.workload import NAMES

STEP_SECONDS = 0.02


@contextlib.contextmanager
def _logging(way: str, device: str) -> Iterator[Callable[[dict[str, Any]], Any]]:
    if way == "none":
        yield lambda row: None
    elif way == "item":
        yield lambda row: [value.item() for value in row.values()]
    elif way == "torchmetrics":
        from torchmetrics import MeanMetric

        meters = {name: MeanMetric().to(device) for name in NAMES}

        def update(row: dict[str, Any]) -> None:
            for name, meter in meters.items():
                meter.update(row[name])
                meter.compute()
                meter.reset()

        yield update
    else:
        with sl.Run() as run:

            def log_dict(row: dict[str, Any]) -> None:
                sl.log_dict(row)
                run.step()

            def calls(row: dict[str, Any]) -> None:
                for name, value in row.items():
                    sl.log_averaged(name, value)
                run.step()

            run.flush()  # Opening finishes before the clock starts.
            yield log_dict if way == "log_dict" else calls
        stored = len(sl.open_run(run.model_dir).series(NAMES[-1]).steps)
        if stored != run.global_step:
            raise AssertionError(f"{way} stored {stored} of {run.global_step} steps.")


def _timed(work: Callable[[], Any], steps: int, device: str) -> float:
    import torch

    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    for _ in range(3):
        work()
    synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        work()
    synchronize()
    return (time.perf_counter() - start) / steps


def _in_turns(ways: tuple[str, ...], rounds: int, block: Callable[[str], float]) -> Figures:
    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(rounds):
        for index in range(len(ways)):
            way = ways[(turn + index) % len(ways)]
            times[way].append(block(way))
    return {way: statistics.median(each) for way, each in times.items()}


def find_gpu() -> Figures:
    import torch

    return {"name": torch.cuda.get_device_name() if torch.cuda.is_available() else None}


def host_time(device: str, repeats: int) -> Figures:
    import torch

    row = {name: torch.rand((), device=device) for name in NAMES}

    def block(way: str) -> float:
        with _logging(way, device) as log:
            seconds = _timed(lambda: log(row), 1000, device)
            if device == "cuda" and way != "item":
                torch.cuda.set_sync_debug_mode("error")
                log(row)
                torch.cuda.set_sync_debug_mode("default")
        return seconds * 1e6

    return _in_turns(("log_dict", "calls", "item"), repeats, block)


def _training(device: str, compiled: bool) -> tuple[Any, Any, Callable[[], dict[str, Any]], int]:
    """Return the model, its optimizer, a step that gives its statistics, and a block's steps."""
    import torch

    real = device == "cuda"
    width, depth, length, steps = (1024, 8, 512, 40) if real else (16, 1, 8, 5)
    layer = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, dropout=0.0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, depth, enable_nested_tensor=False).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=real)

    options = {"fullgraph": True, "dynamic": False, "backend": "inductor" if real else "aot_eager"}

    @torch.compile(disable=not compiled, **options)
    def forward(batch: Any) -> tuple[Any, tuple[Any, ...]]:
        with torch.autocast(device, torch.bfloat16, enabled=real):
            errors = (model(batch).float() - batch.roll(1, 1)).square()
        by_position = errors.detach().mean((0, 2))
        return errors.mean(), tuple(by_position[index % length] for index in range(19))

    def train(batch: Any) -> dict[str, Any]:
        loss, others = forward(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return dict(zip(NAMES, (loss.detach(), *others), strict=True))

    batch = torch.randn(16, length, width, device=device)
    for _ in range(2 if real else 0):
        seconds = _timed(lambda: train(batch), 10, device)  # noqa: B023
        if abs(seconds / STEP_SECONDS - 1) > 0.15:
            size = max(1, round(len(batch) * STEP_SECONDS / seconds))
            batch = torch.randn(size, length, width, device=device)
    return model, optimizer, lambda: train(batch), steps


def transformer(device: str, repeats: int) -> Figures:
    _, _, train, steps = _training(device, compiled=True)

    def block(way: str) -> float:
        with _logging(way, device) as log:
            return _timed(lambda: log(train()), steps, device) * 1e3

    return _in_turns(("none", "log_dict", "item", "torchmetrics"), 4 * repeats, block)


def watching(device: str, compiled: bool, repeats: int) -> Figures:
    import torch

    model, optimizer, train, steps = _training(device, compiled)

    def block(way: str) -> float:
        def step() -> None:
            train()
            run.step()

        every = int(way)
        watch = sl.watch(model, optimizer, every=every) if every else contextlib.nullcontext()
        with sl.Run(loggers=[]) as run, watch:
            _timed(step, 10, device)  # Both graphs are compiled before the clock starts.
            seconds = _timed(step, max(steps, 10), device)
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
                for _ in range(every):
                    step()
                torch.cuda.set_sync_debug_mode("default")
        if (
            every
            and "layers/activation_rms/layers.0.linear1" not in sl.open_run(run.model_dir).names()
        ):
            raise AssertionError(f"watch(every={every}) stored no activations.")
        return seconds * 1e3

    # While any watch is open, the next one compiles nothing anew.
    with sl.watch(torch.nn.Linear(1, 1), name="idle"):
        return _in_turns(("0", "1", "10"), 2 * repeats, block)


def rows(options: Namespace) -> Iterator[Row]:
    real = options.device == "cuda"
    name = fresh(find_gpu)()["name"] if real else "CPU: a check of the code, not a result"
    if name is None:
        works = (
            "log_dict, host time",
            "20 calls, host time",
            "compiled transformer step",
            "watch",
            "wide rows",
        )
        for work in works:
            yield Row(work, "not run: no GPU")
        return
    yield Row("device", name)
    got = fresh(host_time, options.device, options.repeats)()
    for way, label, target in (("log_dict", "log_dict", 0.7), ("calls", "20 calls", 1.5)):
        peer, limit = (".item() each", got["item"]), target if real else None
        yield Row(f"{label}, host time", got[way], "us", peer, ratio_at_most=limit)
    got = fresh(transformer, options.device, options.repeats)()
    peer, limit = ("no logging", got["none"]), 1.01 if real else None
    yield Row("transformer step, steplog", got["log_dict"], "ms", peer, ratio_at_most=limit)
    yield Row("transformer step, .item() each", got["item"], "ms", peer)
    yield Row("transformer step, torchmetrics", got["torchmetrics"], "ms", peer)
    for compiled, label in ((False, "eager"), (True, "compiled")):
        got = fresh(watching, options.device, compiled, options.repeats)()
        for every in ("1", "10"):
            yield Row(f"{label} step, watch every={every}", got[every], "ms", ("without", got["0"]))
    yield from wide.logging_rows(options.device, options.repeats)
