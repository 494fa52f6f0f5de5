import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from launch import until
from single import python

import steplog as sl
from steplog._base.settings import Settings
from steplog.loggers.services.renaming import as_path


def delayed(seconds):
    return type("Delayed", (sl.MLflowLogger,), {"_SETTINGS": Settings(service_delay=seconds)})()


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(request, database, tmp_path, monkeypatch):
    """A client with an experiment of this test's own, which is the default one."""
    from mlflow import MlflowClient

    if getattr(request, "param", None) == "files":
        monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        database = (tmp_path / "mlruns").as_uri()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", str(tmp_path))
    client = MlflowClient()
    client.mine = client.create_experiment(str(tmp_path), str(tmp_path / "artifacts"))
    return client


SERVER = """
import os
from mlflow.server import app
from werkzeug.serving import make_server

def serve(environ, respond):
    if os.path.exists("down"):
        respond("503 Service Unavailable", [])
        return [b""]
    return app(environ, respond)

server = make_server("127.0.0.1", 0, serve, threaded=True)
print(server.port, flush=True)
server.serve_forever()
"""


@pytest.fixture
def server(client, monkeypatch):
    """MLflow's own server on the same store. It is down while the file "down" exists."""
    pytest.importorskip("flask")
    store = os.environ["MLFLOW_TRACKING_URI"]
    variables = {"_MLFLOW_SERVER_FILE_STORE": store, "_MLFLOW_SERVER_ARTIFACT_ROOT": "artifacts"}
    command, env = [sys.executable, "-c", SERVER], os.environ | variables
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            port = int(process.stdout.readline())
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
            monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
            yield
        finally:
            process.kill()


def only_run(client):
    [run] = client.search_runs([client.mine])
    return run


def points(client, key):
    history = client.get_metric_history(only_run(client).info.run_id, key)
    return sorted((point.step, point.value) for point in history)


def test_awkward_names_values_and_parameters_all_arrive(client, media):
    import mlflow

    config = {"opt": {"lr": 0.1}, "long": "x" * 7000, "a(b)": None, "opt.lr": 5} | {
        f"k{i}": i for i in range(120)
    }
    run = sl.Run("r", name="mine", config=config, loggers=[sl.MLflowLogger()], health=False)
    run.write({"t(s)": 1, "t[s]": 2, "nan": math.nan, "inf": math.inf, **media})
    run.write({f"m{i}": i for i in range(1100)})
    until(lambda: client.search_runs([client.mine]))
    assert mlflow.active_run() is None
    assert only_run(client).info.status == "RUNNING"
    until(lambda: len(only_run(client).data.params) == 124)
    run.update_config({"opt": {"lr": 0.2}})
    with pytest.raises(KeyboardInterrupt), run:
        raise KeyboardInterrupt
    until(lambda: only_run(client).info.status != "RUNNING")  # Closing was in a hurry.

    remote = only_run(client)
    metrics, parameters = remote.data.metrics, remote.data.params
    assert (remote.info.status, remote.info.run_name) == ("KILLED", "mine")
    assert sorted(value for key, value in metrics.items() if key.startswith("t_s_--")) == [1, 2]
    assert math.isnan(metrics["nan"])
    assert metrics["inf"] == sys.float_info.max
    assert [metrics[f"m{i}"] for i in range(1100)] == list(range(1100))
    assert metrics["spread/histogram.mean"] == pytest.approx(500)
    assert len(parameters) == 124
    assert parameters["opt.lr_"] == "5"
    assert parameters["long"] == "x" * 5997 + "..."
    assert (parameters["opt.lr"], remote.data.tags["config.opt.lr"]) == ("0.1", "0.2")
    files = {path.read_bytes() for path in Path("artifacts").rglob("000000000-*")}
    assert files == {b"hello", media["../pic"].to_png()}


def test_a_resume_and_syncs_add_to_one_run_and_repeat_nothing(client, train, sync, media):
    train([1, 2, 3], sl.MLflowLogger())
    train([30, 4], sl.MLflowLogger(), start=2, write=media | {"i": -math.inf, "n": math.nan})
    assert "sent 0 points" in sync("mlflow")
    train([5, 6], start=4, write=media)
    assert "sent 5 points" in sync("mlflow")
    assert "sent 0 points" in sync("mlflow")
    assert points(client, "loss") == [(1, 1), (2, 2), (3, 3), (3, 30), (4, 4), (5, 5), (6, 6)]
    assert only_run(client).info.status == "FINISHED"
    assert "sent 14 points" in sync("mlflow", "--project", "another")
    assert "sent 0 points" in sync("mlflow", "--project", os.environ["MLFLOW_EXPERIMENT_NAME"])


