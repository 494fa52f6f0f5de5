import math

import numpy as np
import pytest
import torch
from single import Rows, Total, start, stored

import steplog as sl


def test_micro_batches_give_one_weighted_point(tmp_path):
    run = start(tmp_path)
    sl.log_averaged("loss", 2.0, weight=10)
    sl.log_averaged("loss", 1.0, weight=100)
    sl.log_averaged("loss", math.nan, weight=0)
    run.step()
    assert stored(run) == {"loss": {1: pytest.approx(120 / 110)}}


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (sl.log_averaged, 3),
        (sl.log_averaged_exponent, math.exp(3)),
        (sl.log_std, np.std([3, 4, 2])),
        (sl.log_summed, 9),
        (sl.log_max, 4),
        (sl.log_min, 2),
        (sl.log_last, 2),
        (sl.log_sharded_norm, 5),
    ],
)
@pytest.mark.parametrize(("log_every", "reset"), [(2, True), (1, False)])
def test_each_statistic_spans_its_window_or_the_run(tmp_path, log, expected, log_every, reset):
    run = start(tmp_path, log_every=log_every)
    log("x", 3.0, reset=reset)
    log("x", 4, reset=reset)
    run.step()
    log("x", 2.0, reset=reset)
    run.step()
    assert stored(run)["x"][2] == pytest.approx(expected)


def test_a_row_covers_every_step_of_its_window(tmp_path):
    run = start(tmp_path, log_every=5)
    for step in range(1, 8):
        sl.log_summed("tokens", 100)
        sl.log_max("peak", 99 if step == 3 else 1)
        run.step()
    assert stored(run) == {"tokens": {5: 500, 7: 200}, "peak": {5: 99, 7: 1}}


@pytest.mark.parametrize("log", [sl.log_averaged, sl.log_summed, sl.log_max, sl.log_min])
def test_a_nan_shows_in_its_window_only(tmp_path, log):
    run = start(tmp_path, log_every=3)
    for value in (2.0, math.nan, 4.0, 1.0):
        log("x", value)
        run.step()
    assert stored(run)["x"] == pytest.approx({3: math.nan, 4: 1}, nan_ok=True)


def test_a_window_without_an_observation_has_no_point(tmp_path):
    run = start(tmp_path)
    sl.log_averaged("x", 5.0)
    sl.log_summed("total", 5, reset=False)
    run.step()
    sl.log_averaged("x", 7.0, weight=0)
    sl.log_distribution("spread", np.ones((3, 0)))
    run.step()
    assert run.compute() == {"x": 5, "total": 5}
    assert stored(run) == {"x": {1: 5}, "total": {1: 5}}


def test_rounding_does_not_build_up_in_a_total(tmp_path):
    run = start(tmp_path)
    for _ in range(3):
        sl.log_summed("x", 0.14, round=1, reset=False)
        run.step()
    assert stored(run)["x"] == {1: 0.1, 2: 0.3, 3: 0.4}


def test_names_are_listed_by_priority_then_first_use(tmp_path):
    run = start(tmp_path, loggers=[rows := Rows()], log_every=2)
    for _ in range(2):
        sl.log_summed("last", 1, priority=-1)
        sl.log_meter("d", Total, value=lambda: 1)
        sl.log_dict({"c": lambda: 1, "b": 1})
        sl.log_max("a", 1)
        sl.log_averaged("first", 1, priority=101)
        run.step()
    run.close()
    assert list(run.compute()) == list(rows.rows[0][1]) == ["first", "d", "c", "b", "a", "last"]


def test_a_thousand_bf16_ones_and_a_large_integer_are_exact(tmp_path):
    torch = pytest.importorskip("torch")
    run = start(tmp_path)
    for _ in range(1000):
        sl.log_summed("ones", torch.ones((), dtype=torch.bfloat16))
    sl.log_summed("tokens", torch.tensor(67_128_463))
    sl.log_summed("huge", 2**62 + 1)
    run.step()
    assert run.compute() == {"ones": 1000, "tokens": 67_128_463, "huge": 2**62 + 1}


