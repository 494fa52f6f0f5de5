import math
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import steplog as sl
from steplog.loggers.renaming import as_path


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(database, tmp_path, monkeypatch):
    """A client with an experiment of this test's own, which is the default one."""
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", str(tmp_path))
    client = MlflowClient()
    client.mine = client.create_experiment(str(tmp_path), str(tmp_path / "artifacts"))
    return client


def only_run(client):
    [run] = client.search_runs([client.mine])
    return run


def points(client, key):
    history = client.get_metric_history(only_run(client).info.run_id, key)
    return sorted((point.step, point.value) for point in history)


def test_awkward_names_values_and_parameters_all_arrive(client, media):
    import mlflow

    config = {"opt": {"lr": 0.1}, "long": "x" * 7000, "a(b)": None} | {
        f"k{i}": i for i in range(120)
    }
    run = sl.Run("r", name="mine", config=config, loggers=[sl.MLflowLogger()], health=False)
    run.write({"t(s)": 1, "t[s]": 2, "nan": math.nan, "inf": math.inf, **media})
    run.write({f"m{i}": i for i in range(1100)})
    run.flush()
    assert mlflow.active_run() is None
    assert only_run(client).info.status == "RUNNING"
    run.update_config({"opt": {"lr": 0.2}})
    with pytest.raises(KeyboardInterrupt), run:
        raise KeyboardInterrupt

    remote = only_run(client)
    metrics, parameters = remote.data.metrics, remote.data.params
    assert (remote.info.status, remote.info.run_name) == ("KILLED", "mine")
    assert sorted(value for key, value in metrics.items() if key.startswith("t_s_--")) == [1, 2]
    assert math.isnan(metrics["nan"])
    assert metrics["inf"] == sys.float_info.max
    assert [metrics[f"m{i}"] for i in range(1100)] == list(range(1100))
    assert metrics["spread/histogram.mean"] == pytest.approx(500)
    assert len(parameters) == 123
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


def test_a_row_is_sent_without_waiting_for_another(client, monkeypatch):
    sent, log_batch = threading.Event(), type(client).log_batch
    monkeypatch.setattr("steplog.loggers.mlflow._DELAY", 0.01)
    monkeypatch.setattr(type(client), "log_batch", lambda *a, **k: (log_batch(*a, **k), sent.set()))
    logger = sl.MLflowLogger()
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


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text("a/._ :(é\n\0", max_size=8))
@example("é" * 300)
@example("t(s)")
def test_mlflow_accepts_every_replacement_and_none_is_another_name(name):
    from mlflow.utils.validation import _validate_metric

    _validate_metric(as_path(name), 0.0, 0, 0)
    assert as_path(name) == name or as_path(as_path(name)) != as_path(name)
