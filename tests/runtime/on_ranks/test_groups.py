"""Groups on several ranks, with and without a run."""

import atexit

import pytest
import torch.distributed as dist
from launch import quiet, ranks, stored, until
from single import Total, tuned

import steplog as sl


def test_validation_and_training_do_not_leak_into_each_other(tmp_path):
    def train(rank):
        results = []
        with sl.Run(tmp_path, log_every=2, loggers=[]) as run:
            for step in (1, 2):
                sl.log_averaged("loss", step)
                run.step()
                with sl.group("val") as val:
                    for _ in range((0, 1, 3)[rank]):
                        sl.log_averaged("loss", 100 * step * rank)
                results.append(val.compute())
        return results

    assert quiet(ranks(3, train)) == [[{"loss": 175}, {"loss": 350}]] * 3
    assert stored(tmp_path) == {"loss": {2: 1.5}, "val/loss": {1: 175, 2: 350}}


def test_nested_groups_join_their_names_and_may_feed_the_enclosing_ones(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run, sl.group("epoch", divert=False):
            for step in (1, 2):
                sl.log_summed("n", step)
                run.step()
            with sl.group("val"):
                sl.log_summed("n", 10)

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"n": {1: 2, 2: 4}, "epoch/n": {2: 6}, "epoch/val/n": {2: 20}}


def test_leaving_a_group_waits_for_nobody_and_any_rank_may_ask_alone():
    def evaluate(rank):
        results = []
        for asker in range(2):
            if rank == asker:
                dist.barrier()
            with sl.group("val") as val:
                sl.log_summed("n", rank + 10 * asker)
            if rank == asker:
                results.append(val.compute())
            else:
                dist.barrier()
        return results

    assert quiet(ranks(2, evaluate)) == [[{"n": 1}], [{"n": 21}]]


def test_rank_0_stays_at_exit_for_a_rank_that_has_yet_to_ask():
    def evaluate(rank):
        if rank:
            dist.barrier()
        with sl.group("val") as val:
            sl.log_summed("n", 1)
        if rank:
            return val.compute()
        atexit.register(dist.barrier)
        return None

    assert quiet(ranks(2, evaluate)) == [None, {"n": 2}]


def test_groups_before_during_and_after_a_run_stay_apart(tmp_path):
    def evaluate(value):
        with sl.group("val") as val:
            sl.log_summed("n", value)
        return val

    def train(rank):
        groups = [evaluate(1)]
        with sl.Run(tmp_path, loggers=[]):
            groups.append(evaluate(10))
        groups.append(evaluate(100))
        return [group.compute()["n"] for group in groups]

    assert quiet(ranks(2, train)) == [[2, 20, 200]] * 2
    assert stored(tmp_path) == {"val/n": {0: 20}}


def test_a_local_group_needs_no_other_rank(tmp_path):
    def train(rank):
        results = []

        def sample():
            if rank:
                with sl.group("sample", local=True) as group:
                    sl.log_summed("n", 7)
                results.append(group.compute())
            dist.barrier()

        sample()
        with sl.Run(tmp_path, loggers=[]) as run:
            run.step()
            sample()
        return results

    assert quiet(ranks(2, train)) == [[], [{"n": 7}] * 2]
    assert stored(tmp_path) == {"sample/n": {1: 7}}


def test_a_group_is_complete_when_the_ranks_that_skip_it_have_closed(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]):
            if rank == 1:
                with sl.group("test") as test:
                    sl.log_summed("n", 3)
                return test.compute()
        return None

    assert quiet(ranks(3, train)) == [None, {"n": 3}, None]
    assert stored(tmp_path) == {"test/n": {0: 3}}


def test_a_group_that_one_rank_leaves_by_an_exception_stores_nothing(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            try:
                with sl.group("val") as val:
                    sl.log_averaged("n", 1 / (1 - rank))
            except ZeroDivisionError:
                pass
            with pytest.raises(RuntimeError, match="by an exception"):
                val.compute()
            run.step()
            with sl.group("val"):
                sl.log_averaged("n", rank)

    quiet(ranks(2, train))
    assert stored(tmp_path) == {"val/n": {1: 0.5}}


def test_a_slow_group_is_stored_provisionally_and_then_replaced(tmp_path):
    def train(rank):
        with tuned(patience=0.3)(tmp_path, loggers=[]):
            early = rank and until(lambda: sl.open_run(tmp_path).series("val/n"))
            with sl.group("val"):
                sl.log_summed("n", 1)
        return early

    early = ranks(2, train)[1].value
    assert (early.values.tolist(), early.missing) == ([1], {0: (1,)})
    assert early.provisional.all()
    final = sl.open_run(tmp_path).series("val/n")
    assert (final.values.tolist(), final.missing) == ([2], {})
    assert not final.provisional.any()


@pytest.mark.parametrize("asker", [0, 1])
def test_waiting_for_a_group_that_others_skip_names_them_and_the_cure(tmp_path, asker):
    def train(rank):
        with sl.Run(tmp_path, loggers=[], timeout=1.5):
            dist.barrier()
            if rank == asker:
                with sl.group("val") as val:
                    sl.log_summed("n", 1)
                with pytest.raises(TimeoutError, match=rf"val.*rank {1 - asker}.*local=True"):
                    val.compute()
            dist.barrier()

    ranks(2, train)
    assert stored(tmp_path) == {"val/n": {0: 1}}


def log_shared(rank):
    """Log values whose merging shows whether the ranks' calls count as one step."""
    with sl.replicated(None):
        sl.log_summed("tokens", 100)
        sl.log_meter("custom", Total, value=100)
    sl.log_sharded_norm("norm", 3 + rank)
    sl.log_last("last", 10 * rank)


SHARED = {"tokens": 100, "custom": 100, "norm": 5, "last": 5}


def test_a_jump_after_a_group_does_not_change_its_numbers(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for _ in range(3):
                with sl.group("val") as val:
                    log_shared(rank)
                if rank == 0:
                    val.compute()
                run.step(to=run.global_step + 1000)

    quiet(ranks(2, train))
    assert stored(tmp_path) == {
        f"val/{name}": dict.fromkeys((0, 1000, 2000), value) for name, value in SHARED.items()
    }


def test_ranks_at_different_steps_share_a_groups_last_values(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            run.step(to=(8, 10)[rank])
            with sl.group("val"):
                log_shared(rank)

    quiet(ranks(2, train))
    assert stored(tmp_path) == {f"val/{name}": {10: value} for name, value in SHARED.items()}


def test_a_group_that_is_open_across_a_rollback_keeps_its_steps_apart(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run, sl.group("epoch"):
            for _ in range(2):
                log_shared(rank)
                run.step()
                log_shared(rank)
                run.rewind(0)
            run.step()

    quiet(ranks(2, train))
    expected = SHARED | {"tokens": 400, "custom": 400}
    assert stored(tmp_path) == {f"epoch/{name}": {1: value} for name, value in expected.items()}


@pytest.mark.parametrize("first", [0, 1])
def test_of_local_groups_with_one_name_the_lowest_ranks_is_stored(tmp_path, first):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            for turn in (first, 1 - first):
                if rank == turn:
                    with sl.group("sample", local=True):
                        sl.log_summed("n", rank)
                        sl.log_summed(f"only {rank}", 1)
                    run.flush()
                dist.barrier()

    quiet(ranks(2, train))
    assert stored(tmp_path) == {
        "sample/n": {0: 0},
        "sample/only 0": {0: 1},
        "sample/only 1": {0: 1},
    }
