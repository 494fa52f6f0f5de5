"""Values that take time to encode, or much room, never cost a number."""

import json
import threading

import numpy as np
import pytest
from launch import ranks, until
from msgspec.structs import replace
from single import python, start, stored

import steplog as sl
from steplog.compat import SummaryWriter
from steplog.merging.protocol.messages import Write
from steplog.merging.reducer import Reducer
from steplog.store.format.schema import read_manifest
from steplog.store.mirror.remote import Remote
from steplog.store.mirror.upload import Upload, unfinished

FRAMES = np.eye(4).reshape(2, 2, 4)


@pytest.fixture
def gate(monkeypatch):
    """No video is encoded until this is set."""
    gate, encode = threading.Event(), sl.Video.to_bytes
    monkeypatch.setattr(sl.Video, "to_bytes", lambda video: gate.wait(60) and encode(video))
    yield gate
    gate.set()


def manifest(folder, attempt=1):
    return json.loads((folder / f"attempt-{attempt:04}/manifest.json").read_text())


def steps(folder, name):
    run = sl.open_run(folder) if list(folder.glob("*/journal-*")) else None
    return run.series(name).steps.tolist() if run and name in run.names() else []


def test_numbers_pass_a_video_that_is_being_encoded_and_a_flush_waits_for_it(tmp_path, gate):
    run = start(tmp_path)
    run.write({"video": sl.Video(FRAMES), "loss": 1}, step=1)
    run.write({"image": sl.Image(np.zeros((1024, 1024), np.uint8), "large")}, step=1)
    run.write({"image": sl.Image([[0]], "small"), "loss": 2}, step=1)
    run.write({"loss": 3}, step=2)
    run.state_dict()
    until(lambda: steps(tmp_path, "loss") == [1, 2])
    assert (steps(tmp_path, "video"), manifest(tmp_path)["format_version"]) == ([], 2)
    threading.Timer(0.05, gate.set).start()
    run.flush()
    assert steps(tmp_path, "video") == [1]
    assert stored(run)["image"][1].caption == "small"  # The later one counts.


def test_a_batch_of_a_drop_ins_numbers_passes_its_videos_too(tmp_path, gate):
    with SummaryWriter(tmp_path) as writer:
        for step in range(20):
            writer.add_scalar("return", 0, step)
            writer.add_scalar("return", 2 * step, step)
            if step % 5 == 0:
                writer.add_video("episode", np.zeros((1, 2, 3, 8, 8), np.uint8), step)
        until(lambda: sl.open_run(tmp_path).series("return").values.tolist() == [*range(20)])
        assert steps(tmp_path, "episode") == []
        gate.set()
    assert steps(tmp_path, "episode") == [0, 5, 10, 15]
    assert sl.open_run(tmp_path).series("return").high.tolist() == [*range(0, 40, 2)]


def test_a_rank_leaves_the_encoding_to_rank_0s_own_thread(tmp_path):
    def main(rank):
        threads = []
        for kind, method in ((sl.Video, "to_bytes"), (sl.Table, "to_arrow"), (sl.Image, "to_png")):

            def noting(value, encode=getattr(kind, method)):  # noqa: B008
                threads.append(threading.current_thread().name)
                return encode(value)

            setattr(kind, method, noting)
        with start(tmp_path) as run:
            table = sl.Table([{"seen": sl.Image([[0]])}])
            run.write({"video": sl.Video(FRAMES), "table": table, "list": [sl.Image([[0]])]}, rank)
        return threads

    assert [each.value for each in ranks(2, main)] == [["steplog-encode"] * 8, []]


def test_past_its_bound_a_type_loses_its_newest_values_and_nothing_else(tmp_path, gate, caplog):
    run, video = start(tmp_path / "run"), sl.Video(FRAMES, caption="x" * 10**6)
    for step in range(280):
        run.write({"video": video, "loss": step, "sound": sl.Audio([0.0], 1)}, step)
    until(lambda: len(steps(tmp_path / "run", "loss")) == 280)
    assert "256 MiB of videos are waiting" in caplog.text
    with pytest.raises(KeyError), run:  # The end of a failed run does not wait for long.
        raise KeyError
    until(lambda: manifest(tmp_path / "run")["status"] == "failed")
    assert manifest(tmp_path / "run")["dropped"] == {"videos": 280, "sounds": 280}
    assert sl.open_run(tmp_path / "run").damage == []


