"""Ranks that lag, fail, die or never come."""

import contextlib
import os
import signal

import pytest
import torch.distributed as dist
from launch import ranks, stored, until
from single import tuned

import steplog as sl
from steplog.ranks.link import Connection


def steps(run, count):
    for _ in range(count):
        sl.log_summed("ranks", 1)
        run.step()


def series(folder):
    return sl.open_run(folder).series("ranks")


def warnings(folder):
    return "\n".join(record.message for record in sl.open_run(folder).logs(level="WARNING"))


def test_after_ten_seconds_a_wait_speaks_up_and_rows_are_stored_until_replaced(tmp_path):
    def train(rank):
        early = None
        with sl.Run(tmp_path, loggers=[]) as run:
            if rank:
                until(lambda: "run.compute()" in warnings(tmp_path))
                early = until(lambda: len(found := series(tmp_path)) == 2 and found)
            steps(run, 2)
            return early, run.compute()

    first, second = ranks(2, train)
    early = second.value[0]
    assert (early.values.tolist(), early.missing) == ([1, 1], {1: (1,), 2: (1,)})
    assert early.provisional.all()
    assert first.value[1] == second.value[1] == {"ranks": 2}
    assert "run.compute() has spent 10 s waiting for rank 1" in first.stderr
    assert "local=True" in first.stderr
    final = series(tmp_path)
    assert (final.values.tolist(), final.missing) == ([2, 2], {})
    assert not final.provisional.any()


@pytest.mark.parametrize("fate", ["dies", "never opens"])
def test_rows_are_stored_without_a_lost_rank_and_name_it(tmp_path, fate):
    def train(rank):
        dist.barrier()
        if rank == 2 and fate == "never opens":
            return None
        with tuned(patience=0.3)(tmp_path, loggers=[], timeout=1.5) as run:
            if fate == "dies":
                dist.barrier()
                steps(run, 1)
                until(lambda: series(tmp_path))
                if rank == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
            steps(run, 2)
            until(lambda: "Going on without rank 2" in warnings(tmp_path))
            steps(run, 1)
            return run.compute()

    outcomes = ranks(3, train, check=False)
    assert [each.value for each in outcomes] == [{"ranks": 2}, {"ranks": 2}, None], outcomes
    assert [each.exitcode for each in outcomes[:2]] == [0, 0]
    assert "rank 2" in outcomes[0].stderr
    final = series(tmp_path)
    assert final.values.tolist() == [3] * (fate == "dies") + [2, 2, 2]
    assert final.missing == dict.fromkeys(final.steps[-3:].tolist(), (2,))
    assert not final.provisional.any()


def test_a_dropped_rank_counts_again_once_it_keeps_pace_even_a_step_behind(tmp_path):
    def train(rank):
        dist.barrier()
        with sl.Run(tmp_path, loggers=[], timeout=2) as run:
            if not rank:
                steps(run, 1)
            until(lambda: "Going on without rank 1" in warnings(tmp_path))
            for turn in [0, 1] * 10:
                if rank == turn:
                    steps(run, 1)
                    with sl.group("round trip", local=True) as heard:
                        pass
                    heard.compute()
                dist.barrier()
            if rank:
                steps(run, 1)

    ranks(2, train)
    final = series(tmp_path)
    assert final.missing[1] == (1,)
    assert final.values[-3:].tolist() == [2, 2, 2]
    assert max(final.missing) < 9


def test_close_stores_everything_before_it_raises_for_an_absent_rank(tmp_path):
    def train(rank):
        if not rank:
            run = sl.Run(tmp_path, loggers=[], timeout=0.5)
            steps(run, 2)
            with pytest.raises(TimeoutError, match=r"close.*0\.5 s.*rank 1.*local=True"):
                run.close()

    ranks(2, train)
    final = series(tmp_path)
    assert (final.values.tolist(), final.missing) == ([1, 1], {1: (1,), 2: (1,)})


