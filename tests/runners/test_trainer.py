import contextlib
import copy
import logging
import os
import re
import shutil
import signal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from launch import model_ranks, script, stored
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import steplog as sl
from steplog.runners import GraphExecutor, PerplexityRunner, RegressionRunner, Trainer

#: Sequences of 1 to 7 tokens, and one with nothing to predict.
EXAMPLES = [([i % 5] * (1 + i % 7), [(i * i) % 5] * (1 + i % 7)) for i in range(12)]
EXAMPLES.append(([1, 2], [-100, -100]))


def network(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(5, 6), nn.Dropout(dropout), nn.Linear(6, 5)).double()


def token_loss(model, batch):
    x, y = batch
    logits = model(x).flatten(0, 1)
    losses = functional.cross_entropy(logits, y.flatten().clamp(min=0), reduction="none")
    counted = (y != -100).flatten()
    return (losses * counted).sum() / counted.sum(), counted.sum()


def sharded(model):
    from torch.distributed._composable.fsdp import fully_shard

    for module in (model[0], model):
        fully_shard(module)
    return model


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def quiet_run(folder, **options):
    return sl.Run(folder, **{"loggers": [], "health": False} | options)


@pytest.mark.parametrize(
    ("world_size", "accumulate", "wrap"),
    [(1, 1, None), (1, 13, None), (2, 3, None), (3, 4, "ddp"), (2, 6, "fsdp")],
)
def test_gradients_and_the_logged_loss_are_one_large_batchs(world_size, accumulate, wrap, tmp_path):
    def job(rank):
        wrapper = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": sharded}.get(wrap)
        model = wrapper(network()) if wrapper else network()
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with quiet_run(tmp_path) as run:
            trainer = Trainer(run, model, optimizer, token_loss, max_grad_norm=0.1)
            trainer.fit(EXAMPLES, steps=3, batch_size=13, accumulate=accumulate)
        return [(whole(each), whole(each.grad)) for each in model.parameters()]

    model, losses, norms = network(), {}, {}
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    flat = [torch.tensor([[t for example in EXAMPLES for t in example[side]]]) for side in (0, 1)]
    for step in (1, 2, 3):
        optimizer.zero_grad()
        (loss := token_loss(model, flat)[0]).backward()
        losses[step], norms[step] = loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    for rank in model_ranks(world_size, job):
        torch.testing.assert_close(rank.value, [(p.detach(), p.grad) for p in model.parameters()])
    kept = stored(tmp_path)
    assert kept["train/loss"] == pytest.approx(losses)
    assert kept["train/grad_norm"] == pytest.approx({k: v.item() for k, v in norms.items()})
    assert kept["train/samples"] == {1: 13, 2: 26, 3: 39}


class Shuffling:
    def __iter__(self):
        return (EXAMPLES[index] for index in torch.randperm(len(EXAMPLES)))


class Killer(sl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, outputs, batch, batch_idx):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def fit_twelve_steps(rank, folder, killed_at=None, dropout=0.3, stream=False, wrap=None):
    model = (wrap or copy.copy)(network(dropout))
    torch.manual_seed(rank + 1)
    optimizer = torch.optim.AdamW(model.parameters(), 0.3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 10))
    with quiet_run(folder, log_every=3) as run:
        trainer = Trainer(
            run, model, optimizer, token_loss, scheduler=scheduler, callbacks=[Killer(killed_at)]
        )
        trainer.fit(
            Shuffling() if stream else EXAMPLES,
            steps=12,
            batch_size=6,
            accumulate=2,
            val_set=EXAMPLES[:5],
            runners=PerplexityRunner(),
            validate_every=4,
            checkpoint_every=5,
            minimize="tokens/loss",
        )


def curves(folder):
    states = [torch.load(folder / "checkpoints" / f"{name}.pt") for name in ("best", "last")]
    weights = [(each["step"], each["model"]["2.bias"].tolist()) for each in states]
    return stored(folder), weights


