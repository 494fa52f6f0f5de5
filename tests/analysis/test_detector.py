"""The detector of spikes and divergences, on made-up curves and on stored runs."""

import math
import pickle
from itertools import pairwise, repeat

import numpy as np
import pytest
from single import start

import steplog as sl
from steplog.analysis.findings import stored
from steplog.analysis.findings.detector import Detector
from steplog.analysis.findings.layers import LayerHistory, LayerPoints, first_wrong
from steplog.analysis.findings.names import role_of
from steplog.store.format.files import open_folder
from steplog.store.read.snapshot import StoredRun
from steplog.values.layers import layer_series

STEPS = np.arange(1, 2001)


def falling(seed=0):
    return 2 + 3 * np.exp(-STEPS / 100) + np.random.default_rng(seed).normal(0, 0.05, len(STEPS))


def no_layer(*_):
    return None


def judged(cuts=(), **series):
    """Return the findings, and the names that are diverged at the end."""
    detector, found = Detector(1, no_layer), []
    names = detector.choose(series)
    for first, last in pairwise([0, *cuts, None]):
        for name in names:
            values = np.asarray(series[name], float)[first:last].tolist()
            detector.add(name, zip(range(first + 1, 10**9), values, values, repeat(0)))
        found += [(event.kind, event.step, event.name) for event in detector.take()]
    return found, list(detector.diverged)


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("loss", "loss train/loss Loss/train trainLoss losses/value_loss val_nll cross_entropy"),
        ("gradient", "grad_norm train/gnorm gradNorm grad_2.0_norm_total train/grad_norm/total"),
        (None, "loss_scale time/loss losses/clipfrac max_grad_norm lossless accuracy entropy"),
        (None, "layers/grad_norm/loss layers/activation_max/loss grad_norm/blocks.3.mlp"),
    ],
)
def test_losses_and_whole_gradient_norms_are_known_by_name(role, names):
    assert {name: role_of(name) for name in names.split()} == dict.fromkeys(names.split(), role)


@pytest.mark.parametrize("seed", range(5))
def test_healthy_curves_give_no_finding(seed):
    random = np.random.default_rng(seed)
    size = len(STEPS)
    curves = {
        "falls": falling(seed),
        "drops": falling(seed) - (STEPS > 900),
        "negative": falling(seed) - 4,
        "around zero": random.normal(0, 1, size),
        "skewed": random.lognormal(0, 1, size),
        "near zero": 2 * np.exp(-STEPS / 30) + 1e-4 + 0.1 * (random.random(size) < 0.01),
        "constant": np.ones(size),
        "a running sum": np.cumsum(falling(seed)),
        "switched on": np.where(STEPS > 500, falling(seed), 0),
    }
    found = {what: judged(loss=curve) for what, curve in curves.items()}
    assert found == dict.fromkeys(curves, ([], []))


@pytest.mark.parametrize("shift", [0, -2, -10, 1000])
@pytest.mark.parametrize("step", [30, 200, 2000])
def test_a_spike_of_one_step_is_found_at_any_level(step, shift):
    loss = falling() + shift + (step == STEPS) * (4 + abs(shift))
    assert judged(loss=loss) == ([("spike", step, "loss")], [])


def test_a_skewed_loss_near_zero_that_goes_back_to_its_start_has_spiked():
    loss = 2.3 * np.exp(-STEPS / 30) + np.random.default_rng(0).lognormal(-4, 1, len(STEPS))
    assert judged(loss=loss + 2.8 * (STEPS == 400))[0] == [("spike", 400, "loss")]


def test_a_spike_does_not_hide_the_next():
    loss = falling() + 50 * (STEPS == 500) + 2 * (STEPS == 540)
    assert judged(loss=loss)[0] == [("spike", 500, "loss"), ("spike", 540, "loss")]


def test_one_fault_in_several_series_is_told_once_however_the_steps_are_batched():
    up = (STEPS >= 700) & (STEPS < 1200)
    series = {
        "grad_norm": falling(1) * (1 + 100 * up) * (1 + 50 * (STEPS == 1500)),
        "lm_loss": falling(2) + 5 * up,
        "loss": falling(3) + 5 * up,
    }
    expected = [("spike", 700, "loss"), ("diverged", 700, "loss"), ("spike", 1500, "grad_norm")]
    for cuts in ((), range(1, 2000), range(7, 2000, 97)):
        assert judged(cuts, **series) == (expected, [])


def test_what_stays_far_up_has_diverged_and_a_small_shift_has_not():
    after = STEPS >= 700
    assert judged(loss=falling() + 3 * after)[1] == ["loss"]
    assert judged(loss=falling() + 0.9 * after) == ([("spike", 700, "loss")], [])
    assert judged(loss=(falling() + 1e6 * after)[:703])[1] == ["loss"]
    assert judged(grad_norm=falling() * (1 + 12 * after)) == ([("spike", 700, "grad_norm")], [])


def test_a_climb_is_a_divergence_but_not_of_a_held_out_loss_or_in_reinforcement_learning():
    loss = falling() + np.maximum(STEPS - 1000, 0) / 200
    ((kind, step, _),), still = judged(loss=loss)
    assert (kind, still) == ("diverged", ["loss"])
    assert 1000 < step < 1100
    assert (
        judged(commitment_loss=loss, **{"val/loss": loss})
        == judged(loss=loss, episode_length=loss)
        == ([], [])
    )
    assert judged(loss=loss + 1e3 * (STEPS == 50), reward=loss)[0] == [("spike", 50, "loss")]


