"""Tables, sounds, videos and lists of images in the real back ends, live and by a sync."""

import io
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from single import Rows
from versions import has_version, needs

import steplog as sl

EYE = sl.Image(np.eye(2), "eye")
ROWS = [{"text": "*a* <b>\n2", "reward": 0.5, "seen": EYE}, {"text": "plain", "reward": None}]


@pytest.fixture
def values():
    Path("film.avi").write_bytes(b"RIFF")
    return {
        "table": sl.Table(ROWS),
        "sound": sl.Audio([0.0, 0.5], 8000, "click"),
        "video": sl.Video(np.eye(4).reshape(2, 2, 4)),
        "list": [EYE, sl.Image(np.ones((2, 2)))],
        "film": sl.Video("film.avi"),
    }


def check_syncs(train, sync, values, to, taken):
    """After a live logger has had `values` at step 1."""
    assert "sent 0 points" in sync(to)
    train([2], start=1, write=values)
    assert f"sent {1 + taken} points" in sync(to)
    assert "sent 0 points" in sync(to)


def test_tensorboard_gets_them_and_cells_stay_text(train, sync, values, caplog):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.plugins.text.text_plugin import text_array_to_html
    from tensorboard.util.tensor_util import make_ndarray

    train([1], sl.TensorBoardLogger(), write=values)
    assert "leaves out videos that are no GIF, such as 'film'" in caplog.text
    check_syncs(train, sync, values, "tensorboard", 4)
    events = EventAccumulator("r").Reload()
    kinds = {"table": "text", "sound": "audio", "video": "images", "list": "images"}
    for tag, plugin in kinds.items():
        assert events.SummaryMetadata(tag).plugin_data.plugin_name == plugin
        assert [event.step for event in events.Tensors(tag)] == [1, 2]
    table, sound, video, listed = (make_ndarray(events.Tensors(t)[0].tensor_proto) for t in kinds)
    assert table[[0, 2]].tolist() == [[b"text", b"reward", b"seen"], [b"plain", b"", b""]]
    assert "<p>*a* &lt;b&gt;<br>2</p>" in text_array_to_html(table, enable_markdown=True)
    assert (sound.flat[0], video[2]) == (values["sound"].to_bytes(), values["video"].to_bytes())
    assert listed[2:].tolist() == [image.to_png() for image in values["list"]]


@pytest.mark.skipif(has_version("wandb", "0.19.11"), reason="this wandb takes tables offline")
def test_an_older_wandb_gets_all_but_tables_offline(train, values, caplog):
    train([1], sl.WandbLogger("p"), write=values)
    assert "leaves out tables offline" in caplog.text
    assert "has not finished" not in caplog.text
    [sound] = Path("r").glob("wandb/offline-run-*/files/media/audio/*")
    assert sound.read_bytes() == values["sound"].to_bytes()


@needs("wandb", "0.19.11")
def test_wandb_gets_them_as_its_own_types(train, sync, values, caplog):
    train([1], sl.WandbLogger("p"), write=values)
    assert "leaves out avi videos, such as 'film'" in caplog.text
    [media] = Path("r").glob("wandb/offline-run-*/files/media")

    def files(folder):
        return {path.read_bytes() for path in (media / folder).iterdir()}

    assert files("audio") == {values["sound"].to_bytes()}
    assert files("videos") == {values["video"].to_bytes()}
    assert files("images") == {image.to_png() for image in values["list"]}
    [table] = map(json.loads, files("table"))
    assert table["columns"] == ["text", "reward", "seen"]
    assert table["data"] == [["*a* <b>\n2", 0.5, "Image"], ["plain", None, None]]
    check_syncs(train, sync, values, "wandb", 4)


def test_mlflow_gets_their_files(train, sync, values, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    train([1], sl.MLflowLogger("e"), write=values)
    [folder] = Path("mlruns").glob("*/*/artifacts")
    found = {name: [p.read_bytes() for p in sorted((folder / name).iterdir())] for name in values}
    assert pq.read_table(io.BytesIO(*found["table"]))["reward"].to_pylist() == [0.5, None]
    assert found["list"] == [image.to_png() for image in values["list"]]
    for name in ("sound", "video", "film"):
        assert found[name] == [values[name].to_bytes()]
    check_syncs(train, sync, values, "mlflow", 5)


def test_a_logger_gets_only_the_types_that_it_declares(train, values, caplog):
    class Declaring(Rows, protocol=2):
        value_types = (sl.Table, list)

    plain, declaring = Rows(), Declaring()
    train([], plain, declaring, sl.CSVLogger(), sl.JSONLLogger(), write=values | {"n": 1})
    assert plain.rows == [(0, {"n": 1})]
    assert [list(row) for _, row in declaring.rows] == [["table", "list", "n"]]
    assert json.loads(Path("r/metrics.jsonl").read_text()).keys() == {"step", "time", "n"}
    assert "CSVLogger takes no list of images, such as 'list'" in caplog.text
