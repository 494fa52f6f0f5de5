"""What a run stores of its environment, and what it must not."""

import os
import platform
import sys
import time
from importlib import metadata

import psutil
import pytest
from launch import ranks
from single import python

import steplog as sl
from steplog.store.write.environment import edits

TOKEN = "hf_" + "aB3" * 12
HEX = "0f1e2d3c4b5a" * 3
KEY_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" * 2


def everything_in(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


def test_a_run_stores_what_it_ran_with(project, monkeypatch, tmp_path):
    commit = project.commit({"train.py": "lr = 1\n", "staged.py": "a = 1\n"})
    project.git("checkout", "-qb", "try/warm-up")
    project.write({"train.py": "lr = 2\n", "staged.py": "a = 2\n", "untracked.py": "b = 1\n"})
    project.git("add", "staged.py")
    project.program("nvidia-smi", "echo 'NVIDIA H100, 550.54'; echo 'NVIDIA H100, 550.54'")
    (tmp_path / "site/Old_Style.egg-info").mkdir(parents=True)
    (tmp_path / "site/Old_Style.egg-info/PKG-INFO").write_text("Name: Old-Style\nVersion: 0.3\n")
    (tmp_path / "site/pytest-0.1+local.dist-info").mkdir()
    numpy = metadata.version("numpy")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(sys, "argv", ["train.py", "--lr", "2", "caf\udce9"])
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    monkeypatch.setenv("SOME_SETTING", "not-for-the-store")
    with project.open("a") as run:
        monkeypatch.chdir(tmp_path)
        sys.argv.clear()
        run.step()

    found = sl.open_run(project.runs / "a").environment
    assert found["argv"] == ["train.py", "--lr", "2", "caf\\udce9"]
    assert (found["cwd"], found["job"]) == (str(project.root), "4711")
    assert found["python"] == platform.python_version()
    versions = {name: found["packages"][name] for name in ("numpy", "old-style", "pytest")}
    assert versions == {"numpy": numpy, "old-style": "0.3", "pytest": "0.1+local"}
    assert found["hardware"]["cpus"] == os.cpu_count()
    assert found["hardware"]["gpus"] == ["NVIDIA H100"] * 2
    git = found["git"]
    assert (git["commit"], git["branch"], git["note"]) == (commit, "try/warm-up", None)
    assert git["diff"] == project.git("diff", "--full-index", "HEAD")
    assert b"not-for-the-store" not in everything_in(project.runs)

    project.git("reset", "-q", "--hard")
    project.git("apply", project.runs / "a/attempt-0001/uncommitted.diff")
    assert (project.root / "train.py").read_text() == "lr = 2\n"


def test_it_can_be_turned_off(project, monkeypatch):
    project.commit({"train.py": ""})
    project.program("git", "touch asked")
    monkeypatch.setenv("STEPLOG_ENVIRONMENT", "0")
    assert project.run("a") == {}
    assert not (project.root / "asked").exists()


def test_it_is_that_of_the_newest_trainer(project, monkeypatch):
    project.commit({"train.py": "lr = 1\n"})
    project.run("a")
    project.write({"train.py": "lr = 2\n"})
    with project.open("a") as run:
        wait_for((project.runs / "a/attempt-0002/environment-000002.json").exists)
        project.write({"train.py": "lr = 3\n"})  # This process goes on with the code it has.
        run.step()
        state = run.state_dict()
        run.step()
        run.load_state_dict(state)
        run.step()
    monkeypatch.setattr(sys, "argv", ["evaluate.py"])
    with sl.attach(project.runs / "a", "eval") as side:
        side.write({"score": 1}, step=1)

    reader = sl.open_run(project.runs / "a")
    assert reader.attempts == [1, 2, 3, 4]
    assert reader.environment["argv"] == ["train.py"]
    assert reader.environment["git"]["diff"].endswith("+lr = 2\n")
    assert b"evaluate.py" in everything_in(project.runs / "a/attempt-0004")


def _train(rank, folder):
    from single import tuned

    sys.argv[:] = ["train.py", f"--rank={rank}"]
    with tuned(git_patience=60)(folder, loggers=[]) as run:
        run.step()


def test_of_several_ranks_the_first_stores_it(project):
    project.commit({"train.py": ""})
    ranks(2, _train, project.runs / "a")
    found = sl.open_run(project.runs / "a").environment
    assert (found["argv"], found["git"]["diff"]) == (["train.py", "--rank=0"], "")


def test_secrets_are_masked_and_code_is_not(project, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "q1w2e3r4t5y6u7i8o9")
    masked = [
        f'login("{TOKEN}")',
        "  password: hunter2",
        "api_key = hunter2  # for now",
        'password: str = "hunter2"',
        'os.environ["WANDB_API_KEY"] = "hunter2"',
        'os.getenv("DB_PASSWORD", "hunter2")',
        f'wandb.login(key="{HEX}")',
        'wandb.login(key="hunter2")',
        'parser.add_argument("--api-key", type=str, default="hunter2")',
        'os.getenv("DB_PASSWORD", default="hunter2")',
        f"wandb login {HEX}",
        f"export OTHER_TOKEN={HEX}",
        'url = "postgres://me:hunter2@db.example.com/runs"',
        'headers = {"X": "q1w2e3r4t5y6u7i8o9"}',
        KEY_LINE,
        "-----BEGIN PRIVATE KEY-----",
        "hunter2=",
    ]
    kept = [
        "-----END PRIVATE KEY-----",
        "password = args.password",
        'api_key = os.environ["API_KEY"]',
        "    password: str",
        "load(name, token=args.hf_token)",
        'pad_token = "[PAD]"',
        'rows.sort(key="loss")',
        'parser.add_argument("--sort-key", default="loss")',
        'parser.add_argument("--password"), parser.add_argument("--user", default="me")',
        f'revision = "{HEX[::-1]}"',
    ]
    project.commit({"train.py": "", ".env": "A=1\n"})
    project.write({"train.py": "\n".join([*masked, *kept, ""]), ".env": "A=hunter2\n"})
    urls = ["--db", "mysql://me:hunter2@db.example.com", "https://example.com/a?token=" + HEX]
    monkeypatch.setattr(sys, "argv", ["t.py", "--password", "hunter2", f"hub={TOKEN}", *urls])

    found = project.run("a")
    assert found["argv"][:4] == ["t.py", "--password", "***", "hub=***"]
    lines = [line[1:] for line in found["git"]["diff"].splitlines()][-len(masked + kept) :]
    assert ["***" in line for line in lines[: len(masked)]] == [True] * len(masked)
    assert lines[len(masked) :] == kept
    stored = everything_in(project.runs).decode()
    assert [s for s in ("hunter2", TOKEN, HEX, KEY_LINE, "q1w2e3r4") if s in stored] == []


def test_a_mirror_and_a_report_get_no_diff(project, tmp_path, diff):
    from steplog.cli.reporting import write_report

    project.commit({"train.py": "lr = 1\n"})
    project.run("b")
    project.write({"train.py": "unpublished_idea = 1\n"})
    mirror = f"file://{tmp_path}/bucket/a"
    local = project.run("a", mirror=mirror)
    write_report([str(project.runs)], str(tmp_path / "bucket/report.html"), [], None, False)
    assert "unpublished_idea" in local["git"]["diff"]
    assert b"unpublished_idea" not in everything_in(tmp_path / "bucket")

    remote = sl.open_run(mirror).environment
    assert remote["git"]["diff"] is None
    assert remote | {"git": None} == local | {"git": None}
    assert "The uncommitted edits differ." in diff(mirror, project.runs / "b")
    assert "arguments, code and packages" in diff(mirror, project.runs / "a")


def test_git_changes_nothing_and_runs_no_program_of_the_repository(project, tmp_path, monkeypatch):
    attributes = "*.py diff=own filter=own\n*.txt diff=other filter=long\n"
    project.commit({"a.py": "a = 1\n", "b.txt": "b\n", "same.py": "", ".gitattributes": attributes})
    spy = project.program("spy", f"touch {tmp_path}/ran; cat")
    drivers = "diff.external", "diff.own.command", "diff.other.textconv"
    for key in (*drivers, "filter.own.clean", "filter.long.process", "core.fsmonitor"):
        project.git("config", key, spy)
    project.git("config", "filter.own.required", "true")
    monkeypatch.setenv("GIT_EXTERNAL_DIFF", str(spy))
    monkeypatch.setenv("GIT_INDEX_FILE", str(tmp_path / "another"))
    project.write({"a.py": "a = 2\n", "b.txt": "c\n"})
    os.utime(project.root / "same.py", (1, 1))  # `git diff` would write this to the index.
    before = everything_in(project.root)

    found = project.run("a")["git"]["diff"]
    assert [line for line in found.splitlines() if line[:2] in ("+a", "+c")] == ["+a = 2", "+c"]
    assert "same.py" not in found
    assert everything_in(project.root) == before
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("limit", ["git_patience", "git_timeout"])
def test_a_git_that_hangs_holds_nothing_up_and_is_stopped(project, tmp_path, limit):
    commit = project.commit({"train.py": ""})
    project.program(
        "git", f"sleep 1000 & echo $! > {tmp_path}/new; mv {tmp_path}/new {tmp_path}/pid; wait"
    )
    started = tmp_path / "pid"
    with project.open("a", {"git_timeout": 1000, "git_patience": 1000, limit: 0.3}) as run:
        sl.log_averaged("loss", 1.0)
        run.step()
        run.flush()
        reader = sl.open_run(project.runs / "a")
        assert reader.series("loss").values.tolist() == [1.0]
        if limit == "git_patience":
            wait_for(started.exists)
    git = reader.environment["git"]
    assert (git["commit"], git["branch"], git["diff"]) == (commit, "main", None)
    assert git["note"].startswith("Git ")
    wait_for(lambda: not started.exists() or has_ended(int(started.read_text())))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_it_does_not_wait_for_whoever_else_holds_gits_output(project, tmp_path):
    """As a data loader's worker does, if it is forked while git starts."""
    project.commit({"train.py": ""})
    project.program("git", f"(while [ ! -e {tmp_path}/end ]; do sleep 0.05; done) &")
    try:
        assert project.run("a")["git"]["diff"] == ""
    finally:
        (tmp_path / "end").touch()


@pytest.mark.parametrize(
    ("before", "within"),
    [
        ("None", "os.fork() or os.execv('/bin/sh', command)"),
        ("os.fork() or os.execv('/bin/sh', command)", "None"),
        ("None", "(process := subprocess.Popen(command)).pid"),
    ],
    ids=["forked", "forked before the run", "spawned"],
)
def test_a_script_that_waits_gets_its_own_child(project, before, within):
    project.commit({"train.py": ""})
    gathered = "until [ -e r/attempt-0001/environment-000002.json ]; do sleep 0.01; done; sleep 0.1"
    script = f"""
    import os, psutil, subprocess, steplog as sl
    command = ["sh", "-c", {gathered!r}]
    child = {before}
    with sl.Run("r", loggers=[]):
        child = child or {within}
        assert os.wait() == (child, 0)
    assert psutil.Process().children() == []
    """
    python(script, project.root)


def test_opening_ends_where_the_gathering_gets_no_thread(project):
    project.commit({"train.py": ""})
    script = """
    import faulthandler, os, threading, steplog as sl
    faulthandler.dump_traceback_later(30, exit=True)
    def start(thread, start=threading.Thread.start):
        if thread.name == "steplog-environment":
            os.waitpid(os.fork() or os._exit(0), 0)
            raise RuntimeError("can't start new thread")
        start(thread)
    threading.Thread.start = start
    sl.Run("r", loggers=[]).close()
    """
    python(script, project.root)
    assert sl.open_run(project.root / "r").environment["argv"] == ["-c"]


def test_without_a_diff_it_says_why(project, monkeypatch, tmp_path):
    assert "no commit" in project.run("unborn")["git"]["note"]
    commit = project.commit({"train.py": ""})
    project.program("git", "echo 'fatal: dubious ownership' >&2; exit 128")
    assert project.run("refused")["git"]["note"] == "Git gave no diff: fatal: dubious ownership"
    monkeypatch.setenv("PATH", str(tmp_path / "nowhere"))
    git = project.run("missing")["git"]
    assert (git["commit"], git["diff"]) == (commit, None)
    assert "not on the PATH" in git["note"]
    monkeypatch.chdir(tmp_path)
    assert project.run("outside")["git"] is None
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(project.root / "train.py"), False)
    assert project.run("by its script")["git"]["commit"] == commit