@pytest.mark.parametrize(
    ("world_size", "options"), [(1, {"stream": True}), (2, {}), (2, {"wrap": sharded})]
)
def test_kills_and_resumes_reproduce_the_uninterrupted_run(world_size, options, tmp_path):
    def attempt(folder, killed_at=None):
        def job(rank):
            fit_twelve_steps(rank, tmp_path / folder, killed_at, **options)

        return {each.exitcode for each in model_ranks(world_size, job, check=killed_at is None)}

    attempt("straight")
    for step in (7, 12):
        assert -signal.SIGKILL in attempt("killed", step)
    attempt("killed")
    assert curves(tmp_path / "killed") == curves(tmp_path / "straight")
    assert list(stored(tmp_path / "killed")["train/loss"]) == [3, 6, 9, 12]


def test_ranks_keep_equal_whatever_the_optimizer_holds_and_resume_it(tmp_path):
    def job(rank):
        for steps in (1, 2):
            model = Climb()
            outside, rare, unused = (nn.Parameter(torch.tensor(rank + 0.0)) for _ in range(3))

            def loss(_, x, model=model, outside=outside, rare=rare):
                return -(model.height + outside) * x.mean() - (rare if 3 in x else 0)

            optimizer = torch.optim.SGD([model.height, outside, rare, unused], 1.0)
            with quiet_run(tmp_path) as run:
                Trainer(run, model, optimizer, loss).fit([1.0, 3.0], steps=steps, batch_size=2)
        return model.height.item(), outside.item(), rare.item(), unused.grad

    assert [each.value for each in model_ranks(2, job)] == [(4, 4, 1, None)] * 2


def test_a_resume_may_have_another_number_of_ranks(tmp_path):
    model_ranks(2, fit_twelve_steps, tmp_path / "killed", 7, 0.0, check=False)
    fit_twelve_steps(0, tmp_path / "killed", None, 0.0)
    fit_twelve_steps(0, tmp_path / "straight", None, 0.0)
    expected = {name: pytest.approx(each) for name, each in stored(tmp_path / "straight").items()}
    assert stored(tmp_path / "killed") == expected


class Climb(nn.Module):
    """Its one weight, which is its output, rises by 1 a step under `climbing`."""

    def __init__(self):
        super().__init__()
        self.height = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.height.expand(len(x))


def climbing(run, **options):
    model = Climb()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    return Trainer(run, model, optimizer, lambda model, batch: -model.height, **options)


def climb(trainer, steps, **options):
    validation = {"val_set": [(0.0, 4.0)] * 3, "runners": RegressionRunner("y")}
    options = {"batch_size": 2, "validate_every": 2} | validation | options
    trainer.fit(options.pop("dataset", [0, 1]), steps=steps, **options)


def height(folder, name):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)["model"]["height"]


@pytest.mark.parametrize(("goal", "best"), [("minimize", 4), ("maximize", 9)])
def test_the_best_checkpoint_is_kept_across_a_resume(goal, best, tmp_path):
    for steps in (6, 9):
        with quiet_run(tmp_path) as run:
            climb(trainer := climbing(run), steps, **{goal: "y/mae"})
    assert isinstance(trainer, GraphExecutor)
    assert len(trainer.parameterizeds) == 1
    assert stored(tmp_path)["val/y/mae"] == {2: 2, 4: 0, 6: 2, 8: 4, 9: 5}
    assert (height(tmp_path, "best"), height(tmp_path, "last")) == (best, 9)


def test_two_trainers_of_one_run_each_resume_their_own_phase(tmp_path):
    for last in (5, 7, 7):
        with quiet_run(tmp_path) as run:
            first = climbing(run)
            model = first.model
            second = Trainer(
                run, model, torch.optim.SGD(model.parameters(), 10), lambda m, _: -m.height
            )
            climb(first, 3)
            climb(second, last)
    assert (model.height.item(), second.evaluation.losses["y/mae"]) == (43, 39)
    assert list(stored(tmp_path)["train/loss"].values()) == [0, -1, -2, -3, -13, -23, -33]


def test_a_part_that_was_frozen_in_eval_mode_stays_so(tmp_path):
    with quiet_run(tmp_path) as run:
        trainer = climbing(run)
        trainer.model.frozen = nn.Dropout().eval()
        climb(trainer, 3)
    assert (trainer.model.training, trainer.model.frozen.training) == (True, False)


def test_a_state_that_torch_would_not_load_is_named_at_once_and_at_the_resume(tmp_path, caplog):
    for steps in (2, 4):
        with quiet_run(tmp_path) as run, contextlib.ExitStack() as stack:
            trainer = climbing(run)
            trainer.optimizer.param_groups[0]["note"] = Fraction(1, 2)
            if steps == 4:
                stack.enter_context(pytest.raises(ValueError, match=r"Fraction.*add_safe_globals"))
            climb(trainer, steps)
    assert "add_safe_globals" in caplog.text


