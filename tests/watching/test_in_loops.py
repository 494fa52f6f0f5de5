"""`watch` in loops that others run: steplog's trainer, three frameworks, and a script for W&B."""

import os

import launch
import pytest
import torch
from watched import ALL, Model, assert_equal, batch, by_hand, finish, loss_of, sgd, stored_layers

import steplog as sl
from steplog.compat import wandb
from steplog.runners import Trainer

EXPECTED, _ = by_hand()
DEFAULT = {name: points for name, points in EXPECTED.items() if "update" not in name}
#: Each step's batch, in two micro-batches.
HALVES = [half for step in (1, 2, 3) for half in batch(step).chunk(2)]


class InOrder(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.cat(HALVES))


def test_the_trainer_has_its_gradients_measured_after_averaging_them_over_ranks(tmp_path):
    def work(rank):
        def loss(model, tokens):
            return loss_of(model, tokens) * 12 / len(tokens)

        optimizer = sgd(model := Model())
        with sl.Run(tmp_path, loggers=[]) as run, sl.watch(model, optimizer, stats=ALL):
            trainer = Trainer(run, model, optimizer, loss, max_grad_norm=0.5)
            trainer.fit(InOrder(), steps=3, batch_size=12, accumulate=2)

    launch.model_ranks(2, work)
    assert_equal(stored_layers(tmp_path), EXPECTED)


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0)


def with_accelerate():
    from accelerate import Accelerator

    from steplog.integrations import track_accelerate

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    accelerator.scaler = scaler()
    model, optimizer = accelerator.prepare(model := Model(), sgd(model))
    with track_accelerate(accelerator, "accelerate", loggers=[]), sl.watch(model, optimizer):
        for half in HALVES:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, half) * 2)
                if accelerator.sync_gradients:
                    accelerator.scaler.unscale_(optimizer.optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()


def with_transformers():
    import transformers

    from steplog.integrations import track_transformers

    class Ordered(transformers.Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return loss_of(model, inputs["tokens"]) * 2

        def _get_train_sampler(self, dataset=None):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    options = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "max_steps": 3}
    options |= {"max_grad_norm": 0.5, "lr_scheduler_type": "constant", "save_strategy": "no"}
    args = transformers.TrainingArguments("out", use_cpu=True, report_to=[], **options)
    data = [{"tokens": tokens} for tokens in torch.cat(HALVES)]
    trainer = Ordered(model := Model(), args, train_dataset=data, optimizers=(sgd(model), None))
    with track_transformers(trainer, "transformers"), sl.watch(trainer.model):
        trainer.train()


def with_lightning():
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    from steplog.integrations import LightningCallback

    class Module(Model, lightning.LightningModule):
        def on_train_start(self):
            sl.watch(self)

        def training_step(self, tokens):
            with torch.autocast("cpu", enabled=False):
                return loss_of(self, tokens) * 2

        def validation_step(self, tokens):
            self(tokens)

        def configure_optimizers(self):
            return sgd(self)

    callback, quiet = (
        LightningCallback("lightning"),
        {"logger": False, "enable_checkpointing": False},
    )
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 2}
    options |= {"plugins": [MixedPrecision("16-mixed", "cpu", scaler())], "callbacks": [callback]}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **options, **quiet)
    loader = torch.utils.data.DataLoader(HALVES, batch_size=None)
    trainer.fit(Module(), loader, loader)
    callback.run.close()


def test_beside_each_adapter_with_accumulation_clipping_and_the_frameworks_scaler(tmp_path):
    def work(rank):
        for name in [name for name in os.environ if name.startswith(launch._LAUNCHER_VARIABLES)]:
            del os.environ[name]
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
        os.chdir(tmp_path)
        with_accelerate()
        with_transformers()
        with_lightning()

    launch.model_ranks(1, work, init=False, timeout=280)
    for framework in ("accelerate", "transformers", "lightning"):
        assert_equal(stored_layers(tmp_path / framework), DEFAULT)


def test_wandb_watch_stores_the_worst_since_the_last_time_at_the_steps_of_log(caplog):
    optimizer, other = sgd(model := Model()), torch.nn.Linear(1, 1, bias=False)
    with wandb.init() as run:
        wandb.watch([model, other], log_freq=2)
        run.watch(model, log="all", log_freq=2)
        run.watch(torch.nn.ReLU())
        with pytest.raises(ValueError, match="log must be"):
            run.watch(model, log="weights")
        for step in range(1, 6):
            loss_of(model, batch(step)).backward()
            finish(model, optimizer)
            other(torch.ones(1)).backward()
            wandb.log({"loss": 1}, step=10 * step)
            if step == 2:
                wandb.unwatch(other)
    found, expected = stored_layers(run.dir), by_hand(4)[0]
    worst = {n: {20: max(p[1], p[2]), 40: max(p[3], p[4])} for n, p in expected.items()}
    worst = {name: points for name, points in worst.items() if name in DEFAULT}
    for name in [name for name in worst if "rms" in name]:
        worst[name] = {
            10 * s: ((expected[name][s - 1] ** 2 + expected[name][s] ** 2) / 2) ** 0.5
            for s in (2, 4)
        }
    assert_equal(found, worst)
    assert found["layers_1/grad_norm/weight"] == {20: 2}
    assert caplog.text.count("This model is not watched") == 1
    assert not model.head._forward_hooks
