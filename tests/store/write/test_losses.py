"""What is lost is said, and one large or odd thing costs only itself."""

import json
import os
import shutil
import signal
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from launch import ranks
from single import python, start, stored

import steplog as sl

reported = pytest.mark.filterwarnings("ignore:.*The rest is read:RuntimeWarning")


def train(run, steps):
    for _ in range(steps):
        sl.log_averaged("loss", 1.0)
        run.step()


@pytest.mark.parametrize("harm", ["deleted", "renamed", "replaced"])
def test_flush_raises_once_the_folder_is_gone(tmp_path, caplog, harm):
    folder = tmp_path / "run"
    train(run := start(folder), 2)
    run.flush()
    folder.rename(tmp_path / "moved") if harm == "renamed" else shutil.rmtree(folder)
    if harm == "replaced":
        python("import steplog as sl; sl.Run('run', name='other').close()", tmp_path)
    for _ in range(2):
        train(run, 1)
        with pytest.raises(RuntimeError, match="deleted or renamed"):
            run.flush()
    run.close()
    assert caplog.text.count("was deleted or renamed") == 1
    assert "could not be saved" in caplog.records[-1].message
    assert sl.open_run(folder).name == "other" if harm == "replaced" else not folder.exists()


def test_rows_that_waited_are_stored_when_the_folder_is_back(tmp_path):
    train(run := start(tmp_path / "run"), 2)
    run.flush()
    (tmp_path / "run").rename(tmp_path / "moved")
    train(run, 2)
    with pytest.raises(RuntimeError, match="deleted or renamed"):
        run.flush()
    (tmp_path / "moved").rename(tmp_path / "run")
    run.flush()
    assert list(stored(run)["loss"]) == [1, 2, 3, 4]


def test_close_says_that_the_folder_is_gone(tmp_path, caplog):
    with start(tmp_path / "run") as run:
        train(run, 2)
        run.flush()
        shutil.rmtree(tmp_path / "run")
    assert "was deleted or renamed" in caplog.text


@reported
def test_flush_owns_up_to_a_removed_journal_and_later_rows_are_kept(tmp_path):
    train(run := start(tmp_path), 2)
    run.flush()
    (tmp_path / "attempt-0001/journal-000001.jsonl").unlink()
    with pytest.raises(RuntimeError, match="journal was removed"):
        run.flush()
    train(run, 1)
    run.flush()
    assert 3 in stored(run)["loss"]


def cut_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("harm", [os.remove, cut_last_line])
@pytest.mark.parametrize("file", ["journal-000001.jsonl", "log-000001.jsonl", "event-000001.jsonl"])
def test_a_finished_run_reports_a_file_that_is_gone_or_cut(tmp_path, harm, file):
    with start(tmp_path) as run:
        train(run, 3)
        run.write({"odd": float("nan")})
    assert sl.open_run(tmp_path).damage == []
    harm(tmp_path / "attempt-0001" / file)
    with pytest.warns(RuntimeWarning, match="missing|cut to"):
        (problem,) = sl.open_run(tmp_path).damage
    assert file in problem or "as is its journal" in problem


def test_a_finished_run_reports_a_missing_picture(tmp_path):
    with start(tmp_path) as run:
        for step in range(3):
            run.write({"sample": sl.Image(np.zeros((2, 2)))}, step=step)
    (tmp_path / "attempt-0001/images/000003.png").unlink()
    with pytest.warns(RuntimeWarning, match="1 of 3 images"):
        assert sl.open_run(tmp_path).damage


@pytest.mark.parametrize(("steps", "harm"), [(5, cut_last_line), (8000, os.remove)])
@pytest.mark.parametrize("recorded", [True, False])
def test_reading_rows_reports_that_the_last_are_gone(tmp_path, steps, harm, recorded):
    with start(tmp_path, health=False) as run:
        train(run, steps)
        run.step()
    manifest = tmp_path / "attempt-0001/manifest.json"
    if not recorded:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"contents": None}))
    assert sl.open_run(tmp_path).damage == []
    harm(*tmp_path.glob("*/[js]*"))
    with pytest.warns(RuntimeWarning, match="missing|cut to|not all there"):
        assert len(sl.open_run(tmp_path).table()) < steps


