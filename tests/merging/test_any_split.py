"""The headline property: how data is split and sent does not change any number."""

import math
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from simulated import World

from steplog.merging.protocol.messages import Restart
from steplog.merging.protocol.outputs import Merged, Restarted
from steplog.meters import Kind

# Shrinking an interleaving takes minutes, and seldom makes it simpler.
seeded = settings(derandomize=True, deadline=None, max_examples=40, phases=[Phase.generate])
STEPS = 12


class Sample(NamedTuple):
    step: int
    rank: int
    value: float
    weight: float


def weighted(samples):
    kept = [sample for sample in samples if sample.weight]
    return np.array([s.value for s in kept], float), np.array([s.weight for s in kept], float)


def average(samples):
    values, weights = weighted(samples)
    return np.average(values, weights=weights) if len(values) else None


def std(samples):
    values, weights = weighted(samples)
    if not len(values):
        return None
    return np.sqrt(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights))


def last(samples):
    newest = {s.rank: s.value for s in samples if s.step == samples[-1].step}
    return np.mean(list(newest.values()))


def norm(samples):
    steps = groupby(samples, key=lambda sample: sample.step)
    return np.max([np.linalg.norm([s.value for s in shards]) for _, shards in steps])


#: Each takes the unsplit samples, oldest first. None: there is no observation.
EXPECTED = {
    Kind.AVERAGE: average,
    Kind.EXPONENT: lambda samples: None if (mean := average(samples)) is None else np.exp(mean),
    Kind.STD: std,
    Kind.SUM: lambda samples: np.sum([s.value for s in samples]),
    Kind.MAX: lambda samples: np.max([s.value for s in samples]),
    Kind.MIN: lambda samples: np.min([s.value for s in samples]),
    Kind.LAST: last,
    Kind.NORM: norm,
}
WEIGHTED = (Kind.AVERAGE, Kind.EXPONENT, Kind.STD)
finite = st.floats(-50, 50, allow_subnormal=False)
any_value = st.one_of(*[finite] * 12, st.sampled_from([math.nan, math.inf, -math.inf]))


@st.composite
def jobs(draw, values=any_value):
    """A world size, a window length, and samples that each fall on any step and rank."""
    size = draw(st.integers(1, 4))
    sample = st.builds(
        Sample,
        st.integers(1, STEPS),
        st.integers(0, size - 1),
        values,
        st.sampled_from([0, 0.25, 1, 3, 100]),
    )
    samples = draw(st.lists(sample, min_size=5, max_size=40))
    return size, draw(st.integers(1, 7)), sorted(samples, key=lambda sample: sample.step)


def log_all(rank, sample, kinds=EXPECTED, **options):
    for kind in kinds:
        weight = sample.weight if kind in WEIGHTED else 1
        rank.log(kind.name, sample.value, weight, kind, **options)
        rank.log(f"total {kind.name}", sample.value, weight, kind, reset=False, **options)


def play(world, samples, log=log_all, steps=range(1, STEPS + 1)):
    for step in steps:
        for sample in samples:
            if sample.step == step:
                log(world.ranks[sample.rank % len(world.ranks)], sample)
        for rank in world.ranks:
            rank.step()


def window_ends(log_every):
    return sorted({*range(log_every, STEPS + 1, log_every), STEPS})


def expected_series(function, samples, ends, total):
    series = {}
    for start, end in zip([0, *ends], ends, strict=False):
        window = [sample for sample in samples if start < sample.step <= end]
        with np.errstate(all="ignore"):
            if window and function(window) is not None:
                series[end] = function([s for s in samples if s.step <= end] if total else window)
    return series


def close_to(expected):
    return pytest.approx(expected, rel=1e-9, abs=1e-9, nan_ok=True)


def check(world, samples, ends, kinds=EXPECTED):
    for kind in kinds:
        for name, total in ((kind.name, False), (f"total {kind.name}", True)):
            expected = expected_series(EXPECTED[kind], samples, ends, total)
            assert world.series(name) == close_to(expected), name


@st.composite
def regular_jobs(draw):
    """Every rank logs in every step, as in a large data-parallel job."""
    size, log_every, samples = draw(jobs())
    random = draw(st.randoms(use_true_random=True))
    for step in range(1, STEPS + 1):
        samples += [Sample(step, rank, random.uniform(-5, 5), 2) for rank in range(size)]
    return size, log_every, sorted(samples, key=lambda sample: sample.step)


@seeded
@given(regular_jobs(), st.randoms(use_true_random=True))
def test_the_dense_messages_of_a_large_world_give_the_same_rows(job, random):
    size, log_every, samples = job
    dense, plain = World(size, log_every, dense=True), World(size, log_every)
    for world in (dense, plain):
        play(world, samples)
    dense.shuffle(random)
    for world in (dense, plain):
        world.finish()
    check(dense, samples, window_ends(log_every))
    for name in ("AVERAGE", "MAX"):
        for step, extremes in plain.extremes(name).items():
            assert dense.extremes(name)[step] == close_to(extremes)