def test_a_rank_says_so_when_rank_0_never_opens_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPLOG_DIR", str(tmp_path))

    def train(rank):
        if rank:
            run = sl.Run(loggers=[], timeout=0.2)
            steps(run, 1)
            for call in (lambda: run.model_dir, run.compute, run.state_dict, run.flush, run.close):
                with pytest.raises(TimeoutError, match=r"rank 0.*local=True"):
                    call()
        dist.barrier()

    ranks(2, train)


def test_a_wait_without_a_process_group_says_to_make_one(tmp_path):
    def train(rank):
        run = sl.Run(tmp_path, loggers=[], timeout=0.5)
        steps(run, 1)
        with pytest.raises(TimeoutError, match="initialize_distributed_training"):
            run.close()

    ranks(2, train, init=False)
    assert stored(tmp_path) == {"ranks": {1: 1}}


def test_a_timed_out_call_names_the_slow_rank_and_leaves_the_run_usable(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[], timeout=1.5) as run:
            dist.barrier()
            if rank < 2:
                steps(run, 1)
                with pytest.raises(TimeoutError, match=r"compute.*1\.5 s waiting for rank 2\."):
                    run.compute()
            dist.barrier()
            run.step(to=1)
            return run.compute()

    assert [each.value for each in ranks(3, train)] == [{"ranks": 2}] * 3


@pytest.mark.parametrize("how", ["with", "at exit"])
@pytest.mark.parametrize("culprit", [0, 1])
def test_an_exception_on_one_rank_fails_the_run_and_stores_the_traceback(tmp_path, culprit, how):
    def work(rank, run):
        steps(run, 2)
        run.flush()
        if rank == culprit:
            raise KeyError("bad batch")
        dist.barrier()  # Fails when the culprit has gone, so that close cannot wait for this rank.

    def train(rank):
        if how == "at exit":
            return work(rank, sl.Run(tmp_path, loggers=[]))
        with sl.Run(tmp_path, loggers=[]) as run:
            return work(rank, run)

    outcomes = ranks(2, train, check=False, timeout=60)
    assert [each.exitcode for each in outcomes] == [1, 1]
    assert "KeyError: 'bad batch'" in outcomes[culprit].stderr
    assert "During handling" not in outcomes[culprit].stderr
    reader = sl.open_run(tmp_path)
    assert reader.status == "failed"
    assert "bad batch" in reader.error
    (record,) = reader.logs(level="ERROR", rank=culprit)
    assert "in work" in record.message
    assert stored(tmp_path) == {"ranks": {1: 2, 2: 2}}


def test_close_after_an_exception_does_not_wait_for_an_absent_rank_0(tmp_path):
    def train(rank):
        if rank:
            with pytest.raises(KeyError), sl.Run(tmp_path, loggers=[]):
                raise KeyError("bad batch")
        dist.barrier()

    ranks(2, train, timeout=60)


def test_a_failing_rank_reports_no_loss_if_rank_0_closes_right_upon_its_last_post(tmp_path):
    def train(rank):
        append = Connection.append

        def append_and_dawdle(self, key, value):
            append(self, key, value)
            if b"bad batch" in value:
                until(lambda: sl.open_run(tmp_path).status == "failed")

        Connection.append = append_and_dawdle
        with contextlib.suppress(KeyError), sl.Run(tmp_path, loggers=[]) as run:
            steps(run, 2)
            if rank:
                raise KeyError("bad batch")
        dist.barrier()

    _, second = ranks(2, train)
    assert second.stderr == ""
    assert stored(tmp_path) == {"ranks": {1: 2, 2: 2}}


def test_the_others_train_on_when_rank_0_dies(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            steps(run, 1)
            run.flush()
            dist.barrier()
            if not rank:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(RuntimeError):
                dist.barrier()
            steps(run, 1)
            with pytest.raises(TimeoutError, match="rank 0 cannot be reached"):
                run.compute()
            steps(run, 1000)
        return run.global_step

    _, second = ranks(2, train, check=False)
    assert (second.value, second.exitcode) == (1002, 0), second.stderr
    assert second.stderr.count("Rank 0 cannot be reached") == 1
    assert stored(tmp_path) == {"ranks": {1: 2}}
