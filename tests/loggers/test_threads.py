"""The default logger costs one thread, and holds nothing up."""

import io
import os
import pty
import subprocess
import sys
import threading

import pytest
from launch import until

import steplog as sl

COUNT = """
import sys, threading, time
import psutil
import steplog as sl

def names():
    return sorted(thread.name for thread in threading.enumerate())

with sl.Run("r") as run:
    sl.log_averaged("loss", 1)
    run.step()
    run.flush()
    # After the first system sample, every lasting thread has begun. Others come and go.
    for _ in range(600):
        is_sampled, found = "system/cpu_percent" in sl.open_run("r").names(), names()
        if is_sampled and len(found) < 6:
            break
        time.sleep(0.05)
    print(*found, len(psutil.Process().children(recursive=True)), file=sys.stderr)
"""


@pytest.mark.parametrize("on_terminal", [False, True])
def test_a_default_run_needs_five_threads_and_one_child_process(on_terminal, tmp_path):
    ours, theirs = pty.openpty() if on_terminal else os.pipe()
    try:
        done = subprocess.run(
            [sys.executable, "-c", COUNT],
            cwd=tmp_path,
            env=os.environ | {"TERM": "xterm"},
            stdout=theirs,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert (b"\x1b[" in os.read(ours, 2**16)) == on_terminal
    finally:
        os.close(ours)
        os.close(theirs)
    threads = ["MainThread", "steplog", "steplog-progress", "steplog-sigterm", "steplog-store"]
    assert done.stderr.split() == [*threads, "1"]


def goes_on_until(release, entered, logger, folder):
    """Steps are taken and stored while the logger is stuck."""
    with sl.Run(folder, loggers=[logger], health=False) as run:
        try:
            for step in range(1, 51):
                sl.log_averaged("a", step)
                run.step()
                assert run.compute() == {"a": step}
                assert entered.wait(30)
            until(lambda: "a" in (r := sl.open_run(folder)).names() and 50 in r.series("a").steps)
        finally:
            release.set()


def test_a_blocked_stdout_holds_up_nothing_and_gets_the_first_row_and_the_end(
    tmp_path, monkeypatch
):
    release, entered = threading.Event(), threading.Event()

    class Blocked(io.StringIO):
        def write(self, text):
            entered.set()
            release.wait()
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", stream := Blocked())
    goes_on_until(release, entered, sl.ProgressLogger(), tmp_path)
    lines = stream.getvalue().splitlines()
    assert lines[0].startswith("step 1 | a=1 |")
    assert lines[-1].startswith("step 50 | a=50 |")


@pytest.mark.parametrize("by_subclass", [True, False])
def test_a_slow_progress_logger_of_the_users_holds_up_nothing(by_subclass, tmp_path):
    release, entered, steps = threading.Event(), threading.Event(), []

    class Slow(sl.ProgressLogger):
        def log_metrics(self, metrics, step):
            entered.set()
            release.wait()
            steps.append(step)

    logger = Slow() if by_subclass else sl.ProgressLogger()
    if not by_subclass:
        logger.log_metrics = Slow().log_metrics
    goes_on_until(release, entered, logger, tmp_path)
    assert steps == list(range(1, 51))
