import argparse
import dataclasses
import json
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from single import Rows, Total, in_thread, python, start, stored

import steplog as sl


def test_steps_jump_forward_only(tmp_path):
    run = start(tmp_path, log_every=10)
    for to in (4, 4, 25, 29, 30):
        sl.log_summed("n", 1)
        run.step(to=to)
    with pytest.raises(ValueError, match="rewind"):
        run.step(to=29)
    assert run.global_step == 30
    assert stored(run) == {"n": {25: 3, 30: 2}}


def test_an_unfinished_step_is_stored_at_close_but_not_computed(tmp_path):
    run = start(tmp_path, timeout=math.inf)
    sl.log_summed("n", 1)
    run.step()
    sl.log_summed("n", 2)
    assert run.compute() == {"n": 1}
    run.flush()
    assert run.latest == {"n": 1}
    assert sl.open_run(tmp_path).series("n").values.tolist() == [1]
    assert stored(run) == {"n": {1: 1, 2: 2}}
    with pytest.raises(RuntimeError, match="closed"):
        run.step()


def test_unnamed_runs_get_new_folders():
    folders = {start(None, name="../trial").model_dir for _ in range(2)}
    assert [each.parent for each in folders] == [Path(os.environ["STEPLOG_DIR"])] * 2


def test_closing_a_run_restores_the_one_before(tmp_path):
    outer = start(tmp_path / "outer")
    sl.log_averaged("x", 1.0)
    with start(tmp_path / "inner") as inner:
        sl.log_averaged("x", 10.0)
        in_thread(lambda: sl.log_averaged("x", 20.0))
    sl.log_averaged("x", 3.0)
    assert (stored(outer), stored(inner)) == ({"x": {1: 2}}, {"x": {1: 15}})


def test_a_thread_keeps_the_run_that_it_opened(tmp_path):
    mine = start(tmp_path / "mine")
    other = in_thread(lambda: start(tmp_path / "other"))
    sl.log_summed("n", 1)
    in_thread(lambda: sl.log_summed("n", 10))
    assert (stored(mine), stored(other)) == ({"n": {1: 1}}, {"n": {1: 10}})


def test_no_value_is_lost_between_threads(tmp_path):
    run = start(tmp_path)

    def work():
        for _ in range(500):
            sl.log_summed("n", 1)
            sl.log_meter("own", Total, value=1)

    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work) for _ in range(3)]
        for _ in range(500):
            sl.log_summed("n", 1)
            run.step()
    assert [job.result() for job in jobs] == [None] * 3
    totals = {name: sum(points.values()) for name, points in stored(run).items()}
    assert totals == {"n": 2000, "own": 1500}


def test_reopening_a_folder_closes_its_run_and_hides_it_from_the_first_step(tmp_path):
    first = start(tmp_path)
    sl.log_summed("n", 1)
    first.step(to=5)
    assert stored(start(tmp_path)) == {"n": {5: 1}}
    with pytest.raises(RuntimeError, match="closed"):
        first.step()
    for append, expected in ((True, {1: 2, 5: 1}), (False, {1: 2})):
        run = start(tmp_path, append=append)
        sl.log_summed("n", 2)
        run.step()
        assert stored(run) == {"n": expected}


def test_write_stores_finished_values(tmp_path):
    run = start(tmp_path)
    run.step(to=3)
    run.write({"lr": 1, "text": "hi", "image": sl.Image(np.ones((2, 3)))})
    run.write({"lr": 2, "histogram": sl.Histogram([0, 1], [4])})
    run.write({"lr": 7}, step=1)
    with pytest.raises(TypeError, match=r'"bad".*got list.*Table.*Image.*Histogram'):
        run.write({"lr": 9, "bad": [1]})
    points = stored(run)
    assert points.pop("image")[3].width == 3
    assert points.pop("histogram")[3].count == 4
    assert points == {"lr": {1: 7, 3: 2}, "text": {3: "hi"}}


@dataclasses.dataclass
class Settings:
    lr: float = 0.5
    sizes: tuple = (1, 2)


@pytest.mark.parametrize(
    "config",
    [Settings(), argparse.Namespace(**vars(Settings())), {"lr": np.half(0.5), "sizes": {2, 1}}],
)
def test_a_config_is_stored_as_plain_data(tmp_path, config):
    with start(tmp_path, config=config) as run:
        run.update_config({"data": Path("a/b"), "clip": math.inf, "seed": 2**100})
    expected = {"lr": 0.5, "sizes": [1, 2], "data": "a/b", "clip": math.inf, "seed": 2**100}
    assert sl.open_run(tmp_path).config == expected


def test_an_omegaconf_is_resolved_wherever_it_can_be(tmp_path):
    written = {"a": 1, "b": {"c": ["${a}", "${nowhere}"]}, "d": "???"}
    start(tmp_path, config=pytest.importorskip("omegaconf").OmegaConf.create(written)).close()
    assert sl.open_run(tmp_path).config == {"a": 1, "b": {"c": [1, "${nowhere}"]}, "d": "???"}


def test_a_config_object_with_a_broken_repr_does_not_stop_the_run(tmp_path):
    class Model:
        def __repr__(self):
            raise AttributeError

    start(tmp_path, config={"model": Model()}).close()
    assert "Model" in sl.open_run(tmp_path).config["model"]


