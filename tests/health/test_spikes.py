"""Spikes, divergences and first layers in live runs, for each way in which a row is made."""

import contextlib
import math
import random

import launch
import pytest
import torch
from single import Total, start

import steplog as sl
from steplog.analysis.health.diagnosis import troubles
from steplog.analysis.health.verdicts import verdict
from steplog.compat import SummaryWriter, wandb
from steplog.health.faults import Faults
from steplog.health.finding import Allowance
from steplog.health.nonfinite import Spoilt
from steplog.health.spikes import Spikes
from steplog.store.format.files import open_folder
from steplog.store.format.schema import Event
from steplog.store.read.snapshot import StoredRun
from steplog.values.layers import note_watch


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


def small_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(3)))


@pytest.mark.parametrize("in_block", [True, False])
def test_a_script_that_raises_for_a_nan_has_not_recovered_and_gets_the_layer(tmp_path, in_block):
    def script(model):
        with start(tmp_path, log_every=10) as run:
            handle = sl.watch(model, name="critic")
            with handle if in_block else contextlib.nullcontext():
                for step in range(1, 20):
                    model[1].bias.data += math.nan if step == 13 else 0
                    sl.log_averaged("loss", loss := model(torch.ones(2)).sum())
                    if loss.isnan():
                        raise FloatingPointError
                    run.step()

    with pytest.raises(FloatingPointError):
        script(small_model())
    run = StoredRun(open_folder(tmp_path)).snapshot()
    nan, failure = troubles(run, "failed")
    assert (nan.step, nan.layer, nan.recovered, failure.kind) == (13, "1", False, "failure")
    assert 'in layer "1" of "critic"' in nan.message
    assert verdict(run).health == "nonfinite"
    assert any(line.message.endswith("It had loss=nan.") for line in sl.open_run(tmp_path).logs())
    with start(tmp_path) as resumed:
        resumed.rewind(12)
        resumed.flush()
        assert verdict(StoredRun(open_folder(tmp_path)).snapshot()) is None


@pytest.mark.parametrize("log_every", [1, 10])
def test_a_nan_that_passed_leaves_the_alarm_for_one_that_stays(tmp_path, log_every):
    model, told = small_model(), []
    with start(tmp_path, log_every=log_every, on_event=told.append) as run, sl.watch(model):
        for step in range(1, 91):
            model[1].bias.data += math.nan if step == 43 else 0
            (loss := model(torch.ones(2) * (math.nan if step == 5 else 1)).sum()).backward()
            model.zero_grad()
            sl.log_averaged("loss", loss)
            run.step()
    assert [(e.name, e.step, e.layer) for e in told] == [("loss", 5, "0"), ("loss", 43, "1")]
    lasting, past = troubles(StoredRun(open_folder(tmp_path)).snapshot(), "finished")
    assert (lasting.step, lasting.layer, past.step, past.recovered) == (43, "1", 5, True)


@pytest.mark.parametrize(("log_freq", "layer"), [(1, "2"), (100, None)])
def test_wandb_watch_gives_one_finding_and_blames_no_backward_pass_for_a_loss(
    tmp_path, log_freq, layer
):
    model = small_model()
    with wandb.init(dir=tmp_path) as run:
        wandb.watch(model, log_freq=log_freq)
        for step in range(101):
            (loss := model(torch.ones(2)).sum() * (math.nan if step >= 3 else 1)).backward()
            wandb.log({"loss": loss})
    (event,) = sl.open_run(run.dir).events()
    assert (event.name, event.step, event.layer) == ("loss", 3, layer)
    assert "backward" not in event.message


def test_wandb_watch_cannot_be_told_of_a_scaler_so_its_overflows_are_excused(tmp_path):
    model = small_model()
    with wandb.init(dir=tmp_path) as run:
        wandb.watch(model, log_freq=1)
        (model(torch.ones(2)).sum() * math.inf).backward()
        wandb.log({"loss_scale": 65536})
    assert not math.isfinite(sl.open_run(run.dir).series("layers/grad_norm/2").values[0])
    assert found(run.dir) == []


def test_layers_that_follow_a_lasting_nan_are_no_finding_though_both_arrive_at_once():
    spikes = Spikes(1)
    spikes.detector.choose(["loss"])
    note_watch("late", takes_scaler=False)
    spoilt = [Spoilt("loss", 3, math.nan, ()), Spoilt("late/grad_norm/a", 99, math.nan, ())]
    assert [each.name for each in Faults(spikes).findings(spoilt)] == ["loss"]
