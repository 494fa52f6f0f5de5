import threading

import pytest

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
