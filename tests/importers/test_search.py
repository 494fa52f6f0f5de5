import json
import os

import pytest

import steplog as sl
from steplog.importers import find_sources, recognising

CSV = "step,loss\n1,2.5\n2,1.5\n"
LINES = '{"step": 1, "loss": 2.5}\n{"step": 2, "loss": 1.5}\n'
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 99\n"
EVENTS = "events.out.tfevents.1.host"


@pytest.fixture
def folder(tmp_path):
    def make(files):
        for name, text in files.items():
            (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "top" / name).write_text(text, "utf-8")
        return tmp_path / "top"

    return make


def test_logs_are_found_by_content_and_named_for_their_folder(folder, imported):
    files = {
        "a/metrics.json": LINES,
        "b/log.txt": LINES,
        "c/Training_Log.TXT": CSV.replace(",", "\t"),
        "d/vis_data/scalars.json": LINES,
        "d/vis_data/20240101_120000.json": LINES,
        "e/progress.csv": LINES,
        "f/train.log": CSV,
        "f/lr0.1.csv": CSV,
        "g/log": LINES,
    }
    others = {
        "a/all_results.json": json.dumps({"epoch": 3.0, "loss": 1.5}, indent=4),
        "a/notes.txt": "The next step, I think, is a lower rate.\nOr not.\n",
        "a/eval.json": '{"step": 5, "loss": 1.5}\n',
        "a/console.log": "{'loss': 2.5}\n10:00:00,123 | INFO | epoch | 3\n1,2,3\n",
        "data/iris.csv": "width,kind\n0.5,a\n",
    }
    top = folder(files | others | {".git/log.csv": CSV, "a/model.pt": CSV})
    (top / "a-latest").symlink_to("b")
    os.mkfifo(top / "pipe.csv")
    sl.Run(top / "own", loggers=[]).close()
    done = imported(top)
    assert list(done.runs) == ["a", "b", "c", "d", "e", "f/lr0.1", "f/train", "g"]
    assert all(run.series("loss").values.tolist() == [2.5, 1.5] for run in done.runs.values())
    said = {line.split(": ")[1].removeprefix("passed over ") for line in done.said.splitlines()}
    passed = *others, "d/vis_data/20240101_120000.json", "own", "pipe.csv"
    assert said == {str(top / name) for name in passed}


def test_a_log_that_is_passed_over_fails_the_import_until_its_step_is_named(folder, imported):
    top = folder({"a/history.csv": CSV.replace("step", "tick"), "b/metrics.csv": CSV})
    done = imported(top, code=1)
    assert list(done.runs) == ["b"]
    assert "--step" in done.results["history.csv"]["error"]
    assert "history.csv: It has no step" in done.said
    done = imported(top, "--step", "tick")
    assert [run.series("loss").steps.tolist() for run in done.runs.values()] == [[1, 2]] * 2
    assert done.results["b"]["notes"] == ["It has no 'tick', so it keeps its own step."]
    folder({"c/trainer_state.json": '{"log_history": [{"step": 1, "loss": 2}]}'})
    assert list(imported(top, "--step", "tick").runs) == ["a", "b", "c"]
    assert imported(top, "--step", "typo", code=1).runs == {}


def test_no_two_runs_get_one_name(folder):
    names = "metrics.csv", "metrics.jsonl", "top/log.txt", "x.csv", "x.tsv", "x/results.csv"
    found = [source.name for source in find_sources(folder(dict.fromkeys(names, CSV)))]
    assert found == ["metrics.csv", "metrics.jsonl", "top", "x.csv", "x.tsv", "x/results.csv"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("args.yaml", "lr: 1e-5\nsizes: [2, 3]\ncommit: 12e4567\n"),
        ("params.json", '\ufeff{\r\n\t"lr": 1e-05, "sizes": [2, 3], "commit": "12e4567"}'),
        (
            "config.yaml",
            "wandb_version: 1\n_wandb: {value: 1}\nlr: {value: 0.00001}\n"
            "sizes: {desc: null, value: [2, 3]}\ncommit: {value: 12e4567}",
        ),
    ],
)
def test_settings_beside_a_log_are_its_config(folder, imported, name, text):
    done = imported(folder({"train/results.csv": CSV, f"train/{name}": text}))
    assert done.runs["train"].config == {"lr": 1e-5, "sizes": [2, 3], "commit": "12e4567"}
    assert done.said == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [(POINTER, "Git LFS"), ("[" * 10**5, "recursion"), ("[1]", "no mapping"), ("{", "line 1")],
    ids=range(4),
)
def test_settings_that_cannot_be_read_cost_no_points(folder, imported, text, cause):
    done = imported(folder({"log.csv": CSV, "params.json": text}))
    assert (done.runs["top"].config, done.runs["top"].names()) == ({}, ["loss"])
    assert cause in done.results["top"]["skipped"][0]


@pytest.mark.parametrize(
    "name", [EVENTS, "metrics.csv", "trainer_state.json", "run-a.wandb", "mlflow.db"]
)
def test_a_git_lfs_pointer_is_named_as_such(folder, imported, name):
    top = folder({f"a/{name}": POINTER, "b.csv": CSV})
    for source in (top, top / "a" / name):
        assert "Git LFS pointer, not the file itself" in imported(source, code=1).said


def test_empty_logs_fail_an_import_only_if_there_is_nothing_else(folder, imported):
    empty = {f"a/{EVENTS}": "", "b/metrics.csv": "step,loss\n", "c/log.jsonl": "", "mlflow.db": ""}
    assert imported(folder(empty), code=1).runs == {}
    top = folder({"good.csv": CSV})
    (top / "d").mkdir()
    done = imported(top)
    assert (list(done.results), done.said.count("passed over")) == (["good"], len(empty))
    assert "damaged" in imported(folder({f"a/{EVENTS}": "noise" * 99}), code=1).said


def test_a_search_opens_few_files_of_a_data_set_and_none_twice(folder, imported, monkeypatch):
    labels = {f"labels/{i}.txt": "0 0.5 0.5\n" for i in range(400)}
    samples = {f"samples/{i}/frame{i}.json": "{}" for i in range(400)}
    top = folder(labels | samples | {"labels/z_log.txt": LINES, "labels/zz.txt": LINES})
    opened, read_start = [], recognising.read_start
    monkeypatch.setattr(recognising, "read_start", lambda p: opened.append(p) or read_start(p))
    for _ in range(2):
        assert [source.name for source in find_sources(top)] == ["labels/z_log"]
        assert len(opened) == 200 + 200 + 1
    done = imported(top)  # The command is more patient than the viewer.
    assert list(done.runs) == ["labels/z_log", "labels/zz"]
    assert done.said.splitlines()[5:] == ["steplog: passed over 795 more for the same reason."]
