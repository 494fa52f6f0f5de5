"""fork-1/ is a fork, in format 1. Never regenerate it. Its parent is gone.

The parent took two steps, resumed and took three more. The fork left it at step 4, and took two.
The loss is the step plus 0, 10 and 100 in those three, and is also stored as a picture and a line.
"""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from launch import stored
from single import start

import steplog as sl
from steplog.store.format.files import open_folder
from steplog.store.read.snapshot import StoredRun

RUN = Path(__file__).parent / "fork-1" / "run"
LOSSES = [1, 2, 13, 14, 105, 106]


def test_it_has_its_parents_history_and_its_own_facts():
    run = sl.open_run(RUN)
    assert (run.parent.path, run.parent.step) == ("memory://runs/base", 4)
    assert (run.status, run.config, run.attempts, run.damage) == ("finished", {"lr": 2}, [0, 1], [])
    assert run.series("loss").values.tolist() == LOSSES
    assert run.series("tokens").values.tolist() == [10, 20, 30, 40, 50, 60]
    assert [image.to_numpy().item() for image in run.series("picture").values] == LOSSES
    assert [int(line.message) for line in run.logs() if line.logger == "train"] == LOSSES
    assert [(e.kind, e.name, e.step) for e in run.events()] == [("nonfinite", "ratio", 1)]


def test_the_history_is_plain_parquet():
    rows = [r for path in sorted(RUN.glob("*0/*.parquet")) for r in pq.read_table(path).to_pylist()]
    assert [row["value"] for row in rows if row["name"] == "loss"] == LOSSES[:4]
    assert {row["attempt"] for row in rows} == {0}


def test_it_resumes_and_forks_again(tmp_path):
    folder = shutil.copytree(RUN, tmp_path / "run")
    with start(folder, parent="memory://runs/base") as run:
        run.rewind(5)
        run.step()
    with start(tmp_path / "next", parent=folder) as run:
        run.rewind(5)
    assert list(stored(tmp_path / "next")["loss"].values()) == LOSSES[:5]


@pytest.mark.parametrize("parent", sorted(RUN.parents[1].glob("*/*/attempt-0001")))
def test_every_stored_run_can_be_a_parent(parent, tmp_path):
    step = StoredRun(open_folder(parent.parent)).snapshot().step - 1
    with start(tmp_path, parent=parent.parent) as run:
        run.rewind(step)
    old, new = (sl.open_run(each).table().to_pylist() for each in (parent.parent, tmp_path))
    assert sorted(map(repr, new)) == sorted(repr(row) for row in old if row["step"] <= step) != []
