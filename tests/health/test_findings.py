"""Each fault is injected on one of several real ranks, with the waits cut short."""

import math
import time
from pathlib import Path

import launch
import pytest
import torch
from single import start, tuned

import steplog as sl


def quick_run(folder, stall_floor=1.0, **options):
    periods = {
        "listen_every": 0.1,
        "straggler_period": 0.2,
        "first_sample": 0.1,
        "sample_every": 0.2,
    }
    return tuned(stall_floor=stall_floor, **periods)(folder, **options)


def events(folder, kind):
    try:
        return [event for event in sl.open_run(folder).events() if event.kind == kind]
    except FileNotFoundError:
        return []


def warm_up(run):
    for _ in range(3):
        run.step()
        run.compute()


def test_the_first_nan_is_told_once_with_its_own_step_and_rank(tmp_path):
    def job(rank):
        with sl.Run(tmp_path, loggers=[], log_every=10) as run:
            for step in range(1, 21):
                bad = (rank == 2 and step >= 4) or step >= 7
                sl.log_averaged("loss", torch.tensor(math.nan if bad else 1.0))
                sl.log_summed("tokens", math.inf if (rank, step) == (1, 13) else 5)
                sl.log_max("peak", -math.inf), sl.log_max("peak", 1.0)
                run.step()

    outcomes = launch.ranks(3, job)
    found = [(e.name, e.step, e.ranks) for e in sl.open_run(tmp_path).events()]
    assert found == [("loss", 4, (2,)), ("tokens", 13, (1,))]
    said = "".join(outcome.stderr for outcome in outcomes)
    assert said.count('"loss" first became NaN at step 4 on rank 2') == said.count('"loss"') == 1
    assert '"tokens" first became inf at step 13 on rank 1' in said


def test_overflows_writes_and_groups_are_watched_too_and_a_flood_is_one_warning(tmp_path, caplog):
    with start(tmp_path) as run:
        sl.log_averaged_exponent("perplexity", 1000.0)
        run.step()
        run.write({"score": math.nan})
        with sl.group("val"):
            sl.log_min("low", -math.inf)
        run.flush()
        caplog.clear()
        sl.log_dict({f"layer{index}": math.nan for index in range(50)})
        run.step()
    found = {e.name: e.step for e in sl.open_run(tmp_path).events()}
    assert found == {"perplexity": 1, "score": 1, "val/low": 1} | {
        f"layer{i}": 2 for i in range(50)
    }
    (message,) = caplog.messages
    assert '"layer0" first became NaN at step 2 on rank 0. 49 more names followed' in message


def test_a_stall_names_the_rank_that_is_behind_and_keeps_every_ranks_stack(tmp_path):
    def read_a_batch_for_ever():
        launch.until(lambda: events(tmp_path, "stall"))

    def job(rank):
        with quick_run(tmp_path, loggers=[]) as run:
            warm_up(run)
            if rank == 1:
                read_a_batch_for_ever()
            run.step()
            torch.distributed.barrier()

    outcomes = launch.ranks(3, job)
    (stall,) = events(tmp_path, "stall")
    assert (stall.step, stall.ranks) == (3, (1,))
    assert ["read_a_batch_for_ever" in stall.stacks[rank] for rank in range(3)] == [0, 1, 0]
    assert ["in barrier" in stall.stacks[rank] for rank in range(3)] == [1, 0, 1]
    assert "Behind the others: rank 1." in outcomes[0].stderr


def test_a_stall_inside_a_collective_names_the_rank_that_is_elsewhere(tmp_path):
    def job(rank):
        with quick_run(tmp_path, loggers=[]) as run:
            warm_up(run)
            if rank == 2:
                launch.until(lambda: events(tmp_path, "stall"))
            torch.distributed.barrier()
            run.step()

    launch.ranks(3, job)
    assert [stall.ranks for stall in events(tmp_path, "stall")] == [(2,)]