@pytest.mark.parametrize("library", ["numpy", "torch", "jax.numpy"])
def test_every_real_dtype_is_a_scalar(tmp_path, library):
    module = pytest.importorskip(library)
    kinds = [
        "bool_" if module is np else "bool",
        "uint8",
        "int8",
        "int16",
        "int32",
        "float16",
        "float32",
    ]
    kinds += ["uint64", "longdouble"] if module is np else ["bfloat16", "float8_e4m3fn"]
    run = start(tmp_path)
    for kind in kinds:
        one, dtype = module.ones((1, 1)), getattr(module, kind)
        one = one.to(dtype) if library == "torch" else one.astype(dtype)
        sl.log_averaged(f"mean {kind}", one, weight=one)
        sl.log_averaged(f"mean {kind}", 4.0, weight=2)
        sl.log_dict({f"a {kind}": one, f"b {kind}": one[0, 0]})
        sl.log_summed(f"sum {kind}", one)
    run.step()
    each = {"mean": 3, "a": 1, "b": 1, "sum": 1}
    assert run.compute() == {f"{name} {kind}": each[name] for kind in kinds for name in each}


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_value_is_captured_at_the_call(tmp_path, library):
    run = start(tmp_path)
    value = pytest.importorskip(library).ones(1)
    items = [value]
    sl.log_averaged("mean", value, weight=value)
    sl.log_gathered("all", {"items": items})
    sl.log_meter("own", Total, value=value[0])
    sl.log_distribution("spread", value)
    run.write({"written": value})
    value += 5
    items.append(2)
    run.step()
    result = run.compute()
    assert result.pop("spread").max == pytest.approx(1, rel=0.01)
    assert result == {"mean": 1, "all": [{"items": [[1]]}], "own": 1}
    points = stored(run)
    assert points["written"] == {0: 1}
    assert "all" not in points


def test_a_distribution_is_stored_as_a_histogram(tmp_path):
    run = start(tmp_path)
    data = np.random.default_rng(0).lognormal(size=2000)
    sl.log_distribution("x", data[:500].tolist())
    sl.log_distribution("x", data[500:].reshape(3, -1))
    run.step()
    histogram = stored(run)["x"][1]
    assert histogram.count == 2000
    assert histogram.quantile(0.9) == pytest.approx(np.quantile(data, 0.9), rel=0.015)


SAMPLED = {
    "averaged": lambda lazy: sl.log_averaged("x", lazy),
    "weight": lambda lazy: sl.log_averaged("x", 1.0, weight=lazy),
    "exponent": lambda lazy: sl.log_averaged_exponent("x", lazy),
    "std": lambda lazy: sl.log_std("x", lazy),
    "last": lambda lazy: sl.log_last("x", lazy),
    "distribution": lambda lazy: sl.log_distribution("x", lazy),
    "dict": lambda lazy: sl.log_dict({"x": lazy, "y": 1}),
    "dict weight": lambda lazy: sl.log_dict({"x": 1, "y": 1}, weight=lazy),
    "own meter": lambda lazy: sl.log_meter("x", Total, value=lazy),
}
ALWAYS = {
    "summed": lambda lazy: sl.log_summed("x", lazy),
    "rate": lambda lazy: sl.log_rate("x", lazy),
    "max": lambda lazy: sl.log_max("x", lazy),
    "min": lambda lazy: sl.log_min("x", lazy),
    "norm": lambda lazy: sl.log_sharded_norm("x", lazy),
    "gathered": lambda lazy: sl.log_gathered("x", lazy),
    "total": lambda lazy: sl.log_averaged("x", lazy, reset=False),
    "forced": lambda lazy: sl.log_meter("x", Total, force_log=True, value=lazy),
    "forced built-in": lambda lazy: sl.log_meter("x", sl.LastMeter, force_log=True, value=lazy),
}


