import csv
import io
import json
import math
from pathlib import Path

import pandas as pd
import pyarrow.parquet
import pytest

import steplog as sl
from steplog._base.settings import Settings
from steplog.cli.exporting import export_runs

READERS = {
    "csv": lambda path: pd.read_csv(path, engine="pyarrow"),
    "jsonl": lambda path: pd.DataFrame(map(json.loads, Path(path).read_text().splitlines())),
    "parquet": pd.read_parquet,
}


@pytest.mark.parametrize("format", READERS)
def test_both_layouts_hold_the_exact_values_across_batches(store, format):
    a, b = [-i / 7 for i in range(2500)], [2.0**53, None, 1e-300] * 500
    store("run", {"a": a, "b": b, "other": [1]})
    small = Settings(export_cells=1000)
    export_runs(["run"], f"long.{format}", None, False, ["[ab]"], False, small)
    export_runs(["run"], f"wide.{format}", None, True, ["a", "b"], False, small)
    long, wide = READERS[format](f"long.{format}"), READERS[format](f"wide.{format}")
    expected = pd.DataFrame({"a": pd.Series(a), "b": pd.Series(b)}).rename(index=lambda i: i + 1)
    for found in (long.pivot(index="step", columns="name", values="value"), wide.set_index("step")):
        found = found.drop(columns="time", errors="ignore")
        pd.testing.assert_frame_equal(found, expected, check_names=False, check_exact=True)
    assert wide["time"].tolist() == [1000 + i for i in range(2500)]


def test_a_series_called_step_does_not_replace_the_step(cli, store):
    store("run", {"step": [10], "step_1": [20], "time": [30]})
    row = json.loads(cli("export", "run", "--wide", "--format", "jsonl").stdout)
    assert row == {"step": 1, "time": 1000, "step_2": 10, "step_1": 20, "time_1": 30}


def test_formulas_stay_text_in_csv_and_negative_numbers_stay_numbers(cli, store):
    store("run", {"=1+1": [-2.5], "@t": ['-2+3,"x"\ny']})
    header, row = csv.reader(io.StringIO(cli("export", "run", "--wide").stdout))
    assert (header[2:], row[2:]) == (["'=1+1", "'@t"], ["-2.5", '\'-2+3,"x"\ny'])
    _, *rows = csv.reader(io.StringIO(cli("export", "run").stdout))
    assert [row[2:] for row in rows] == [["'=1+1", "-2.5", ""], ["'@t", "", '\'-2+3,"x"\ny']]
    assert '"=1+1"' in cli("export", "run", "--format", "jsonl").stdout


def test_nan_differs_from_no_point_and_what_is_left_out_is_said(cli, store):
    store("run", {"x": [math.nan, None], "y": [1, -math.inf], "h": [sl.Histogram([0, 1], [1])]})
    result = cli("export", "run", "--wide", "--format", "parquet")
    first, second = pyarrow.parquet.read_table(io.BytesIO(result.stdout_bytes))["x"].to_pylist()
    assert math.isnan(first)
    assert second is None
    assert result.stderr.endswith("left out: h\n")
    lines = cli("export", "run", "--format", "jsonl").stdout.splitlines()
    assert [json.loads(line)["value"] for line in lines] == ["NaN", 1, "-Infinity"]


def test_an_empty_run_gives_a_header(cli, store):
    store("run")
    assert cli("export", "run").stdout == '"step","time","name","value"\n'
    assert cli("export", "run", "--wide").stdout == '"step","time"\n'


@pytest.mark.parametrize("command", ["export", "report"])
def test_a_file_is_replaced_only_by_force(cli, store, command):
    store("run", {"the-name": [1]})
    (out := Path("out.csv")).write_text("mine")
    assert "--force" in cli(command, "run", "-o", out, code=1).stderr
    assert out.read_text() == "mine"
    cli(command, "run", "-o", out, "--force")
    assert "the-name" in out.read_text()
    assert sorted(path.name for path in Path().iterdir()) == ["out.csv", "run"]


def test_hundreds_of_chosen_names_come_in_the_order_asked_without_hidden_steps(cli, store):
    store("run", {f"{part}/{i}": [i, i + 0.5, -1] for part in "abc" for i in range(150)})
    store("run", {"a/7": [9]}, start=2)
    result = cli("export", "run", "--wide", "--format", "jsonl", "-m", "c/*", "-m", "a/*")
    rows = list(map(json.loads, result.stdout.splitlines()))
    expected = {f"{part}/{i}": i + 0.5 for part in "ca" for i in range(150)}
    assert list(rows[1].items()) == [("step", 2), ("time", 1001), *expected.items()]
    assert rows[2:] == [{"step": 3, "time": 1000, "a/7": 9}]


@pytest.mark.parametrize("layout", ["--long", "--wide"])
def test_json_lines_are_printable_ascii(cli, store, layout):
    odd = "損失😀\x7f\x9b\u202e\x1b\\"
    store("run", {odd: [odd]})
    line = cli("export", "run", layout, "--format", "jsonl").stdout.removesuffix("\n")
    assert line.isascii()
    assert line.isprintable()
    row = json.loads(line)
    assert [*row, *row.values()].count(odd) == 2
