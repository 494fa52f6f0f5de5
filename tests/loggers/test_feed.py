import itertools
import threading

import pytest
from launch import until
from single import tuned

import steplog as sl
from steplog._base.settings import Settings
from steplog.loggers import Feed, Logger

WAIT = 30


class Recorder(Logger):
    def __init__(self, fail_at=(), error=OSError):
        self.calls = []
        self.fail_at, self.error = fail_at, error
        self.gate = threading.Event()
        self.gate.set()

    def log_metrics(self, metrics, step):
        self.gate.wait(WAIT)
        if step in self.fail_at:
            raise self.error("disk full")
        self.calls.append((step, dict(metrics)))
        metrics.clear()

    def flush(self):
        self.calls.append("flush")
        if "flush" in self.fail_at:
            raise self.error("disk full")


def put(feed, *steps):
    feed.put(list(steps), [{"a": step} for step in steps])


def finish(feed):
    assert feed.close().wait(WAIT)
    assert feed.join(WAIT)


def steps_of(logger):
    return [call[0] for call in logger.calls if call != "flush"]


def test_a_logger_must_define_log_metrics():
    with pytest.raises(TypeError, match="log_metrics"):
        Logger()


def test_rows_and_flushes_arrive_in_order_and_rows_are_copies():
    logger, warnings, row = Recorder(), [], {"a": 1}
    feed = Feed(logger, warnings.append)
    feed.put([1], [row])
    assert feed.flush().wait(WAIT)
    put(feed, 2, 3)
    finish(feed)
    assert logger.calls == [(1, {"a": 1}), "flush", (2, {"a": 2}), (3, {"a": 3}), "flush"]
    assert (row, warnings) == ({"a": 1}, [])


@pytest.mark.parametrize("error", [OSError, SystemExit])
def test_a_logger_that_raises_is_named_once_and_gets_later_rows(error):
    logger, warnings = Recorder(fail_at={2, 3, "flush"}, error=error), []
    feed = Feed(logger, warnings.append)
    put(feed, 1, 2, 3, 4)
    finish(feed)
    assert steps_of(logger) == [1, 4]
    [warning] = warnings
    assert f"Recorder.log_metrics at step 2 raised {error.__name__}: disk full" in warning


def test_a_warning_that_raises_stops_nothing():
    logger = Recorder(fail_at={1})
    feed = Feed(logger, lambda message: 1 / 0)
    put(feed, 1, 2)
    finish(feed)
    assert steps_of(logger) == [2]


def test_a_stalled_logger_misses_what_does_not_fit_and_is_told_how_much():
    logger, warnings = Recorder(), []
    logger.gate.clear()
    feed = Feed(logger, warnings.append, max_points=6)
    put(feed, 1, 2)
    put(feed, 3, 4)
    put(feed, 5)
    assert feed.flush() is feed.flush()
    closed = feed.close()
    assert not feed.join(0)
    assert not closed.is_set()
    first, count = warnings
    assert "starting at step 4" in first
    assert "missed 2 of the rows" in count
    logger.gate.set()
    finish(feed)
    assert steps_of(logger) == [1, 2, 3]
    assert len(warnings) == 2


def test_delivered_rows_free_their_room():
    logger = Recorder()
    feed = Feed(logger, print, max_points=2)
    for step in range(5):
        put(feed, step)
        assert feed.flush().wait(WAIT)
    finish(feed)
    assert steps_of(logger) == [0, 1, 2, 3, 4]


def test_a_burst_of_100_000_rows_of_20_values_fits():
    class Counter(Logger):
        rows = 0

        def log_metrics(self, metrics, step):
            self.rows += 1

    feed = Feed(Counter(), print)
    feed.put(list(range(100_000)), [dict.fromkeys("abcdefghijklmnopqrst", 1.0)] * 100_000)
    finish(feed)
    assert feed.logger.rows == 100_000


def test_rows_after_close_are_not_dropped_silently():
    warnings = []
    feed = Feed(Recorder(), warnings.append)
    finish(feed)
    put(feed, 7)
    assert "Recorder is closed" in warnings[0]
    assert feed.flush().is_set()


class Flaky(Recorder):
    """Raises for as long as `faults` gives true values."""

    def __init__(self, faults, error=ConnectionError):
        super().__init__()
        self.faults, self.fault, self.tries = iter(faults), error, []

    def log_metrics(self, metrics, step):
        self.tries.append(step)
        if next(self.faults, False):
            metrics.clear()
            raise self.fault("down")
        super().log_metrics(metrics, step)


def test_a_passing_fault_loses_repeats_and_reorders_nothing():
    logger, warnings = Flaky([0, 1, 1, 0, 1]), []
    feed = Feed(logger, warnings.append)
    put(feed, 1, 2, 3)
    assert feed.flush().wait(WAIT)
    assert logger.calls == [(1, {"a": 1}), (2, {"a": 2}), (3, {"a": 3}), "flush"]
    finish(feed)
    assert warnings == []


