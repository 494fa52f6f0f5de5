import io
import logging
import math
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from steplog.loggers import ProgressLogger, progress
from steplog.loggers.console import display
from steplog.loggers.console.status import Status
from steplog.loggers.rates import StepRate
from steplog.values import Histogram, Image


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(progress, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(display, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def trainer():
    rows = []
    run = SimpleNamespace(write=rows.append)
    return SimpleNamespace(device="cpu", global_step=10, run=run, rows=rows)


def lines_for(rows, capsys, total=None):
    logger = ProgressLogger(total)
    for step, row in rows:
        logger.log_metrics(row, step)
    logger.finalize(None)
    logger.finalize(None)
    return capsys.readouterr().out.splitlines()


def test_a_pipe_gets_the_first_row_and_the_end(capsys, clock):
    rows = [(step, {"loss": 1 / step, "tokens": 1000 * step}) for step in range(1, 9)]
    assert lines_for(rows, capsys, total=8) == [
        "step 1/8 | loss=1  tokens=1,000 | 0:00 elapsed",
        "step 8/8 | loss=0.125  tokens=8,000 | 0:00 elapsed",
    ]
    assert "steplog-progress" not in [thread.name for thread in threading.enumerate()]


def test_a_pipe_gets_news_after_five_seconds_and_no_repeat(clock, monkeypatch):
    lines, printed = [], threading.Semaphore(0)
    monkeypatch.setattr(display, "_print", lambda line: (lines.append(line), printed.release()))
    logger = ProgressLogger()
    logger.log_metrics({"a": 1}, 1)
    logger.log_metrics({"a": 2}, 2)
    clock.now += 5
    assert printed.acquire(timeout=30)
    assert printed.acquire(timeout=30)
    logger.finalize()
    assert lines == ["step 1 | a=1 | 0:00 elapsed", "step 2 | a=2 | 0:05 elapsed"]


def test_names_from_different_rows_keep_their_newest_value_and_their_order(capsys):
    rows = [(1, {"b": 1, "d": 1}), (1, {"val/x": 5}), (2, {"a": 2, "b": 2, "c": 2, "d": 2})]
    assert "| a=2  b=2  c=2  d=2  val/x=5 |" in lines_for(rows, capsys)[-1]


@pytest.mark.parametrize(("steps", "shown"), [([9, 10, 4], 10), ([9, 10, 4, 5], 5)])
def test_a_late_row_leaves_the_step_alone_but_a_rewind_moves_it(capsys, steps, shown):
    lines = lines_for([(step, {"a": step}) for step in steps], capsys)
    assert lines[-1].startswith(f"step {shown} |")


def test_any_value_is_shown_as_text_without_control_codes(capsys):
    row = {"a\x1b[2J": "x\ny\udc80", "n": math.nan, "i": 67_128_463, "h": {}}
    [line] = lines_for([(1, row | {"f": np.float32(0.5), "big": 10**20})], capsys)
    assert r"a\x1b[2J=x\ny\udc80  n=nan  i=67,128,463  h=<dict>  f=0.5  big=1e+20" in line


def test_histograms_and_images_are_summed_up(capsys):
    row = {"h": Histogram((0.0, 4.0), (2,), sum=5.0), "i": Image(np.zeros((6, 8)))}
    assert "| h=<mean 2.5>  i=<image 8x6> |" in lines_for([(1, row)], capsys)[0]


def test_training_metrics_go_ahead_of_what_was_written_before_training(capsys):
    rows = [(0, {"parameters": 9}), (1, {"loss": 2})]
    assert "| loss=2  parameters=9 |" in lines_for(rows, capsys)[-1]


def test_names_that_do_not_fit_are_counted(capsys):
    [line] = lines_for([(1, {f"m{i}": i for i in range(500)})], capsys)
    assert "m39=39  +460 more" in line


def test_an_ascii_stream_gets_escapes(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    logger = ProgressLogger()
    logger.log_metrics({"λ": 1}, 1)
    logger.finalize()
    assert rb"\u03bb=1" in stream.buffer.getvalue()


SCRIPT = """
import sys
from steplog.loggers import ProgressLogger
logger = ProgressLogger()
for step in (1, 2, 3):
    logger.log_metrics({"a": step}, step)
assert "rich" not in sys.modules
"""


def test_the_end_is_printed_at_exit_without_finalize():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[-1].startswith("step 3 | a=3 |")


def test_a_closed_pipe_warns_once_and_the_script_succeeds():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-c", SCRIPT], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 0
    [warning] = done.stderr.splitlines()
    assert b"cannot write to standard output" in warning


def test_the_step_rate_is_right_after_a_resume_and_follows_a_slowdown():
    rate = StepRate()
    rate.see(0, 0.0)
    rate.see(5000, 1.0)
    assert rate.recent is None
    for second in range(1, 31):
        rate.see(5000 + 100 * second, 1.0 + second)
    assert rate.recent == rate.overall == 100
    for second in range(1, 31):
        rate.see(8000 + 10 * second, 31.0 + second)
    assert (rate.recent, rate.overall) == (10, 55)
    rate.see(100, 70.0)
    rate.see(107, 71.0)
    assert rate.recent == 7


def test_time_left_is_the_remaining_steps_over_the_rate():
    status = Status(100, 1000, [], 0, rate=0.25, elapsed=1.0, final=False)
    assert status.plain_line() == "step 100/1,000 | 4.0 s/step | 1:00:00 left"


@pytest.mark.parametrize("total", [0, -1, 2.5, "10"])
def test_a_bad_total_is_refused(total):
    with pytest.raises(ValueError, match="positive whole number"):
        ProgressLogger(total)


@pytest.mark.parametrize(("rate", "text"), [(0.01234, "0.012"), (1, "1.00"), (160.456, "160.46")])
def test_format_rate(rate, text):
    assert ProgressLogger.format_rate(rate) == f"{text} samples/sec"


def test_postfix_works_before_any_sample_and_reading_changes_nothing(clock, trainer):
    logger = ProgressLogger()
    assert logger.postfix == ["Rate=0 samples/sec", "GlobalRate=0 samples/sec"]
    clock.now += 2
    logger.print_training_progress(trainer, 1.0, 10)
    for _ in range(2):
        clock.now += 50
        assert logger.postfix == ["Rate=5.00 samples/sec", "GlobalRate=5.00 samples/sec"]


def test_training_and_validation_are_counted_apart(clock, trainer, caplog):
    caplog.set_level(logging.INFO, "steplog.progress")
    logger = ProgressLogger()
    train, validate = logger.print_training_progress, logger.print_validation_progress
    for seconds, call, loss, size in [
        (1, train, np.array([2.3054]), 100),
        (8, validate, 1.0, 4),
        (2, validate, 6.0, 1),
        (1, train, 2, 200),
        (1, validate, 3.0, 1),
    ]:
        clock.now += seconds
        call(trainer, loss, size)
    assert caplog.messages[2:4] == [
        "| Eval Device=cpu, GlobalStep=10, Batch=2, Loss=6.00000, "
        "Rate=0.5 samples/sec, GlobalRate=0.5 samples/sec",
        "| Train Device=cpu, Step=10, Loss=2.00000, "
        "Rate=160.00 samples/sec, GlobalRate=150.00 samples/sec",
    ]
    assert [row.get("progress/eval_loss") for row in trainer.rows] == [None, 1, 2, None, 3]
    assert trainer.rows[0] == {
        "progress/train_loss": 2.3054,
        "progress/train_rate": 100,
        "progress/train_global_rate": 100,
    }


def test_hooks_start_a_new_pass_and_an_empty_batch_does_not_count(trainer):
    logger = ProgressLogger()
    logger.print_validation_progress(trainer, 9.0, 5)
    logger.on_validate_start(trainer)
    logger.print_validation_progress(trainer, math.nan, 0)
    logger.print_validation_progress(trainer, 1.0, 5)
    assert [row["progress/eval_loss"] for row in trainer.rows] == [9, 1]


def test_a_trainer_needs_no_run(clock):
    logger = ProgressLogger()
    clock.now += 1
    logger.print_training_progress(SimpleNamespace(device="cpu", global_step=1), 1.0, 8)
    assert logger.postfix[0] == "Rate=8.00 samples/sec"


def test_bad_arguments_name_the_cure_and_count_nothing(trainer):
    logger = ProgressLogger()
    with pytest.raises(TypeError, match=r"shape \(32,\).*mean loss"):
        logger.print_training_progress(trainer, np.ones(32), 32)
    with pytest.raises(ValueError, match=r"got -1.*len\(batch\)"):
        logger.print_validation_progress(trainer, 1.0, -1)
    assert trainer.rows == []
