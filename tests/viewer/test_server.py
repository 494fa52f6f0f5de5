import json
import math
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time

import fsspec
import httpx
import numpy as np
import pytest
from single import tuned
from starlette.testclient import TestClient

import steplog as sl
from steplog._base.settings import DEFAULT, Settings
from steplog.store.format import crashes
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event, LogRecord
from steplog.store.write.writer import Writer
from steplog.viewer import make_app, serve
from steplog.viewer.app import build
from steplog.viewer.catalog import RunIndex


def begin(path, step=None, settings=DEFAULT, **config):
    writer = Writer(
        path, name=None, config=config, rank_count=2, append=False, warn=print, settings=settings
    )
    writer.begin(step, step)
    return writer


def add(writer, pairs, **flags):
    for step, values in pairs:
        writer.add_rows(Rows.single(step, 1000.0 + step, values, "window", **flags))
    assert writer.barrier(False).wait(60)
    return writer


def end(writer, status="finished"):
    assert writer.close(status).wait(60)
    writer.join(60)


def client(path, **options):
    return TestClient(make_app(path, **options), base_url="http://localhost")


def tuned_client(path, **settings):
    app = build(RunIndex([path], Settings(**settings)), None, [])
    return TestClient(app, base_url="http://localhost")


def get(web, route, **params):
    response = web.get(f"api/{route}", params=params)
    assert response.status_code == 200, response.text
    return json.loads(response.text, parse_constant=pytest.fail)


