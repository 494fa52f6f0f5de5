import json
import math
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from single import python

import steplog as sl
from steplog.cli import syncing_targets


@pytest.fixture(autouse=True, scope="module")
def _stop_the_service():
    hooks = sys.exit, sys.excepthook
    yield
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    sys.exit, sys.excepthook = hooks


def read(kind):
    """The records of one kind in all offline logs of the folder "r", by W&B's own reader."""
    import wandb

    core, found = Path(wandb.__file__).parent / "bin" / "wandb-core", []
    for log in sorted(Path("r").glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.parent.name):
        command = [core, "leet", "inspect", "--no-observability", "--json", "--run-file", log]
        lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        found += [record[kind] for record in map(json.loads, lines) if kind in record]
    return found


def points(name):
    rows = [record["item"] for record in read("history")]
    return [(row["global_step"], row[name]) for row in rows if name in row]


def test_config_values_and_a_failure_arrive_and_the_users_own_run_is_left_alone(media):
    import wandb

    own = wandb.init(dir=".", settings=wandb.Settings(console="off", silent=True))
    write = sys.stdout.write
    run = sl.Run("r", config={"opt": {"lr": 0.1}}, loggers=[sl.WandbLogger("p")], health=False)
    for loss in (0.5, math.nan, -math.inf):
        sl.log_averaged("loss", loss)
        run.step()
    run.write({"t(s)": 1, "t[s]": 2, "global_step": 77, "_step": 88, **media}, step=1)
    run.flush()
    run.update_config({"late": True})
    assert wandb.run is own
    assert sys.stdout.write == write
    with pytest.raises(KeyError), run:
        raise KeyError
    assert wandb.run is own
    own.finish()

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


def test_a_resume_and_syncs_add_to_one_run_and_repeat_nothing(train, sync, media):
    train([1, 2, 3], sl.WandbLogger("p"))
    train([30, math.nan], sl.WandbLogger("p"), start=2, write=media)
    assert "sent 0 points" in sync("wandb")
    train([5, 6], start=4)
    assert "sent 2 points" in sync("wandb")
    assert "sent 0 points" in sync("wandb")
    assert points("loss") == [(1, 1), (2, 2), (3, 3), (3, 30), (4, "NaN"), (5, 5), (6, 6)]
    assert len({(record["run_id"], record["project"]) for record in read("run")}) == 1


def test_a_run_left_open_ends_as_failed_with_its_rows_and_one_traceback(tmp_path):
    script = """
        import steplog as sl

        sl.configure_logging()
        run = sl.Run("r", loggers=[sl.WandbLogger()])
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


def test_only_a_run_that_the_server_does_not_know_counts_as_empty():
    from wandb.errors import CommError

    def history(message):
        def run(path):
            raise CommError(message)

        return list(syncing_targets._online_history(SimpleNamespace(run=run), "e/p/i", {}))

    assert history("Could not find run <Run e/p/i (not found)>") == []
    with pytest.raises(CommError):
        history("HTTP 503")


def test_a_mistake_raises_when_the_logger_is_made():
    with pytest.raises(TypeError, match="cannot take projekt="):
        sl.WandbLogger(projekt="p")
    with pytest.raises(ValueError, match="consol"):
        sl.WandbLogger(settings={"consol": "off"})