def test_a_save_that_fails_leaves_the_older_checkpoint_and_warns_once(
    tmp_path, monkeypatch, caplog
):
    def torn(state, file, real=torch.save):
        if state["step"] == 2:
            return real(state, file)
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch, "save", torn)
    with pytest.raises(OSError, match="No space"), quiet_run(tmp_path) as run:
        climb(trainer := climbing(run), 8)
    assert (trainer.global_step, height(tmp_path, "last")) == (8, 2)
    assert os.listdir(tmp_path / "checkpoints") == ["last.pt"]
    assert caplog.text.count("Cannot save") == 1


@pytest.mark.parametrize(("state", "message"), [(None, "damaged"), ({"version": 99}, "newer")])
def test_a_checkpoint_that_cannot_be_used_is_named(state, message, tmp_path):
    (path := tmp_path / "checkpoints" / "last.pt").parent.mkdir()
    torch.save(state, path) if state else path.write_bytes(b"junk")
    with quiet_run(tmp_path) as run, pytest.raises(ValueError, match=rf"last\.pt: .*{message}"):
        climb(climbing(run), 2)


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    golden = Path(__file__).parents[1] / "golden" / "trainer-1.pt"  # of `climb`, at step 6
    shutil.copy(golden, tmp_path / "checkpoints" / "last.pt")
    with quiet_run(tmp_path) as run:
        climb(climbing(run), 7, minimize="y/mae")
    assert (stored(tmp_path)["train/samples"], height(tmp_path, "last")) == ({7: 14}, 7)
    assert not (tmp_path / "checkpoints" / "best.pt").exists()  # Step 4 was better.


def recording(base):
    heard = []
    hooks = [name for name in vars(sl.Callback) if not name.startswith("_")]
    methods = {name: lambda *_, name=name: heard.append(name.removeprefix("on_")) for name in hooks}
    return type("Recording", (base,), methods | {"log_metrics": lambda *_: None})(), heard


def test_callbacks_and_loggers_get_the_hooks_in_order(tmp_path):
    (callback, heard), (logger, logged) = recording(sl.Callback), recording(sl.Logger)
    with quiet_run(tmp_path, loggers=[logger]) as run:
        climb(climbing(run, callbacks=[callback]), 3)
    step, batch = "train_batch_start train_batch_end", "validate_batch_start validate_batch_end"
    validation = f"train_end validate_start {batch} {batch} validate_end"
    fit = f"train_start {step} {step} {validation} train_start {step} {validation}"
    assert heard == logged == f"setup fit_start {fit} fit_end finalize".split()


def test_a_callbacks_error_ends_the_fit_and_a_loggers_does_not(tmp_path, caplog):
    class Broken(sl.Callback):
        def on_train_batch_end(self, *_):
            raise KeyError("broken")

    callback, heard = recording(sl.Callback)
    with quiet_run(tmp_path / "a", loggers=[Broken()]) as run:
        climb(climbing(run), 3)
    assert (run.global_step, caplog.text.count("Broken.on_train_batch_end raised")) == (3, 1)
    with pytest.raises(KeyError), quiet_run(tmp_path / "b") as run:
        climb(climbing(run, callbacks=[callback, Broken()]), 3)
    assert heard[-2:] == ["fit_exception", "finalize"]
    assert stored(tmp_path / "b")["train/loss"] == {1: 0}  # The weights have taken that step.


def test_what_a_callback_logs_belongs_to_the_step_and_sees_its_gradients(tmp_path):
    class Watching(sl.Callback):
        def on_train_batch_end(self, trainer, outputs, batch, batch_idx):
            sl.log_last("slope", trainer.model.height.grad * trainer.global_step)

    with quiet_run(tmp_path) as run:
        climb(climbing(run, callbacks=[Watching()]), 2, accumulate=2)
    assert stored(tmp_path)["slope"] == {1: -1, 2: -2}


def test_each_epoch_has_every_example_once_in_a_new_order(tmp_path):
    seen = []

    class Watching(sl.Callback):
        def on_train_batch_start(self, trainer, batch, batch_idx):
            seen.extend(torch.cat(batch).tolist())

    with quiet_run(tmp_path) as run:
        trainer = climbing(run, callbacks=[Watching()])
        trainer.fit(range(10), steps=5, batch_size=4, accumulate=3, num_workers=1)
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


