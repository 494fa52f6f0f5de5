"""The commands, the viewer and the mirror on a run with attaches."""

import csv
import json
import shutil

import pytest
from launch import stored, until
from single import in_thread, start
from starlette.testclient import TestClient
from typer.testing import CliRunner

import steplog as sl
from steplog.cli.app import app
from steplog.store.write import neighbours
from steplog.viewer import make_app

QUICK = {"mirror_every": 0.05, "mirror_retry": 0.02, "mirror_start": 60}


def cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def train(folder, steps, settings=None, **options):
    run = start(folder, settings, health=False, **options)
    for _ in range(steps):
        sl.log_averaged("loss", 1.0)
        run.step()
    run.flush()
    return run


def actor(folder, name="a", **options):
    return in_thread(lambda: sl.attach(folder, name, **options))


def play(run, *returns):
    for value in returns:
        run.step()
        run.write({"return": value})
    run.flush()
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two steps of a trainer. One actor opens before it, fails, restarts and goes further."""
    folder = tmp_path_factory.mktemp("attached") / "run"
    first = play(actor(folder, "actor/10"), 1, 2)
    train(folder, 2).close()
    first.__exit__(KeyError, KeyError("no level"), None)
    play(actor(folder, "actor/10"), 3, 4).close()
    play(actor(folder, "actor/2"), 5).close()
    return folder


def test_ls_and_show_give_the_trainers_step_and_list_the_actors(folder):
    (listed,) = json.loads(cli("ls", folder, "--json"))
    assert (listed["status"], listed["step"]) == ("finished", 2)
    shown = cli("show", folder)
    assert "finished at step 2" in shown.splitlines()[0]
    assert "3 attaches" in shown
    assert [line.split(None, 1) for line in shown.partition("Attached\n")[2].splitlines()] == [
        ["actor/10", "finished at step 4, 2 attempts; last error: KeyError: 'no level'"],
        ["actor/2", "finished at step 1"],
    ]
    plain = json.loads(cli("show", folder, "--json"))
    assert (plain["error"], plain["hidden"], plain["attached"][0]["attempts"]) == (None, [], [1, 3])
    assert "Steps   1 to 2\n" in str(sl.open_run(folder))


def test_export_and_sync_have_every_episode(folder, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    rows = csv.DictReader(cli("export", folder, "-m", "actor/10/*").splitlines())
    expected = [(step, step) for step in (1, 2, 3, 4)]
    assert [(int(row["step"]), float(row["value"])) for row in rows] == expected
    assert "sent 7 points" in cli("sync", folder, "--to", "tensorboard", "--dir", tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload().Tensors("actor/10/return")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in events] == expected


def test_the_viewer_follows_an_actor_across_a_fresh_start_and_marks_only_the_trainer(tmp_path):
    def get(route, **params):
        return web.get(f"api/{route}", params={"run": "r", **params}).json()

    def steps():
        get("runs")
        return get("series", name="a/return")["series"][0]["x"]

    living = play(actor(tmp_path / "r"), 1, 2)
    train(tmp_path / "r", 2).close()
    web = TestClient(make_app(tmp_path), base_url="http://localhost")
    assert steps() == [1, 2]
    train(tmp_path / "r", 1).close()
    play(living, 3)
    assert steps() == [3]
    play(living, 4).close()
    assert steps() == [3, 4]
    attempts = get("marks")["runs"]["r"]["attempts"]
    assert [(each["restart"], each["attached"]) for each in attempts] == [
        (False, {"name": "a"}),
        (False, None),
        (True, None),
    ]


def test_the_trainers_mirror_takes_live_attaches(tmp_path, caplog):
    url = (tmp_path / "mirror").as_uri()
    early = play(actor(tmp_path / "r", "early"), 1)
    with train(tmp_path / "r", 2, QUICK, mirror=url):
        late = play(actor(tmp_path / "r", "late"), 2)
        until(lambda: len(stored(url)) == 3)
        play(early, 3).close()
        play(late, 4).close()
    assert stored(url) == stored(tmp_path / "r")
    assert sum(map(len, stored(url).values())) == 6
    assert (sl.open_run(url).status, sl.open_run(url).damage, caplog.text) == ("finished", [], "")


def test_an_actor_on_a_new_machine_goes_on_from_the_mirror(tmp_path, caplog):
    url = (tmp_path / "mirror").as_uri()
    train(tmp_path / "trainer", 2, QUICK, mirror=url).close()
    play(actor(tmp_path / "first", mirror=url), 1, 2).close()
    play(actor(tmp_path / "second", mirror=url), 3).close()
    with sl.attach(tmp_path / "third", mirror=url) as run:
        run.write({"test": 1})
    assert stored(url) == {"loss": {1: 1, 2: 1}, "a/return": {1: 1, 2: 2, 3: 3}, "test": {2: 1}}
    assert sl.open_run(tmp_path / "second").attempts == [3]  # It fetches nothing.
    assert not caplog.text


def test_an_attach_with_a_mirror_leaves_the_other_attempts_to_their_own_senders(tmp_path):
    """If several processes claimed a number for one attempt, the mirror could have it twice."""
    url = (tmp_path / "mirror").as_uri()
    with train(tmp_path / "r", 1):
        play(actor(tmp_path / "r", mirror=url), 1).close()
    assert sl.open_run(url).attempts == [2]


def test_a_mirror_that_cannot_be_read_warns_that_the_counter_starts_again(tmp_path, caplog):
    (tmp_path / "mirror/attempt-0001").mkdir(parents=True)
    (tmp_path / "mirror/attempt-0001/manifest.json").write_text('{"format_version": 99}')
    run = actor(tmp_path / "r", mirror=(tmp_path / "mirror").as_uri())
    assert run.global_step == 0
    assert "may overwrite earlier steps" in caplog.text
    shutil.rmtree(tmp_path / "mirror/attempt-0001")


def test_heartbeats_do_not_read_the_manifests_of_killed_actors_again(tmp_path, monkeypatch):
    living = play(actor(tmp_path / "model"), 1)
    manifest = json.loads((tmp_path / "model/attempt-0001/manifest.json").read_text())
    living.close()
    for number in range(1, 21):
        (path := tmp_path / f"r/attempt-{number:04d}").mkdir(parents=True)
        (path / "manifest.json").write_text(json.dumps(manifest | {"pid": None, "heartbeat": 1}))
    reads, read = [], neighbours.read_manifest
    monkeypatch.setattr(neighbours, "read_manifest", lambda path: reads.append(path) or read(path))
    for run in (actor(tmp_path / "r"), train(tmp_path / "r", 1)):
        for _ in range(5):
            run.flush()  # which looks at the folder as a heartbeat does
        run.close()
    assert reads.count(tmp_path / "r/attempt-0001") == 2
