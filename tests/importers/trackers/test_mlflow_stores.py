import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from launch import script
from viewer.test_server import until

from steplog.importers import find_sources
from steplog.importers.trackers import mlflow_database
from steplog.viewer.catalog import RunIndex
from steplog.viewer.roster import Roster

QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    stores = (folder / "files/mlruns").as_uri(), "sqlite:///mlflow.db"
    done = script(Path(__file__).with_name("write_mlflow.py"), *stores, cwd=folder, env=QUIET)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def database(written, tmp_path):
    (tmp_path / "a #?%20").mkdir()
    return Path(shutil.copy(written / "mlflow.db", tmp_path / "a #?%20"))


def points(run, name, **options):
    series = run.series(name, **options)
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def check(done):
    runs = {name.removeprefix("my sweep/"): run for name, run in done.runs.items()}
    plain, resumed = runs.pop("plain"), runs.pop("resumed")
    assert (plain.name, plain.status, plain.notes) == ("plain", "finished", "why")
    assert plain.tags == ["best", "team=vision"]
    config = {"lr": 1e-5, "depth": 3, "sizes": [2, 3], "amp": True, "id": "007"}
    assert plain.config == config | {"opt/name": "größe"}
    expected = {0: 2.5, 10: np.nan, 20: np.inf, 30: -np.inf}
    np.testing.assert_equal(points(plain, "train/loss"), expected)
    assert plain.series("train/loss").times.tolist() == [1.7e9 + i for i in range(4)]
    assert points(plain, "stepless") == {0: 3, 1: 1, 2: 2}
    assert points(resumed, "loss") == {1: 0, 2: 1, 3: 4, 4: 5, 5: 6}
    assert points(resumed, "loss", attempt=1) == {1: 0, 2: 1, 3: 2, 4: 3}
    assert resumed.status == "interrupted"
    twins = {run.status: (run.name, run.names(), run.config) for run in runs.values()}
    assert twins == {"lost": ("twin", ["loss"], {}), "failed": ("twin", [], {"lr": 9})}
    assert done.said.count("deleted in MLflow") == 1


def test_a_folder_of_runs_needs_no_library(written, imported, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    done = imported(written / "files/mlruns")
    assert "my sweep/plain" in done.runs
    check(done)


def test_a_database_gives_the_same_runs(database, imported, monkeypatch):
    monkeypatch.setattr(mlflow_database, "_PAGE", 3)
    (database.parent / "params.yaml").write_text("of: the project")
    check(imported(database.parent))
    assert find_sources(f"sqlite:///{database}") == find_sources(database)


def test_an_old_database_is_not_migrated(database, imported):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(
            "DROP INDEX index_metrics_run_uuid; ALTER TABLE runs DROP COLUMN deleted_time;"
            "UPDATE alembic_version SET version_num = '181f10493468'"
        )
    check(imported(database))


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_whose_writer_was_killed_is_left_as_it_is(database, imported, tmp_path, mode):
    with closing(sqlite3.connect(database, isolation_level=None)) as connection:
        connection.executescript(
            f"UPDATE params SET value = '0' WHERE value = '9'; PRAGMA journal_mode = {mode};"
            "UPDATE params SET value = '9' WHERE value = '0';"
            "PRAGMA cache_size = 1; BEGIN; DELETE FROM metrics;"
            "UPDATE tags SET value = hex(zeroblob(20000))"
        )
        # What a kill would leave now, with and without the file that only processes share.
        shutil.copytree(database.parent, tmp_path / "killed")
        shutil.copytree(database.parent, tmp_path / "part", ignore=shutil.ignore_patterns("*-shm"))
    assert len(list((tmp_path / "part").iterdir())) == 2
    for folder in (tmp_path / "killed", tmp_path / "part", database.parent):
        check(imported(folder))


def test_faults_of_a_database_are_named(database, imported, monkeypatch):
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "mlflow.store.tracking.dbmodels.models", None)
        assert imported(database, code=1).said.count("pip install 'steplog[mlflow]'") == 1
    database.write_bytes(database.read_bytes()[:5000])
    assert "cannot be read as MLflow's database" in imported(database, code=1).said


def test_old_unordered_torn_and_damaged_lines(imported, tmp_path):
    (tmp_path / "metrics").mkdir()
    (tmp_path / "meta.yaml").write_text("start_time: 1\nname: old\nstatus: 3\n")
    (tmp_path / "metrics/before steps").write_bytes(b"1000 5\r\n\r\n2000 4\r\n")
    (tmp_path / "metrics/loss").write_text("1000 1 10 iris ab12\n1500 ? 15\n2000 2 20\n3000 3 3")
    (tmp_path / "metrics/threads").write_text(
        "".join(f"1 {s} {s}\n" for s in (1, 2, 3, 7, 4, 5, 6))
    )
    done = imported(tmp_path)
    assert points(done.runs["old"], "threads") == {step: step for step in range(1, 8)}
    assert points(done.runs["old"], "before steps") == {0: 5, 1: 4}
    assert points(done.runs["old"], "loss") == {10: 1, 20: 2}
    assert done.results["old"]["skipped"] == [
        "A damaged line ('loss', line 2).",
        "An unfinished last line ('loss', line 4).",
    ]


def test_the_viewer_calls_runs_by_their_names_and_finds_them_by_experiment(written):
    index = RunIndex([written / "files/mlruns"])
    try:
        roster = Roster(index)
        until(lambda: not roster.table("")["unread"])
        runs = roster.listed().selection("sweep/twin", [], [])["runs"]
    finally:
        index.close()
    twins = {f"twin-{run['id'].rpartition('/')[2][:8]}" for run in runs if run["passed"]}
    assert len(twins) == 2
    assert {run["label"] for run in runs} == {"plain", "resumed", *twins}


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO metrics (key, value, timestamp, step, is_nan, run_uuid) VALUES (1,1,1,1,0,?)",
        "INSERT INTO params (key, value, run_uuid) VALUES ('new', '1', ?)",
        "UPDATE tags SET value = 'audio' WHERE key = 'team' AND run_uuid = ?",
        "UPDATE runs SET status = 'RUNNING' WHERE run_uuid = ?",
    ],
)
def test_a_write_to_a_database_changes_only_its_own_run(database, change):
    before = {source.name: source for source in find_sources(database)}
    stamps = {source.stamp() for source in before.values()}
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(change, [before["plain"].part])
    changed = [source.name for source in find_sources(database) if source.stamp() not in stamps]
    assert changed == ["plain"]


def test_layers_that_were_logged_together_are_in_the_order_of_their_numbers(imported, tmp_path):
    (folder := tmp_path / ("a" * 32) / "metrics").mkdir(parents=True)
    (folder.parent / "meta.yaml").write_text("status: 3\n")
    for name in (names := ["l1", "l2", "l10"]):
        (folder / name).write_text("1700000000000 1.0 1\n")
    assert [run.names() for run in imported(tmp_path).runs.values()] == [names]
