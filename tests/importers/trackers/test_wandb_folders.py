import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from launch import script
from loggers.services.wandb_server import Server

import steplog as sl
from steplog._base.settings import Settings
from steplog.analysis.failure import failure
from steplog.cli.arguments import find_run
from steplog.importers import find_sources
from steplog.importers.following import pulse
from steplog.importers.following.live_copy import LiveCopy
from steplog.importers.source import ReadOptions
from steplog.importers.trackers.wandb_history import WandbHistory

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_BASE_URL": "http://127.0.0.1:9",
    "WANDB_CONSOLE": "off",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")},
    **{f"WANDB_{name}_DIR": ".home" for name in ("CONFIG", "CACHE", "DATA")},
}
ONLINE = """
import time, wandb
for losses in ([3, 2], [1]):
    with wandb.init(project="p", id="abc", name="owl", resume="allow") as run:
        began = time.time()
        for loss in losses:
            run.log({"loss": loss})
    time.sleep(max(0, int(began) + 1 - time.time()) * (len(losses) - 1))  # for another folder
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    done = script(Path(__file__).with_name("write_wandb.py"), cwd=folder, env=QUIET)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return folder / "wandb"


def points(run, name, **options):
    series = run.series(name, **options)
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def test_a_run_arrives_with_its_values_config_name_tags_and_status(written, imported):
    done = imported(written)
    assert list(done.runs) == ["killed", "red_fox", "twin-counted", "twin-tied"]
    assert done.said == ""
    run = done.runs["red_fox"]
    assert (run.name, run.tags, run.notes, run.status) == ("red/fox", ["a", "b"], "why", "finished")
    assert run.config == {"lr": 0.1, "model": {"sizes": [2, 3]}, "api_key": "***", "late": True}
    assert set(run.names()) == {"loss", "opt.lr", "said", "spread", "best"}
    np.testing.assert_equal(points(run, "loss"), {0: 2.5, 5: np.nan, 9: -np.inf})
    assert [points(run, name) for name in ("opt.lr", "said", "best", "spread")] == [
        {0: 0.5},
        {0: "hi"},
        {9: 7},
        {5: sl.Histogram([0, 1, 2], [1, 2])},
    ]
    assert run.series("loss").times[0] == pytest.approx(written.stat().st_mtime, abs=3600)
    assert done.results["red_fox"]["skipped"] == ["A value of the type 'list' ('list')."]


def test_the_sessions_of_a_resumed_run_are_its_attempts(written, imported):
    runs = imported(written).runs
    counted, tied = runs["twin-counted"], runs["twin-tied"]
    assert (points(counted, "loss"), counted.status) == ({0: 3, 1: 2, 2: 1}, "finished")
    assert points(counted, "loss", attempt=1) == {0: 3, 1: 2}
    assert points(tied, "loss") == {10: 1, 20: 2, 30: -30, 40: -40, 50: -50}
    assert points(tied, "loss", attempt=1) == {10: 1, 20: 2, 30: 3, 40: 4}
    assert (tied.name, tied.names(), points(tied, "val")) == ("twin", ["loss", "val"], {50: 0.5})
    assert (tied.status, tied.error) == ("failed", "W&B recorded the exit code 3.")


def test_a_resume_that_died_before_it_wrote_leaves_the_run_lost(written, imported, tmp_path):
    [first] = written.glob("*-plain")
    shutil.copytree(first, tmp_path / first.name, symlinks=True)
    (tmp_path / "run-99990101_000000-plain").mkdir()
    (tmp_path / "run-99990101_000000-plain/run-plain.wandb").touch()
    [run] = imported(tmp_path).runs.values()
    assert (run.name, run.status, len(points(run, "loss"))) == ("red/fox", "lost", 3)


def test_the_step_can_be_wandbs_own(written, imported):
    run = imported(written, "--step", "_step").runs["twin-tied"]
    assert points(run, "loss") == dict(enumerate([1, 2, 3, 4, -30, -40, -50]))


def test_a_killed_run_keeps_what_was_written(written, imported):
    [run] = imported(next(written.glob("*-killed"))).runs.values()
    loss = points(run, "loss")
    assert (run.status, len(loss) > 20) == ("lost", True)
    assert loss == {step: step / 2 for step in range(len(loss))}
    assert points(run, "long") == {1: "x" * 40_000}


def test_damage_costs_at_most_its_block_and_is_reported(written, imported, tmp_path):
    [whole] = written.glob("*-killed/*.wandb")
    expected = points(imported(whole).runs["killed"], "loss")
    data = bytearray(whole.read_bytes())
    (tmp_path / "run-cut.wandb").write_bytes(data[: data.index(b"x" * 99) + 50])
    data[4 * 2**15] ^= 1
    (tmp_path / "run-hit.wandb").write_bytes(data)
    (tmp_path / "run-unwritten.wandb").touch()
    done = imported(tmp_path)
    assert points(done.runs["cut"], "loss") == {0: 0}
    assert done.results["cut"]["skipped"][0].startswith("An unfinished last record")
    loss = points(done.runs["hit"], "loss")
    assert loss.items() < expected.items()
    assert (min(loss), max(loss)) == (0, max(expected))
    assert done.results["hit"]["skipped"][0].startswith("A damaged stretch")
    assert "run-unwritten.wandb: It holds no values" in done.said


def test_a_run_that_was_synced_as_it_went_and_resumed(imported, tmp_path):
    with Server() as server:
        online = {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
        done = script(ONLINE, cwd=tmp_path, env=QUIET | online | {"NETRC": os.devnull})
        server.shutdown()
    assert done.returncode == 0, done.stderr
    run = imported(tmp_path / "wandb").runs["owl"]
    assert points(run, "loss") == {row["_step"]: row["loss"] for row in server.rows(("p", "abc"))}
    assert (list(points(run, "loss").values()), run.status) == ([3, 2, 1], "finished")


def test_without_the_library_the_refusal_names_the_extra(written, imported, tmp_path, monkeypatch):
    shutil.copytree(written, tmp_path / "wandb", symlinks=True)
    (tmp_path / "other.csv").write_text("step,loss\n1,2\n")
    monkeypatch.setitem(sys.modules, "wandb.proto.wandb_internal_pb2", None)
    done = imported(tmp_path, code=1)
    assert list(done.runs) == ["other"]
    assert done.said.count("pip install 'steplog[wandb]'") == 1


@pytest.mark.parametrize(
    ("blocks", "silence", "status"),
    [(0, 900, "running"), (0, 2000, "lost"), (3, 100, "running"), (3, 400, "lost")],
)
def test_a_run_is_not_lost_while_its_next_block_is_due(
    written, tmp_path, monkeypatch, blocks, silence, status
):
    """It took 300 s to fill three blocks, so it has 3 * 100 s for the next."""
    data = next(written.glob("*-killed/*.wandb")).read_bytes()
    (path := tmp_path / "run-a.wandb").write_bytes(data[: blocks * 2**15])
    add_row, ends = WandbHistory.add_row, [path.stat().st_mtime]

    def slowly(history, row, began):
        ends[0] = began + 300
        add_row(history, row | {"_timestamp": ends[0]}, began)

    monkeypatch.setattr(WandbHistory, "add_row", slowly)
    monkeypatch.setattr(pulse, "time", SimpleNamespace(time=lambda: ends[0] + silence))
    if blocks:
        os.utime(path, (4e9, 4e9))
    copy = LiveCopy(tmp_path / "copy", ReadOptions(lambda *_: None, None, None, Settings()))
    assert sl.open_run(copy.update(*find_sources(path))).status == status


def test_layers_are_in_order_and_no_rank_is_blamed(written, imported):
    runs = imported(written).runs
    assert runs["twin-counted"].names() == ["loss", *(f"norm/{layer}" for layer in range(12))]
    assert failure(find_run(str(runs["twin-tied"].path), or_newest=False)).where == ""


def test_the_latest_run_is_one_run_whatever_it_has_saved(written, tmp_path):
    folder = shutil.copytree(
        next(written.glob("*-plain")), tmp_path / "run-20240101_000000-a", True
    )
    (folder / "files/metrics.csv").write_text("step,loss\n1,2\n")
    (tmp_path / "latest-run").symlink_to(folder)
    assert [source.kind for source in find_sources(tmp_path / "latest-run")] == ["wandb"]
