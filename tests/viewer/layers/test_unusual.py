"""Which series are unusual: planted faults are found at their step, and healthy shapes are not."""

import numpy as np
import pytest
from wide_runs import layers, write_table

import steplog as sl
from steplog.analysis.unusual import anomalies
from steplog.store.format.files import open_folder
from steplog.store.read.bulk.following import GridReader
from steplog.store.read.snapshot import StoredRun
from steplog.viewer.layers.leads import leads, led_by


@pytest.fixture
def judge(tmp_path):
    def judge(series):
        write_table(tmp_path, series)
        run = StoredRun(open_folder(tmp_path)).snapshot()
        return anomalies(run, GridReader().read(run, run.names()), run.names())

    return judge


def healthy(steps, random):
    t = np.arange(1, steps + 1) / steps

    def noise(size):
        return random.lognormal(0, size, steps)

    return {
        "falling/loss": (2 + 8 * np.exp(-20 * t)) * noise(0.05),
        "vanishing/loss": np.exp(-12 * t) * noise(0.3),
        "negative/loss": 1 - 5 * t + random.normal(0, 0.05, steps),
        "policy/loss": random.normal(0, 0.02, steps),
        "warm_up": np.minimum(10 * t, 1) * noise(0.1),
        "schedule/late_warm_up": np.clip(20 * (t - 0.3), 0, 1),
        "schedule/drops": 0.1 ** np.floor(3 * t),
        "schedule/restarts": 1 + np.cos(np.pi * (3 * t % 1)),
        "schedule/switched_off": 1.0 * (t < 0.5),
        "lr": np.where(t < 0.3, 1e-7, 1e-3),
        "tokens": 4096 * steps * t,
        "epoch": 1 + np.floor(25 * t),
        "skipped": np.cumsum(random.random(steps) < 0.05),
        "constant": np.full(steps, 7),
        "zero": np.zeros(steps),
        "noisy": noise(1),
        "coin": random.random(steps) < 0.5,
        "late/return": (20 + 480 / (1 + np.exp(-80 * (t - 0.5)))) * noise(0.2),
        "solved/error": random.binomial(100, 0.3 * np.exp(-8 * t)) / 100,
        "with_checkpoints/time": noise(0.05)
        * np.where((np.arange(steps) + 1) % (steps // 8), 1, 99),
        "system/disk": noise(0.05) * np.where(t == 0.5, 1000, 1),
    }


@pytest.mark.parametrize("steps", [24, 200, 3000])
def test_the_shapes_of_healthy_training_are_not_unusual(judge, steps):
    random = np.random.default_rng(steps)
    series = {f"{k}/{copy}": v for copy in "abc" for k, v in healthy(steps, random).items()}
    assert judge(series) == []


@pytest.mark.parametrize("steps", [100, 3000])
def test_each_kind_of_fault_is_found_at_its_step_and_nothing_else(judge, steps):
    series = layers(40, steps)
    names, rows = list(series), list(series.values())
    at = [int(steps * share) + 1 for share in (0.2, 0.35, 0.5, 0.65, 0.8, 0.93)]
    rows[3][at[0] - 1] *= 50
    rows[8][at[1] - 1] = np.inf
    rows[13][at[2] - 1 :] = 0
    rows[21][at[3] - 1] *= -300
    rows[30][at[4] - 1 :] *= 1000
    rows[35][at[5] - 1 :] = np.nan
    kinds = "spike", "nonfinite", "collapse", "spike", "blowup", "nonfinite"
    expected = zip((3, 8, 13, 21, 30, 35), kinds, at, strict=True)
    found = {a.name: a for a in judge(series)}
    assert {(a.name, a.kind, a.step) for a in found.values()} == {
        (names[row], kind, step) for row, kind, step in expected
    }
    assert found[names[21]].value == pytest.approx(rows[21][at[3] - 1])
    assert 500 < found[names[30]].times < 2000


def test_the_worse_of_two_faults_comes_first(judge):
    series = layers(10, 500)
    names, rows = list(series), list(series.values())
    rows[1][100] *= 40
    rows[2][200] *= 4000
    rows[3][400:] = np.nan
    assert [(a.name, a.follows) for a in judge(series)] == [(names[i], None) for i in (3, 2, 1)]


def test_a_loss_is_held_to_a_tighter_bound_and_a_constant_can_spike(judge):
    steps = np.arange(1, 1001)
    loss = (2 + 8 * np.exp(-steps / 50)) * np.random.default_rng(0).lognormal(0, 0.02, 1000)
    loss[699] = 4.5  # Well below where it began.
    found = judge({"loss": loss, "norm": loss, "flat": np.where(steps == 300, 9, 1)})
    assert [(a.name, a.kind, a.step) for a in found] == [
        ("flat", "spike", 300),
        ("loss", "spike", 700),
    ]


def test_a_slow_blow_up_is_found(judge):
    series = layers(4, 2000)
    name = list(series)[2]
    series[name] *= np.exp(np.maximum(np.arange(2000) - 1000, 0) / 120)
    [found] = judge(series)
    assert (found.name, found.kind) == (name, "blowup")
    assert 1000 < found.step < 1600


@pytest.mark.parametrize("delay", [1, 300])
@pytest.mark.parametrize("followers", [1e6, np.nan])
def test_when_all_layers_follow_the_first_one_leads(judge, followers, delay):
    series = layers(30, 2000)
    names = list(series)
    series[names[17]][1400:] *= 100
    series[names[4]][1398] *= 12  # A hiccup that happens to come just before.
    for row in series.values():
        row[1400 + delay :] *= followers
    leader, *rest = judge(series)
    assert (leader.name, leader.step, leader.follows) == (names[17], 1401, None)
    assert [a.follows for a in rest] == [names[17]] * 29


def test_of_layers_that_turn_nan_at_one_step_the_one_that_rose_earlier_leads(judge):
    series = layers(30, 2000)
    names = list(series)
    series[names[17]][1000] *= 100
    for row in series.values():
        row[1500:] = np.nan
    leader = judge(series)[0]
    assert (leader.name, leader.kind, leader.step, leader.tied) == (
        names[17],
        "nonfinite",
        1501,
        29,
    )


def test_overflows_that_all_layers_get_over_do_not_hide_a_later_blow_up(judge):
    series = layers(30, 2000)
    names = list(series)
    series[names[17]][1400:] *= 1000
    for row in series.values():
        row[:3] = np.inf
    leaders = [(a.name, a.step) for a in judge(series) if not a.follows]
    assert leaders == [(names[17], 1401), (names[0], 1)]


@pytest.mark.parametrize(("health", "names"), [(True, {"loss"}), (False, {"loss", "grad_norm"})])
def test_the_steps_that_a_scaler_is_known_to_have_skipped_are_not_unusual(tmp_path, health, names):
    with sl.Run(tmp_path, loggers=[], health=health) as run:
        for step in range(1, 41):
            loss, norm = (np.inf if step == at else 1.0 for at in (30, 10))
            sl.log_dict({"loss": loss, "grad_norm": norm, "loss_scale": 1024.0})
            run.step()
    run = StoredRun(open_folder(tmp_path)).snapshot()
    found = anomalies(run, GridReader().read(run, run.names()), run.names())
    assert {each.name for each in found} == names


def test_the_layer_that_a_finding_names_leads_though_the_next_rises_more(tmp_path):
    random, names = np.random.default_rng(0), ["loss"]
    names += [f"layers/{stat}/{i}" for stat in ("activation_max", "grad_norm") for i in range(8)]
    table = random.lognormal(0, 0.02, (len(names), 200))
    table[:, 99] *= [20, 1, 1, 1, 1, 30, 900, 50, 50, *range(100, 900, 100)]
    write_table(tmp_path, dict(zip(names, table, strict=True)))
    run = StoredRun(open_folder(tmp_path)).snapshot()
    found = anomalies(run, GridReader().read(run, names), names)
    assert found[0].name == "layers/activation_max/5"
    first, second, *rest = led_by(leads(run), found)
    assert (first.name, second.name) == ("layers/activation_max/4", "layers/grad_norm/4")
    assert (first.follows, first.score, len(rest)) == (None, found[0].score, len(found) - 2)
    assert {each.follows for each in (second, *rest)} == {first.name}


def test_logits_that_grow_as_a_new_model_learns_are_no_blow_up(judge):
    steps, noise = np.arange(120), np.random.default_rng(0).lognormal(0, 0.02, 120)
    grown = noise * (0.1 + 5 / (1 + np.exp((50 - steps) / 5)))
    found = judge({"layers/activation_rms/head": grown, "other": grown})
    assert [each.name for each in found] == ["other"]
