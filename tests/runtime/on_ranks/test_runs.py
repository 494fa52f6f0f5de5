"""Opening, asking and closing a run on several ranks."""

import numpy as np
import pytest
import torch.distributed as dist
from launch import quiet, ranks, stored, until

import steplog as sl


def steps(run, count, value=1):
    for _ in range(count):
        sl.log_summed("total", value, reset=False)
        run.step()


def test_any_subset_of_ranks_may_ask_and_gets_the_answer_as_of_its_step(tmp_path):
    askers = [(0,), (2,), (1, 2), (0, 1, 2)]

    def train(rank):
        answers = {}
        with sl.Run(tmp_path, log_every=3, loggers=[]) as run:
            for step, subset in enumerate(askers, 1):
                steps(run, 1)
                if rank in subset:
                    answers[step] = run.compute(), run.state_dict()
        return answers

    answers = quiet(ranks(3, train))
    for step, subset in enumerate(askers, 1):
        values, state = answers[subset[0]][step]
        assert (values, state["step"]) == ({"total": 3 * step}, step)
        assert [answers[rank][step] for rank in subset] == [(values, state)] * len(subset)
    assert stored(tmp_path) == {"total": {3: 9, 4: 12}}


def test_rank_0_may_checkpoint_while_the_others_sit_in_a_barrier(tmp_path):
    def save(rank):
        with sl.Run(tmp_path, log_every=2, loggers=[]) as run:
            steps(run, 3)
            state = None if rank else run.state_dict()
            dist.barrier()
            steps(run, 3, 1000)
        return state

    def resume(rank, state):
        with sl.Run(tmp_path, log_every=2, loggers=[]) as run:
            run.load_state_dict(state)
            steps(run, 1)

    state, _ = quiet(ranks(2, save))
    ranks(3, resume, state)
    assert stored(tmp_path) == {"total": {2: 4, 4: 9}}


def test_results_can_be_read_after_close(tmp_path):
    def train(rank):
        with sl.Run(tmp_path, log_every=5, loggers=[]) as run:
            steps(run, 2)
            with sl.group("val") as val:
                sl.log_summed("n", rank + 1)
        dist.destroy_process_group()
        return run.compute(), val.compute(), run.state_dict()

    first, second = quiet(ranks(2, train))
    assert first == second
    assert first[:2] == ({"total": 4}, {"n": 3})