def test_a_sync_sends_what_an_outage_of_the_server_cut_off(client, server, sync, caplog):
    awkward = {"t(s)": math.nan, "inf": math.inf}
    config = {f"k{i}": "\N{GRINNING FACE}" * 7000 for i in range(20)}
    with sl.Run("r", config=config, loggers=[sl.MLflowLogger()], health=False) as run:
        run.write({"loss": 1, **awkward}, step=1)
        run.flush()
        until(lambda: client.search_runs([client.mine]) and points(client, "loss"))
        Path("down").touch()
        run.write({"loss": 2, **awkward}, step=2)
    assert caplog.text.count("MLflowLogger") == caplog.text.count("`steplog sync`") == 1
    assert "503" in sync("mlflow", code=1)
    Path("down").unlink()
    assert "sent 3 points" in sync("mlflow")
    assert "sent 0 points" in sync("mlflow")
    assert points(client, "loss") == [(1, 1), (2, 2)]
    remote = only_run(client)
    assert (remote.info.status, len(remote.data.params)) == ("FINISHED", 20)


def test_rows_go_in_batches_with_the_times_that_the_store_has(client, train, monkeypatch):
    sizes, log_batch = [], type(client).log_batch

    def counted(self, run_id, metrics, **options):
        sizes.append(len(metrics))
        log_batch(self, run_id, metrics, **options)

    monkeypatch.setattr(type(client), "log_batch", counted)
    train(range(2100), delayed(3600))
    assert sizes == [1000, 1000, 100]
    history = client.get_metric_history(only_run(client).info.run_id, "loss")
    stored = sl.open_run("r").series("loss").times
    assert sorted(point.timestamp for point in history) == sorted(int(t * 1000) for t in stored)


def test_an_artifact_that_cannot_be_kept_costs_no_number(client, train, caplog):
    Path("artifacts").touch()
    train([], sl.MLflowLogger(), write={"note": "hi", "loss": 1})
    assert points(client, "loss") == [(0, 1)]
    assert caplog.text.count("MLflowLogger") == 1


def test_a_sync_does_not_take_an_unset_uri_for_a_new_store(client, train, sync, monkeypatch):
    train([1], sl.MLflowLogger())
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert "Set MLFLOW_TRACKING_URI" in sync("mlflow", code=1)
    assert not Path("mlflow.db").exists()


def test_a_database_without_its_libraries_names_them(client, train, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "alembic", None)
    train([1], sl.MLflowLogger())
    assert caplog.text.count("pip install sqlalchemy alembic") == 1


def test_without_a_run_any_scalar_arrives_and_the_last_batch_is_sent_at_exit(client, tmp_path):
    script = """
        import numpy as np
        import steplog as sl

        sl.MLflowLogger().log_metrics({"a": np.array([[0.5]]), "b": -10**400}, np.int64(3))
    """
    python(script, tmp_path)
    assert (points(client, "a"), points(client, "b")) == ([(3, 0.5)], [(3, -sys.float_info.max)])


def test_a_row_is_sent_without_waiting_for_another(client, monkeypatch):
    sent, log_batch = threading.Event(), type(client).log_batch
    monkeypatch.setattr(type(client), "log_batch", lambda *a, **k: (log_batch(*a, **k), sent.set()))
    logger = delayed(0.01)
    logger.log_metrics({"loss": 0.5}, 7)
    assert sent.wait(60)
    assert points(client, "loss") == [(7, 0.5)]
    logger.finalize()
    assert only_run(client).info.status == "FINISHED"


def test_a_batch_whose_answer_was_lost_arrives_once(client, train, monkeypatch):
    from mlflow import MlflowException

    faults, log_batch = [MlflowException("timed out")], type(client).log_batch

    def flaky(*arguments, **options):
        log_batch(*arguments, **options)
        if faults:
            raise faults.pop()

    monkeypatch.setattr(type(client), "log_batch", flaky)
    train([1, 2], sl.MLflowLogger())
    assert not faults
    assert points(client, "loss") == [(1, 1), (2, 2)]
    assert only_run(client).info.status == "FINISHED"


def histories(client):
    """Each metric's points, by its key without the digest."""
    return {key.split("--")[0]: points(client, key) for key in only_run(client).data.metrics}


