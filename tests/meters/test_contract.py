import io
import math
import subprocess
import sys
import time
from decimal import Decimal
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from steplog import meters as m

# class, what it computes when empty, state keys beside `round`, arguments of one `log`
TABLE = [
    (m.AverageMeter, 0, "sum count", (2.5, 2)),
    (m.AveragedExponentMeter, 1.0, "internal", (2.5, 2)),
    (m.SummedMeter, 0, "sum", (2**70,)),
    (m.MaxMeter, -math.inf, "value", (2.5,)),
    (m.MinMeter, math.inf, "value", (2.5,)),
    (m.FrequencyMeter, 0, "elapsed counter", ()),
    (m.StopwatchMeter, 0, "elapsed counter", ("start",)),
    (m.GatherMeter, [], "values", ({"a": (np.float32(1), torch.ones(2), b"x")},)),
    (m.LastMeter, 0, "sum count", (2.5,)),
    (m.StdMeter, 0, "count mean m2", (2.5,)),
    (m.ShardedNormMeter, 0, "squares peak", (2.5,)),
    (m.RateMeter, 0, "sum elapsed", (2.5,)),
    (
        m.DistributionMeter,
        {"edges": [], "counts": [], "sum": 0, "nonfinite": 0},
        "buckets counts count min max sum nonfinite",
        (np.arange(9),),
    ),
]


def fed(cls, *values, **options):
    meter = cls(**options)
    for value in values:
        meter.log(value)
    return meter


@pytest.fixture
def clock(monkeypatch):
    now = [0]
    monkeypatch.setattr(time, "perf_counter_ns", lambda: now[0] * 1_000_000)
    return now


@pytest.mark.parametrize(("cls", "empty", "keys", "args"), TABLE)
def test_a_meter_starts_empty_and_survives_a_checkpoint(cls, empty, keys, args):
    meter = cls()
    assert meter.compute() == empty
    before = meter.state_dict()
    assert set(before) == set(keys.split()) | (set() if cls is m.GatherMeter else {"round"})
    meter.log(*args)
    assert before == cls().state_dict()
    state = meter.state_dict()
    assert state == {key: getattr(meter, key) for key in state}

    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    assert cls.from_state_dict(torch.load(file, weights_only=True)).compute() == meter.compute()

    target = m.build(m.from_json(m.to_json(m.blueprint(cls()))))
    m.merge_into(target, {key: state[key] for key in keys.split()}, over_time=False)
    assert target.compute() == meter.compute()


def test_rounding_applies_only_to_the_merged_result():
    meter = fed(m.SummedMeter, 0.04, round=1)
    meter.merge(fed(m.SummedMeter, 0.04, round=1).state_dict())
    assert (meter.compute(), meter.sum) == (0.1, 0.08)
    assert fed(m.AveragedExponentMeter, 1.2345, round=2).compute() == round(math.exp(1.2345), 2)


def test_perplexity_overflows_to_infinity():
    assert fed(m.AveragedExponentMeter, 1000, round=2).compute() == math.inf


@pytest.mark.parametrize(
    "cls",
    [
        m.AverageMeter,
        m.AveragedExponentMeter,
        m.SummedMeter,
        m.MaxMeter,
        m.MinMeter,
        m.StdMeter,
        m.ShardedNormMeter,
    ],
)
@pytest.mark.parametrize("values", [(math.nan,), (math.nan, 1), (1, math.nan, 2)])
@pytest.mark.parametrize("over_time", [False, True])
def test_nan_propagates(cls, values, over_time):
    assert math.isnan(fed(cls, *values).compute())
    target = cls()
    for value in values:
        m.merge_into(target, fed(cls, value).state_dict(), over_time)
    assert math.isnan(target.compute())


@pytest.mark.parametrize("cls", [m.AverageMeter, m.AveragedExponentMeter, m.StdMeter])
def test_weight_zero_is_ignored_and_a_negative_one_refused(cls):
    meter = fed(cls, 1, 3)
    meter.log(math.nan, 0)
    with pytest.raises(ValueError, match="-2"):
        meter.log(1, -2)
    assert meter.state_dict() == fed(cls, 1, 3).state_dict()


