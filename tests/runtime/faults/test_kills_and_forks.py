"""SIGKILL, and the forked workers of a DataLoader."""

import os
import random
import signal
import threading
import time

import pytest
from launch import ranks, stored

import steplog as sl


@pytest.mark.parametrize(("seed", "world_size"), [(0, 1), (1, 1), (2, 1), (3, 2), (4, 2)])
def test_a_kill_leaves_a_gapless_prefix_and_the_run_is_lost(
    tmp_path, monkeypatch, seed, world_size
):
    def main(rank):
        import torch.distributed as dist

        run = sl.Run(tmp_path, loggers=[])
        while True:
            sl.log_summed("steps", 1, reset=False)
            run.step()
            if run.global_step == 100:
                run.flush()
                dist.barrier()
                delay = random.Random(seed).uniform(0, 0.3)
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            if run.global_step % 50 == 0:
                time.sleep(0.001)

    assert {each.exitcode for each in ranks(world_size, main, check=False)} == {-signal.SIGKILL}
    points = stored(tmp_path)["steps"]
    assert points == {step: step * world_size for step in range(1, max(100, len(points)) + 1)}
    assert sl.open_run(tmp_path).status == "running"
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert sl.open_run(tmp_path).status == "lost"


@pytest.mark.parametrize("world_size", [1, 2])
def test_dataloader_workers_leave_the_run_alone_and_warn_once_each(tmp_path, world_size):
    def main(rank):
        from torch.utils.data import DataLoader

        def collate(batch):
            sl.log_summed("samples", 1000)
            return batch

        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range(2):
                options = {"num_workers": 2, "multiprocessing_context": "fork"}
                for batch in DataLoader(range(12), 2, collate_fn=collate, **options):
                    sl.log_summed("samples", len(batch))
                    run.step()
                run.flush()
                assert sl.open_run(tmp_path).status == "running"

    for outcome in ranks(world_size, main):
        assert outcome.stderr.count("forked") == 4  # Two epochs of two workers.
    assert stored(tmp_path) == {"samples": dict.fromkeys(range(1, 13), 2 * world_size)}
    reader = sl.open_run(tmp_path)
    assert (reader.status, len(reader.series("samples", attempt=1))) == ("finished", 12)
    assert reader.attempts == [1]