def train(run, until):
    while run.global_step < until:
        value = run.global_step + 1
        sl.log_averaged("loss", value)
        sl.log_summed("tokens", 10, reset=False)
        sl.log_meter("own", lambda: Total(2), reset=False, value=value)
        run.step()


@pytest.mark.parametrize("reopen", [True, False])
@pytest.mark.parametrize("stop", [4, 5, 7])
def test_a_resume_inside_a_window_changes_no_number(tmp_path, reopen, stop):
    run = start(tmp_path, log_every=3)
    train(run, 4)
    state = json.loads(json.dumps(run.state_dict()))
    assert {key: type(value) for key, value in state.items()} == {"step": int, "meters": str}
    train(run, stop)
    run = start(tmp_path, log_every=3) if reopen else run
    run.load_state_dict(state)
    train(run, 6)
    assert stored(run) == {"loss": {3: 2, 6: 5}, "tokens": {3: 30, 6: 60}, "own": {3: 12, 6: 42}}


def test_rewind_restarts_totals_with_a_warning(tmp_path, caplog):
    train(start(tmp_path), 4)
    run = start(tmp_path)
    run.rewind(2)
    train(run, 3)
    assert stored(run)["tokens"] == {1: 10, 2: 20, 3: 10}
    assert "total" in caplog.text.lower()


def test_a_warning_while_closing_comes_alone(tmp_path, caplog):
    class Broken(Rows):
        def finalize(self, trainer):
            raise OSError("unplugged")

    start(tmp_path, loggers=[Broken()]).close()
    [message] = caplog.messages
    assert "unplugged" in message


@pytest.mark.parametrize("state", [None, {"step": 3}, {"step": 3, "meters": "{"}])
def test_a_bad_state_leaves_the_run_as_it_was(tmp_path, state):
    run = start(tmp_path)
    train(run, 1)
    with pytest.raises(ValueError, match="load_state_dict"):
        run.load_state_dict(state)
    train(run, 2)
    assert stored(run)["tokens"] == {1: 10, 2: 20}


def test_loggers_get_rows_in_order_beside_one_that_fails(tmp_path, caplog):
    threads = set()

    class Broken(sl.Logger):
        def log_metrics(self, metrics, step):
            threads.add(threading.current_thread())
            raise OSError("unplugged")

    with start(tmp_path, loggers=[Broken(), rows := Rows()]) as run:
        for step in (1, 2):
            sl.log_summed("n", step)
            run.step()
            with sl.group("val"):
                sl.log_summed("n", 0)
            run.write({"lr": 5})
    assert [step for step, _ in rows.rows] == [1, 1, 1, 2, 2, 2]
    for step, (first, *others) in ((1, rows.rows[:3]), (2, rows.rows[3:])):
        assert first[1] == {"n": step}
        assert others[0][1] | others[1][1] == {"val/n": 0, "lr": 5}
    assert caplog.text.count("unplugged") == 1
    assert len(threads - {threading.current_thread()}) == 1


@pytest.mark.parametrize(
    ("ending", "code", "status"), [("", 0, "finished"), ("1 / 0", 1, "failed")]
)
def test_a_run_closes_at_exit(tmp_path, ending, code, status):
    script = f"import steplog as sl; run = sl.Run('r'); sl.log_summed('n', 4); run.step(); {ending}"
    python(script, tmp_path, code)
    reader = sl.open_run(tmp_path / "r")
    assert (reader.status, reader.series("n").values.tolist()) == (status, [4])


def test_a_forked_child_leaves_the_run_alone(tmp_path):
    script = """
        import os, sys, steplog as sl
        with sl.Run("r", loggers=[]) as run:
            sl.log_averaged("x", 1.0)
            if not os.fork():
                sl.log_averaged("x", 100.0)
                run.step()
                sys.exit()
            assert os.wait()[1] == 0
            sl.log_averaged("x", 3.0)
            run.step()
    """
    assert python(script, tmp_path).stderr.count("in a forked process") == 1
    assert sl.open_run(tmp_path / "r").series("x").values.tolist() == [2]


def test_logging_with_nothing_open_says_so_once(tmp_path):
    script = "import steplog as sl; sl.log_summed('n', lambda: 1 / 0); sl.log_event_end('t')"
    assert python(script, tmp_path).stderr.count("no Run and no group") == 1
    assert sl.list_runs(os.environ["STEPLOG_DIR"]) == []


def test_log_and_accuracy_open_a_default_run(tmp_path):
    script = """
        import steplog as sl
        sl.log("[bold]100%s")
        sl.logAccuracy(0.5)
        sl.log_accuracy(0.75)
        sl.log_summed("n", 1)
    """
    assert python(script, tmp_path).stdout == "[bold]100%s\nAccuracy: 0.5\nAccuracy: 0.75\n"
    [reader] = sl.list_runs(os.environ["STEPLOG_DIR"])
    series = reader.series("accuracy")
    assert (series.steps.tolist(), series.values.tolist()) == ([1, 2], [0.5, 0.75])
    assert reader.names() == ["accuracy"]
    assert reader.logs()[0].message == "[bold]100%s"


def test_accuracy_is_stored_at_the_current_step(tmp_path):
    run = start(tmp_path)
    run.step(to=7)
    sl.logAccuracy(np.float32(0.5))
    with pytest.raises(TypeError, match="log_dict"):
        sl.log({"loss": 1})
    assert stored(run) == {"accuracy": {7: 0.5}}
