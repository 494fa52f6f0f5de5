"""Spikes, divergences and first layers in live runs, for each way in which a row is made."""

import math
import random

import launch
import pytest
import torch
from single import Total, start

import steplog as sl
from steplog.compat import SummaryWriter, wandb
from steplog.health.finding import Allowance
from steplog.store.format.schema import Event


def found(folder):
    return [(e.kind, e.step, e.ranks, e.layer) for e in sl.open_run(folder).events()]


def losses(spikes=(63,), steps=130):
    noise = random.Random(0)
    return [(s, 2 + noise.gauss(0, 0.02) + 7 * (s in spikes)) for s in range(1, steps + 1)]


def in_group(run, loss):
    with sl.group("val"):
        sl.log_averaged("loss", loss)


WAYS = {
    "average": lambda run, loss: sl.log_averaged("loss", loss),
    "sum": lambda run, loss: sl.log_summed("loss", loss),
    "tensor": lambda run, loss: sl.log_dict({"loss": torch.tensor(loss)}),
    "write": lambda run, loss: run.write({"loss": loss}),
    "group": in_group,
}


@pytest.mark.parametrize("log_every", [1, 100])
@pytest.mark.parametrize("way", WAYS)
def test_a_spike_is_found_at_its_step_however_it_is_logged(tmp_path, way, log_every):
    with start(tmp_path, log_every=log_every) as run:
        for step, loss in losses():
            WAYS[way](run, loss)
            run.step()
            if step == 10:  # From here on, plain steps take the lone rank's shortcut.
                run.flush()
        run.flush()
        # A write or a group stands at the last finished step.
        assert found(tmp_path) == [("spike", 63 - (way in ("write", "group")), (0,), None)]


def test_a_users_meter_is_judged_by_its_rows_beside_meters_that_are_judged_by_step(tmp_path):
    with start(tmp_path, log_every=5) as run:
        for _, loss in losses():
            sl.log_meter("loss", Total, value=loss**2)
            sl.log_summed("other_loss", 1.0)
            run.step()
    assert found(tmp_path) == [("spike", 65, (0,), None)]


def test_the_drop_ins_are_judged_to_their_last_point(tmp_path):
    writer, run = SummaryWriter(tmp_path / "board"), wandb.init(dir=tmp_path / "wandb")
    for step, loss in [*losses(), (131, math.nan)]:
        writer.add_scalar("Loss/train", loss, step)
        run.log({"loss": loss}, step=step)
    writer.close()
    run.finish()
    expected = [("spike", 63, (0,), None), ("nonfinite", 131, (0,), None)]
    assert found(tmp_path / "board") == found(run.dir) == expected


def test_a_rollback_forgets_the_divergence_and_finds_the_next(tmp_path):
    with start(tmp_path) as run:
        for _ in range(2):
            run.rewind(0)
            for _, loss in losses(range(63, 131)):
                sl.log_averaged("loss", loss)
                run.step()
    events = [(e.kind, e.step, e.abandoned) for e in sl.open_run(tmp_path).events()]
    assert events == [(kind, 63, old) for old in (True, False) for kind in ("spike", "diverged")]


def test_a_nan_is_a_finding_when_the_script_raises_before_the_step_ends(tmp_path):
    def train():
        with start(tmp_path) as run:
            run.step()
            sl.log_averaged("loss", math.nan)
            raise FloatingPointError

    with pytest.raises(FloatingPointError):
        train()
    assert found(tmp_path) == [("nonfinite", 2, (0,), None)]


def test_all_spikes_are_stored_and_three_are_printed(tmp_path, caplog):
    with start(tmp_path) as run:
        for _, loss in losses(range(50, 501, 50), 500):
            sl.log_averaged("loss", loss)
            run.step()
    assert [step for _, step, *_ in found(tmp_path)] == list(range(50, 501, 50))
    assert caplog.text.count("spiked") == 3


def test_a_later_warning_counts_those_left_out():
    allowance, event = Allowance(), Event(0.0, 1, "spike", "Up.")
    said = [allowance.warning(event, now) for now in (0, 1, 2, 3, 4, 700, 701)]
    assert [each is not None for each in said] == [True] * 3 + [False] * 2 + [True, False]
    assert "2 more" in said[5]