@pytest.mark.parametrize(("height", "noise"), [(6, 1.0), (2.5, 0.2)])
def test_a_loss_that_explodes_from_its_first_step_has_diverged_at_the_second(height, noise):
    loss = [2.3, *np.random.default_rng(0).lognormal(height, noise, 30)]
    assert judged(loss=loss) == ([("diverged", 2, "loss")], ["loss"])


def test_memory_does_not_grow_with_the_run_or_its_names():
    detector, sizes = Detector(1, no_layer), []
    assert len(detector.choose([*(f"task_{i}/loss" for i in range(1000)), "loss"])) == 16
    for first in (1, 10_001):
        values = np.random.default_rng(0).normal(5, 0.1, 10_000) + 9 * (
            np.arange(10_000) % 99 == 50
        )
        detector.add("loss", zip(range(first, 10**9), values.tolist(), repeat(0.0), repeat(0)))
        assert len(detector.take()) == 101
        sizes.append(len(pickle.dumps(detector)))
    assert sizes[1] < 1.05 * sizes[0]


@pytest.mark.parametrize(
    ("outputs", "gradients", "weights", "expected"),
    [
        ("cde", "abcde", "", "activation_max/c"),
        ("", "abc", "", "grad_norm/c"),
        ("", "abcde", "", "grad_norm/e"),
        ("", "abe", "", "grad_norm/b"),  # The head is tied to the embedding.
        ("cde", "abcde", "b", "weight_norm/b"),  # It is never called.
        ("cde", "abcde", "cd", "weight_norm/c"),
        ("cde", "abcde", "d", "activation_max/c"),
    ],
)
def test_the_first_layer_is_the_first_to_be_computed(outputs, gradients, weights, expected):
    stats = {"activation_max": outputs, "grad_norm": gradients, "weight_norm": weights}
    names = [f"m/{stat}/{layer}" for stat in stats for layer in "abcde"]
    names.remove("m/activation_max/b")
    wrong = {f"m/{stat}/{layer}" for stat, layers in stats.items() for layer in layers}
    assert first_wrong(names, wrong) == f"m/{expected}"


def test_layers_give_a_whole_norm_and_the_largest_growth_across_batches():
    history = LayerHistory()
    for name in ("m/grad_norm/a", "m/grad_norm/b", "m/activation_rms/a", "m/activation_rms/b"):
        history.column(name, layer_series(name))

    def add(first, *rows):
        steps, columns = np.nonzero(rows)
        return history.add(
            LayerPoints(steps + first, columns, np.array(rows)[steps, columns], steps)
        )

    assert add(1, [3.0, 4, 1, 10], [5, 12, 2, 0], [0, 0, 2, 30]) == [
        (1, 5, 0),
        (2, 13, 2),
        (3, 0, 3),
    ]
    assert add(4, [1.0, 0, 14, 30]) == [(4, 1, 7)]


def write(folder, loss, after=0, **options):
    with start(folder, **options) as run:
        if after:
            run.rewind(after)
        for step in range(after + 1, len(loss) + 1):
            size = loss[step - 1]
            sl.log_averaged("loss", size)
            for layer, value in zip("abc", (1.0, size**2, size**2), strict=True):
                sl.log_max(f"layers/activation_max/{layer}", value)
            run.step()
    return StoredRun(open_folder(folder)).snapshot()


@pytest.mark.parametrize("health", [False, True])
def test_a_stored_run_gives_the_same_findings_with_or_without_live_events(tmp_path, health):
    loss = falling() + 4 * (STEPS == 300) + 4 * (abs(STEPS - 550) <= 50) + 4 * (STEPS >= 900)
    run = write(tmp_path, loss[:1200], health=health)
    found = stored.findings(run)
    expected = [("spike", 300), ("diverged", 500), ("diverged", 900)]
    assert [(e.kind, e.step, e.layer, e.ranks) for e in found] == [
        (*e, "b", (0,)) for e in expected
    ]
    assert stored.divergence(run) == found[-1]
    assert len(run.events()) == 5 * health

    run = write(tmp_path, falling()[:1000], after=850, health=health)
    assert [(event.kind, event.step) for event in stored.findings(run)] == expected[:2]
    assert stored.divergence(run) is None


def test_a_spike_in_a_wide_window_is_listed_once(tmp_path):
    loss = falling() + 9 * (STEPS == 1234)
    for health, step in ((True, 1234), (False, 1250)):
        run = write(tmp_path / f"{health}", loss, log_every=50, health=health)
        assert [(event.kind, event.step) for event in stored.findings(run)] == [("spike", step)]


@pytest.mark.parametrize(("steps", "goes_on"), [(160, True), (450, True), (600, False)])
def test_a_live_divergence_goes_on_though_wide_rows_are_too_few_to_show_it(
    tmp_path, steps, goes_on
):
    loss = falling() + 4 * ((STEPS >= 130) & (STEPS < 450))
    run = write(tmp_path, loss[:steps], log_every=100)
    (event,) = stored.findings(run)
    assert (event.kind, event.step) == ("diverged", 130)
    assert stored.divergence(run) == stored.glimpse(run) == (event if goes_on else None)


def test_a_sample_of_a_long_count_is_no_divergence(tmp_path):
    with start(tmp_path, health=False) as run:
        for step in range(1, 10_001):
            sl.log_averaged("loss", step)
            run.step()
    assert stored.divergence(StoredRun(open_folder(tmp_path)).snapshot()) is None


def test_a_stored_nan_is_traced_to_its_layer(tmp_path):
    run = write(tmp_path, [1.0, math.nan], health=False)
    assert stored.first_nonfinite_layer(run, 1) is None
    assert stored.first_nonfinite_layer(run, 2).layer == "b"