@pytest.mark.parametrize("error", [ValueError, PermissionError])
def test_a_lasting_fault_is_not_tried_again(error):
    logger = Flaky([1], error)
    feed = Feed(logger, print)
    put(feed, 1, 2)
    finish(feed)
    assert logger.tries == [1, 2]


def test_a_logger_that_was_given_up_gets_one_try_a_row_until_it_recovers():
    logger, warnings = Flaky([1, 1, 1, 1, 0, 1]), []
    feed = Feed(logger, warnings.append, settings=Settings(logger_pauses=(0, 0)))
    put(feed, 1, 2, 3, 4)
    assert feed.flush().wait(WAIT)
    finish(feed)
    assert (logger.tries, steps_of(logger), len(warnings)) == ([1, 1, 1, 2, 3, 4, 4], [3, 4], 1)


def test_neither_a_flush_nor_closing_waits_out_the_back_off():
    logger, warnings = Flaky(itertools.repeat(1)), []
    feed = Feed(logger, warnings.append, settings=Settings(logger_pauses=(0, 0, 0, 3600, 3600)))
    put(feed, *range(1000))
    assert feed.flush().wait(WAIT)
    finish(feed)
    assert len(logger.tries) <= 1000 + 7
    assert len(warnings) == 1


class Told(Recorder, protocol=2):
    def restart_after(self, step):
        self.calls.append(f"restart {step}")

    def end_run(self, status):
        self.calls.append(status)


@pytest.mark.parametrize("append", [False, True])
def test_restarts_and_the_end_are_told_in_order_with_the_rows(append):
    logger = Told()
    run = sl.Run(loggers=[logger], health=False, append=append)
    run.write({"note": 0})
    run.flush()
    for steps in (2, 1):
        for _ in range(steps):
            sl.log_averaged("a", 1)
            run.step()
        run.load_state_dict(run.state_dict())
    run.close()
    told = [call if isinstance(call, str) else call[0] for call in logger.calls]
    expected = [0, "flush", "restart None", 1, 2, "restart 2", 3, "finished", "flush"]
    assert told == [each for each in expected if not (append and "restart" in str(each))]


def test_a_logger_hears_that_the_run_failed():
    logger = Told()
    with pytest.raises(KeyError), sl.Run(loggers=[logger], health=False):
        raise KeyError
    assert logger.calls == ["failed", "flush"]


def test_no_row_overtakes_setup():
    logger, ready = Recorder(), threading.Event()
    feed = Feed(logger, print, ready=ready)
    put(feed, 1)
    assert not feed.flush().wait(0.05)
    ready.set()
    finish(feed)
    assert steps_of(logger) == [1]


def test_a_fault_that_outlasts_the_quiet_time_is_told_while_the_tries_go_on():
    logger, warnings = Flaky([1, 1]), []
    feed = Feed(logger, warnings.append, settings=Settings(logger_quiet=0))
    put(feed, 1)
    assert feed.flush().wait(WAIT)
    finish(feed)
    assert (steps_of(logger), len(warnings)) == ([1], 1)


def test_a_logger_that_hangs_holds_up_nobody_and_gets_one_warning(caplog):
    release, healthy, threads = threading.Event(), Recorder(), set()

    class Hanging(Logger):
        def log_metrics(self, metrics, step):
            threads.add(threading.current_thread())
            release.wait()
            raise ValueError("too late")

    try:
        with tuned(logger_patience=0.1)(loggers=[Hanging(), healthy], health=False) as run:
            for _ in range(50):
                sl.log_averaged("a", 1)
                run.step()
            assert run.state_dict()["step"] == 50
            until(lambda: threads and len(steps_of(healthy)) == 50)
        stored = sl.open_run(run.model_dir)
        assert (stored.status, len(stored.series("a").steps)) == ("finished", 50)
    finally:
        release.set()
    threads.pop().join(WAIT)
    assert caplog.text.count("Hanging") == caplog.text.count("Hanging has not finished") == 1


def test_a_stalled_logger_misses_large_values_before_any_number():
    logger, warnings, image = Recorder(), [], sl.Image([[0] * 100])
    logger.gate.clear()
    feed = Feed(logger, warnings.append, max_media=800)
    for step in range(4):
        feed.put([step, step], [{"i": image, "a": step}, {"i": image}])
    logger.gate.set()
    assert feed.flush().wait(WAIT)
    feed.put([4], [{"i": image}])
    finish(feed)
    rows = [(call[0], *call[1]) for call in logger.calls if call != "flush"]
    assert rows == [(0, "i", "a"), (0, "i"), (1, "a"), (2, "a"), (3, "a"), (4, "i")]
    assert ["miss large values" in each for each in warnings] == [True]
