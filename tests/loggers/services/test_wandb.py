import contextlib
import json
import math
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from launch import until
from loggers.services.wandb_server import Server
from single import python
from versions import has_version, needs

import steplog as sl


@pytest.fixture
def server(monkeypatch, tmp_path):
    import wandb

    with Server() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        yield server
        wandb.teardown()
        server.shutdown()


def received(server):
    """The steps and losses of the only run. W&B's own step must only count up."""
    [key] = server.runs
    rows = server.rows(key)
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    return [(row["global_step"], row["loss"]) for row in rows if "loss" in row]


def read(kind):
    """The records of one kind in all offline logs of the folder "r", by W&B's own reader."""
    import wandb

    core, found = Path(wandb.__file__).parent / "bin" / "wandb-core", []
    for log in sorted(Path("r").glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.parent.name):
        if not has_version("wandb", "0.30"):
            found += [record[kind] for record in read_in_python(log) if kind in record]
            continue
        command = [core, "leet", "inspect", "--no-observability", "--json", "--run-file", log]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        found += [record[kind] for record in map(json.loads, lines) if kind in record]
    return found


def read_in_python(log):
    """An older client's reader, with the spelling of the newer one."""
    from google.protobuf.json_format import MessageToDict
    from wandb.proto.wandb_internal_pb2 import Record
    from wandb.sdk.internal.datastore import DataStore

    def spelled(item):
        name = ".".join(item.get("nested_key") or [item["key"]])
        value = json.loads(item["value_json"], parse_constant=str)
        is_media = isinstance(value, dict) and "_type" in value
        return {f"{name}.{k}": v for k, v in value.items()} if is_media else {name: value}

    # The reader asserts that it runs in W&B's own process, and that no record is cut short.
    with mock.patch("wandb._assert_is_internal_process", True, create=True):
        store = DataStore()
    with contextlib.suppress(AssertionError):
        store.open_for_scan(str(log))
        for data in iter(store.scan_data, None):
            record = MessageToDict(Record.FromString(data), preserving_proto_field_name=True)
            for kind, field in (("history", "item"), ("config", "update")):
                if kind in record:
                    items = map(spelled, record[kind].get(field, []))
                    record[kind][field] = {k: v for item in items for k, v in item.items()}
            yield record


def points(name):
    rows = [record["item"] for record in read("history")]
    return [(row["global_step"], row[name]) for row in rows if name in row]


def test_config_values_and_a_failure_arrive(media):
    pytest.importorskip("wandb")  # Importing it wraps stdout.
    write = sys.stdout.write
    run = sl.Run("r", config={"opt": {"lr": 0.1}}, loggers=[sl.WandbLogger("p")], health=False)
    for loss in (0.5, math.nan, -math.inf):
        sl.log_averaged("loss", loss)
        run.step()
    run.write({"t(s)": 1, "t[s]": 2, "global_step": 77, "_step": 88, **media}, step=1)
    run.flush()
    run.update_config({"late": True})
    assert sys.stdout.write == write
    with pytest.raises(KeyError), run:
        raise KeyError
    until(lambda: read("exit"))  # After an exception, closing may not wait for it.

    assert points("loss") == [(1, 0.5), (2, "NaN"), (3, "-Infinity")]
    last = read("history")[-1]["item"]
    assert [last[key] for key in ("global_step", "t(s)", "t[s]", "note")] == [1, 1, 2, "hello"]
    assert {77, 88} <= {value for key, value in last.items() if "step--" in key}
    assert last["spread.values"] == [2] * 500
    [picture] = Path("r").glob("wandb/offline-run-*/files/media/images/pic--*.png")
    assert picture.read_bytes() == media["../pic"].to_png()
    assert read("config")[-1]["update"] == {"opt": {"lr": 0.1}, "late": True}
    assert read("metric")[-1]["step_metric"] == "global_step"
    assert [record["exit_code"] for record in read("exit")] == [1]


def test_the_users_own_run_is_left_alone(train, caplog):
    import wandb

    with wandb.init(dir=".", settings=wandb.Settings(console="off", silent=True)) as own:
        train([1], sl.WandbLogger("p"))
        assert wandb.run is own
        assert "loss" not in own.summary.keys()  # noqa: SIM118
    if has_version("wandb", "0.19.10"):
        assert points("loss") == [(1, 1)]
    else:
        assert caplog.text.count("pip install 'wandb>=0.19.10'") == 1


