import pandas as pd
import pytest
from launch import script

import steplog as sl
from steplog.importers import convert, find_sources

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LIGHTNING = """
import lightning as L, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

class Model(L.LightningModule):
    def __init__(self, lr=0.1, shape=(2, 1), by_step=True):
        super().__init__()
        self.save_hyperparameters("lr", "shape")
        self.layer, self.by_step = torch.nn.Linear(*shape), by_step
    def training_step(self, batch):
        loss = self.layer(batch).square().mean()
        self.log("loss", loss, on_step=self.by_step, on_epoch=not self.by_step)
        return loss
    def validation_step(self, batch):
        self.log("val", self.layer(batch).mean())
        self.log("batch_val", self.layer(batch).mean(), on_step=True, on_epoch=False)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

def trainer(name, epochs):
    return L.Trainer(
        max_epochs=epochs, log_every_n_steps=1, accelerator="cpu", enable_progress_bar=False,
        logger=[CSVLogger(name, "csv", 0), TensorBoardLogger(name, "tb", 0)],
        callbacks=[ModelCheckpoint(f"checkpoints/{name}", "{epoch}", save_top_k=-1)],
    )

train, val = (torch.utils.data.DataLoader(torch.rand(2 * n, 2), 2) for n in (4, 6))
for name in ("by_step", "by_epoch"):
    one, model = trainer(name, 3), Model(by_step=name == "by_step")
    one.fit(model, train, val)
    one.validate(model, val)
trainer("resumed", 4).fit(Model(), train, val)
trainer("resumed", 3).fit(Model(), train, val, ckpt_path="checkpoints/resumed/epoch=1.ckpt")
"""
TRANSFORMERS = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
arguments = TrainingArguments(
    "gpt", max_steps=10, logging_steps=2, save_steps=5, report_to=[], use_cpu=True
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
print([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
"""


@pytest.fixture(scope="module")
def lightning(tmp_path_factory):
    done = script(LIGHTNING, cwd=(folder := tmp_path_factory.mktemp("lightning")), env=OFFLINE)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.parametrize("name", ["by_step", "by_epoch"])
def test_lightning_logs_of_fit_and_validate_read_as_in_pandas(tmp_path, lightning, name):
    sources = find_sources(lightning / name)
    assert [source.name for source in sources] == ["csv/version_0", "tb/version_0"]
    frame = pd.read_csv(sources[0].path)
    for source in sources:
        run = sl.open_run(convert(source, tmp_path / source.kind).dest)
        assert (run.config, run.attempts) == ({"lr": 0.1, "shape": [2, 1]}, [1])
        for column in ("loss", "val", "batch_val"):
            expected = frame.dropna(subset=column)
            steps = range(4 * 6) if column == "batch_val" else expected["step"]
            assert run.series(column).steps.tolist() == list(steps)
            assert run.series(column).values.tolist() == pytest.approx(expected[column].tolist())


def test_a_resume_in_lightning_hides_the_abandoned_epochs(tmp_path, lightning):
    table, events = find_sources(lightning / "resumed")
    run = sl.open_run(convert(events, tmp_path / "run").dest)
    resumed = pd.read_csv(table.path)["loss"].dropna().tolist()  # Its logger starts the file anew.
    before = run.series("loss", attempt=1).values.tolist()
    assert (run.attempts, len(before), len(resumed)) == ([1, 2], 16, 4)
    assert run.series("loss").values.tolist() == pytest.approx(before[:8] + resumed)
    assert run.series("val").steps.tolist() == [3, 7, 11]


def test_the_newest_checkpoint_gives_the_trainers_own_history(tmp_path):
    done = script(TRANSFORMERS, cwd=tmp_path, env=OFFLINE)
    assert done.returncode == 0, done.stderr
    (source,) = find_sources(tmp_path / "gpt")
    assert (source.name, source.path.parent.name) == ("gpt", "checkpoint-10")
    run = sl.open_run(convert(source, tmp_path / "run").dest)
    assert run.series("loss").steps.tolist() == [2, 4, 6, 8, 10]
    assert str(run.series("loss").values.tolist()) == done.stdout.splitlines()[-1]
    assert run.config["max_steps"] == 10