@pytest.mark.parametrize("case", [*SAMPLED, *ALWAYS])
def test_a_lazy_value_is_skipped_only_where_that_falsifies_nothing(tmp_path, case):
    run = start(tmp_path, log_every=3)
    called = []
    for _ in range(6):
        (SAMPLED | ALWAYS)[case](lambda: called.append(run.global_step + 1) or 1.0)
        run.step()
    assert called == ([3, 6] if case in SAMPLED else [1, 2, 3, 4, 5, 6])
    assert "x" in run.compute()


def test_plain_items_beside_a_lazy_one_all_count(tmp_path):
    run = start(tmp_path, log_every=2)
    for value in (1, 3):
        sl.log_dict({"plain": value, "lazy": lambda value=value: value})
        run.step()
    assert stored(run) == {"plain": {2: 2}, "lazy": {2: 3}}


def test_a_jump_over_a_window_end_samples_every_micro_batch(tmp_path):
    run = start(tmp_path, log_every=100)
    for step in (64, 128):
        sl.log_averaged("x", lambda step=step: step, weight=3)
        sl.log_averaged("x", lambda: 0, weight=1)
        run.step(to=step)
    assert stored(run) == {"x": {128: 96}}


def test_a_users_meter_keeps_its_arguments_over_steps(tmp_path):
    run = start(tmp_path, log_every=2)
    for value in (1, 2, 3, 4):
        sl.log_meter("window", lambda: Total(scale=10), value=value)
        sl.log_meter("total", lambda: Total(scale=10), reset=False, value=value)
        run.step()
    assert stored(run) == {"window": {2: 30, 4: 70}, "total": {2: 30, 4: 100}}


def test_a_meters_dict_of_numbers_is_stored_by_key(tmp_path):
    class Both(Total):
        def compute(self):
            return {"plus": self.total, "minus": -self.total}

    run = start(tmp_path)
    sl.log_meter("x", Both, value=2)
    run.step()
    assert run.compute() == {"x": {"plus": 2, "minus": -2}}
    assert stored(run) == {"x/plus": {1: 2}, "x/minus": {1: -2}}


def test_a_built_in_meter_shares_a_name_with_its_function(tmp_path):
    run = start(tmp_path)
    sl.log_meter("mean", lambda: sl.AverageMeter(round=2), value=1, weight=2)
    sl.log_averaged("mean", 0.0)
    sl.log_meter("low", sl.MinMeter, value=3)
    sl.log_min("low", 4)
    sl.log_meter("all", sl.GatherMeter, value="a")
    sl.log_gathered("all", "b")
    run.step()
    assert run.compute() == {"mean": 0.67, "low": 3, "all": ["a", "b"]}


def test_a_name_logged_again_takes_a_shorter_path_to_the_same_numbers(tmp_path):
    run = start(tmp_path)
    mixed = {"f": torch.tensor(0.5), "i": torch.tensor(2**40 + 1), "h": torch.ones(1).bfloat16()}
    many = {f"many/{index}": torch.tensor(float(index)) for index in range(700)}
    for _ in range(3):
        sl.log_dict({"a": 1.0, "b": 2.0}, weight=3)
        sl.log_dict({"a": 5.0, "b": 6.0}, weight=torch.tensor(1))
        sl.log_dict(mixed, weight=torch.tensor(2))
        sl.log_dict(many)
        for value in (-3, 2**30, torch.tensor(4)):
            sl.log_summed("n", value)
        run.step()
        with pytest.raises(TypeError, match=r'log_dict\("i"\).*shape \(2,\)'):
            sl.log_dict({**mixed, "i": torch.ones(2)})
    expected = {"a": 2, "b": 3, "f": 0.5, "i": 2**40 + 1, "h": 1, "n": 2**30 + 1}
    expected |= {name: index for index, name in enumerate(many)}
    assert stored(run) == {name: dict.fromkeys((1, 2, 3), v) for name, v in expected.items()}