@pytest.mark.parametrize("client", ["files"], indirect=True)
@pytest.mark.parametrize("served", [False, True])
def test_a_file_store_gets_a_name_and_one_below_it_in_either_order(
    client, served, request, train, sync, caplog
):
    if served:
        request.getfixturevalue("server")
    row = {"loss/aux": 7, "acc/top/5": 8, "acc": 9}
    logger = sl.MLflowLogger(tags={"t": "a", "t/u": "b"})
    train([1], logger, write=row, config={"p/q": 1, "p": 2})
    assert caplog.text.count("MLflowLogger") == caplog.text.count("file store") == 1
    train([2], sl.MLflowLogger(), start=1, write=dict(reversed(row.items())))
    train([3], start=2, write=row | {"acc/top": 6})
    assert "sent 5 points" in sync("mlflow")
    assert "sent 0 points" in sync("mlflow")
    assert histories(client) == {
        "loss": [(1, 1), (2, 2), (3, 3)],
        "loss_aux": [(1, 7), (2, 7), (3, 7)],
        "acc/top/5": [(1, 8), (2, 8), (3, 8)],
        "acc": [(1, 9), (2, 9), (3, 9)],
        "acc_top": [(3, 6)],
    }
    remote = only_run(client)
    assert sorted(remote.data.params.values()) == ["1", "2"]
    assert {"a", "b"} < set(remote.data.tags.values())
    assert remote.info.status == "FINISHED"


@pytest.mark.parametrize("client", ["files"], indirect=True)
def test_a_sync_completes_a_histogram_that_arrived_in_part(client, train, sync):
    train([], write={"h": sl.Histogram([0, 2], [4])})
    run_id = client.create_run(client.mine).info.run_id
    client.log_metric(run_id, "h/histogram.min", 0.0, step=0)
    assert "sent 1 point " in sync("mlflow", "--id", run_id)
    assert "sent 0 points" in sync("mlflow", "--id", run_id)
    assert points(client, "h/histogram.min") == [(0, 0)]
    assert points(client, "h/histogram.max") == [(0, 2)]


def test_a_sync_gives_each_point_its_own_time_and_the_run_its_name_and_config(client, train, sync):
    train([1], write={"late": 2}, name="mine", config={"lr": 0.1})
    sync("mlflow")
    remote = only_run(client)
    assert (remote.info.run_name, remote.data.params) == ("mine", {"lr": "0.1"})
    for name in ("loss", "late"):
        [point] = client.get_metric_history(remote.info.run_id, name)
        assert point.timestamp == int(sl.open_run("r").series(name).times[0] * 1000)


def test_a_database_gets_a_name_and_one_below_it_as_they_are(client, train, caplog):
    train([1], sl.MLflowLogger(), write={"loss/aux": 7})
    assert only_run(client).data.metrics == {"loss": 1, "loss/aux": 7}
    assert "MLflowLogger" not in caplog.text


def test_the_run_that_the_environment_names_gets_the_first_folders_rows(client, train, monkeypatch):
    train([1], sl.MLflowLogger())
    earlier = only_run(client).info.run_id
    handed, named = (client.create_run(client.mine).info.run_id for _ in range(2))
    monkeypatch.setenv("MLFLOW_RUN_ID", handed)
    train([2], sl.MLflowLogger(tags={"kind": "mine"}), start=1)
    with sl.Run("another", loggers=[sl.MLflowLogger()], health=False) as run:
        run.write({"loss": 3})
    train([4], sl.MLflowLogger(run_id=named), start=2)
    last = {run.info.run_id: run.data.metrics["loss"] for run in client.search_runs([client.mine])}
    assert [last.pop(each) for each in (earlier, handed, named)] == [1, 2, 4]
    assert list(last.values()) == [3]
    assert client.get_run(handed).data.tags["kind"] == "mine"


def test_a_run_id_from_another_store_warns_and_costs_no_row(client, train, monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_RUN_ID", "f" * 32)
    train([1], sl.MLflowLogger())
    assert points(client, "loss") == [(1, 1)]
    assert caplog.text.count("ignores MLFLOW_RUN_ID") == 1


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("a/._ :(é\n\0", max_size=8))
@example("é" * 300)
@example("t(s)")
def test_mlflow_accepts_every_replacement_and_none_is_another_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(as_path(name), 0.0, 0, 0)
    assert as_path(name) == name or as_path(as_path(name)) != as_path(name)
