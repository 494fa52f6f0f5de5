"""Wall time that 20 metrics add to a step, on 2 gloo ranks.

Each rank logs 20 one-element CPU tensors a step, and the slower rank's time counts. steplog and
torchmetrics (`MeanMetric`: update, compute, reset) run in a loop that does nothing else, so all of
its time counts as added. steplog's time lasts until `flush()` has the merged rows on disk.
Lightning runs `self.log(sync_dist=True)` in a real DDP `Trainer` with no logger, less the same
`Trainer` without those calls. Warm-up steps are left out. Every way's merged values are checked.
"""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Figures, host_store, join_store, medians, together
from benchmarks.table import Row
from benchmarks.workload import NAMES

WARM_UP = 3
STEPS = {"steplog": 2000, "lightning": 20, "torchmetrics": 20}


def _steplog(batches: list[dict[str, Any]]) -> float:
    with sl.Run("run") as run:
        for index, batch in enumerate(batches):
            if index == WARM_UP:
                run.flush()
                start = time.perf_counter()
            sl.log_dict(batch)
            run.step()
        run.flush()
        return time.perf_counter() - start


def _torchmetrics(batches: list[dict[str, Any]], last: Any) -> float:
    from torchmetrics import MeanMetric

    meters, merged = {name: MeanMetric() for name in NAMES}, {}
    for index, batch in enumerate(batches):
        if index == WARM_UP:
            start = time.perf_counter()
        for name, meter in meters.items():
            meter.update(batch[name])
            merged[name] = meter.compute()
            meter.reset()
    seconds = time.perf_counter() - start
    np.testing.assert_allclose([float(merged[name]) for name in NAMES], last, rtol=1e-5)
    return seconds


def _lightning(batches: list[dict[str, Any]], last: Any, logs: bool) -> float:
    import lightning
    import torch

    starts = []

    class Model(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch: Any, index: int) -> Any:
            starts.append(time.perf_counter())
            if logs:
                for name, value in batches[min(index, len(batches) - 1)].items():
                    self.log(name, value, sync_dist=True)
            return self.layer(batch).sum()

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Each rank takes one more step, whose start marks the end of the last.
    inputs = torch.ones(2 * (len(batches) + 1), 1)
    trainer.fit(Model(), torch.utils.data.DataLoader(inputs))
    if logs:
        merged = [float(trainer.callback_metrics[name]) for name in NAMES]
        np.testing.assert_allclose(merged, last, rtol=1e-5)
    return starts[-1] - starts[WARM_UP]


def one_rank(way: str, rank: int) -> Figures:
    import torch
    import torch.distributed as dist

    store = join_store() if rank else host_store()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    os.environ["LOCAL_RANK"] = str(rank)  # Tells Lightning that the ranks have been started.
    tables = [workload.values(WARM_UP + STEPS[way], seed=seed) for seed in range(2)]
    mean = np.mean(tables, axis=0)
    batches = [dict(zip(NAMES, row, strict=True)) for row in torch.tensor(tables[rank]).float()]
    dist.barrier()
    if way == "steplog":
        seconds = _steplog(batches)
        if rank == 0:
            workload.check_stored(mean, rtol=1e-6)
    elif way == "torchmetrics":
        seconds = _torchmetrics(batches, mean[-1])
    else:
        bare = _lightning(batches, mean[-1], logs=False)
        seconds = _lightning(batches, mean[-1], logs=True) - bare
    dist.barrier()
    dist.destroy_process_group()
    return {f"rank {rank}": seconds / STEPS[way] * 1e6}


def _pair(way: str) -> Figures:
    return {"added": max(together(*(partial(one_rank, way, rank) for rank in range(2))).values())}


def rows(options: Namespace) -> Iterator[Row]:
    got = medians({way: partial(_pair, way) for way in STEPS}, options.repeats)
    for way in ("lightning", "torchmetrics"):
        peer = (way, got[way]["added"])
        yield Row("added to a step", got["steplog"]["added"], "us", peer, times_less=100)