def test_a_rank_that_is_not_heard_sheds_large_values_and_keeps_numbers():
    warnings, video = [], sl.Video(FRAMES, caption="x" * 2**20)
    reducer = Reducer(1, 1, lambda _, message: warnings.append(message), 2)
    for step in range(2000):
        reducer.feed([0, 0, 0], [Write(step, 0, 0.0, {"video": video, "loss": 1})])
    assert reducer.waiting < 2**29
    rows = [message.values for message in reducer.take()]
    assert (len(rows), "video" in rows[0], rows[-1]) == (2000, True, {"loss": 1})
    assert "Numbers are kept" in warnings[0]


def test_only_an_attempt_with_a_new_type_has_format_2(tmp_path):
    image = sl.Image(np.zeros((1024, 1024), np.uint8))
    old = {"image": image, "text": "a", "histogram": sl.Histogram([0, 1], [1])}
    for values in (old, {"list": [image]}, old, {"table": sl.Table([])}):
        with start(tmp_path) as run:
            run.write(values)
    assert [manifest(tmp_path, n)["format_version"] for n in (1, 2, 3, 4)] == [1, 2, 1, 2]


@pytest.mark.filterwarnings("ignore:.*the folder lacks")
def test_a_value_that_cannot_be_encoded_leaves_no_row_and_a_lost_file_is_reported(tmp_path, caplog):
    import pyarrow as pa

    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    run = start(tmp_path)
    run.write({"bad": sl.Table({"x": union}), "good": sl.Table([{"x": 1}]), "loss": 1})
    assert stored(run).keys() == {"good", "loss"}
    assert "'bad' cannot be encoded" in caplog.text
    assert manifest(tmp_path)["dropped"] == {"tables": 1}
    next(tmp_path.glob("*/tables/*")).unlink()
    assert ["lacks 1 of 1 tables" in each for each in sl.open_run(tmp_path).damage] == [True]


def test_a_script_that_ends_without_closing_keeps_its_last_table(tmp_path):
    script = """
        import sys, steplog as sl
        run = sl.Run("run", loggers=[])
        table = sl.Table([{"answer": 42}])
        assert "pyarrow" not in sys.modules
        run.write({"table": table})
    """
    assert python(script, tmp_path).stderr == ""
    [table] = sl.open_run(tmp_path / "run").series("table").values
    assert table.to_arrow().to_pylist() == [{"answer": 42}]


def test_a_mirror_gets_the_rows_before_large_files_and_ends_only_with_all(tmp_path):
    with open(tmp_path / "film.mp4", "wb") as file:
        file.truncate(17 * 2**20)
    with start(tmp_path / "run") as run:
        for step in (1, 2):
            run.write({"film": sl.Video(file.name), "gif": sl.Video(FRAMES), "loss": 1}, step)
    local, mirror = tmp_path / "run/attempt-0001", tmp_path / "mirror"
    (mirror / local.name).mkdir(parents=True)
    first = replace(unfinished(read_manifest(local)), format_version=1)
    seen = []
    for _ in Upload(Remote(mirror.as_uri()), local.name, first).send(local):
        assert (manifest(mirror)["format_version"], manifest(mirror)["status"]) == (2, "running")
        counts = (len(list(mirror.glob(f"*/videos/*.{kind}"))) for kind in ("gif", "mp4"))
        seen.append((len(list(mirror.glob("*/journal-*"))), *counts))
    assert seen == [(0, 1, 0), (0, 2, 0), (1, 2, 0), (1, 2, 1), (1, 2, 2)]
    assert manifest(mirror)["status"] == "finished"
