import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steplog import meters as m

seeded = settings(derandomize=True, max_examples=30, deadline=None, database=None)
observations = st.tuples(st.floats(-50, 50), st.integers(1, 100))
parts = st.lists(observations, max_size=4)
grids = st.lists(st.lists(parts, min_size=1, max_size=3), min_size=1, max_size=3)  # steps of ranks


def mean(values, weights):
    return np.average(values, weights=weights)


WEIGHTED = {
    m.AverageMeter: mean,
    m.AveragedExponentMeter: lambda v, w: np.exp(mean(v, w)),
    m.StdMeter: lambda v, w: np.repeat(v, w).std(),
}
UNWEIGHTED = {m.SummedMeter: np.sum, m.MaxMeter: np.max, m.MinMeter: np.min, m.GatherMeter: list}
TIMERS = [m.FrequencyMeter, m.StopwatchMeter, m.RateMeter]
EVERY = [*WEIGHTED, *UNWEIGHTED, *TIMERS, m.LastMeter, m.ShardedNormMeter, m.DistributionMeter]


def fed(cls, part):
    meter = cls()
    for value, weight in part:
        if cls in TIMERS:
            meter._extend({"sum": value, "elapsed": weight * 10**9, "counter": 1})
        elif cls in WEIGHTED:
            meter.log(value, weight)
        else:
            meter.log(value)
    return meter


def combined(cls, meters, over_time):
    target = cls()
    for meter in meters:
        m.merge_into(target, m.from_json(m.to_json(meter.state_dict())), over_time)
    return target


def window(cls, grid):
    steps = [combined(cls, [fed(cls, part) for part in step], False) for step in grid]
    return combined(cls, steps, True).compute()


def close(expected):
    if isinstance(expected, dict):
        return {**expected, "sum": close(expected["sum"])}
    return pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("cls", EVERY)
@seeded
@given(parts, parts, parts, st.booleans())
def test_combining_is_associative_and_empty_is_its_identity(cls, a, b, c, over_time):
    def add(*meters):
        return combined(cls, meters, over_time)

    a, b, c = (fed(cls, part) for part in (a, b, c))
    assert add(cls(), a, cls()).compute() == a.compute()
    assert add(a, add(b, c)).compute() == close(add(add(a, b), c).compute())


@pytest.mark.parametrize("cls", [*WEIGHTED, *UNWEIGHTED])
@seeded
@given(grids.filter(lambda grid: any(map(any, grid))))
def test_any_split_equals_numpy_on_the_whole(cls, grid):
    values, weights = zip(*(pair for step in grid for part in step for pair in part), strict=True)
    expected = WEIGHTED[cls](values, weights) if cls in WEIGHTED else UNWEIGHTED[cls](values)
    assert window(cls, grid) == close(expected)


@seeded
@given(grids)
def test_a_sharded_norm_is_the_largest_norm_of_a_step(grid):
    norms = [np.linalg.norm([value for part in step for value, _ in part]) for step in grid]
    assert window(m.ShardedNormMeter, grid) == close(max(norms))


@seeded
@given(grids)
def test_last_is_the_mean_over_ranks_in_the_newest_step_with_data(grid):
    means = [np.mean([part[-1][0] for part in step if part]) for step in grid if any(step)]
    assert window(m.LastMeter, grid) == close(means[-1] if means else 0)


def distribution(*pieces):
    meters = [fed(m.DistributionMeter, [(piece, 1)]) for piece in pieces]
    return combined(m.DistributionMeter, meters, False)


@settings(seeded, max_examples=150)
@given(st.lists(st.floats(width=32, allow_subnormal=False), max_size=40), st.floats(0, 1))
def test_a_split_distribution_matches_numpy(values, q):
    meter = distribution(values[::2], values[1::2])
    finite = np.array([value for value in values if math.isfinite(value)])
    result = meter.compute()
    assert result["nonfinite"] == len(values) - len(finite)
    assert sum(result["counts"]) == len(finite)
    if not len(finite):
        assert math.isnan(meter.quantile(q))
        return
    exact = np.quantile(finite, q, method="inverted_cdf")
    assert meter.quantile(q) == pytest.approx(exact, rel=0.01, abs=0)
    edges = result["edges"]
    assert edges == sorted(edges)
    assert (edges[0], edges[-1]) == (finite.min(), finite.max())
    limits = np.repeat(np.column_stack([edges[:-1], edges[1:]]), result["counts"], axis=0)
    assert np.all((limits[:, 0] <= np.sort(finite)) & (np.sort(finite) <= limits[:, 1]))


def test_zeros_of_both_signs_share_a_bin_of_no_width():
    result = distribution([-1.01, -0.0, 0.0, 1.01]).compute()
    assert result["edges"] == [-1.01, -1, 0, 0, 1, 1.01]
    assert result["counts"] == [1, 0, 2, 0, 1]


def test_values_beyond_float32_are_still_finite():
    result = distribution([1e300, -1e300, 1e-300]).compute()
    assert (result["nonfinite"], sum(result["counts"]), result["edges"][-1]) == (0, 3, 1e300)


def test_binning_elsewhere_equals_logging():
    values = np.random.default_rng(0).normal(size=600_000).astype(np.float32)
    meter = m.DistributionMeter()
    counts = np.bincount(values.view(np.uint32) >> 17, minlength=32768)
    meter._log_binned(counts, values.min(), values.max(), values.sum(dtype=np.float64), 0)
    assert meter.compute() == close(distribution(values).compute())


@pytest.mark.parametrize("values", ["1.5", None, [1j], np.ones(2, complex), [[1], [1, 2]]])
def test_a_distribution_refuses_what_is_not_real_numbers(values):
    with pytest.raises(TypeError):
        m.DistributionMeter().log(values)
