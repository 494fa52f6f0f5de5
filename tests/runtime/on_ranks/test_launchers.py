"""Runs under torchrun and `torch.multiprocessing`."""

import os

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp
from launch import quiet, ranks, script, stored, until

import steplog as sl


def test_nothing_crosses_over_a_torchrun_restart(tmp_path):
    source = """
        import os, sys
        import torch.distributed as dist
        import steplog as sl

        restarted = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        sl.initialize_distributed_training()
        with sl.Run(sys.argv[1], loggers=[]) as run:
            for _ in range(2):
                sl.log_summed("total", 1 if restarted else 1000, reset=False)
                run.step()
            print(restarted, run.compute()["total"], "\\n", end="", flush=True)
            if not restarted:
                run.flush()
                dist.barrier()
                if sl.get_rank():
                    sl.log_summed("stale", 1)
                    run.step()
                    os._exit(1)
                dist.barrier()
            with sl.group("val"):
                sl.log_summed("n", 1)
            run.step()
    """
    result = script(source, tmp_path, nproc=2, torchrun_args=["--max-restarts=1"])
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["0", "4000"] * 2 + ["1", "4"] * 2
    assert stored(tmp_path) == {"total": {1: 2, 2: 4}, "val/n": {2: 2}}
    reader = sl.open_run(tmp_path)
    assert (reader.attempts, reader.status) == ([1, 2], "finished")
    assert reader.series("total", attempt=1).values.tolist() == [2000, 4000]


def test_spawned_ranks_may_open_runs_before_and_after_the_process_group(tmp_path):
    source = """
        import sys
        import torch.distributed as dist
        import torch.multiprocessing as mp
        import steplog as sl

        def train(rank, root):
            with sl.Run(f"{root}/before", loggers=[]) as run:
                sl.log_summed("n", rank + 1)
                dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
                run.step()
            run = sl.Run(f"{root}/after", loggers=[])
            sl.log_summed("n", 10 * (rank + 1))
            run.step()
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            mp.spawn(train, (sys.argv[1],), nprocs=2)
    """
    result = script(source, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for name, total in (("before", 3), ("after", 30)):
        assert stored(tmp_path / name) == {"n": {1: total}}
        reader = sl.open_run(tmp_path / name)
        assert (reader.attempts, reader.status) == ([1], "finished")


@pytest.mark.parametrize("stepping", [True, False])
def test_forked_ranks_close_their_run_at_exit(tmp_path, stepping):
    def train(rank):
        run = sl.Run(tmp_path / "run", loggers=[], timeout=20)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        sl.log_summed("n", rank + 1)
        if stepping:
            run.step()
        else:  # The worker has to notice the group by itself, and nothing public shows that it has.
            until(lambda: run._session._watch.seen)
        dist.barrier()
        dist.destroy_process_group()

    def parent(_):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        mp.start_processes(train, nprocs=2, start_method="fork")

    quiet(ranks(1, parent, init=False))
    assert stored(tmp_path / "run") == {"n": {1: 3}}
    reader = sl.open_run(tmp_path / "run")
    assert (reader.attempts, reader.status) == ([1], "finished")


def test_a_run_opened_before_its_process_became_a_rank_says_so(tmp_path):
    def main(rank):
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        with sl.Run(tmp_path / str(rank), loggers=[]) as run:
            dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
            run.step()
            run.flush()
            dist.barrier()

    for each in ranks(2, main, init=False):
        assert each.stderr.count("Open it after init_process_group") == 1


def test_a_run_takes_in_the_ranks_that_lightning_starts_after_it_opened(tmp_path):
    source = """
        import lightning, torch, steplog as sl

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.zeros(()))

            def training_step(self, batch):
                sl.log_averaged("loss", batch.sum())
                run.step()
                return self.weight * 1

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        sl.log("once")
        run = sl.Run("run", loggers=[], timeout=60)
        run.write({"before": 1})
        data = torch.utils.data.DataLoader(torch.tensor([[0.0], [10.0]]))
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **quiet).fit(Model(), data)
    """
    done = script(source, cwd=tmp_path, env={"STEPLOG_DIR": tmp_path / "default"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines().count("once") == 1
    assert len(sl.list_runs(tmp_path / "default")) == 1
    assert stored(tmp_path / "run") == {"before": {0: 1}, "loss": {1: 5, 2: 5}}
    reader = sl.open_run(tmp_path / "run")
    assert (reader.attempts, reader.status, reader.logs("WARNING")) == ([1], "finished", [])
    assert reader.series("loss").high.tolist() == [10, 10]
