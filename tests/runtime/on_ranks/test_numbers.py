"""What several ranks log merges to the number that one rank would have got."""

import math
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launch import quiet, ranks, stored

import steplog as sl


def test_each_meter_merges_as_if_one_rank_had_seen_all_the_data(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            tokens = (12, 4)[rank]
            sl.log_averaged("accuracy", torch.tensor(3 / tokens), weight=torch.tensor(tokens))
            sl.log_averaged("micro", 2, weight=5)
            sl.log_averaged("micro", 1, weight=50)
            sl.log_averaged_exponent("perplexity", (1, 3)[rank])
            sl.log_std("std", 10 * rank)
            sl.log_std("std", 10 * rank)
            sl.log_sharded_norm("norm", (3, 4)[rank])
            sl.log_min("min", (3, -4)[rank])
            sl.log_last("last", 100)
            sl.log_last("last", (1, 2)[rank])
            for _ in range(500):
                sl.log_summed("ones", torch.ones((), dtype=torch.bfloat16))
            sl.log_summed("integer", torch.tensor((67_128_462, 1)[rank]))
            sl.log_distribution("spread", torch.arange(10.0) + 10 * rank)
            run.step()
            return run.compute()

    expected = {"accuracy": 0.375, "micro": 120 / 110, "perplexity": math.exp(2), "std": 5}
    expected |= {"norm": 5, "min": -4, "last": 1.5, "ones": 1000, "integer": 67_128_463}
    for values in quiet(ranks(2, train)):
        spread = values.pop("spread")
        assert (sum(spread.counts), spread.sum) == (20, sum(range(20)))
        assert values == pytest.approx(expected, rel=1e-12)
        assert type(values["integer"]) is int
    series = stored(tmp_path)
    assert series.pop("spread")[1].sum == sum(range(20))
    assert series == {name: {1: pytest.approx(v, rel=1e-12)} for name, v in expected.items()}
    assert sl.open_run(tmp_path).status == "finished"


def test_ranks_may_log_different_names_in_any_order_and_at_any_step(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            sl.log_dict({"b": 20, "a": 3, "c": 7} if rank else {"a": 1, "b": 10})
            for step in range(1, 101):
                if rank and step == 100:
                    sl.log_averaged("late", 9)
                run.step()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"a": {1: 2}, "b": {1: 15}, "c": {1: 7}, "late": {100: 9}}


def test_a_loss_that_only_the_last_rank_logs_reaches_the_console(tmp_path):
    def train(rank):
        with sl.Run(tmp_path) as run:
            if rank == 2:
                sl.log_averaged("loss", 1.25)
            run.step()

    first, *others = outcomes = ranks(3, train)
    assert stored(tmp_path) == {"loss": {1: 1.25}}
    assert "loss=1.25" in first.stdout + first.stderr
    assert "\x1b" not in first.stdout + first.stderr
    assert [each.stdout + each.stderr for each in others] == ["", ""], outcomes


def test_a_gather_is_in_rank_order_and_skips_a_rank_with_nothing(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for value in ([1, 2, 3], [], [4])[rank]:
                sl.log_gathered("ids", value)
            run.step()
            return run.compute()

    assert quiet(ranks(3, train)) == [{"ids": [1, 2, 3, 4]}] * 3
    assert stored(tmp_path) == {}


def test_a_gather_of_20_megabytes_arrives_whole_in_both_directions():
    def evaluate(rank):
        text = np.random.default_rng(0).bytes(10_000_000).hex()
        with sl.group("val") as val:
            sl.log_gathered("text", text if rank else "first")
        return val.compute() == {"text": ["first", text]}

    assert quiet(ranks(2, evaluate)) == [True, True]


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_one_correct_sample_in_five_is_a_fifth_on_any_number_of_ranks(world_size):
    def evaluate(rank):
        correct = [0, 0, 0, 0, 1]
        with sl.group("val") as val:
            for index in sl.ShardSampler(correct):
                sl.log_averaged("accuracy", correct[index])
        return val.compute()

    assert quiet(ranks(world_size, evaluate)) == [{"accuracy": 0.2}] * world_size


def test_a_row_covers_every_step_of_its_window_and_close_writes_the_rest(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, log_every=5, loggers=[]) as run:
            for step in range(1, 8):
                sl.log_summed("tokens", 50)
                sl.log_summed("total", 50, reset=False)
                sl.log_max("peak", 99 if (rank, step) == (1, 3) else step)
                run.step()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {
        "tokens": {5: 500, 7: 200},
        "total": {5: 500, 7: 700},
        "peak": {5: 99, 7: 7},
    }


def test_a_nan_names_its_rank_and_stays_in_its_window(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, log_every=3, loggers=[]) as run:
            for loss in (2, math.nan if rank else 3, 4, 1, 1, 1):
                sl.log_averaged("loss", loss)
                run.step()

    said = [each.stderr for each in ranks(2, train)]
    assert said == ['steplog: "loss" first became NaN at step 2 on rank 1.\n', ""]
    loss = sl.open_run(tmp_path).series("loss")
    np.testing.assert_equal(loss.values, [math.nan, 1])
    assert loss.high_rank[0] == 1


def test_an_occurrence_once_a_step_gives_the_step_period(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            start = time.perf_counter_ns()
            for step in range(3):
                time.perf_counter_ns = lambda step=step: start + step * (20, 40)[rank] * 10**6
                sl.log_event_occurence("period")
                run.step()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"period": {2: 30, 3: 30}}


def test_a_rank_that_runs_short_jumps_ahead_or_closes(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range((2, 4, 1)[rank]):
                sl.log_summed("ranks", 1)
                run.step()
            if rank < 2:
                run.step(to=4)
                sl.log_summed("ranks", 1)
                run.step(to=100)
                return run.compute()
        return None

    assert quiet(ranks(3, train)) == [{"ranks": 2}, {"ranks": 2}, None]
    assert stored(tmp_path) == {"ranks": {1: 3, 2: 2, 3: 1, 4: 1, 100: 2}}


def test_rank_0_may_be_the_one_that_runs_short(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range((1, 3)[rank]):
                sl.log_summed("ranks", 1)
                run.step()
                if rank:
                    run.flush()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"ranks": {1: 2, 2: 1, 3: 1}}


def _above():
    class Above(sl.BaseMeter):
        def __init__(self, threshold):
            super().__init__()
            self.threshold, self.count = threshold, 0

        def log(self, value):
            self.count += value > self.threshold

        def compute(self):
            return self.count * self.threshold

        def merge(self, other_state):
            self.count += other_state["count"]

    return Above


def test_a_users_meter_with_a_constructor_argument_merges(tmp_path):
    def train(rank):
        above = _above()
        dist.barrier()
        with sl.Run(tmp_path, loggers=[]) as run:
            for value in ([1, 11], [12, 13, 2])[rank]:
                sl.log_meter("above", lambda: above(10), value=value)
            run.step()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"above": {1: 30}}


def test_a_meter_class_unknown_to_rank_0_warns_once_and_spares_the_rest(tmp_path):
    def train(rank):
        above = _above() if rank else None
        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range(2):
                if rank:
                    sl.log_meter("above", lambda: above(10), value=11)
                sl.log_summed("ranks", 1)
                run.step()

    first, second = ranks(2, train)
    assert first.stderr.count("rank 0 has not defined the meter class") == 1
    assert "Above" in first.stderr
    assert second.stderr == ""
    assert stored(tmp_path) == {"ranks": {1: 2, 2: 2}}


def test_a_conflict_across_ranks_warns_and_keeps_the_lowest_ranks_kind(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range(2):
                (sl.log_max if rank == 1 else sl.log_summed)("x", (1, 100, 2)[rank])
                run.step()

    ranks(3, train)
    assert stored(tmp_path) == {"x": {1: 3, 2: 3}}
    (warning,) = sl.open_run(tmp_path).logs(level="WARNING")
    assert '"x"' in warning.message
    assert "on rank 1" in warning.message


def test_replicas_count_once_and_blocks_nest(tmp_path):
    def train(rank):
        row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        with sl.Run(tmp_path, loggers=[]) as run:
            with sl.replicated(dist.group.WORLD):
                sl.log_summed("world", 5)
                if rank >= 2:
                    sl.log_summed("lowest that logged", rank)
            with sl.replicated(row):
                sl.log_summed("rows", 5)
                sl.log_gathered("ids", rank)
                with sl.replicated(column):
                    sl.log_summed("nested", 5)
                with sl.group("val"):
                    sl.log_summed("rows", 7)
            sl.log_summed("each", 5)
            run.step()
            return run.compute()

    expected = {"world": 5, "lowest that logged": 2, "rows": 10, "nested": 5, "each": 20}
    assert quiet(ranks(4, train)) == [expected | {"ids": [0, 2]}] * 4
    assert stored(tmp_path)["val/rows"] == {0: 14}


def test_a_replicated_dtensor_counts_once_and_a_partial_one_is_refused(tmp_path):
    def train(rank):
        from torch.distributed._tensor import DTensor, Partial, Replicate, init_device_mesh

        mesh = init_device_mesh("cpu", (2,))
        with sl.Run(tmp_path, loggers=[]) as run:
            with pytest.raises((TypeError, ValueError), match=r"(?i)tokens.*partial"):
                sl.log_summed("tokens", DTensor.from_local(torch.tensor(1), mesh, [Partial()]))
            sl.log_summed("tokens", DTensor.from_local(torch.tensor(5), mesh, [Replicate()]))
            run.step()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"tokens": {1: 5}}