def test_std_keeps_its_digits_under_a_large_mean():
    assert fed(m.StdMeter, 1e12, 1e12 + 2).compute() == 1


def test_frequency_spans_a_hand_over_but_not_a_load(clock):
    first, second = m.FrequencyMeter(), m.FrequencyMeter()
    first.log()
    first._hand_over(second)
    clock[0] = 30
    second.log()
    assert (first.compute(), second.compute()) == (0, 30)
    second.load_state_dict(second.state_dict())
    assert second.start is None


def test_stopwatch_averages_its_intervals(clock):
    first, second = m.StopwatchMeter(), m.StopwatchMeter()
    first.log("start")
    first._hand_over(second)
    clock[0] = 10
    second.log("end")
    clock[0] = 100
    second.start()
    clock[0] = 130
    second.end()
    assert second.compute() == 20
    first.load_state_dict(first.state_dict())
    for meter in (first, second):
        with pytest.raises(AssertionError, match="Stopwatch was never started"):
            meter.end()
    with pytest.raises(AssertionError, match="Unknown mode"):
        second.log("lap")


def test_a_rate_adds_time_over_steps_but_not_over_ranks(clock):
    meter = m.RateMeter()
    clock[0] = 2000
    meter.log(100)
    meter.merge({"sum": 100, "elapsed": 9 * 10**9})
    assert meter.compute() == 100
    meter._extend({"sum": 400, "elapsed": 10**9})
    assert meter.compute() == 200


def test_a_gather_holds_copies():
    item = [1]
    meter = fed(m.GatherMeter, item)
    item.append(2)
    meter.compute()[0].append(3)
    assert meter.compute() == [[1]]
    meter = fed(m.GatherMeter, 1)
    meter.load_state_dict({"values": [[1, 2]]})
    assert meter.compute() == [[1, 2]]


FLOATS = ["float16", "bfloat16", "float32", "float8_e4m3fn", "float8_e5m2"]
ONES = [
    *(torch.ones(1, 1).to(getattr(torch, name)) for name in [*FLOATS, "bool", "uint64"]),
    *(jnp.ones(1, name) for name in [*FLOATS, "bool", "int8"]),
    torch.ones((), requires_grad=True),
    *(np.longdouble(1), np.True_, np.ones(1, np.uint64), True, Fraction(1), Decimal(1)),
]


@pytest.mark.parametrize("one", ONES, ids=repr)
def test_any_real_dtype_accumulates_in_full_precision(one):
    assert type(m.scalar(one)) in (int, float)
    assert fed(m.SummedMeter, *[one] * 1000).compute() == 1000
    assert fed(m.DistributionMeter, one, one).compute()["counts"] == [2]


def test_integers_stay_exact():
    assert m.scalar(torch.tensor(67_128_463)) == 67_128_463
    assert fed(m.SummedMeter, np.uint64(2**64 - 1), np.int8(2)).compute() == 2**64 + 1
    assert fed(m.MinMeter, np.uint8(200)).compute() == 200


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (torch.ones(32), r"\(32,\)"),
        (np.ones(0), r"\(0,\)"),
        ("1", "str"),
        (None, "None"),
        ([1], "list"),
        (np.complex64(1), "complex"),
    ],
)
def test_what_is_no_scalar_is_named(value, shown):
    with pytest.raises(TypeError, match=shown):
        m.scalar(value)


def test_safe_round_leaves_alone_what_it_cannot_round():
    assert m.safe_round(torch.tensor([1.26]), 1) == 1.3
    assert type(m.safe_round(np.float32(1.5), None)) is float
    assert m.safe_round("text", 1) == "text"
    assert m.safe_round(math.inf, 0) == math.inf


def test_a_cached_lambda_remembers_none():
    calls = []
    lazy = m.cached_lambda(lambda: calls.append(1))
    assert calls == []
    assert (lazy(), lazy(), calls) == (None, None, [1])


def test_meters_import_no_framework():
    code = "import sys, steplog.meters; print({'torch', 'jax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
