"""Crashes and resumes, as a reader of the folder sees them."""

import json
import os
import signal

import pytest
import torch.distributed as dist
from launch import ranks, stored
from single import Clock, python, start

import steplog as sl


def train(run, value, until, sparse=()):
    for step in range(run.global_step + 1, until + 1):
        sl.log_averaged("loss", value)
        if step in sparse:
            sl.log_averaged("sparse", value)
        run.step()


def test_each_resume_hides_the_steps_abandoned_before_it(tmp_path):
    def attempt(rank, state, value, checkpoint, last, sparse):
        run = start(tmp_path / "run")
        if state:
            run.load_state_dict(json.loads((tmp_path / state).read_text()))
        train(run, value, checkpoint, sparse)
        (tmp_path / str(checkpoint)).write_text(json.dumps(run.state_dict()))
        train(run, value, last, sparse)
        run.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    def crash(*args):
        assert ranks(1, attempt, *args, check=False)[0].exitcode == -signal.SIGKILL
        points = stored(tmp_path / "run")
        return list(points["loss"].values()), points["sparse"]

    assert crash(None, 10, 3, 5, (2, 5)) == ([10] * 5, {2: 10, 5: 10})
    assert crash("3", 20, 4, 6, (6,)) == ([10, 10, 10, 20, 20, 20], {2: 10, 6: 20})
    assert crash("4", 30, 5, 5, ()) == ([10, 10, 10, 20, 30], {2: 10})
    reader = sl.open_run(tmp_path / "run")
    assert reader.series("loss", attempt=1).values.tolist() == [10] * 5
    assert reader.series("loss", attempt=2).steps.tolist() == [4, 5, 6]


def test_a_closing_row_gives_way_to_the_window_that_covers_it(tmp_path):
    with start(tmp_path, log_every=4) as run:
        train(run, 10, 6)
        state = run.state_dict()
    assert stored(tmp_path) == {"loss": {4: 10, 6: 10}}
    with start(tmp_path, log_every=4) as run:
        run.load_state_dict(state)
        train(run, 20, 8)
    assert stored(tmp_path) == {"loss": {4: 10, 8: 15}}


@pytest.mark.parametrize("evaluates", [True, False])
def test_a_loaded_window_is_stored_only_by_a_resume_with_nothing_left_to_do(evaluates, tmp_path):
    with start(tmp_path / "elsewhere", log_every=4) as run:
        train(run, 10, 6)
        state = run.state_dict()
    with start(tmp_path / "run", log_every=4) as run:
        run.load_state_dict(state)
        run.load_state_dict(state)
        if evaluates:
            with sl.group("val"):
                sl.log_averaged("loss", 3)
    assert stored(tmp_path / "run") == ({"val/loss": {6: 3}} if evaluates else {"loss": {6: 10}})


def test_a_state_loaded_after_a_rewind_keeps_its_totals_without_a_warning(tmp_path, caplog):
    with start(tmp_path / "elsewhere") as run:
        train(run, 10, 2)
        state = run.state_dict()
    with start(tmp_path / "run") as run:
        run.rewind(5)
        run.load_state_dict(state)
        sl.log_summed("tokens", 1, reset=False)
        run.step()
    assert "restart from nothing" not in caplog.text


def test_a_rewind_in_the_process_hides_the_steps_taken_again(tmp_path):
    with start(tmp_path) as run:
        train(run, 10, 6, sparse=(2, 6))
        run.rewind(3)
        train(run, 20, 5)
    assert stored(tmp_path) == {"loss": {1: 10, 2: 10, 3: 10, 4: 20, 5: 20}, "sparse": {2: 10}}


@pytest.mark.parametrize(
    ("way", "stop", "before", "after"),
    [("torch", 1, 1, 2), ("torch", 4, 3, 1), ("torch", 7, 2, 3), ("dcp", 6, 2, 1)],
)
def test_a_kill_and_a_resume_on_another_world_size_change_no_number(
    tmp_path, way, stop, before, after
):
    def work(run, rank, world_size, until):
        for step in range(run.global_step + 1, until + 1):
            for sample in range(rank, 6, world_size):
                sl.log_averaged("loss", step * sample, weight=sample + 1)
                sl.log_max("peak", sample - step)
                sl.log_summed("tokens", step, reset=False)
            run.step()

    def first(rank):
        import torch

        run = start(tmp_path / "run", log_every=4)
        work(run, rank, before, stop)
        if way == "dcp":
            import torch.distributed.checkpoint as dcp

            dcp.save({"run": run}, checkpoint_id=tmp_path / "saved")
        elif rank == 0:
            torch.save(run.state_dict(), tmp_path / "saved")
        work(run, rank, before, stop + 3)
        run.flush()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def second(rank):
        import torch

        with start(tmp_path / "run", log_every=4) as run:
            if way == "dcp":
                import torch.distributed.checkpoint as dcp

                dcp.load({"run": run}, checkpoint_id=tmp_path / "saved")
            else:
                run.load_state_dict(torch.load(tmp_path / "saved", weights_only=True))
            assert run.global_step == stop
            work(run, rank, after, 12)

    assert -signal.SIGKILL in [each.exitcode for each in ranks(before, first, check=False)]
    ranks(after, second)
    assert stored(tmp_path / "run") == {
        "loss": pytest.approx({end: (end - 1.5) * 70 / 21 for end in (4, 8, 12)}),
        "peak": {end: 5 - (end - 3) for end in (4, 8, 12)},
        "tokens": {end: 3 * end * (end + 1) for end in (4, 8, 12)},
    }


