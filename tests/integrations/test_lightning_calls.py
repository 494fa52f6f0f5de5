"""Sequences of calls in one process. Sample i has the value i, and step s sees sample s-1.

Importing Lightning takes seconds, so one process plays all the scenes, each in its own folder.
"""

import contextlib
import os
import signal

import pytest
from launch import ranks, stored
from versions import has_version

import steplog as sl

# In one process with both, only a newer Lightning takes a callback of the other package's class.
PACKAGES = ["lightning", "pytorch_lightning"] if has_version("lightning", "2.6") else ["lightning"]


def play(rank, folder):
    os.chdir(folder)
    import lightning as L
    import pytorch_lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.tuner import Tuner

    from steplog.integrations import LightningCallback

    class Steps:
        lr, batch_size, stop_at, stop = 0.1, 1, None, None

        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1))

        def forward(self, x):
            sl.log_averaged("x", x.mean())
            sl.log_summed("seen", len(x), reset=False)
            return (self.w * x).sum()

        def training_step(self, x):
            if self.global_step + 1 == self.stop_at:
                self.stop_at = None
                self.stop()
            if self.trainer.default_root_dir.endswith("tuning"):
                self.log("x", x.mean())
            return self(x)

        def test_step(self, x):
            self(x)

        def validation_step(self, x):
            self(x)

        def train_dataloader(self):
            return data(0, 4)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=self.lr)

    class Model(Steps, L.LightningModule):
        pass

    def data(start, stop):
        return torch.utils.data.DataLoader(torch.arange(start, stop).float())

    def trainer(name, *others, package=L, log_every=1, **options):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
        callbacks = [*others, LightningCallback(name, log_every=log_every)]
        options = quiet | {"max_epochs": 1} | options
        return package.Trainer(accelerator="cpu", callbacks=callbacks, **options)

    class Hooked(Model):
        def on_validation_end(self):
            sl.log_summed("ends", 1)

    class Early(L.Callback):
        def on_validation_start(self, trainer, module):
            sl.log_summed("starts", 1)

    hooks = trainer("hooks", Early(), val_check_interval=2)
    hooks.fit(Hooked(), data(0, 4), data(10, 12))
    hooks.predict(Model(), data(20, 22))

    tuning = {"default_root_dir": "tuning", "log_every_n_steps": 1}
    tuned, model = trainer("tuned", limit_val_batches=0, **tuning), Model()
    model.val_dataloader = lambda: data(10, 12)  # Lightning 2.2's tuner asks for it regardless.
    Tuner(tuned).lr_find(model, num_training=6, update_attr=False)
    Tuner(tuned).scale_batch_size(model, max_trials=1, steps_per_trial=2)
    tuned.fit(model)

    first, second = trainer("first"), trainer("second")
    first.fit(Model())
    second.fit(Model(), data(0, 2))
    first.test(Model(), data(20, 22), verbose=False)

    saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer("judged", saving, log_every=2).fit(Model())
    judge = trainer("judged", log_every=2)
    for step in (1, 3):
        judge.test(Model(), data(step, step + 1), f"saved/step={step}.ckpt", verbose=False)

    def interrupt():
        raise KeyboardInterrupt

    for name in ("tested", "continued"):
        stopped, model = trainer(name), Model()
        model.stop_at, model.stop = 3, interrupt
        with contextlib.suppress(SystemExit):  # Lightning 2.2 returns instead.
            stopped.fit(model)
        assert stopped.interrupted
        if name == "tested":
            stopped.test(model, data(20, 22), verbose=False)
        stopped.fit(model)

    class Older(Steps, pytorch_lightning.LightningModule):
        pass

    for package, model in [(L, Model()), (pytorch_lightning, Older())][: len(PACKAGES)]:
        model.stop_at, model.stop = 2, lambda: signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit):
            trainer(package.__name__, package=package).fit(model, data(0, 4), data(10, 12))

    beside = trainer("beside", logger=CSVLogger("csv", version=7), enable_progress_bar=True)
    beside.fit(model := Model())
    return beside.progress_bar_callback.get_metrics(beside, model)["v_num"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return folder, ranks(1, play, folder, init=False)[0]


@pytest.fixture
def folder(played):
    return played[0]


TRAINED = {"x": {1: 0, 2: 1, 3: 2, 4: 3}, "seen": {1: 1, 2: 2, 3: 3, 4: 4}}


def test_the_hooks_around_an_evaluation_belong_to_it(folder):
    assert stored(folder / "hooks") == TRAINED | {
        "val/x": {2: 10.5, 4: 10.5},
        "val/seen": {2: 2, 4: 2},
        "val/starts": {2: 1, 4: 1},
        "val/ends": {2: 1, 4: 1},
        "predict/x": {4: 20.5},
        "predict/seen": {4: 2},
    }


def test_the_tuners_trials_leave_nothing(folder):
    logged = {"lightning/x": TRAINED["x"], "lightning/epoch": dict.fromkeys(TRAINED["x"], 0)}
    assert stored(folder / "tuned") == TRAINED | logged


def test_each_trainer_logs_to_its_own_run(folder):
    assert stored(folder / "first") == TRAINED | {"test/x": {4: 20.5}, "test/seen": {4: 2}}
    assert stored(folder / "second") == {"x": {1: 0, 2: 1}, "seen": {1: 1, 2: 2}}


def test_each_checkpoint_is_evaluated_at_its_step_and_adds_no_training_row(folder):
    assert stored(folder / "judged") == {
        "x": {2: 0.5, 4: 2.5},
        "seen": {2: 2, 4: 4},
        "test/x": {1: 1, 3: 3},
        "test/seen": {1: 1, 3: 1},
    }


def test_after_ctrl_c_a_test_is_stored_at_the_last_step_and_a_fit_keeps_the_totals(folder):
    assert stored(folder / "tested")["test/x"] == {2: 20.5}
    for name in ("tested", "continued"):
        seen = stored(folder / name)["seen"]
        assert len(seen) > 2
        assert seen == {step: step for step in range(1, len(seen) + 1)}


@pytest.mark.parametrize("package", PACKAGES)
def test_sigterm_interrupts_the_run(folder, package):
    assert stored(folder / package) == {"x": {1: 0, 2: 1}, "seen": {1: 1, 2: 2}}
    assert sl.open_run(folder / package).status == "interrupted"


def test_the_progress_bar_and_checkpoints_keep_the_users_logger_version(played):
    folder, outcome = played
    assert outcome.value == "7"
    assert list(folder.glob("csv/lightning_logs/version_7/checkpoints/*.ckpt"))


def test_nothing_warns_but_the_resume(played):
    said = [line for line in played[1].stderr.splitlines() if "steplog:" in line]
    assert [line for line in said if "resumes from step 2" not in line] == []
