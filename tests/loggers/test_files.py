import csv
import errno
import io
import json
import math

import numpy as np
import pytest

import steplog as sl


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, strict=True))
    assert all(None not in row and None not in row.values() for row in rows)
    return [{name: cell for name, cell in row.items() if cell and name != "time"} for row in rows]


def read_jsonl(path):
    lines = path.read_bytes().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [{name: str(value) for name, value in row.items() if name != "time"} for row in rows]


both = pytest.mark.parametrize(
    ("kind", "read", "file"),
    [(sl.CSVLogger, read_csv, "metrics.csv"), (sl.JSONLLogger, read_jsonl, "metrics.jsonl")],
)


@both
def test_late_names_and_a_resume_after_a_kill_keep_the_history(kind, read, file, tmp_path):
    text = 'two\r\n"lines", é'
    with sl.Run(tmp_path, loggers=[kind()], health=False) as run:
        run.write({"a": math.nan, "step": 9, "time": 8, "metric/step": 7, text: text}, step=1)
        run.flush()
        run.write({"b": 0.1}, step=2)
        run.write({text: text}, step=3)
    path = tmp_path / file
    path.write_bytes(path.read_bytes().rpartition(b"lines")[0])
    with sl.Run(tmp_path, loggers=[kind()], health=False) as run:
        run.rewind(2)
        sl.log_summed("c", 2**53)
        run.step()
    renamed = {"metric/step": "9", "metric/time": "8", "metric/metric/step": "7"}
    assert read(path) == [
        {"step": "1", "a": "NaN", **renamed, text: text},
        {"step": "2", "b": "0.1"},
        {"step": "3", "c": str(2**53)},
    ]


@both
def test_a_write_that_fails_half_way_is_finished_later(kind, read, file, tmp_path, monkeypatch):
    limits = [5, 0, 3, 0]

    class Filling(io.FileIO):
        def write(self, data):
            if not (limit := limits.pop(0) if limits else len(data)):
                raise OSError(errno.ENOSPC, "full")
            return super().write(data[:limit])

    def opened(path, mode, buffering):
        return Filling(path, mode)

    monkeypatch.setattr("steplog.loggers.files.open", opened, raising=False)
    with sl.Run(tmp_path, loggers=[kind()], health=False) as run:
        for step in (1, 2):
            run.write({f"n{step}": step}, step=step)
            run.flush()
    assert not limits
    assert read(tmp_path / file) == [{"step": "1", "n1": "1"}, {"step": "2", "n2": "2"}]


@pytest.mark.parametrize("kind", [sl.CSVLogger, sl.JSONLLogger, sl.TensorBoardLogger])
def test_a_mistake_raises_and_a_fault_of_the_disk_warns_once(kind, tmp_path, caplog):
    with pytest.raises(RuntimeError, match="nowhere to write"):
        kind().log_metrics({"a": 1}, 1)
    with pytest.raises(ValueError, match="local path"):
        kind("s3://bucket/run")
    (tmp_path / "file").touch()
    logger = kind(tmp_path / "file" / "below")
    with pytest.raises(TypeError, match=r"'a' .* shape \(2,\)"):
        logger.log_metrics({"a": np.zeros(2)}, 1)
    for step in (1, 2):
        logger.log_metrics({"a": 1}, step)
    assert caplog.text.count("cannot write") == 1


def test_csv_text_is_no_formula_and_what_has_no_cell_is_reported(tmp_path, caplog):
    row = {"=a": "@b", "'=a": -1, "h": sl.Histogram([0, 1], [1])}
    sl.CSVLogger(tmp_path / "m.csv").log_metrics(row, 1)
    assert read_csv(tmp_path / "m.csv") == [{"step": "1", "'=a": "'@b", "''=a": "-1"}]
    assert "leaves out histograms" in caplog.text


def test_another_table_is_left_as_it_is(tmp_path):
    (path := tmp_path / "m.csv").write_text("x,y\n1,2")
    with pytest.raises(ValueError, match="another path"):
        sl.CSVLogger(path).log_metrics({"a": 1}, 1)
    assert path.read_text() == "x,y\n1,2"


def test_json_holds_histograms_and_the_time_that_the_store_has(tmp_path):
    with sl.Run(tmp_path, loggers=[sl.JSONLLogger()], health=False) as run:
        run.write({"a": 1, "h": sl.Histogram([0, 1], [2], math.inf)})
    row = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert row["h"] == {"edges": [0, 1], "counts": [2], "sum": "Infinity", "nonfinite": 0}
    assert row["time"] == sl.open_run(tmp_path).series("a").times[0]