def test_rates_leave_out_the_downtime(tmp_path, monkeypatch):
    clock, state = Clock(monkeypatch), None
    for milliseconds in (1000, 3000):
        with start(tmp_path, log_every=4) as run:
            clock.ms += 3_600_000 if state else 0  # Loading the checkpoint is downtime too.
            if state:
                run.load_state_dict(state)
            for _ in range(2):
                clock.ms += milliseconds
                sl.log_rate("window", 100)
                sl.log_rate("total", 100, reset=False)
                run.step()
            state = run.state_dict()
        clock.ms += 3_600_000
    assert stored(tmp_path) == {"window": {4: 400 / 8}, "total": {4: 400 / 8}}


def test_an_evaluation_process_adds_to_a_run_in_progress(tmp_path):
    with start(tmp_path / "run", config={"lr": 0.1}) as run:
        train(run, 10, 5)
        run.flush()
        python("import steplog as sl; sl.Run('run').write({'bleu': 31}, step=3)", tmp_path)
        assert sl.open_run(tmp_path / "run").status == "running"
        train(run, 10, 8)
    assert stored(tmp_path / "run") == {"loss": dict.fromkeys(range(1, 9), 10), "bleu": {3: 31}}
    reader = sl.open_run(tmp_path / "run")
    assert (reader.status, reader.config) == ("finished", {"lr": 0.1})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"meters": '{"version": 2}'}, "version 2.*upgrade"),
        ({"meters": '{"version": 1, "clo'}, "damaged"),
        ({"meters": None}, "rewind"),
        ({"step": -1}, "got -1"),
    ],
)
def test_a_bad_or_newer_state_is_refused_and_changes_nothing(tmp_path, change, message):
    with start(tmp_path, log_every=4) as run:
        train(run, 10, 1)
        state = run.state_dict()
        train(run, 10, 2)
        with pytest.raises(ValueError, match=message):
            run.load_state_dict(state | change)
        train(run, 20, 4)
    assert stored(tmp_path) == {"loss": {4: 15}}


def evaluate(run, how="group"):
    if how == "write":
        run.write({"val/loss": run.global_step})
    else:
        with sl.group("val"):
            sl.log_averaged("loss", run.global_step)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_rollback_hides_the_group_that_was_left_just_before_it(tmp_path, world_size):
    def work(rank):
        with start(tmp_path) as run:
            train(run, 10, 2)
            evaluate(run)
            state = run.state_dict()
            train(run, 10, 4)
            evaluate(run)
            run.load_state_dict(state)
            train(run, 20, 5)

    ranks(world_size, work)
    assert stored(tmp_path)["val/loss"] == {2: 2}
    assert sl.open_run(tmp_path).series("val/loss", attempt=1).steps.tolist() == [2, 4]


def test_a_rollback_hides_a_group_that_another_rank_never_enters(tmp_path):
    def work(rank):
        with start(tmp_path) as run:
            for until in (2, 4):
                train(run, 10, until)
                if rank == 1:
                    evaluate(run)
            run.rewind(2)
            train(run, 20, 5)
            run.flush()
            dist.barrier()

    ranks(2, work)
    assert stored(tmp_path)["val/loss"] == {2: 2}
    abandoned = sl.open_run(tmp_path).series("val/loss", attempt=1)
    assert (abandoned.steps.tolist(), abandoned.missing) == ([4], {4: (0,)})


@pytest.mark.parametrize("how", ["group", "write"])
@pytest.mark.parametrize(
    ("evaluated", "visible", "attempt"),
    [([5, 3], [3], 2), ([5, 7, 6], [5, 6], 2), ([3, 5], [3, 5], 1)],
)
def test_a_resume_hides_the_later_checkpoints_that_were_evaluated_before_it(
    tmp_path, how, evaluated, visible, attempt
):
    with start(tmp_path) as run:
        for step in evaluated:
            run.rewind(step)
            evaluate(run, how)
        train(run, 10, 8)
    assert list(stored(tmp_path)["val/loss"]) == visible
    assert sl.open_run(tmp_path).series("loss", attempt=attempt).steps[-1] == 8


def test_evaluating_checkpoints_in_any_order_without_a_step_hides_nothing(tmp_path):
    with start(tmp_path) as run:
        train(run, 10, 6)
    with start(tmp_path) as run:
        for step in (5, 3, 4):
            run.rewind(step)
            evaluate(run)
    assert stored(tmp_path) == {
        "loss": dict.fromkeys(range(1, 7), 10),
        "val/loss": {3: 3, 4: 4, 5: 5},
    }


def test_rollbacks_in_quick_succession_number_their_attempts_in_order(tmp_path):
    attempts = range(1, 31)
    with start(tmp_path, health=False) as run:
        for number in attempts:
            run.rewind(0)
            train(run, number, 1)
    reader = sl.open_run(tmp_path)
    assert [reader.series("loss", attempt=each).values[0] for each in attempts] == [*attempts]
    assert stored(tmp_path) == {"loss": {1: 30}}