def test_what_is_too_large_is_cut_and_a_small_edit_is_kept(project, monkeypatch):
    project.commit({"a.ipynb": "", "b.bin": b"\0", "train.py": "lr = 1\n"})
    project.write(
        {"a.ipynb": "output\n" * 200_000, "b.bin": b"\0\1", "train.py": b"lr = 2 # \xe9\n"}
    )
    monkeypatch.setattr(sys, "argv", ["train.py", *(f"shard-{i:09}" for i in range(10_000))])
    found = project.run("a")
    assert found["git"]["diff"].endswith("+lr = 2 # \\xe9\n")
    assert found["git"]["note"] == "The changes of 1 file are cut, to fit in 512 KiB."
    assert found["cut"] == ["The arguments are cut after the first 4,096."]  # 16 characters each.
    assert len(everything_in(project.runs)) < 200_000

    monkeypatch.setattr(edits, "_MOST_READ", 100_000)
    assert project.run("b")["git"]["note"].startswith("The diff is cut after 1 file.")


def test_a_damaged_file_is_reported_and_the_rest_is_read(project):
    project.commit({"train.py": ""})
    project.run("a")
    (project.runs / "a/attempt-0001/environment-000002.json").write_text('{"git": 3}')
    with pytest.warns(RuntimeWarning, match="environment-000002.json"):
        assert sl.open_run(project.runs / "a").environment["argv"] == ["train.py"]


def test_a_file_that_cannot_be_written_costs_no_row(project, monkeypatch, caplog):
    from steplog.store.write.disk import AttemptFiles

    def put(self, name, data, put=AttemptFiles.put):
        if name.startswith("environment"):
            raise OSError("No room")
        put(self, name, data)

    monkeypatch.setattr(AttemptFiles, "put", put)
    assert project.run("a") == {}
    reader = sl.open_run(project.runs / "a")
    assert (reader.status, len(reader.series("loss"))) == ("finished", 1)
    assert caplog.text.count("environment-000002.json could not be saved") == 1
