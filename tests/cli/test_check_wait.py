"""`steplog check --wait`."""

import json
import shutil
import subprocess
import sys
import time
from math import nan
from types import SimpleNamespace

import pytest
import typer
from single import start

import steplog as sl
from steplog.cli.checking import check_run, waiting
from steplog.viewer.catalog import RunIndex


def test_it_waits_for_the_folder_and_does_not_wait_for_a_killed_runs_heartbeat(spawn, cli):
    script = """
import steplog as sl
run = sl.Run("runs/job", loggers=[])
sl.log("loading shard 7"); sl.log_averaged("loss", 1.0); run.step(); run.flush()
print(flush=True); input()
"""
    check = spawn("check", "runs/job", "--wait", "--timeout", "50")
    assert check.stderr.readline() == "steplog: waiting for a run in runs/job\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as job:
        while job.stdout.readline().strip():
            pass
        assert "is healthy: running" in cli("check", "runs/job").stdout
        job.kill()  # Nobody collects it yet, so it is a zombie.
        text, _ = check.communicate(timeout=60)
    assert check.returncode == 3
    assert text.startswith("runs/job is not healthy: lost at step 1.")
    assert "loading shard 7" in text
    assert json.loads(cli("ls", "runs", "--json").stdout)[0]["status"] == "lost"
    assert RunIndex(["runs"]).table("")["runs"][0]["status"] == "lost"

    unread = spawn("check", "runs/job")
    unread.stdout.close()
    assert unread.wait(60) == 3


def test_a_process_that_cannot_be_seen_from_here_is_not_taken_for_dead(store, cli, tmp_path):
    store("run", {"loss": [1]})
    path = tmp_path / "run/attempt-0001/manifest.json"
    live = json.loads(path.read_text()) | {"status": "running"}
    reused = live | {"process_start": live["process_start"] - 100}
    for fields, code in (live, 0), (reused, 3), (reused | {"pid_space": "a container"}, 0):
        path.write_text(json.dumps(fields))
        cli("check", "run", code=code)


@pytest.fixture
def wait(monkeypatch, capsys):
    """Waits on a clock of its own. At each pause, `script` goes on to its next `yield`."""

    def wait(script, timeout=None):
        clock = SimpleNamespace(now=0.0, start=time.time())
        clock.monotonic, clock.time = lambda: clock.now, lambda: clock.start

        def sleep(seconds):
            clock.now += seconds
            assert clock.now < 100, "it never returned"
            next(script, None)

        clock.sleep = sleep
        monkeypatch.setattr(waiting, "time", clock)
        code = 0
        try:
            check_run("run", True, timeout, True)
        except typer.Exit as exit:
            code = exit.exit_code
        finally:
            script.close()
        output = capsys.readouterr().out
        return code, json.loads(output[output.index("{\n") :]), clock.now

    return wait


def train(run, *losses):
    for loss in losses:
        sl.log_averaged("loss", loss)
        run.step()
    run.flush()


def test_a_nan_that_passes_a_rollback_and_a_restart_are_no_end(wait):
    def script():
        with start("run") as run:
            for losses in [1, 1], [nan], [1]:
                train(run, *losses)
                yield from range(4)
            run.rewind(2)
            yield
        yield from range(4)
        with start("run") as run:
            run.rewind(2)
            train(run, 1, 1, 1)
            yield from range(20)

    code, answer, _ = wait(script())
    assert (code, answer["status"], answer["step"]) == (0, "finished", 5)


def test_it_returns_while_a_run_that_has_gone_bad_is_still_running(wait):
    def script():
        with start("run") as run:
            train(run, 1, nan)
            yield from range(1000)

    code, answer, _ = wait(script())
    assert (code, answer["status"], answer["health"]) == (3, "running", "nonfinite")


def test_a_signal_that_the_script_may_outlive_is_no_end(wait, store, tmp_path):
    def script():
        store("run", {"loss": [1]})
        path = tmp_path / "run/attempt-0001/manifest.json"
        final = path.read_text()
        path.write_text(
            json.dumps(json.loads(final) | {"status": "interrupted", "tentative": True})
        )
        yield from range(40)
        path.write_text(final)

    assert wait(script())[0] == 0


def test_at_the_timeout_the_run_is_judged_as_it_is_and_none_is_an_error(wait, store):
    with pytest.raises(ValueError, match="No run began within 2 s"):
        wait((i for i in ()), timeout=2)
    store("run", {"loss": [1]}, status="running")
    code, answer, waited = wait((i for i in ()), timeout=7)
    assert (code, answer["status"], waited) == (0, "running", 7)


def test_a_run_that_is_removed_is_not_awaited_for_ever(wait, tmp_path):
    def script():
        with start("live") as run:
            train(run, 1)
            shutil.copytree(tmp_path / "live", tmp_path / "run")
            yield
            shutil.rmtree(tmp_path / "run")

    with pytest.raises(ValueError, match="was removed"):
        wait(script())


def test_another_tools_log_is_followed_while_it_grows(wait, tmp_path):
    log = tmp_path / "run/metrics.jsonl"
    log.parent.mkdir()

    def add(step, loss):
        with log.open("a") as file:
            print(json.dumps({"step": step, "loss": loss}), file=file)

    def script():
        for step in range(2, 30):
            add(step, 1.0)
            yield
        add(30, nan)

    add(1, 1.0)
    code, answer, _ = wait(script())
    assert (code, answer["status"], answer["findings"][0]["step"]) == (3, "running", 30)
