"""What the run table says of other tools' logs that nobody has charted."""

import json
import os
import threading

from viewer.test_server import client, get, line, tuned_client, until

from steplog.importers.following.live_copy import LiveCopy


def test_a_log_that_grows_has_a_fresh_row_and_ends_by_itself(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"step": 1, "y": 2}\n')
    os.utime(path, (1e9, 1e9))
    with tuned_client(tmp_path, lost_after=1000) as web:

        def row(**facts):
            (found,) = get(web, "runs")["runs"]
            return facts.items() <= found.items()

        until(lambda: row(status="finished", step=1, updated=1e9))
        for step in 2, 3:
            with path.open("a") as file:
                file.write(json.dumps({"step": step, "y": step}) + "\n")
            changed = path.stat().st_mtime
            until(lambda s=step, c=changed: row(status="running", step=s, updated=c, created=1e9))
        with path.open("a") as file:
            file.write("oops\n")
        until(lambda: row(status="unreadable"))
        assert "line 4" in get(web, "runs")["runs"][0]["error"]
        path.write_text('{"step": 1, "y": 7}\n')
        os.utime(path, (1e9, 1e9))
        until(lambda: row(status="finished", step=1, error=None))
        assert line(web, run="a.jsonl")["value"] == [7]


def test_a_filter_says_that_logs_are_unread_and_then_finds_them(tmp_path, monkeypatch):
    for i in range(6):
        (tmp_path / f"r{i}").mkdir()
        (tmp_path / f"r{i}" / "metrics.csv").write_text("step,y\n1,2\n")
        (tmp_path / f"r{i}" / "hparams.yaml").write_text(f"lr: {i}\n")
    gate, update = threading.Event(), LiveCopy.update
    monkeypatch.setattr(LiveCopy, "update", lambda *a: gate.wait(60) and update(*a))
    monkeypatch.setattr("steplog.viewer.catalog._FOR_A_FILTER", 0)
    with client(tmp_path) as web:
        early = get(web, "selection", find="lr>1 status=oops")["problems"]
        gate.set()
        assert "6 logs are still being read" in early[0]
        assert [problem.partition(":")[0] for problem in early[1:]] == ["status=oops"]
        found = until(lambda: not (s := get(web, "selection", find="lr>1"))["problems"] and s)
    passed = sorted(run["label"] for run in found["runs"] if run["passed"])
    assert passed == ["r2", "r3", "r4", "r5"]