def test_the_progress_lines_give_weighted_means_rates_and_the_time_left(tmp_path, caplog):
    caplog.set_level(logging.INFO, "steplog.progress")
    with quiet_run(tmp_path, loggers=[sl.ProgressLogger()]) as run:
        val_set = [(0.0, 4.0), (0.0, 4.0), (0.0, 1.0)]
        climb(climbing(run), 4, validate_every=4, print_every=2, val_set=val_set)
    rates = r"Rate=[\d.]+ samples/sec, GlobalRate=[\d.]+ samples/sec"
    expected = [
        rf"\| Train Device=cpu, Step=2, Loss=-0.50000, {rates}, Left=\d+:\d\d",
        rf"\| Train Device=cpu, Step=4, Loss=-2.50000, {rates}, Left=0:00",
        rf"\| Eval Device=cpu, GlobalStep=4, Batch=2, Loss=3.00000, {rates}",
    ]
    assert re.fullmatch("\n".join(expected), "\n".join(caplog.messages))
    assert stored(tmp_path)["progress/eval_loss"] == {4: 3}


@pytest.mark.parametrize(
    ("legacy", "places"),
    [
        (False, [(".", "train/loss"), (".", "val/y/mae")]),
        (True, [("train", "loss"), ("eval", "y/mae")]),
    ],
)
def test_tensorboard_gets_both_curves_in_either_layout(legacy, places, tmp_path):
    with quiet_run(tmp_path, loggers=[sl.TensorBoardLogger(legacy_event_dirs=legacy)]) as run:
        climb(climbing(run), 3)
    found = [
        [(e.step, e.value) for e in EventAccumulator(str(tmp_path / at)).Reload().Scalars(tag)]
        for at, tag in places
    ]
    assert found == [[(1, 0), (2, -1), (3, -2)], [(2, 2), (3, 1)]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dataset": DataLoader([0, 1])}, "pass the DataLoader's dataset"),
        ({"dataset": []}, "empty"),
        ({"dataset": iter([0, 1, 2])}, "ran out after step 1"),
        ({"accumulate": 3}, "too few for 3 micro-batch"),
        ({"validate_every": 0}, "validate_every must be 1 or more"),
        ({"val_set": None}, "need a val_set"),
        ({"val_set": iter([])}, "read only once"),
        ({"minimize": "y/mae", "maximize": "y/mse"}, "not both"),
        ({"minimize": "mae"}, 'as in "y/loss"'),
        ({"minimize": "y/loss"}, r"only \['y/mse', 'y/mae'\]"),
    ],
)
def test_a_mistake_names_its_cure(change, message, tmp_path):
    with quiet_run(tmp_path) as run, pytest.raises((TypeError, ValueError), match=message):
        climb(climbing(run), 2, **change)


def test_a_logger_among_the_callbacks_is_sent_to_the_run(tmp_path):
    with quiet_run(tmp_path) as run, pytest.raises(TypeError, match=r"Run\(loggers="):
        climbing(run, callbacks=[sl.ProgressLogger()])


def test_the_language_model_example_learns_and_stores_what_it_shows(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "language_model.py"
    done = script(example, "--steps=30", f"--dir={tmp_path}", nproc=2, timeout=240)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("| Eval Device=") == 1
    kept = stored(tmp_path)
    assert kept["val/tokens/perplexity"][30] < 40 < kept["train/perplexity"][10]
    assert min(kept["train/tokens_per_second"].values()) > 0
    assert kept["gradients/positions"][30].count == 64 * 96
    assert kept["sample"][30].startswith("def read(self")


@pytest.mark.gpu
def test_a_step_waits_for_no_gpu(tmp_path):
    class Strict(sl.Callback):
        def on_train_batch_start(self, trainer, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    model = nn.Linear(1, 1).cuda()
    with quiet_run(tmp_path) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        trainer = Trainer(run, model, optimizer, lambda m, x: m(x).mean(), callbacks=[Strict()])
        trainer.fit(torch.ones(4, 1), steps=3, batch_size=4, accumulate=2)
    assert list(stored(tmp_path)["train/loss"]) == [1, 2, 3]