def test_offline_attempts_and_syncs_upload_as_one_run_with_no_row_lost_or_repeated(
    server, train, sync, media, monkeypatch
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    train([1, 2, 3], sl.WandbLogger("p", dir="elsewhere"))
    train([30, math.inf], sl.WandbLogger(), start=2, write=media)
    train([5], start=4)
    assert "sent 1 point to offline" in sync("wandb")
    assert "sent 0 points" in sync("wandb")
    assert not server.runs
    if not has_version("wandb", "0.30"):
        return  # The stand-in does not answer all that an older `wandb sync` asks.

    monkeypatch.setenv("WANDB_MODE", "online")
    logs = Path().glob("*/wandb/offline-run-*")
    subprocess.run([sys.executable, "-m", "wandb", "sync", *logs], check=True, capture_output=True)
    assert received(server) == [(1, 1), (2, 2), (3, 3), (3, 30), (4, math.inf), (5, 5)]


def test_a_resume_and_syncs_add_to_one_run_on_a_server(server, train, sync, media):
    config = {"lr": math.nan, "long": "x" * 7000, "data": {"set": "wandb-artifact://a/b:v0"}}
    train([1, 2, 3], sl.WandbLogger("p"), config=config)
    train([30, 4], sl.WandbLogger("p"), start=2, write=media | {"n": math.nan})
    assert "sent 0 points" in sync("wandb")
    train([5, 6], start=4)
    assert "sent 2 points" in sync("wandb")
    assert "sent 0 points" in sync("wandb")
    assert received(server) == [(1, 1), (2, 2), (3, 3), (3, 30), (4, 4), (5, 5), (6, 6)]
    [(key, remote)] = server.runs.items()
    assert (key[0], remote.exit_codes) == ("p", [0, 0, 0])
    stored = sl.open_run("r").series("loss").times
    times = [row["_timestamp"] for row in server.rows(key) if "loss" in row]
    assert [times[0], times[-1]] == [stored[0], stored[-1]]
    sent = {name: each["value"] for name, each in json.loads(remote.config).items()}
    assert (sent["long"], sent["data"]) == ("x" * 7000, {"set": '"wandb-artifact://a/b:v0"'})

    assert "sent 10 points" in sync("wandb", "--project", "another")
    assert "sent 0 points" in sync("wandb", "--project", "p")


@needs("wandb", "0.28")  # An older client's login waits for the server without end.
def test_rows_wait_for_a_server_that_is_down_at_the_start(server, monkeypatch, caplog):
    import wandb

    init, failed = wandb.init, []

    def impatient_once(settings, **options):
        if failed:
            return init(settings=settings, **options)
        settings.init_timeout, server.down = 0.2, ""
        try:
            return init(settings=settings, **options)
        finally:
            failed.append(sys.exc_info()[1])
            server.down = None

    monkeypatch.setattr(wandb, "init", impatient_once)
    with sl.Run("r", loggers=[sl.WandbLogger("p")], health=False) as run:
        for step in range(1, 301):
            run.write({"loss": step}, step=step)
        until(lambda: server.runs)
    assert isinstance(failed[0], wandb.errors.CommError)
    assert received(server) == [(step, step) for step in range(1, 301)]
    assert next(iter(server.runs.values())).posts < 30
    assert "WandbLogger" not in caplog.text


@needs("wandb", "0.28")
def test_an_outage_at_close_warns_once_and_a_sync_sends_the_rest(server, train, sync, caplog):
    train([1], sl.WandbLogger("p"))
    server.down = "file_stream"
    train([2, 3], sl.WandbLogger("p", settings={"finish_timeout": 0.2}), start=1)
    assert caplog.text.count("WandbLogger") == caplog.text.count("`steplog sync`") == 1
    assert len(list(Path("r").glob("wandb/run-*"))) == 2
    server.down = None
    assert "sent 2 points" in sync("wandb")
    assert received(server) == [(1, 1), (2, 2), (3, 3)]


def test_a_sync_during_an_outage_does_not_take_the_run_for_empty(server, train, sync):
    train([1], sl.WandbLogger("p"))
    answer = server.answer
    server.answer = lambda query, given: "broken" if "query Run(" in query else answer(query, given)
    assert "error" in sync("wandb", code=1)
    assert received(server) == [(1, 1)]


@needs("wandb", "0.19.10")
def test_it_logs_in_beside_a_run_of_the_users_and_takes_the_id_that_is_set(
    server, train, monkeypatch
):
    import wandb

    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    with wandb.init(id="own", mode="offline", settings=wandb.Settings(console="off")):
        train([1], sl.WandbLogger("p"))
    assert (list(server.runs), received(server)) == ([("p", "chosen")], [(1, 1)])


def test_without_a_key_it_warns_once_and_asks_nothing(server, train, sync, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_API_KEY")
    train([1, 2], sl.WandbLogger("p"))
    assert caplog.text.count("Run `wandb login`") == 1
    assert "Run `wandb login`" in sync("wandb", code=1)
    assert not server.runs


def test_a_sync_to_a_disabled_client_is_an_error(train, sync, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    train([1], sl.WandbLogger())
    assert "WANDB_MODE=online" in sync("wandb", code=1)


def test_a_run_left_open_ends_as_failed_with_its_rows_and_one_traceback(tmp_path):
    script = """
        import time
        import steplog as sl

        class Slow(sl.WandbLogger):
            def log_metrics(self, metrics, step):
                time.sleep(1.2)  # Longer than a run waits after an exception.
                super().log_metrics(metrics, step)

        sl.configure_logging()
        run = sl.Run("r", loggers=[Slow()], health=False)
        sl.log_averaged("loss", 0.5)
        run.step()
        raise KeyError("boom")
    """
    done = python(script, tmp_path, code=1)
    assert points("loss") == [(1, 0.5)]
    assert [record["exit_code"] for record in read("exit")] == [1]
    assert sl.open_run("r").status == "failed"
    assert (done.stdout + done.stderr).count("Traceback") == 1


def test_a_sync_completes_a_log_that_was_cut_short(train, sync):
    train(range(300), sl.WandbLogger())
    [log] = Path("r").glob("wandb/offline-run-*/*.wandb")
    log.write_bytes(log.read_bytes()[: log.stat().st_size // 2])
    assert "sent 0" not in sync("wandb")
    assert points("loss") == [(step, step - 1) for step in range(1, 301)]


def test_a_mistake_raises_when_the_logger_is_made():
    with pytest.raises(TypeError, match="cannot take projekt="):
        sl.WandbLogger(projekt="p")
    with pytest.raises(ValueError, match="consol"):
        sl.WandbLogger(settings={"consol": "off"})
