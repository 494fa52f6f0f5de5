"""Several processes in one folder. A `Job` is one, which runs the lines that it is sent."""

import json
import os
import signal
import subprocess
import sys

import pytest
from launch import until
from single import start

import steplog as sl
from steplog.store.format.files import open_folder
from steplog.store.read.snapshot import StoredRun

SERVER = """
import platform, sys
import steplog as sl
if sys.argv[2]:
    platform.node = lambda: sys.argv[2]
def open_(**options):
    return sl.Run(sys.argv[1], loggers=[], health=False, **options)
def train(steps):
    for _ in range(steps):
        sl.log_averaged("loss", 1.0)
        run.step()
def fail(text):
    run.__exit__(RuntimeError, RuntimeError(text), None)
for line in sys.stdin:
    exec(line)
    run.flush()
    print(flush=True)
"""


class Job:
    def __init__(self, folder, host):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-c", SERVER, folder, host]
        self.process = subprocess.Popen(command, text=True, **pipes)

    def __call__(self, line):
        print(line, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), self.process.stderr.read()
        return self

    def end(self):
        """Return its warnings."""
        return self.process.communicate(timeout=60)[1]

    def kill(self):
        """Leaves a zombie, as under a launcher that has yet to reap it."""
        self.process.kill()
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)


@pytest.fixture
def spawn(tmp_path):
    jobs = []

    def one(line, host=""):
        jobs.append(Job(tmp_path, host))
        return jobs[-1](line)

    yield one
    for job in jobs:
        with job.process:
            job.process.send_signal(signal.SIGKILL)


def train(run, steps):
    for _ in range(steps):
        sl.log_averaged("loss", 2.0)
        run.step()
    run.flush()


def fail(run, text):
    run.__exit__(RuntimeError, RuntimeError(text), None)


def facts(folder):
    run = sl.open_run(folder)
    return (
        run.status,
        run.error and run.error.split()[-1],
        StoredRun(open_folder(run.path)).snapshot().step,
        run.name,
        run.config,
    )


def without_new_fields(folder):
    """As the first release wrote them."""
    new = "process_start", "role", "beside", "outlived", "contents", "config_updates"
    for path in folder.glob("*/manifest.json"):
        fields = json.loads(path.read_text())
        path.write_text(json.dumps({k: v for k, v in fields.items() if k not in new}))


@pytest.mark.parametrize(
    ("host", "append", "work"),
    [
        ("", False, "run.write({'acc': 1}, step=50); run.close()"),
        ("", True, "train(9); run.rewind(2); train(9); fail('side')"),
        ("", True, "fail('side')"),
        ("elsewhere", True, "train(9); run.close()"),
    ],
)
def test_a_side_job_leaves_the_trainers_facts(spawn, tmp_path, host, append, work):
    trainer = spawn("run = open_(name='main', config={'lr': 1}); train(3)", host)
    side = spawn(f"run = open_(name='eval', config={{'lr': 2}}, append={append}); {work}")
    assert side.end() == ""
    assert facts(tmp_path) == ("running", None, 3, "main", {"lr": 1})
    assert "Another trainer" not in trainer("train(1); fail('OOM')").end()
    assert facts(tmp_path) == ("failed", "OOM", 4, "main", {"lr": 1})
    without_new_fields(tmp_path)
    assert facts(tmp_path) == ("failed", "OOM", 4, "main", {"lr": 1})


def test_a_side_job_that_fails_after_the_trainers_end_does_not_fail_the_run(spawn, tmp_path):
    trainer = spawn("run = open_(); train(3)")
    side = start(tmp_path, append=True)
    train(side, 5)
    trainer("run.close()")
    side.rewind(1)
    train(side, 1)
    assert facts(tmp_path)[:3] == ("finished", None, 3)
    fail(side, "side")
    assert facts(tmp_path)[:3] == ("finished", None, 3)


def test_an_evaluation_does_not_clear_a_crash_but_a_resume_that_dies_at_once_counts(tmp_path):
    train(run := start(tmp_path), 3)
    fail(run, "OOM")
    with start(tmp_path) as run:
        run.write({"acc": 1}, step=3)
    assert facts(tmp_path)[:3] == ("failed", "OOM", 3)
    with start(tmp_path, append=True) as run:
        run.rewind(3)
        train(run, 2)
    assert facts(tmp_path)[:3] == ("finished", None, 5)
    fail(start(tmp_path), "checkpoint")
    assert facts(tmp_path)[:3] == ("failed", "checkpoint", 5)


def test_an_evaluator_that_runs_on_is_no_trainer_and_covers_no_crash(spawn, tmp_path, caplog):
    evaluator = spawn("run = open_(); run.write({'acc': 1})")
    train(run := start(tmp_path), 3)
    fail(run, "OOM")
    assert facts(tmp_path)[:2] == ("failed", "OOM")
    assert "Another trainer" not in caplog.text + evaluator.end()


