import csv
import io
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from single import start

import steplog as sl


@pytest.fixture
def runs(cli):
    for name in "ab":
        with start(f"runs/{name}", config={"seed": name}) as run:
            first = [{"text": "=1+1", "reward": 1, "step": 7, "mixed": 1, "ids": [1, 2]}]
            second = [
                {"text": None, "reward": np.nan, "mixed": "x", "seen": sl.Image(np.eye(2), "eye")}
            ]
            run.write({"rollouts": sl.Table(second * 2), "loss": 2}, step=20)
            run.write({"rollouts": sl.Table(first), "loss": 1}, step=10)


def test_chosen_tables_are_exported_row_by_row(cli, runs):
    first, second, _ = csv.DictReader(io.StringIO(cli("export", "runs/a", "-m", "roll*").stdout))
    assert first.pop("time") >= second.pop("time")
    same = {"name": "rollouts", "step_1": "", "ids": "", "seen": ""}
    assert first == same | {
        "step": "10",
        "text": "'=1+1",
        "reward": "1",
        "step_1": "7",
        "mixed": "1",
        "ids": "[1, 2]",
    }
    assert second == same | {"step": "20", "text": "", "reward": "nan", "mixed": "x", "seen": "eye"}

    lines = cli("export", "runs/a", "-m", "rollouts", "--format", "jsonl").stdout.splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [1, "NaN", "NaN"]

    cli("export", "runs", "-m", "rollouts", "-o", "all.parquet")
    found = pq.read_table("all.parquet").to_pydict()
    assert sorted(zip(found["config.seed"], found["step"], strict=True)) == [
        (seed, step) for seed in "ab" for step in (10, 20, 20)
    ]
    assert (found["text"][0], found["ids"][0]) == ("=1+1", [1, 2])
    assert found["seen"][1]["bytes"] == sl.Image(np.eye(2)).to_png()


def test_beside_numbers_tables_are_left_out_with_the_cure(cli, runs):
    result = cli("export", "runs/a")
    assert [row["name"] for row in csv.DictReader(io.StringIO(result.stdout))] == ["loss"] * 2
    assert "rollouts. To export a table's rows, choose only tables with -m" in result.stderr
