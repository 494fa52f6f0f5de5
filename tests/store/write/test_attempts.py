import json
import subprocess

import pytest

from steplog import open_run


def values(path, name="x", **options):
    return open_run(path).series(name, **options).values.tolist()


def test_resume_hides_the_abandoned_steps(job, tmp_path):
    job().begin().add(range(1, 6), {"x": 10}).add([5], {"sparse": 1}, "group").close("failed")
    second = job().begin(3, 3).add([4], {"x": 20}).flush()
    assert values(tmp_path) == [10, 10, 10, 20]
    second.add([5, 6], {"x": 20}).close()
    job().begin(5, 5).add([6], {"x": 30}).close()
    assert values(tmp_path) == [10, 10, 10, 20, 20, 30]
    assert values(tmp_path, attempt=1) == [10] * 5
    assert open_run(tmp_path).names() == ["x"]
    assert values(tmp_path, "sparse", attempt=1) == [1]
    (warning,) = second.warnings
    assert "resumes from step 3 and hides" in warning


def test_a_fresh_start_hides_everything(job, tmp_path):
    first = job().begin().add([0, 1, 2], {"x": 1}).close()
    second = job().begin().add([1], {"x": 2}).close()
    assert values(tmp_path) == [2]
    assert (len(first.warnings), len(second.warnings)) == (0, 1)


def test_appending_hides_nothing(job, tmp_path):
    job().begin().add([1, 2], {"x": 1}).close()
    second = job(append=True).begin().add([1], {"x": 2}).close()
    assert (values(tmp_path), second.warnings) == ([2, 1], [])


@pytest.mark.parametrize(("window_start", "steps"), [(5, [5, 10]), (None, [5, 7, 10])])
def test_a_closing_row_is_hidden_if_covered_again(job, tmp_path, window_start, steps):
    first = job().begin().add([5], {"x": 1}).add([7], {"x": 1}, closing=True)
    first.add([7], {"val": 1}, "group", closing=True).close()
    second = job().begin(7, window_start).add([10], {"x": 2}).close()
    assert open_run(tmp_path).series("x").steps.tolist() == steps
    assert values(tmp_path, "val") == [1]
    assert len(second.warnings) == (window_start is not None)


def test_points_that_were_hidden_already_are_not_announced(job):
    job().begin().add(range(1, 9), {"x": 1}).flush()
    job().begin(3, 3).add([4, 5], {"x": 2}).flush()
    assert job().begin(5, 5).close().warnings == []


def test_an_evaluation_job_leaves_training_as_it_is(job, tmp_path):
    training = job(config={"lr": 1}).begin().add([1, 2], {"x": 1}).flush()
    job(config={"split": "test"}).add([1], {"test": 5}, "write").close("failed", "Oops")
    run = open_run(tmp_path)
    assert (run.status, run.error, run.config) == ("running", None, {"lr": 1})
    assert (values(tmp_path), values(tmp_path, "test")) == ([1, 1], [5])
    training.close()
    assert run.config == {"lr": 1}


def test_writers_that_open_at_once_get_attempts_of_their_own(job, tmp_path):
    for i, one in enumerate([job() for _ in range(8)]):
        one.add([i], {"x": i}).close()
    assert open_run(tmp_path).attempts == list(range(1, 9))
    assert values(tmp_path) == list(range(8))


def test_a_run_is_lost_when_its_heartbeat_lapses(job, tmp_path, until):
    job(lost_after=0.01).flush()
    until(lambda: open_run(tmp_path).status == "lost")


def test_an_idle_writer_keeps_its_heartbeat_going(job, tmp_path, until):
    job(heartbeat_every=0.01).flush()
    manifest, beats = tmp_path / "attempt-0001/manifest.json", set()
    until(lambda: beats.add(json.loads(manifest.read_text())["heartbeat"]) or len(beats) > 3)


def test_the_manifest_names_the_commit_that_git_does(job, tmp_path, monkeypatch):
    def git(*arguments):
        options = ["-c", "user.name=t", "-c", "user.email=t@example.com"]
        return subprocess.check_output(["git", *options, *arguments], text=True).strip()

    monkeypatch.chdir(tmp_path)
    git("init", "-q")
    git("commit", "-q", "--allow-empty", "-m", "first")
    job().close()
    git("worktree", "add", "-q", "other")
    git("pack-refs", "--all")
    monkeypatch.chdir("other")
    job().close()
    manifests = [json.loads(p.read_text()) for p in tmp_path.glob("*/manifest.json")]
    assert [m["git_commit"] for m in manifests] == [git("rev-parse", "HEAD")] * 2


def test_a_noted_interrupt_shows_at_once_and_gives_way_to_the_end(job, tmp_path):
    one = job(heartbeat_every=0.01).flush()
    run = open_run(tmp_path)
    one.writer.note_interrupt()
    one.add([1], {"x": 1}).flush()
    assert (run.status, run.series("x").steps.tolist()) == ("interrupted", [1])
    one.close()
    assert run.status == "finished"


def test_a_noted_interrupt_is_taken_back_if_the_process_lives_on(job, tmp_path, until):
    one = job(heartbeat_every=0.01, outlive_signal=0.2).flush()
    run = open_run(tmp_path)
    until(lambda: one.writer.note_interrupt() or run.status == "interrupted")
    until(lambda: run.status == "running")
