import pytest
from single import Clock, start, stored

import steplog as sl


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def test_an_event_once_a_step_gives_the_period_without_validation(tmp_path, clock):
    run = start(tmp_path)
    for _ in range(3):
        sl.log_event_occurence("period")
        with sl.group("val"):
            clock.ms += 9000
        clock.ms += 20
        run.step()
    assert stored(run) == {"period": {2: 20, 3: 20}}


def test_a_running_timer_survives_the_end_of_a_step(tmp_path, clock):
    run = start(tmp_path)
    sl.log_event_start("load")
    clock.ms += 5
    run.step()
    clock.ms += 25
    sl.log_event_end("load")
    with sl.timed("load"):
        clock.ms += 10
    sl.log_meter("load", sl.StopwatchMeter, mode="start")
    clock.ms += 50
    sl.log_meter("load", sl.StopwatchMeter, mode="end")
    run.step()
    assert stored(run) == {"load": {2: 30}}


@pytest.mark.parametrize(("divert", "rate"), [(True, 200), (False, 50)])
def test_a_rate_leaves_out_time_in_diverting_groups(tmp_path, clock, divert, rate):
    run = start(tmp_path, log_every=2)
    for _ in range(2):
        with sl.group("val", divert=divert), sl.group("inner", divert=divert):
            clock.ms += 1500
        clock.ms += 500
        sl.log_rate("speed", 100)
        run.step()
    assert stored(run) == {"speed": {2: rate}}


def test_a_group_has_its_own_rate(clock):
    clock.ms += 7000
    with sl.group("val") as val:
        clock.ms += 2000
        sl.log_rate("speed", 10)
    assert val.compute() == {"speed": 5}


def test_rates_and_frequencies_leave_out_downtime(tmp_path, clock):
    def train(run, tokens):
        sl.log_event_occurrence("period", reset=False)
        clock.ms += 1000
        sl.log_event_occurrence("period", reset=False)
        sl.log_rate("speed", tokens, reset=False)
        run.step()

    with start(tmp_path) as run:
        train(run, 10)
        state = run.state_dict()
    run = start(tmp_path)
    clock.ms += 10**6
    run.load_state_dict(state)
    train(run, 30)
    assert stored(run) == {"period": {1: 1000, 2: 1000}, "speed": {1: 10, 2: 20}}


def test_a_rate_after_the_last_step_runs_until_the_close(tmp_path, clock):
    run = start(tmp_path)
    clock.ms += 3000
    run.step()
    sl.log_rate("speed", 100)
    clock.ms += 500
    assert stored(run) == {"speed": {2: 200}}


def test_the_time_that_a_run_takes_to_open_is_in_no_rate(tmp_path, monkeypatch):
    clock = Clock(monkeypatch)

    class Slow(sl.Callback):
        def setup(self, trainer):
            clock.ms += 900

    run = start(tmp_path, loggers=[Slow()])
    clock.ms += 100
    sl.log_rate("tokens", 50)
    run.step()
    assert stored(run) == {"tokens": {1: 500}}
