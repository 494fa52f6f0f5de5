"""The routes that tell the page what the rules of a run say."""

import shutil
import time

import pytest
from starlette.testclient import TestClient
from viewer.page_kit import START, write_attempt

from steplog.viewer import make_app

LONG = "a_long_name_that_the_whole_sweep_shares"


@pytest.fixture
def get(tmp_path):
    with TestClient(make_app(tmp_path), base_url="http://localhost") as web:

        def get(route, status=200, **params):
            response = web.get(f"api/{route}", params=params)
            assert response.status_code == status, response.text
            return response.json()

        yield get


def column(selection, key):
    return [run[key] for run in selection["runs"]]


def test_a_selection_has_each_runs_labels_group_and_verdict_newest_first(tmp_path, get):
    for i, (lr, seed) in enumerate([(1, 0), (1, 1), (2, 0)]):
        config = {"optim": {"lr": lr}, "seed": seed, "output_dir": f"out/{i}"}
        name = f"{LONG}_lr{lr}_seed{seed}"
        write_attempt(tmp_path / str(i), name=name, config=config, created=START + i)
    asked = {"find": "lr < 2", "group": "seeds", "width": [10, 100]}
    selection = get("selection", **asked)
    assert column(selection, "id") == ["2", "1", "0"]
    assert column(selection, "passed") == [False, True, True]
    assert column(selection, "group") == ["optim.lr=2", "optim.lr=1", "optim.lr=1"]
    ends = "lr2_seed0", "lr1_seed1", "lr1_seed0"
    assert column(selection, "short") == [[f"…{end}", f"{LONG}_{end}"] for end in ends]
    assert get("runs", **asked)["selection"] == selection
    assert "selection" not in get("runs")
    assert column(get("selection", group="key:seed"), "group") == ["seed=0", "seed=1", "seed=0"]
    assert "No run has the key 'rate'" in get("selection", find="rate=1")["problems"][0]
    assert "from 8 to 1000" in get("selection", 400, width=0)["error"]


def test_runs_of_one_name_go_by_their_folders(tmp_path, get):
    for folder in ("x/run", "y/run", "y/other"):
        write_attempt(tmp_path / folder)
    assert column(get("selection"), "label") == ["x/run", "other", "y/run"]


def test_the_roster_changes_when_a_run_comes_or_goes(tmp_path, get):
    def next_roster(table):
        deadline = time.monotonic() + 60
        while (new := get("runs", since=table["cursor"]))["roster"] == table["roster"]:
            assert time.monotonic() < deadline
        return new

    write_attempt(tmp_path / "a")
    table = get("runs")
    assert get("runs")["roster"] == table["roster"]
    write_attempt(tmp_path / "b")
    table = next_roster(table)
    assert column(get("selection"), "id") == ["a", "b"]
    shutil.rmtree(tmp_path / "a")
    assert next_roster(table)["roster"] == get("selection")["roster"]
    assert column(get("selection"), "id") == ["b"]


def test_a_summary_gives_the_best_value_and_its_direction(tmp_path, get):
    names = ["val/acc_norm", "val/cross_entropy", "margin"]
    rows = [(s, dict.fromkeys(names, v) | {"loss": "NaN"}) for s, v in enumerate([1, 9, 5])]
    write_attempt(tmp_path / "a", rows)

    def best(**more):
        answer = get("summary", name=[*names, "loss"], **more)
        found = answer["runs"]["a"].items()
        return [(answer["directions"][name], one["best"], one["best_step"]) for name, one in found]

    assert best() == [("max", 9, 1), ("min", 1, 0), ("last", 5, 2), ("min", "NaN", 2)]
    assert best(best=["val/acc_norm:min", "margin:max"])[::2] == [("min", 1, 0), ("max", 9, 1)]


def test_only_names_that_are_too_long_get_a_label(tmp_path, get):
    write_attempt(tmp_path / "a", [(1, {"loss": 1, f"{LONG}/q": 1, f"{LONG}/k": 1})])
    labels = dict(get("labels", run="a", width=10)["labels"])
    assert labels == {f"{LONG}/q": "a_…q", f"{LONG}/k": "a_…k"}