@pytest.mark.parametrize(("host", "steps"), [("", 0), ("", 2), ("elsewhere", 2)])
def test_two_trainers_name_each_other(spawn, tmp_path, caplog, host, steps):
    first = spawn(f"run = open_(); train({steps})", host)
    with start(tmp_path) as second:
        train(second, 1)
        if host:
            assert "Another trainer" not in caplog.text
            first("train(1)")  # Its heartbeat advances.
    assert f"host {host or os.uname().nodename} with pid {first.process.pid}." in caplog.text
    assert facts(tmp_path)[0] == "running"
    assert f"with pid {os.getpid()}." in first("train(1); fail('OOM')").end()
    assert facts(tmp_path)[:2] == ("failed", "OOM")


@pytest.mark.parametrize("host", ["", "elsewhere"])
def test_a_requeue_right_after_a_kill_is_no_second_trainer(spawn, tmp_path, caplog, host):
    spawn("run = open_(); train(3)", host).kill()
    with start(tmp_path) as run:
        run.rewind(3)
        train(run, 2)
        run.rewind(4)
        train(run, 2)
        train(run := start(tmp_path, append=True), 1)
        run.close()
    assert "Another trainer" not in caplog.text
    assert facts(tmp_path)[:3] == ("finished", None, 6)


def test_a_requeue_that_dies_at_once_shows_although_its_pid_is_in_use_again(spawn, tmp_path):
    spawn("run = open_(); train(3)").kill()
    path = tmp_path / "attempt-0001/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pid": os.getppid()}))
    fail(start(tmp_path), "checkpoint")
    assert facts(tmp_path)[:3] == ("failed", "checkpoint", 3)


def test_update_config_takes_effect_over_the_trainers_config_key_by_key(tmp_path):
    with start(tmp_path, config={"lr": 1, "depth": 2}) as run:
        train(run, 1)
    with start(tmp_path, config={"lr": 9, "depth": 9, "split": "test"}) as run:
        run.update_config({"depth": 9, "note": "good"})
    assert sl.open_run(tmp_path).config == {"lr": 1, "depth": 9, "note": "good"}
    with start(tmp_path) as run:
        run.rewind(1)
        run.update_config({"lr": 3})
        train(run, 1)
    assert sl.open_run(tmp_path).config == {"lr": 3, "depth": 9, "note": "good"}
    with start(tmp_path, config={"lr": 4, "depth": 2}) as run:
        run.rewind(2)
        train(run, 1)
    assert sl.open_run(tmp_path).config == {"lr": 4, "depth": 2, "note": "good"}
    with start(tmp_path, config={"lr": 5}) as run:
        train(run, 1)
    assert sl.open_run(tmp_path).config == {"lr": 5}


def test_the_later_of_two_live_updates_counts(spawn, tmp_path):
    trainer = spawn("run = open_(config={'lr': 1}); train(1)")
    with start(tmp_path) as run:
        run.update_config({"lr": 2})
    assert sl.open_run(tmp_path).config == {"lr": 2}
    trainer("run.update_config({'lr': 3})")
    until(lambda: sl.open_run(tmp_path).config == {"lr": 3})


def write(folder, lr, steps, name="loss", **options):
    with start(folder, config={"lr": lr}, **options) as run:
        for step in steps:
            run.write({name: lr}, step=step)


@pytest.mark.parametrize("length", [0, 2**18], ids=["journal", "sealed"])
def test_a_script_that_only_writes_starts_afresh_when_run_again(tmp_path, caplog, length):
    with start(tmp_path, config={"lr": 1}) as run:
        for step in range(10):
            run.write({"loss": 1}, step=step)
        run.write({"note": "x" * length}, step=9)
    for lr, steps in (2, 5), (3, 20):
        write(tmp_path, lr, range(steps))
        run = sl.open_run(tmp_path)
        assert (run.series("loss").values.tolist(), run.config) == ([lr] * steps, {"lr": lr})
        assert StoredRun(open_folder(run.path)).snapshot().step == steps - 1
    assert caplog.text.count("starts afresh") == len(caplog.records) == 2


@pytest.mark.parametrize(
    ("steps", "options", "points", "lr", "warns"),
    [
        (range(9, 15), {}, 15, 2, False),
        (range(10), {"name": "acc"}, 10, 1, False),
        ([0], {}, 10, 1, False),
        (range(5), {"append": True}, 10, 1, False),
        (range(5, 15), {}, 15, 2, True),
        (range(3, 6), {}, 10, 1, True),
    ],
)
def test_adding_to_a_run_that_only_writes_hides_nothing(
    tmp_path, caplog, steps, options, points, lr, warns
):
    write(tmp_path, 1, range(10))
    write(tmp_path, 2, steps, **options)
    run = sl.open_run(tmp_path)
    assert (len(run.series("loss")), run.config) == (points, {"lr": lr})
    assert ("points of both" in caplog.text, len(caplog.records)) == (warns, warns)


@pytest.mark.parametrize("stepping", [False, True])
def test_an_evaluation_that_is_run_twice_is_no_rerun(tmp_path, caplog, stepping):
    run = start(tmp_path, config={"lr": 1})
    run.write({"loss": 1}, step=0)
    for _ in range(9 * stepping):
        run.step()
    run.write({"loss": 1}, step=9)
    fail(run, "OOM")
    caplog.clear()
    for _ in range(2):
        write(tmp_path, 2, range(5), "acc")
    assert facts(tmp_path) == ("failed", "OOM", 9, tmp_path.name, {"lr": 1})
    assert (sl.open_run(tmp_path).names(), caplog.text) == (["loss", "acc"], "")
