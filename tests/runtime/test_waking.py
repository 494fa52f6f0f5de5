"""A worker with nothing to do sleeps, so all that must be stored has to wake it."""

import time
from types import SimpleNamespace

import pytest
import torch
from single import Rows, python, start, stored

import steplog as sl
from steplog._base import turns

#: Longer than any test, so that only a nudge can start a round.
ASLEEP = {"rest": 3600.0}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def step(run):
    sl.log_averaged("new", torch.tensor(1.0))
    run.step()


def group(run):
    with sl.group("val"):
        sl.log_averaged("new", 1.0)


@pytest.mark.parametrize(
    ("work", "shows"),
    [
        (step, lambda reader: "new" in reader.names()),
        (group, lambda reader: "val/new" in reader.names()),
        (lambda run: run.write({"new": 1}), lambda reader: "new" in reader.names()),
        (lambda run: sl.log("new"), lambda reader: reader.logs()),
        (lambda run: run.update_config({"new": 1}), lambda reader: "new" in reader.config),
    ],
)
def test_work_reaches_the_disk_without_a_flush_after_a_long_pause(tmp_path, work, shows):
    with start(tmp_path, ASLEEP) as run:
        run.step()
        run.flush()
        time.sleep(0.4)
        work(run)
        until(lambda: shows(sl.open_run(tmp_path)))


@pytest.mark.parametrize("log_every", [1, 3])
def test_each_row_of_a_paced_loop_is_stored_before_the_next_step(tmp_path, log_every):
    run = start(tmp_path, ASLEEP, log_every=log_every, loggers=[rows := Rows()])
    for step in range(1, 13):
        sl.log_averaged("loss", step)
        sl.log_summed("tokens", 2**60, reset=False)
        run.step()
        sl.log_averaged("early", float(step))  # The next step has begun when the worker looks.
        until(lambda: len(rows.rows) == run.global_step // log_every)
    ends = range(log_every, 13, log_every)
    assert run.latest["tokens"] == 12 * 2**60
    points = stored(run)
    assert points["loss"] == {end: end - (log_every - 1) / 2 for end in ends}
    assert points["tokens"] == {end: float(end * 2**60) for end in ends}
    assert points["early"][13] == 12


def test_a_nan_among_plain_steps_is_reported_without_a_further_step(tmp_path):
    with start(tmp_path, ASLEEP, loggers=[rows := Rows()]) as run:
        for value in [1.0] * 5 + [float("nan")]:
            sl.log_averaged("loss", value)
            run.step()
            until(lambda: len(rows.rows) == run.global_step)
        until(lambda: sl.open_run(tmp_path).events())
        assert [(e.kind, e.step) for e in sl.open_run(tmp_path).events()] == [("nonfinite", 6)]


def test_a_loop_that_never_lets_another_thread_have_the_gil_is_still_stored(tmp_path):
    script = """
        import os, sys, time
        import steplog as sl

        run = sl.Run("run", health=False)
        run.step()
        run.flush()
        sys.setswitchinterval(3600)
        end = time.monotonic() + 4
        while time.monotonic() < end:
            sum(range(100_000))
            sl.log_averaged("left", end - time.monotonic())
            run.step()
        os._exit(0)
    """
    python(script, tmp_path)
    assert sl.open_run(tmp_path / "run").series("left").values[-1] < 3


def test_a_thread_that_is_blocked_and_not_starved_costs_ever_fewer_sleeps(monkeypatch):
    now, sleeps, turn = [time.monotonic() - 1000], [], turns.Turn()
    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=sleeps.append)
    monkeypatch.setattr(turns, "time", clock)
    turn.expect(now[0])
    for _ in range(30_000):  # steps of 1 ms
        now[0] += 0.001
        if now[0] >= turns.late_at:
            turns.give_way()
    turn.take()
    assert 30 < len(sleeps) < 45
    assert sum(sleeps) < 0.025