def line(web, **params):
    return get(web, "series", **{"run": "a", "name": "y"} | params)["series"][0]


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def test_the_band_keeps_a_spike_and_zoom_reaches_single_points(tmp_path):
    values = np.random.default_rng(0).random(10_000)
    values[7001], values[333] = 50, math.nan
    end(add(begin(tmp_path / "a"), ((i, {"y": v, "k": 3.0 * i}) for i, v in enumerate(values))))
    web = client(tmp_path)
    whole = line(web, points=100)
    buckets = np.split(values, range(128, 10_000, 128))
    assert whole["value"] == pytest.approx([np.nanmean(b) for b in buckets])
    assert whole["high"] == [np.nanmax(b) for b in buckets]
    assert whole["low"] == [np.nanmin(b) for b in buckets]
    assert whole["high_step"][7001 // 128] == 7001
    assert [(m["step"], m["value"]) for m in whole["nonfinite"]] == [(333, "NaN")]
    for x, low, high in ("step", 7000, 7002), ("time", 8000, 8002), ("series:k", 21000, 21006):
        near = line(web, x=x, x_min=low, x_max=high)
        assert (near["exact"], near["value"]) == (True, values[6999:7004].tolist())
        assert (near["x"][1], near["x"][-2]) == (low, high)
    summary = get(web, "summary", name="y")["runs"]["a"]["y"]
    assert (summary["max"], summary["max_step"], summary["last"]) == (50, 7001, values[-1])


def test_stored_extremes_and_the_worst_rank_are_in_the_band(tmp_path):
    writer = begin(tmp_path / "a")
    for step in range(64):
        rows = Rows.single(step, 0.0, {"y": 1.0}, "window")
        rows.low, rows.high = np.array([0.5]), np.array([9.0 if step == 40 else 1.5])
        rows.high_rank = np.array([step == 40], np.int32)
        writer.add_rows(rows)
    end(writer)
    got = line(client(tmp_path), points=2)
    assert [got[k] for k in ("value", "low", "high")] == [[1, 1], [0.5, 0.5], [1.5, 9]]
    assert got["rank"] == [0, 1]


@pytest.mark.parametrize("seed", range(8))
def test_live_updates_add_up_to_what_the_store_holds(tmp_path, seed):
    eager = Settings(worth_sealing=1)
    rng, step = random.Random(seed), 1
    writer = add(begin(tmp_path / "a", None, eager), [(1, {"y": 0.0})])
    web, shown, cursor, partial = tuned_client(tmp_path, fewest_buckets=64), [], "", 0
    for _ in range(40):
        action = rng.choice(["more"] * 4 + ["provisional", "again", "resume", "nothing"])
        steps = range(step + 1, step + rng.randint(2, 30))
        if action == "resume":
            end(writer, rng.choice(["finished", "failed"]))
            writer = begin(tmp_path / "a", step := rng.randint(step // 2 + 1, step), eager)
        steps = {"again": [rng.randint(1, step)], "resume": [], "nothing": []}.get(action, steps)
        pairs = [(s, {"y": float(rng.randrange(100))}) for s in steps]
        add(writer, pairs, provisional=action == "provisional")
        step = steps[-1] if action == "more" else step
        got = line(web, points=20, cursor=cursor)
        cursor, partial = got["cursor"], partial + (got["from"] is not None)
        shown = [b for b in shown if got["from"] is not None and b[0] < got["from"]]
        shown += zip(*(got[k] for k in ("step", "n", "low", "high", "value")), strict=True)
        stored = sl.open_run(tmp_path / "a").series("y")
        keys, expected = stored.steps // got["width"], []
        for key in np.unique(keys):
            v = stored.values[keys == key]
            expected.append((stored.steps[keys == key][0], len(v), v.min(), v.max(), v.mean()))
        assert shown == expected
    end(writer)
    assert partial > 20


def test_an_update_holds_only_the_new_points(tmp_path):
    writer = add(begin(tmp_path / "a"), ((i, {"y": 1.0}) for i in range(500)))
    web = client(tmp_path)
    cursor = line(web)["cursor"]
    assert line(web, cursor=cursor)["step"] == []
    add(writer, [(500, {"y": 2.0})], provisional=True, missing=(1,))
    got = line(web, cursor=cursor)
    assert (got["from"], got["value"], got["provisional"][0]["missing"]) == (500, [2], [1])
    end(add(writer, [(500, {"y": 3.0})]))
    got = line(web, cursor=got["cursor"])
    assert (got["from"], got["value"], got["provisional"]) == (500, [3], [])


def test_the_table_follows_runs_that_come_break_and_start_again(tmp_path):
    end(add(begin(tmp_path / "a", optim={"lr": 0.1}), [(5, {"y": 1.0})]))
    (tmp_path / "new/attempt-0001").mkdir(parents=True)
    (tmp_path / "new/attempt-0001/manifest.json").write_text('{"format_version": 99}')
    web = client(tmp_path)
    table = get(web, "runs")
    good, bad = table["runs"]
    assert (good["step"], good["config"], bad["status"]) == (5, {"optim.lr": 0.1}, "unreadable")
    first, second = get(web, "series", run=["new", "a"], name="y")["series"]
    assert ("Upgrade steplog" in first["error"], second["value"]) == (True, [1])
    assert get(web, "runs", since=table["cursor"])["runs"] == []
    writer = add(begin(tmp_path / "b"), [(7, {"y": 1.0})])
    (fresh,) = until(lambda: get(web, "runs", since=table["cursor"])["runs"])
    assert (fresh["id"], fresh["status"], fresh["step"]) == ("b", "running", 7)
    end(writer)
    shutil.rmtree(tmp_path / "a")
    until(lambda: [run["id"] for run in get(web, "runs")["runs"]] == ["b", "new"])


@pytest.mark.parametrize("was_live", [False, True])
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_a_folder_made_anew_between_two_looks_is_read_anew(tmp_path, was_live, steps):
    old = add(begin(tmp_path / "old"), [(s, {"y": 1.0}) for s in (1, 2, 3)])
    if not was_live:
        end(old)
    shutil.copytree(tmp_path / "old", tmp_path / "runs/a")
    end(old)
    web = client(tmp_path / "runs")
    table, cursor = get(web, "runs"), line(web)["cursor"]
    assert get(web, "summary", name="y")["runs"]["a"]["y"]["last"] == 1
    shutil.rmtree(tmp_path / "runs/a")
    end(add(begin(tmp_path / "runs/a", lr=5), [(s + 1, {"y": 2.0}) for s in range(steps)]))
    (run,) = until(lambda: get(web, "runs", since=table["cursor"])["runs"])
    assert (run["step"], run["config"], run["status"]) == (steps, {"lr": 5}, "finished")
    got = line(web, cursor=cursor)
    assert (got["from"], got["value"]) == (None, [2] * steps)
    assert get(web, "summary", name="y")["runs"]["a"]["y"]["last"] == 2


@pytest.fixture
def resumed(tmp_path):
    """Steps 1 to 6 of value 1 with a stall at 2, then from a checkpoint 5 and 6 of value 2."""
    writer = add(begin(tmp_path / "a"), [(s, {"y": 1.0, "k": 10.0 * s}) for s in range(1, 7)])
    writer.add_event(Event(1002.0, 2, "stall", "rank 1 is behind", (1,), stacks={1: "in load"}))
    end(writer, "failed")
    end(add(begin(tmp_path / "a", 4), [(s, {"y": 2.0, "k": 10.0 * s}) for s in (5, 6)]))
    return client(tmp_path)


def test_a_hidden_attempt_is_given_on_request(resumed):
    assert line(resumed)["value"] == [1, 1, 1, 1, 2, 2]
    assert line(resumed, attempt=1)["value"] == [1] * 6
    assert line(resumed, attempt=2, x="series:k")["x"] == [50, 60]
    assert line(resumed, attempt=3)["absent"]


@pytest.mark.parametrize(("x", "stall", "restart"), [("step", 2, 4), ("series:k", 20, 40)])
def test_restarts_and_health_events_are_placed_on_the_axis(resumed, x, stall, restart):
    marks = get(resumed, "marks", run=["a", "gone"], x=x)["runs"]
    keys = "status", "restart", "hidden", "start_step", "last_step"
    first, second = marks["a"]["attempts"]
    assert [first[key] for key in keys] == ["failed", False, True, None, 6]
    assert [second[key] for key in keys] == ["finished", True, False, 4, 6]
    (event,) = marks["a"]["events"]
    assert (second["x"], event["x"], event["stacks"]) == (restart, stall, {"1": "in load"})
    assert "no run 'gone'" in marks["gone"]["error"]


def test_a_mirror_is_viewed_at_its_url_while_it_grows_and_resumes(tmp_path, request):
    Run = tuned(mirror_every=0.02)
    url, image = f"memory://{tmp_path.name}", sl.Image(np.eye(2))
    fsspec.filesystem("memory").mkdir(url)
    request.addfinalizer(lambda: fsspec.filesystem("memory").rm(url, recursive=True))
    web = client(url)
    with Run(tmp_path / "local", mirror=f"{url}/a", loggers=[], health=False) as run:
        for values in [1], [1, 2]:
            sl.log_averaged("y", values[-1])
            run.step()
            until(lambda v=values: get(web, "runs") and line(web).get("value") == v)
        assert get(web, "runs")["runs"][0]["status"] == "running"
        sl.log("done")
        run.write({"i": image})
    until(lambda: get(web, "runs")["runs"][0]["status"] == "finished")
    assert get(web, "logs", run="a")["lines"][-1]["message"] == "done"
    assert (
        web.get(get(web, "media", run="a", name="i")["items"][0]["url"]).content == image.to_png()
    )
    with Run(tmp_path / "local", mirror=f"{url}/a", loggers=[], health=False) as run:
        run.rewind(1)
        sl.log_averaged("y", 7)
        run.step()
    until(lambda: get(web, "runs") and line(web)["value"] == [1, 7])


def test_logs_page_filter_seek_and_follow(tmp_path):
    writer = begin(tmp_path / "a")
    for i in range(500):
        writer.add_logs(
            [LogRecord(float(i), i, i % 2, "INFO" if i % 100 else "ERROR", "t", f'Line "{i}"')]
        )
    add(writer, [])
    web = tuned_client(tmp_path, log_block=300)

    def steps(**params):
        return [one["step"] for one in get(web, "logs", run="a", **params)["lines"]]

    last = page = get(web, "logs", run="a", limit=70)
    seen = page["lines"]
    while page["before"]:
        page = get(web, "logs", run="a", limit=70, before=page["before"])
        seen = page["lines"] + seen
    assert [one["step"] for one in seen] == list(range(500))
    assert steps(level="warning") == [0, 100, 200, 300, 400]
    assert steps(rank=1, limit=2) == [497, 499]
    assert steps(search='line "42"') == [42]
    assert steps(step=250, limit=4) == [248, 249, 250, 251]
    writer.add_logs([LogRecord(500.0, 500, 0, "INFO", "t", "new")])
    end(writer)
    assert steps(after=last["after"]) == [500]


def test_a_ranks_late_and_crash_lines_take_their_place_in_time_once(tmp_path):
    writer, now = begin(tmp_path / "a"), time.time()
    said = [LogRecord(now + i, i, i % 2, "INFO", "t", f"line {i}") for i in range(5)]
    for record in said[0], said[2], said[1], said[4]:
        writer.add_logs([record])
    end(writer, "failed")
    crashes.write(tmp_path / "a", 1, [said[1], said[3]], "ValueError: bad batch")
    web = client(tmp_path)
    assert get(web, "runs")["runs"][0]["error"] == "ValueError: bad batch"
    assert [one["step"] for one in get(web, "logs", run="a")["lines"]] == [0, 1, 2, 3, 4]
    assert [one["step"] for one in get(web, "logs", run="a", rank=1)["lines"]] == [1, 3]


def test_a_job_that_left_only_a_crash_file_is_a_failed_run_with_its_lines(tmp_path):
    web = client(tmp_path)
    for error in "first try", "second try":
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        crashes.write(tmp_path / "a", 3, [LogRecord(5.0, 0, 3, "ERROR", "t", error)], error)
        until(lambda e=error: [run["error"] for run in get(web, "runs")["runs"]] == [e])
        assert get(web, "runs")["runs"][0]["status"] == "failed"
        lines = get(web, "logs", run="a")["lines"]
        assert [(one["rank"], one["message"]) for one in lines] == [(3, error)]


@pytest.mark.parametrize("sealed", [False, True])
def test_histograms_images_and_text_are_typed_and_served(tmp_path, sealed):
    settings = Settings(worth_sealing=1 if sealed else 2**30)
    image = sl.Image(np.eye(4))
    values = {"h": sl.Histogram([0, 1, 4], [2, 6]), "i": image, "t": "<b>", "y": 1.0}
    end(add(begin(tmp_path / "a", None, settings), [(1, values), (2, values)]))
    assert bool(list(tmp_path.rglob("*.parquet"))) == sealed
    web = client(tmp_path)
    types = {one["name"]: one["type"] for one in get(web, "names", run="a")["names"]}
    assert types == {"h": "histogram", "i": "image", "t": "text", "y": "scalar"}
    assert get(web, "histograms", run="a", name="h", bins=2)["counts"] == [[4, 4]] * 2
    assert get(web, "media", run="a", name="t")["items"][0]["text"] == "<b>"
    url = get(web, "media", run="a", name="i")["items"][0]["url"]
    assert web.get(url).content == image.to_png()
    assert line(web)["value"] == [1, 1]


def test_links_do_not_lead_out_of_the_roots(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    for path in root / "a", outside:
        end(add(begin(path), [(1, {"i": sl.Image(np.eye(2))})]))
    (outside / "metrics.csv").write_text("step,y\n1,2\n")
    (root / "linked").symlink_to(outside)
    (root / "metrics.csv").symlink_to(outside / "metrics.csv")
    shutil.rmtree(root / "a/attempt-0001/images")
    (root / "a/attempt-0001/images").symlink_to(outside / "attempt-0001/images")
    (root / "a/debug.log").symlink_to(outside / "metrics.csv")  # As W&B leaves one.
    web = client(root)
    table = get(web, "runs")
    assert [run["id"] for run in table["runs"]] == ["a"]
    named = {problem.partition(" is a link")[0] for problem in table["problems"]}
    assert named == {str(root / "linked"), str(root / "metrics.csv")}
    assert web.get(get(web, "media", run="a", name="i")["items"][0]["url"]).status_code == 404
    assert web.get("api/config?run=../outside").status_code == 404
    assert web.get("api/image?run=a&file=../outside/metrics.csv").status_code == 400
    assert web.get("static/%2e%2e/api.py").status_code == 404


def test_links_within_a_root_that_is_itself_a_link_are_followed_once(tmp_path):
    end(add(begin(tmp_path / "real/a"), [(1, {"y": 1.0})]))
    for link, target in ("root", "real"), ("real/latest", "real/a"), ("real/a/up", "real"):
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "real/knot").symlink_to("knot")
    web = client(tmp_path / "root")
    table = get(web, "runs")
    assert ([run["id"] for run in table["runs"]], table["problems"]) == (["a"], [])
    assert line(web)["value"] == [1]


@pytest.mark.parametrize(("path", "config"), [("", {"lr": 0.5}), ("metrics.csv", {})])
def test_a_foreign_log_has_the_config_beside_it_only_if_that_is_in_the_root(tmp_path, path, config):
    (tmp_path / "metrics.csv").write_text("step,y\n1,2\n")
    (tmp_path / "hparams.yaml").write_text("lr: 0.5\n")
    with client(tmp_path / path) as web:
        assert line(web, run="metrics.csv")["value"] == [2]
        assert get(web, "config", run="metrics.csv")["config"] == config
        assert get(web, "runs")["problems"] == []


def test_a_foreign_log_is_converted_again_when_it_changes(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,y\n1,2\n")
    with client(tmp_path) as web:
        (run,) = get(web, "runs")["runs"]
        assert line(web, run=run["id"])["value"] == [2]
        (tmp_path / "metrics.csv").write_text("step,y\n1,2\n2,5\n")
        until(lambda: get(web, "runs") and line(web, run=run["id"])["value"] == [2, 5])
    assert os.listdir(tmp_path) == ["metrics.csv"]


def test_only_known_hosts_or_the_token_get_in(tmp_path):
    web = client(tmp_path, allow_hosts=["hub.test"])
    for host, status in ("127.0.0.1:9", 200), ("[::1]", 200), ("hub.test:1", 200), ("x.test", 403):
        assert web.get("api/runs", headers={"host": host}).status_code == status
    assert web.post("api/runs").status_code == 405
    assert web.get("api/series?points=many").status_code == 400
    script = web.get("bokeh/bokeh.min.js")
    assert "script-src 'self';" in script.headers["content-security-policy"]
    assert web.get(script.url, headers={"if-none-match": script.headers["etag"]}).status_code == 304
    web = client(tmp_path, token="secret")
    assert [web.get(u).status_code for u in ("api/runs", "/?token=wrong")] == [401, 401]
    assert web.get("/", headers={"accept": "text/html"}).text.startswith("This viewer needs its")
    assert web.get("/?token=secret&x=1", follow_redirects=False).headers["location"] == "./?x=1"
    assert web.get("api/runs").status_code == 200


def test_another_host_gets_a_token_and_ctrl_c_is_quiet(tmp_path):
    code = "import sys, steplog.viewer as v; v.serve(sys.argv[1], '127.0.0.2', 0)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as server:
        try:
            base, query = server.stdout.readline().split()[2].split("?")
            assert httpx.get(f"{base}api/runs", trust_env=False).status_code == 401
            assert httpx.get(f"{base}api/runs?{query}", trust_env=False).status_code == 200
            server.send_signal(signal.SIGINT)
            assert (server.communicate(timeout=60), server.returncode) == (("", ""), 0)
        finally:
            server.kill()


def test_a_taken_port_or_a_missing_path_says_so(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError, match="in use"):
        serve(tmp_path, port=taken.getsockname()[1])
    with pytest.raises(FileNotFoundError, match="There is nothing at"):
        serve(tmp_path / "absent")
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(ValueError, match="no TensorBoard event file"):
        make_app(tmp_path / "train.py")