def test_waiting_for_another_ranks_group_is_no_stall(tmp_path):
    def job(rank):
        from steplog.health import stalls

        asked = tmp_path / "asked"
        verdict = stalls.Stalls.verdict

        def watched(self, *arguments):
            finding = verdict(self, *arguments)
            if not self.is_asking:
                asked.touch()
            return finding

        stalls.Stalls.verdict = watched
        with quick_run(tmp_path / "run", 3.0, loggers=[]) as run:
            warm_up(run)
            if rank == 1:
                with sl.group("val", local=True):
                    launch.until(asked.exists)
            torch.distributed.barrier()
            run.step()

    launch.quiet(launch.ranks(2, job))
    assert sl.open_run(tmp_path / "run").events() == []


def test_a_straggler_is_named_with_its_section(tmp_path):
    def job(rank):
        with quick_run(tmp_path, loggers=[]) as run:
            found = torch.zeros(())
            while not found:
                with sl.timed("load"):
                    time.sleep(0.1 if rank == 1 else 0.001)
                run.step()
                found.fill_(any(event.ranks == (1,) for event in events(tmp_path, "straggler")))
                torch.distributed.all_reduce(found)

    outcomes = launch.ranks(3, job)
    assert [(event.name, event.ranks) for event in events(tmp_path, "straggler")] == [
        ("load", (1,))
    ]
    assert outcomes[0].stderr.count("Rank 1 is a straggler") == 1


def test_system_series_give_the_mean_and_the_worst_rank(tmp_path):
    def job(rank):
        ballast = torch.ones(100_000_000 if rank == 1 else 1)  # 0.4 GB

        def has_both():
            memory = sl.open_run(tmp_path).series("system/process_memory_gb")
            return memory.high[-1] - memory.low[-1] > 0.3

        with quick_run(tmp_path, loggers=[]) as run:
            sl.log_averaged("loss", ballast[0])
            run.step()
            run.flush()
            launch.until(lambda: "system/cpu_percent" in sl.open_run(tmp_path).names())
            launch.until(has_both)
            memory = sl.open_run(tmp_path).series("system/process_memory_gb")
            torch.distributed.barrier()
            return run.compute(), run.latest, memory

    computed, latest, memory = launch.ranks(2, job)[0].value
    assert computed == latest == {"loss": 1}
    assert memory.high_rank[-1] == 1
    assert memory.values[-1] == pytest.approx((memory.low[-1] + memory.high[-1]) / 2)
    assert 0 < sl.open_run(tmp_path).series("system/memory_percent").values[-1] < 100


def test_recompiles_and_compile_seconds_are_series(tmp_path):
    def job(rank):
        compiled = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
        with sl.Run(tmp_path, loggers=[]) as run:
            for size in range(1, 5):
                compiled(torch.ones(size if rank == 1 else 1))
                run.step()
            run.compute()

    launch.ranks(2, job)
    reader = sl.open_run(tmp_path)
    recompiles = reader.series("system/recompiles")
    assert (recompiles.low[-1], recompiles.high[-1], recompiles.high_rank[-1]) == (0, 3, 1)
    assert reader.series("system/compile_seconds").values[-1] > 0


def test_one_switch_turns_it_all_off(tmp_path):
    def job(rank):
        import threading

        with quick_run(tmp_path, loggers=[], health=False) as run:
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
            sl.log_averaged("loss", math.nan)
            run.step()
            return [thread.name for thread in threading.enumerate()]

    (outcome,) = launch.ranks(1, job)
    reader = sl.open_run(tmp_path)
    assert "steplog-health" not in outcome.value
    assert (reader.names(), reader.events(), outcome.stderr) == (["loss"], [], "")
    assert not list(Path(tmp_path).rglob("event-*"))


def test_an_overflow_in_a_row_is_the_first_though_a_later_nan_comes_in_the_same_round(tmp_path):
    with start(tmp_path) as run:
        for value in (2.0, 800.0, 900.0, math.nan):
            sl.log_averaged_exponent("ppl", value)
            run.step()
    assert [event.message for event in events(tmp_path, "nonfinite")] == [
        '"ppl" first became inf at step 2 on rank 0.'
    ]
