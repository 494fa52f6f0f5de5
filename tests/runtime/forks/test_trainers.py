"""Forking through `Trainer`, a framework's adapter and the W&B drop-in."""

import shutil

import pytest
import torch
from launch import stored
from single import start

import steplog as sl
from steplog.compat import wandb
from steplog.integrations.adapter import Adapter
from steplog.runners import Trainer


class Rate(sl.Callback):
    def on_fit_start(self, trainer):
        trainer.optimizer.param_groups[0]["lr"] = 10.0


class Crash(sl.Callback):
    def on_fit_start(self, trainer):
        raise ZeroDivisionError


def fit(folder, steps, lr=1.0, callbacks=(), **options):
    """The loss is the one weight, which begins at 0 and falls by the rate at each step."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    with start(folder, health=False, **options) as run:
        trainer = Trainer(run, model, optimizer, lambda m, _: m.weight.sum(), callbacks=callbacks)
        trainer.fit(torch.ones(4, 1), steps=steps, batch_size=1)
    return list(stored(folder)["train/loss"].values())


def test_a_trainer_forks_from_its_parents_checkpoint_and_keeps_it(tmp_path, caplog):
    a, b = tmp_path / "a", tmp_path / "b"
    fit(a, 2)
    with pytest.raises(ZeroDivisionError):
        fit(b, 4, lr=0.5, callbacks=[Crash()], parent=a)
    assert "replaced the learning rates [0.5] with [1.0]" in caplog.text
    assert fit(a, 5) == [0, -1, -2, -3, -4]
    assert fit(b, 5, callbacks=[Rate()], parent=a) == [0, -1, -2, -12, -22]
    assert sl.open_run(b).parent.step == 2
    shutil.rmtree(a / "checkpoints")
    with pytest.raises(ValueError, match="no checkpoint could be copied"):
        fit(tmp_path / "c", 9, parent=a)


def test_an_adapter_forks_at_the_frameworks_checkpoint(tmp_path):
    states = {}

    def train(folder, state=None, **options):
        adapter = Adapter("track", tmp_path / folder, "", {"loggers": [], **options})
        with adapter.open():
            if state:
                adapter.restore(state, 2)
            for step in range(adapter.step + 1, 4):
                sl.log_summed("seen", 100 if state else 1, reset=False)
                adapter.advance(step)
                states[step] = adapter.state()

    train("a")
    train("b", states[2], parent=tmp_path / "a")
    assert stored(tmp_path / "b") == {"seen": {1: 1, 2: 2, 3: 102}}


def test_the_wandb_drop_in_forks_from_an_id():
    with wandb.init(project="p", id="a") as parent:
        for value in (1, 2, 3):
            parent.log({"loss": value})
    with wandb.init(project="p", fork_from="a?_step=1") as child:
        child.log({"loss": 9})
    assert stored(child.dir)["loss"] == {0: 1, 1: 2, 2: 9}
    assert stored(parent.dir)["loss"] == {0: 1, 1: 2, 2: 3}
    assert sl.open_run(child.dir).parent == (parent.dir, 1)
    with pytest.raises(wandb.errors.UsageError, match="no run with the id 'x'"):
        wandb.init(project="p", fork_from="x?_step=1")
    with pytest.raises(ValueError, match="only reached step 2"):
        wandb.init(project="p", fork_from="a?_step=3")
