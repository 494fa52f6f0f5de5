"""`ls`, `show`, the report, the viewer and the reader say the same of awkward runs."""

import json
import re
import shutil
from contextlib import suppress
from math import nan

import pytest
from single import start
from starlette.testclient import TestClient
from typer.testing import CliRunner

import steplog as sl
from steplog.cli.app import app
from steplog.store.format import crashes
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event, LogRecord
from steplog.store.write.writer import Writer
from steplog.viewer import make_app

SCORE = "val/acc_norm"
# By folder: label, status, health, step, best score, and whether something is missing.
EXPECTED = {
    ".cache/kept": ("kept", "finished", None, 1, 3, False),
    "ahead": ("ahead", "finished", None, 3, 2, False),
    "appended": ("appended", "finished", None, 100, 100, False),
    "crash-only": ("crash-only", "failed", None, None, None, False),
    "diverged": ("diverged", "finished", "nonfinite", 3, 7, False),
    "named": ("wide net", "finished", None, 3, 9, False),
    "pruned": ("pruned", "finished", None, 3, 4, True),
    "rolled-back": ("rolled-back", "finished", None, 3, 6, False),
    "side-job": ("trainer", "failed", None, 2, 8, False),
    "stalled": ("stalled", "running", "stalled", 2, 5, False),
}


def train(run, scores):
    for score in scores:
        sl.log_averaged(SCORE, score)
        run.step()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for folder, scores, options in (
        (".cache/kept", [3], {}),
        (".importing-1/run", [3], {}),
        ("appended", range(1, 101), {}),
        ("appended", [1] * 5, {"append": True}),
        ("diverged", [2, 7, nan], {}),
        ("named", [2, 9, 4], {"name": "wide net"}),
        ("pruned", [1, 50], {}),
    ):
        with start(root / folder, **options) as run:
            train(run, scores)
    with start(root / "pruned") as run:
        run.rewind(2)
        train(run, [4])
    shutil.rmtree(root / "pruned/attempt-0001")
    with start(root / "ahead") as run:
        train(run, [1, 2])
        run.step()
        for batch in range(10):
            run.write({"test/batch": batch}, step=batch + 50)
    with start(root / "rolled-back") as run:
        train(run, [1, 2, 50, 60, nan])
        run.rewind(2)
        train(run, [6])
    with suppress(ZeroDivisionError), start(root / "side-job", name="trainer") as run:
        train(run, [1, 2])
        raise ZeroDivisionError
    with start(root / "side-job", name="evaluation") as run:
        run.write({SCORE: 8}, step=40)
    crashes.write(root / "crash-only", 1, [LogRecord(5.0, 0, 1, "ERROR", "t", "no")], "no")
    (root / "no-run").mkdir()
    (root / "no-run/crash-report.json").write_text("{}")
    live = Writer(root / "stalled", name=None, config={}, rank_count=1, append=False, warn=print)
    live.begin(None, None)
    for step, score in (1, 5), (2, 4):
        live.add_rows(Rows.single(step, 0.0, {SCORE: score}, "window"))
    live.add_event(Event(0.0, 2, "stall", "Step 3 has not ended."))
    assert live.barrier(False).wait(60)
    yield root
    assert live.close("finished").wait(60)


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def facts(run):
    return run["name"], run["status"], run["health"], run["step"]


def test_ls_and_show(root):
    found = {}
    for run in json.loads(command("ls", root, "--json")):
        shown = json.loads(command("show", run["path"], "--json"))
        assert facts(shown) == facts(run)
        best = run["best"][0]["value"] if run["best"] else None
        found[run["path"].removeprefix(f"{root}/")] = *facts(run), best, bool(shown["damage"])
    assert found == EXPECTED


def test_the_viewer(root):
    web, found = TestClient(make_app(root), base_url="http://localhost"), {}
    summaries = web.get("api/summary", params={"name": SCORE}).json()["runs"]
    for run in web.get("api/runs").json()["runs"]:
        best = summaries[run["id"]].get(SCORE, {}).get("best")
        found[run["id"]] = *facts(run), best, bool(run["damage"])
    assert found == EXPECTED


def test_the_report_and_the_table_of_ls(root):
    table = re.search("<table>.*?</table>", command("report", root, "-o", "-"))[0]
    rows = [re.findall("<t[dh] .*?</t[dh]>", row) for row in table.split("</tr>")[:-1]]
    reported = [[re.sub("<.*?>", "", cell) for cell in row] for row in rows]
    assert reported[0] == ["run", "status", "step", f"max {SCORE}"]
    assert reported[1:] == [
        [
            label,
            status + f" ({health})" * bool(health),
            str(step or "-"),
            str(best or "-") + " (now nan)" * (health == "nonfinite"),
        ]
        for label, status, health, step, best, _ in EXPECTED.values()
    ]
    listed = [re.split("  +", line) for line in command("ls", root).splitlines()]
    assert sorted(row[:3] + row[4:] for row in listed) == sorted(reported)


def test_the_reader(root):
    found = [(run.path, run.name, run.status, bool(run.damage)) for run in sl.list_runs(root)]
    assert found == [(str(root / key), *row[:2], row[-1]) for key, row in EXPECTED.items()]


def test_runs_that_share_a_name_go_by_their_folders(tmp_path):
    for folder, name in ("x/a", "same"), ("y/a", "same"), ("z", "own"):
        start(tmp_path / folder, name=name).close()
    lines = command("ls", tmp_path, "--sort", "run").splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["own", "x/a", "y/a"]


def test_a_live_run_that_wrote_ahead_is_at_its_trainers_step(tmp_path):
    with start(tmp_path, {"heartbeat_every": 3600}) as run:
        train(run, [1, 2])
        run.write({"test/batch": 1}, step=50)
        run.flush()
        run.update_config({"lr": 1})  # This writes the manifest, as a heartbeat does.
        run.flush()
        train(run, [3])
        run.write({"test/batch": 1}, step=51)
        run.flush()
        assert json.loads(command("ls", tmp_path, "--json"))[0]["step"] == 3