def test_a_chosen_folder_is_the_same_on_all_ranks_even_after_close(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPLOG_DIR", str(tmp_path))

    def train(rank):
        with sl.Run(loggers=[]) as run:
            folder = run.model_dir if rank < 2 else None
            steps(run, 1)
        return folder or run.model_dir

    folders = quiet(ranks(3, train))
    assert folders == list(tmp_path.iterdir()) * 3
    assert stored(folders[0]) == {"total": {1: 3}}


def test_any_rank_may_write_any_kind_of_value(tmp_path):
    pixels = np.arange(36, dtype=np.uint8).reshape(2, 6, 3)

    def train(rank):
        with sl.Run(tmp_path, loggers=[]) as run:
            run.write({"who": rank})
            run.step()
            if rank:
                run.write({"text": "naïve", "image": sl.Image(pixels, "a cat")})
                run.write({"bins": sl.Histogram([0, 1, 2], [3, 4], 7.5)}, step=9)

    quiet(ranks(2, train))
    series = stored(tmp_path)
    assert (series["who"], series["text"]) == ({0: 0}, {1: "naïve"})
    image, bins = series["image"][1], series["bins"][9]
    np.testing.assert_equal(image.to_numpy(), pixels)
    assert image.caption == "a cat"
    assert (list(bins.edges), list(bins.counts), bins.sum) == ([0, 1, 2], [3, 4], 7.5)


def test_loggers_get_merged_rows_in_order_on_rank_0_only(tmp_path):
    def train(rank):
        rows = []

        class Keeper(sl.Logger):
            def log_metrics(self, metrics, step):
                rows.append((step, metrics))

        with sl.Run(tmp_path, loggers=[Keeper()]) as run:
            steps(run, 50)
        return rows

    assert quiet(ranks(2, train)) == [[(n, {"total": 2 * n}) for n in range(1, 51)], []]


def test_runs_in_a_row_and_inside_each_other_stay_apart(tmp_path):
    def train(rank):
        for value in (1, 10):
            with sl.Run(tmp_path / str(value), loggers=[]) as run:
                steps(run, 1, value)
                with sl.Run(tmp_path / f"inner{value}", loggers=[]) as inner:
                    steps(inner, 1, -value)
                steps(run, 1, value)

    quiet(ranks(2, train))
    for value in (1, 10):
        assert stored(tmp_path / str(value)) == {"total": {1: 2 * value, 2: 4 * value}}
        assert stored(tmp_path / f"inner{value}") == {"total": {1: -2 * value}}


def test_local_runs_ignore_other_ranks_and_do_not_upset_the_pairing(tmp_path):
    def train(rank):
        for trial in range(rank + 1):
            with sl.Run(tmp_path / f"{rank}-{trial}", loggers=[], local=True) as run:
                steps(run, 1, rank + 5)
        with sl.Run(tmp_path / "shared", loggers=[]) as run:
            steps(run, 1)

    quiet(ranks(2, train))
    totals = {folder.name: stored(folder)["total"][1] for folder in tmp_path.iterdir()}
    assert totals == {"0-0": 5, "1-0": 6, "1-1": 6, "shared": 2}


@pytest.mark.parametrize("stepping", [True, False])
def test_a_run_may_open_before_the_process_group_and_close_after_it(tmp_path, stepping):
    def train(rank):
        with sl.Run(tmp_path, loggers=[], timeout=20) as run:
            steps(run, 1)
            dist.init_process_group("gloo")
            dist.barrier()
            if stepping:
                steps(run, 1)
            else:
                sl.log_summed("total", 1, reset=False)
                until(lambda: stored(tmp_path))
            dist.destroy_process_group()
            if stepping:
                steps(run, 1)

    quiet(ranks(2, train, init=False))
    assert stored(tmp_path)["total"] == {1: 2, 2: 4} | ({3: 6} if stepping else {})


def test_a_run_that_is_never_closed_closes_at_exit(tmp_path):
    def train(rank):
        run = sl.Run(tmp_path, log_every=10, loggers=[])
        sl.initialize_distributed_training()
        dist.barrier()
        steps(run, 3)

    quiet(ranks(2, train, init=False))
    assert stored(tmp_path) == {"total": {3: 6}}
    assert sl.open_run(tmp_path).status == "finished"


def test_a_script_with_only_log_and_logaccuracy_prints_once_and_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPLOG_DIR", str(tmp_path))

    def train(rank):
        sl.initialize_distributed_training()
        sl.log(f"on {sl.get_device().type in ('cpu', 'cuda')}")
        sl.logAccuracy(0.5 + rank)
        sl.logAccuracy(0.75 + rank)
        dist.barrier()

    outcomes = ranks(2, train, init=False)
    quiet(outcomes)
    lines = ["on True", "Accuracy: 0.5", "Accuracy: 0.75"]
    assert [each.stdout.splitlines() for each in outcomes] == [lines, []]
    (folder,) = tmp_path.iterdir()
    assert stored(folder) == {"accuracy": {1: 0.5, 2: 0.75}}
    assert [record.message for record in sl.open_run(folder).logs()] == lines


def test_a_second_process_group_carries_a_second_run_and_its_groups(tmp_path):
    def train(rank):
        results = []
        for value in (1, 10):
            store = f"file://{tmp_path}/store{value}"
            dist.init_process_group("gloo", store, rank=rank, world_size=2)
            with sl.group("val") as val:
                sl.log_summed("n", value)
            results.append(val.compute()["n"])
            with sl.Run(tmp_path / str(value), loggers=[]) as run:
                steps(run, 1, value)
            dist.barrier()
            dist.destroy_process_group()
        return results

    assert quiet(ranks(2, train, init=False, timeout=40)) == [[2, 20]] * 2
    assert [stored(tmp_path / name)["total"] for name in ("1", "10")] == [{1: 2}, {1: 20}]