@seeded
@given(jobs(), st.randoms(use_true_random=True))
def test_every_meter_equals_numpy_on_the_unsplit_data(job, random):
    size, log_every, samples = job
    world = World(size, log_every)
    play(world, samples)
    world.shuffle(random)
    world.finish()
    check(world, samples, window_ends(log_every))
    assert not world.warnings


@seeded
@given(jobs(finite), st.randoms(use_true_random=True))
def test_message_order_does_not_change_a_single_bit_of_a_sum_or_mean(job, random):
    size, log_every, samples = job
    shuffled, direct = World(size, log_every), World(size, log_every)
    for world in (shuffled, direct):
        play(world, samples)
    shuffled.shuffle(random)
    for world in (shuffled, direct):
        world.finish()
    for name in ("AVERAGE", "SUM", "total AVERAGE", "total SUM"):
        assert shuffled.series(name) == direct.series(name)


@seeded
@given(jobs(st.integers(-(2**70), 2**70)), st.randoms(use_true_random=True))
def test_integer_sums_are_exact(job, random):
    size, log_every, samples = job
    world = World(size, log_every)
    play(world, samples, lambda rank, sample: log_all(rank, sample, [Kind.SUM]))
    world.shuffle(random)
    world.finish()
    for name, total in (("SUM", False), ("total SUM", True)):
        expected = expected_series(
            lambda part: sum(s.value for s in part), samples, window_ends(log_every), total
        )
        assert world.series(name) == expected


@seeded
@given(jobs(finite), st.randoms(use_true_random=True))
def test_rates_gathers_and_distributions_equal_the_unsplit_data(job, random):
    size, log_every, samples = job
    world = World(size, log_every)
    play(
        world,
        samples,
        lambda rank, s: log_all(rank, s, [Kind.RATE, Kind.DISTRIBUTION, Kind.GATHER]),
    )
    random.choice(world.ranks).ask("compute")
    world.shuffle(random)
    in_rank_order = sorted(samples, key=lambda sample: sample.rank)
    assert world.computed()["total GATHER"] == [sample.value for sample in in_rank_order]
    world.finish()

    ends = window_ends(log_every)
    seconds = dict(zip(ends, np.diff([0, *ends]), strict=True))  # every step takes one
    windows = expected_series(lambda part: [s.value for s in part], samples, ends, False)
    assert world.series("RATE") == close_to({e: sum(v) / seconds[e] for e, v in windows.items()})
    assert world.series("DISTRIBUTION").keys() == windows.keys()
    for end, histogram in world.series("DISTRIBUTION").items():
        edges, values = histogram["edges"], windows[end]
        assert (edges[0], edges[-1], sum(histogram["counts"])) == (
            min(values),
            max(values),
            len(values),
        )


@seeded
@given(jobs(), st.randoms(use_true_random=True))
def test_extremes_are_those_of_each_ranks_mean_in_each_step(job, random):
    size, log_every, samples = job
    world = World(size, log_every)
    play(world, samples, lambda rank, sample: rank.log("x", sample.value, sample.weight))
    world.shuffle(random)
    world.finish()
    windows = expected_series(
        lambda part: [s for s in part if s.weight] or None, samples, window_ends(log_every), False
    )
    assert world.extremes("x").keys() == windows.keys()
    for end, (low, high, high_rank) in world.extremes("x").items():
        with np.errstate(all="ignore"):
            means = {
                key: average([s for s in windows[end] if s[:2] == key])
                for key in {sample[:2] for sample in windows[end]}
            }
        assert low == close_to(np.fmin.reduce(list(means.values())))
        assert high == close_to(np.max(list(means.values())))
        assert any(mean == close_to(high) for (_, r), mean in means.items() if r == high_rank)


@seeded
@given(jobs(), st.randoms(use_true_random=True))
def test_a_group_over_any_steps_equals_numpy(job, random):
    size, log_every, samples = job
    world = World(size, log_every)
    for rank in world.ranks:
        rank.enter("val")
    play(world, samples)
    for rank in world.ranks:
        rank.leave()
    world.shuffle(random)
    for kind, function in EXPECTED.items():
        expected = expected_series(function, samples, [STEPS], False)
        assert world.series(f"val/{kind.name}") == close_to(expected)
        assert not world.series(kind.name)


@seeded
@given(jobs(), st.integers(1, STEPS - 1), st.integers(1, 4), st.randoms(use_true_random=True))
def test_a_checkpoint_at_any_step_goes_on_alike_on_any_world_size(job, at, new_size, random):
    size, log_every, samples = job
    before = World(size, log_every)
    play(before, samples, steps=range(1, at + 1))
    random.choice(before.ranks).ask("state")
    play(before, samples, steps=range(at + 1, STEPS + 1))  # the others run ahead of the request
    before.shuffle(random)

    after = World(new_size, log_every)
    after.outputs = [rows for rows in before.rows() if rows.steps[-1] <= at]
    for rank in after.ranks:
        rank.at = at
        rank.push(Restart(at, None if rank.rank else before.answers()[-1].meters))
    play(after, samples, steps=range(at + 1, STEPS + 1))
    after.shuffle(random)
    after.finish()
    # The last value is a mean over ranks, so it alone depends on who logged what.
    check(after, samples, window_ends(log_every), set(EXPECTED) - {Kind.LAST})