@pytest.mark.parametrize("steps", [3, 80], ids=["journal", "segment"])
def test_a_value_of_an_unknown_type_costs_only_itself(tmp_path, steps):
    with start(tmp_path) as run:
        for step in range(steps):
            run.write({"a": step, "b": "odd" if step == 1 else "fine" * 999, "c": -step}, step=step)
    (path,) = tmp_path.glob("*/[js]*")
    old, new = '"type":"text","text":"odd"', '"type":"hologram","text":"odd"'
    if path.suffix == ".jsonl":
        path.write_text(path.read_text().replace(old, new))
    else:
        source = pq.ParquetFile(pa.BufferReader(path.read_bytes()))
        with pq.ParquetWriter(path, source.schema_arrow) as writer:
            for table in map(source.read_row_group, range(source.num_row_groups)):
                details = [text and text.replace(old, new) for text in table["detail"].to_pylist()]
                writer.write_table(table.set_column(9, "detail", pa.array(details, pa.string())))
            writer.add_key_value_metadata(source.metadata.metadata)
    run = sl.open_run(tmp_path)
    with pytest.warns(RuntimeWarning, match="hologram"):
        assert run.series("b").steps.tolist() == [0, *range(2, steps)]
    assert run.table()["value"].to_pylist() == [v for i in range(steps) for v in (i, -i)]


def test_a_flood_of_texts_pushes_out_no_number(tmp_path, monkeypatch, caplog):
    moving, write = threading.Event(), os.write
    monkeypatch.setattr(os, "write", lambda *args: moving.wait() and write(*args))
    run, text = start(tmp_path), "x" * 1_000_000
    try:
        for step in range(1, 81):
            train(run, 1)
            run.write({"sample": text, "score": step})
            run.compute()
    finally:
        moving.set()
    with pytest.raises(RuntimeError, match="could not be saved"):
        run.flush()
    points = stored(run)
    assert list(points["loss"]) == list(points["score"]) == list(range(1, 81))
    manifest = json.loads((tmp_path / "attempt-0001/manifest.json").read_text())
    assert manifest["dropped"] == {"texts": 80 - len(points["sample"])}
    assert caplog.text.count("New texts are dropped") == 1


def test_a_config_that_cannot_be_encoded_holds_up_no_row(job, tmp_path):
    one = job(config={"lr": 1, "seed": 10**5000}).begin().add([1], {"x": 1}).close()
    run = sl.open_run(tmp_path)
    assert (run.status, run.config["lr"], len(run.series("x"))) == ("finished", 1, 1)
    (warning,) = one.warnings
    assert "'seed' cannot be stored" in warning


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_a_run_is_finished_although_its_last_sealing_is_cut_short(tmp_path, sent):
    script = f"""
        import os, signal, sys, time
        import steplog as sl

        def watch(event, arguments):
            if event == "open" and str(arguments[0]).endswith(".parquet.tmp") and not sent:
                sent.append(os.kill(os.getpid(), {int(sent)}))
                time.sleep(0.3)

        sent = []
        sys.addaudithook(watch)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with sl.Run(".", loggers=[], health=False) as run:
            for _ in range(8000):
                sl.log_averaged("loss", 1.0)
                run.step()
    """
    python(script, tmp_path, code=-sent)
    run = sl.open_run(tmp_path)
    assert (run.status, len(run.series("loss")), run.damage) == ("finished", 8000, [])
    manifest = json.loads((tmp_path / "attempt-0001/manifest.json").read_text())
    assert manifest["tentative"] == (sent == signal.SIGKILL)
    url = f"file://{tmp_path}-mirror"
    start(tmp_path, mirror=url).close()
    run = sl.open_run(url)
    assert (run.status, len(run.series("loss")), run.damage) == ("finished", 8000, [])


def test_crash_files_go_to_the_mirror_and_come_back_on_another_machine(tmp_path):
    url = f"file://{tmp_path}/mirror"

    def main(rank):
        with sl.Run(tmp_path / "first", loggers=[], mirror=url) as run:
            train(run, 1)
            run.flush()
            if rank:
                raise ValueError("bad batch")
            while not list((tmp_path / "first").glob("crash-*.json")):
                threading.Event().wait(0.01)

    ranks(2, main, check=False)
    start(tmp_path / "second", mirror=url).close()
    (crash,) = (tmp_path / "first").glob("crash-*.json")
    for copy in ("mirror", "second"):
        assert (tmp_path / copy / crash.name).read_bytes() == crash.read_bytes()
    assert sl.open_run(url).damage == sl.open_run(tmp_path / "second").damage == []
