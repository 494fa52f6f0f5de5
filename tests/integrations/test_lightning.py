"""Sample i has the value i. On 2 ranks with 2 micro-batches of 1, step s sees 4s-4 to 4s-1."""

import pytest
from launch import ranks, script, stored

import steplog as sl

MODEL = """
import lightning as L, torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint, OnExceptionCheckpoint
import steplog as sl
from steplog.integrations import LightningCallback

class Model(L.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.save_hyperparameters({"fail_at": fail_at})
        self.w = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        sl.log_averaged("x", x.mean())
        sl.log_summed("seen", len(x), reset=False)
        return (self.w * x).sum()

    def training_step(self, x):
        if self.global_step + 1 == self.hparams.fail_at:
            raise ZeroDivisionError("on purpose")
        self.log("x", x.mean())
        return self(x)

    def validation_step(self, x):
        self.log("val_x", x.mean(), sync_dist=True)
        self(x + 1000 * self.trainer.sanity_checking)

    test_step = forward

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1.0)
        halving = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return [optimizer], [{"scheduler": halving, "interval": "step"}]

def data(start, stop):
    values = torch.arange(start, stop).float()
    return torch.utils.data.DataLoader(values, sampler=Shard(values))

class Shard:
    def __iter__(self):
        return iter(range(sl.get_rank(), len(self.values), 2))
    def __len__(self):
        return len(list(iter(self)))
    def __init__(self, values):
        self.values = values

def trainer(*callbacks, strategy="ddp", epochs=2):
    return L.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=epochs, logger=False,
        accumulate_grad_batches=2, log_every_n_steps=1, use_distributed_sampler=False,
        enable_progress_bar=False, enable_model_summary=False, callbacks=list(callbacks),
    )
"""


def test_two_ranks_fail_resume_and_test_with_exact_numbers(tmp_path):
    def work(rank):
        import os
        import sys

        os.chdir(tmp_path)
        exec(MODEL, names := vars(sys.modules["__main__"]))
        model, data = names["Model"], names["data"]

        def trainer():
            callback = names["LightningCallback"]("run", log_every=2, config={"seed": 7})
            saving = names["ModelCheckpoint"](filename="{step}", save_top_k=-1)
            others = names["LearningRateMonitor"]("step"), names["OnExceptionCheckpoint"]("crash")
            return callback, names["trainer"](*others, callback, saving)

        _, first = trainer()
        with pytest.raises(ZeroDivisionError):
            first.fit(model(fail_at=6), data(0, 12), data(100, 104))
        status = None if rank else sl.open_run("run").status
        first.strategy.barrier()

        callback, second = trainer()
        checkpoint = "checkpoints/step=3.ckpt"  # in the middle of a window
        second.fit(model(), data(0, 12), data(100, 104), ckpt_path=checkpoint)
        second.test(model(), data(200, 204), ckpt_path=checkpoint, verbose=False)
        return status, callback.run.global_step

    outcomes = ranks(2, work, init=False)
    assert [each.value for each in outcomes] == [("failed", 6), (None, 6)]
    said = outcomes[0].stderr
    assert said.count("steplog:") == said.count("resumes from step 3") == 1
    series = stored(tmp_path / "run")
    series.pop("lightning/epoch")
    assert series == {
        "x": {2: 3.5, 4: (9.5 + 1.5) / 2, 6: 7.5},
        "seen": {2: 8, 4: 16, 6: 24},
        "val/x": {3: 101.5, 6: 101.5},
        "val/seen": {3: 4, 6: 4},
        "test/x": {3: 201.5},  # the step of the weights
        "test/seen": {3: 4},
        "lightning/x": {1: 2, 2: 6, 3: 10, 4: 2, 5: 6, 6: 10},  # rank 0's last micro-batch
        "lightning/val_x": {3: 101.5, 6: 101.5},
        "lightning/lr-SGD": {step: 0.5 ** (step - 1) for step in range(1, 7)},
    }
    reader = sl.open_run(tmp_path / "run")
    assert (reader.status, reader.config) == ("finished", {"seed": 7, "fail_at": None})


def test_spawned_and_forked_ranks_share_the_folder_and_a_test_hides_nothing(tmp_path):
    main = """
if __name__ == "__main__":
    callback = LightningCallback(log_every=2)
    saving = ModelCheckpoint(filename="{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(callback, saving, strategy="ddp_spawn", epochs=1).fit(Model(), data(0, 16))
    trainer(callback, strategy="ddp_fork").test(Model(), data(200, 204), "checkpoints/step=3.ckpt")
"""
    result = script(MODEL + main, cwd=tmp_path, env={"STEPLOG_DIR": tmp_path / "runs"})
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    series = stored(folder)
    assert series["x"] == {2: 3.5, 4: 11.5}
    assert series["test/x"] == {3: 201.5}
    assert sl.open_run(folder).status == "finished"