@seeded
@given(jobs(finite), st.booleans(), st.randoms(use_true_random=True))
def test_coalescing_widens_rows_and_keeps_them_right(job, on_rank_0, random):
    size, log_every, samples = job
    kinds = [Kind.AVERAGE, Kind.STD, Kind.SUM, Kind.MAX, Kind.MIN]
    world = World(size, log_every, **{"max_backlog": 0} if on_rank_0 else {})

    def log(rank, sample):
        log_all(rank, sample, kinds)
        for replica in world.ranks:
            replica.log("copies", sample.value, kind=Kind.SUM, replicas=range(size))

    for step in range(1, STEPS + 1):
        world.ranks[0].log("steps", 1, kind=Kind.SUM)
        play(world, samples, log, [step])
    world.shuffle(random, coalesce=True)
    world.finish()
    ends = list(world.series("steps"))
    assert list(world.series("steps").values()) == np.diff([0, *ends]).tolist()
    assert ends[-1] == STEPS
    check(world, samples, ends, kinds)
    assert world.series("copies") == close_to(
        expected_series(EXPECTED[Kind.SUM], samples, ends, False)
    )


@seeded
@given(st.integers(2, 3), st.randoms(use_true_random=True))
def test_groups_among_jumps_and_restarts_do_not_depend_on_how_the_streams_are_cut(size, random):
    worlds = shuffled, direct = World(size), World(size)
    inside = False
    for move in random.choices(["log", "step", "group", "restart"], [4, 3, 3, 1], k=40):
        inside ^= move == "group"
        for number in range(size):
            value, jump = random.randint(1, 9), random.choice([1, 1, 5])
            for rank in (world.ranks[number] for world in worlds):
                if move == "log":
                    for kind in (Kind.SUM, Kind.DISTRIBUTION):
                        rank.log(kind.name, value, kind=kind, replicas=range(size))
                    log_all(rank, Sample(0, 0, value, 1), [Kind.LAST, Kind.NORM])
                elif move == "step":
                    rank.step(rank.at + jump)
                elif move == "restart":
                    rank.restart(0)
                else:
                    rank.enter("val") if inside else rank.leave()
    shuffled.shuffle(random)

    def group_rows(world):
        """Return each group's step and values, among the restarts."""
        world.finish()
        return [
            out if isinstance(out, Restarted) else (out.steps.tolist(), out.values)
            for out in world.outputs
            if isinstance(out, Restarted) or (isinstance(out, Merged) and out.from_group)
        ]

    assert group_rows(shuffled) == group_rows(direct)


def rms_by_step(samples, kind):
    """Each step's root mean square, and each rank's figure in it."""
    found = {}
    for step, part in groupby(samples, key=lambda sample: sample.step):
        values, weights = weighted(part := list(part))
        is_norm = kind is Kind.PEAK_NORM
        square = np.average(values**2, weights=None if is_norm else weights)
        found[step] = np.sqrt(square), {s.rank: s.weight if is_norm else s.value for s in part}
    return found


@seeded
@given(st.integers(1, 7), st.booleans(), st.randoms(use_true_random=True))
def test_a_layers_row_has_its_worst_step_and_the_rank_that_stood_out(log_every, dense, random):
    samples = [
        Sample(step, rank, random.uniform(0, 9), random.uniform(1, 9))
        for step in range(1, STEPS + 1)
        for rank in range(3)
    ]
    kinds, world = (Kind.PEAK_RMS, Kind.PEAK_NORM), World(3, log_every, dense=dense)
    play(world, samples, lambda rank, s: [rank.log(k.name, s.value, s.weight, k) for k in kinds])
    world.shuffle(random)
    world.finish()
    for kind in kinds:
        steps, ends = rms_by_step(samples, kind), window_ends(log_every)
        for start, end in zip([0, *ends], ends, strict=False):
            value, own = max(steps[step] for step in range(start + 1, end + 1))
            assert world.series(kind.name)[end] == close_to(value)
            assert world.extremes(kind.name)[end][2] == max(own, key=own.get)


def test_coalescing_keeps_a_layers_worst_step():
    world = World(2, STEPS)
    for step in range(1, STEPS + 1):
        for rank in world.ranks:
            rank.log("x", 100.0 if step == 5 else 1.0, 3, Kind.PEAK_RMS)
            rank.log("nan", math.nan if step == 5 else 1.0, 3, Kind.PEAK_NORM)
            rank.step()
    for rank in world.ranks:
        rank.fold()
        rank.folder.coalesce(STEPS)
    world.finish()
    assert world.series("x") == {STEPS: 100}
    assert math.isnan(world.series("nan")[STEPS])