def train(folder, fault, rank=0, guilty=0, scaler=None, **options):
    """Five layers, named 0, 2, 4, 6 and 8. The fault comes at step 43, in layer 4 if in one."""
    torch.manual_seed(0)
    parts = [each for _ in range(5) for each in (torch.nn.Linear(8, 8), torch.nn.LeakyReLU(0.5))]
    model = torch.nn.Sequential(*parts[:-1])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def spoil(module, inputs, output):
        if (is_now and fault in ("backward", "large gradient")) or (fault == "ever" and step >= 43):
            output.register_hook(lambda g: g * (1e3 if fault == "large gradient" else math.nan))
        factor = {"overflow": math.inf, "large output": 300.0}.get(fault, 1.0)
        return output * factor if is_now else output

    model[4].register_forward_hook(spoil)
    if torch.distributed.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(rank)
    with start(folder, **options) as run, sl.watch(model, optimizer, scaler=scaler):
        for step in range(1, 81 if fault == "ever" else 51):
            is_now, x = step == 43 and rank == guilty, torch.randn(64, 8)
            if step == 43 and fault == "rate":
                optimizer.param_groups[0]["lr"] = 1e4
            loss = (model(x * (300 if is_now and fault == "batch" else 1)) - x).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            sl.log_dict({"loss": loss} | ({"grad_norm": norm} if scaler.is_enabled() else {}))
            run.step()


#: For each fault, the first finding's kind and layer, and how many findings follow it.
FAULTS = {
    "batch": ("spike", "0", 0),
    "large output": ("spike", "4", 0),
    "large gradient": ("spike", "4", 0),
    "overflow": ("nonfinite", "4", 0),
    "backward": ("nonfinite", "4", 1),  # The loss follows in the next step.
}


def check(folder, fault, rank):
    kind, layer, more = FAULTS[fault]
    first, *rest = found(folder)
    assert first == (kind, 43, (rank,), layer), fault
    assert [each[3] for each in rest] == [None] * more, fault


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_its_layer_and_not_those_downstream(tmp_path, fault):
    train(tmp_path, fault)
    check(tmp_path, fault, 0)


def test_on_two_ranks_it_names_the_rank_too_also_inside_a_wide_window(tmp_path):
    cases = [(fault, *where) for fault in FAULTS for where in ((1, 1), (0, 100))]

    def job(rank):
        for fault, guilty, log_every in cases:
            train(tmp_path / f"{fault}{guilty}", fault, rank, guilty, log_every=log_every)
        train(tmp_path / "rate", "rate", rank)

    launch.model_ranks(2, job)
    for fault, guilty, _ in cases:
        check(tmp_path / f"{fault}{guilty}", fault, guilty)
    events = found(tmp_path / "rate")
    assert events[0] == ("spike", 44, (0, 1), "0")
    assert {layer for *_, layer in events} <= {"0", None}


def test_a_scalers_skipped_steps_are_no_finding_unless_they_never_end(tmp_path):
    train(tmp_path / "once", "backward", scaler=torch.amp.GradScaler("cpu"))
    assert math.isnan(sl.open_run(tmp_path / "once").series("grad_norm").values[42])
    assert found(tmp_path / "once") == []
    train(tmp_path / "ever", "ever", scaler=torch.amp.GradScaler("cpu"))
    events = sl.open_run(tmp_path / "ever").events()
    assert {(e.name, e.layer) for e in events} == {("layers/grad_norm/4", "4"), ("grad_norm", None)}
    assert [e.step for e in events if e.name == "grad_norm"] == [43]


def test_a_nan_gradient_is_excused_only_by_a_scaler(tmp_path):
    def job(rank):  # A fresh process, in which no other test has left a scaler.
        disabled = torch.amp.GradScaler("cpu", enabled=False)
        for other in ("lr", "loss_scale"):
            with start(tmp_path / other) as run:
                for norm in (1.0, math.inf, 1.0):
                    sl.log_dict({"grad_norm": norm, other: disabled.get_scale()})
                    run.step()

        with start(tmp_path / "harmful") as run:
            for loss, norm in ((1.0, 1.0), (1.0, math.nan), (math.nan, math.nan)):
                sl.log_dict({"loss": loss, "grad_norm": norm, "loss_scale": 1.0})
                run.step()

    launch.ranks(1, job, init=False)
    assert [step for _, step, *_ in found(tmp_path / "harmful")] == [2, 3]
    assert found(tmp_path / "lr") == [("nonfinite", 2, (0,), None)]
    assert found(tmp_path / "loss_scale") == []
