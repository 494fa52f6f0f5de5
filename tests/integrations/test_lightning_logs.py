"""What Lightning logs, and what the callback leaves alone. The weight `w` counts the steps.

Importing Lightning takes seconds, so one process plays all the scenes, each in its own folder.
"""

import csv

import pytest
from launch import script, stored

import steplog as sl

SCENES = """
import copy, io, pickle
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
import steplog as sl
from steplog.integrations import LightningCallback

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"width": 1})
        self.w = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, x):
        self.log("w", self.w.item())
        return -self.w

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0)

def data(size):
    return torch.utils.data.DataLoader(torch.arange(size).float())

def trainer(callback, *others, epochs=1, logger=False):
    return L.Trainer(
        accelerator="cpu", max_epochs=epochs, logger=logger, log_every_n_steps=1,
        callbacks=[callback, *others], enable_checkpointing=bool(others), num_sanity_val_steps=0,
        enable_progress_bar=False, enable_model_summary=False,
    )

def saving(folder, **options):
    return ModelCheckpoint(folder, "{epoch}", **{"save_top_k": -1} | options)

class Alone(Model):
    def on_train_batch_start(self, *_):
        print("loggers:", self.logger, self.loggers)

trainer(LightningCallback("alone")).fit(Alone(), data(2))

class Own(Model):
    def training_step(self, x):
        self.log_dict({"step": 100.0 * (self.global_step + 1), "by_samples": self.w.item()})
        return -self.w

    def validation_step(self, x):
        self.log("case", 10 * self.w + x.sum(), on_step=True, on_epoch=False)

    test_step = validation_step

    def on_validation_epoch_end(self):
        for logger in self.loggers:
            for k in (1, 2, 50):
                logger.log_metrics({f"recall{self.current_epoch}": k / 100}, step=k)

whole = trainer(LightningCallback("own"), epochs=2, logger=CSVLogger("csv", "", 0))
whole.fit(Own(), data(2), data(5))
print("step:", whole.callbacks[0].run.global_step)

first = trainer(LightningCallback("resumed"), saving("c"), epochs=3, logger=CSVLogger("other"))
first.fit(Own(), data(2), data(5))
second = trainer(LightningCallback("resumed"), epochs=2, logger=CSVLogger("other"))
safely = {"weights_only": True} if "weights_only" in second.fit.__code__.co_varnames else {}
second.fit(Own(), data(2), data(5), ckpt_path="c/epoch=0.ckpt", **safely)

class Judged(Model):
    def validation_step(self, x):
        sl.log_averaged("w", self.w)
        self.log("val_w", self.w)

    def test_step(self, x):
        with sl.group("inner"):
            sl.log_averaged("w", self.w)

for name, only in (("best", False), ("weights", True)):
    best = saving(f"{name}-c", monitor="val_w", save_top_k=1, save_weights_only=only)
    judge, model = trainer(LightningCallback(name), best, epochs=3), Judged()
    judge.fit(model, data(2), data(1))
    judge.validate(model, data(1), ckpt_path="best", verbose=False)
    judge.test(model, data(1), verbose=False)  # The best weights are still loaded.
    judge.fit_loop.max_epochs = 4
    judge.fit(model, data(2), data(1))

def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

callback = LightningCallback("copied", loggers=[sl.CSVLogger(), sl.JSONLLogger()])
original, model = trainer(saved(callback), epochs=2), Model()
original.fit(model, data(1))
for twin in (copy.deepcopy(original), saved(original), trainer(copy.copy(original.callbacks[0]))):
    twin.fit_loop.max_epochs = 5
    twin.fit(saved(model), data(1))
    print("twin:", twin.global_step, original.global_step, model.w.item())
original.fit_loop.max_epochs = 3
original.fit(model, data(1))
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    result = script(SCENES, cwd=folder, timeout=240)
    assert result.returncode == 0, result.stderr
    return folder, result


@pytest.fixture
def folder(played):
    return played[0]


def printed(played, word):
    lines = played[1].stdout.splitlines()
    return [line.removeprefix(f"{word}: ") for line in lines if line.startswith(word)]


def test_without_a_logger_the_module_sees_none_and_its_logs_are_stored(played, folder):
    assert printed(played, "loggers") == ["None []"] * 2
    assert stored(folder / "alone")["lightning/w"] == {1: 0, 2: 1}
    assert sl.open_run(folder / "alone").config == {"width": 1}


def test_explicit_steps_and_batches_are_stored_as_in_lightnings_csv(played, folder):
    rows = list(csv.DictReader((folder / "csv/version_0/metrics.csv").read_text().splitlines()))
    assert stored(folder / "own") == {
        f"lightning/{name}": {float(row["step"]): float(row[name]) for row in rows if row[name]}
        for name in ("by_samples", "case", "recall0", "recall1")
    }
    assert len(stored(folder / "own")["lightning/case"]) == 10
    assert printed(played, "step") == ["4"]


def test_a_resume_keeps_the_points_from_before_its_checkpoint_and_hides_the_rest(folder):
    resumed = stored(folder / "resumed")
    assert 50 not in resumed.pop("lightning/recall2")
    assert resumed == stored(folder / "own")


@pytest.mark.parametrize("name", ["best", "weights"])
def test_the_best_weights_are_evaluated_at_their_step(folder, name):
    series = stored(folder / name)
    # Training goes on from the best weights, so step 8 has two more than they.
    assert series["val/w"] == series["lightning/val_w"] == {2: 2, 4: 4, 6: 6, 8: 4}
    assert series["test/inner/w"] == {2: 2}
    assert series["lightning/epoch"] == {step: (step - 1) // 2 for step in range(1, 9)}


def test_copies_train_by_themselves_and_leave_the_run_alone(played, folder):
    assert printed(played, "twin") == ["5 2 2.0"] * 3
    assert stored(folder / "copied")["lightning/w"] == {1: 0, 2: 1, 3: 2}
    assert len(sl.open_run(folder / "copied").attempts) == 1
    assert "lightning/w" in (folder / "copied/metrics.csv").read_text()


def test_only_the_resume_and_the_copies_warn(played):
    said = [line for line in played[1].stderr.splitlines() if "steplog:" in line]
    assert sum("is a copy" in line for line in said) == 3
    assert [line for line in said if "is a copy" not in line and "from step 2" not in line] == []
