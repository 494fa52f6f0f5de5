import pandas as pd
import pytest
from launch import script

import steplog as sl
from steplog.importers import convert, find_sources

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
LIGHTNING = """
import lightning as L, torch
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

class Model(L.LightningModule):
    def __init__(self, lr=0.1, shape=(2, 1)):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(*shape)
    def training_step(self, batch):
        self.log("loss", loss := self.layer(batch).square().mean())
        return loss
    def validation_step(self, batch):
        self.log("val", self.layer(batch).mean())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

data = torch.utils.data.DataLoader(torch.rand(8, 2), 2)
loggers = [CSVLogger("logs", "csv"), TensorBoardLogger("logs", "tb")]
trainer = L.Trainer(max_epochs=3, logger=loggers, log_every_n_steps=1, accelerator="cpu")
trainer.fit(Model(), data, data)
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


def test_lightning_logs_read_as_in_pandas(tmp_path):
    done = script(LIGHTNING, cwd=tmp_path, env=OFFLINE)
    assert done.returncode == 0, done.stderr
    sources = find_sources(tmp_path / "logs")
    assert [source.name for source in sources] == ["csv/version_0", "tb/version_0"]
    frame = pd.read_csv(sources[0].path)
    for source in sources:
        run = sl.open_run(convert(source, tmp_path / source.kind).dest)
        assert run.config == {"lr": 0.1, "shape": [2, 1]}
        for name in ("loss", "val"):
            expected = frame.dropna(subset=name)
            assert run.series(name).steps.tolist() == expected["step"].tolist()
            assert run.series(name).values.tolist() == pytest.approx(expected[name].tolist())


def test_the_newest_checkpoint_gives_the_trainers_own_history(tmp_path):
    done = script(TRANSFORMERS, cwd=tmp_path, env=OFFLINE)
    assert done.returncode == 0, done.stderr
    (source,) = find_sources(tmp_path / "gpt")
    assert (source.name, source.path.parent.name) == ("gpt", "checkpoint-10")
    run = sl.open_run(convert(source, tmp_path / "run").dest)
    assert run.series("loss").steps.tolist() == [2, 4, 6, 8, 10]
    assert str(run.series("loss").values.tolist()) == done.stdout.splitlines()[-1]
    assert run.config["max_steps"] == 10
