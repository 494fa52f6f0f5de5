"""`steplog diff`."""

import json
import math
import random
import re
import sys

import numpy as np
import pytest
from viewer.page_kit import write_attempt
from wide_runs import layers, write_table

import steplog as sl
from steplog.analysis.diff.code import compare_edits
from steplog.store.format.environment import Checkout

CODE = "".join(f"line {i}\n" for i in range(1, 41))


@pytest.fixture
def compared(diff):
    return lambda a, b: json.loads(diff(a, b, "--json"))


def firsts(found):
    return {name: one["first_difference"] for name, one in found["series"].items()}


def test_twins_show_the_one_edit_in_which_they_differ(project, diff, compared):
    project.commit({"train.py": CODE, "data set.py": "x = 1\n"})
    shared = CODE.replace("line 2\n", "both\nhave\nthis\n")
    project.write({"train.py": shared, "data set.py": "x = 2\n"})
    project.run("a")
    project.run("same")
    project.write({"train.py": shared.replace("line 30\n", "lr = 10 \x1b[2J\n")})
    project.run("b")
    a, b = project.runs / "a", project.runs / "b"

    context = [[f" line {i}" for i in span] for span in ((27, 28, 29), (31, 32, 33))]
    lines = ["@@ -29,7 +29,7 @@", *context[0], "-line 30", "+lr = 10 \x1b[2J", *context[1]]
    change = {"path": "train.py", "lines": lines, "note": None}
    assert compared(a, b)["environment"]["git"]["diff"] == [change]
    text = diff(a, b)
    assert "    -line 30\n    +lr = 10 \\x1b[2J\n" in text
    assert "The same in both: arguments and packages." in text
    same = compared(a, project.runs / "same")
    assert (same["config"], same["environment"], firsts(same)) == ({}, {}, {"loss": None})


def test_the_lines_shown_turn_one_runs_files_into_the_others(project):
    rng = random.Random(0)

    def edited(lines):
        lines = list(lines)
        for _ in range(rng.randrange(4)):
            at = rng.randint(0, len(lines))
            lines[at : at + rng.randrange(3)] = rng.choices(
                ["x\n", "-- y\n", "\n"], k=rng.randrange(3)
            )
        return lines

    base = {f"f{i}": CODE.splitlines(True)[: rng.choice([0, 2, 40])] for i in range(150)}
    commit = project.commit({name: "".join(lines) for name, lines in base.items()})
    a = {name: edited(lines) for name, lines in base.items()}
    b = {name: edited(rng.choice([a, base])[name]) for name in base}
    states = []
    for files in (a, b):
        project.write({name: "".join(lines) for name, lines in files.items()})
        states.append(Checkout(commit=commit, diff=project.git("diff", "--full-index")))
    changes = compare_edits(*states)
    assert {change.path for change in changes} == {name for name in a if a[name] != b[name]}
    for path, lines, _ in changes:
        file = a[path]
        for hunk in "".join(f"{line}\n" for line in lines).split("@@ -")[:0:-1]:
            heading, *body = hunk.splitlines(True)
            start, size = map(int, re.match(r"(\d+),(\d+)", heading).groups())
            span = slice(start - bool(size), start - bool(size) + size)
            assert file[span] == [line[1:] for line in body if line[0] != "+"]
            file[span] = [line[1:] for line in body if line[0] != "-"]
        assert file == b[path]


def test_config_arguments_commit_and_packages(project, diff, compared, monkeypatch, tmp_path):
    first = project.commit({"train.py": CODE, "w.bin": b"\0"})
    project.write({"train.py": CODE + "only a\n", "w.bin": b"\0a"})
    monkeypatch.setattr(sys, "argv", ["t.py", "--lr", "1", "--same", "-1", "model.depth=2"])
    project.run("a", config={"optim": {"lr": 1, "clip": math.nan}, "amp": None, "note": "x" * 999})
    project.git("checkout", "-q", ".")
    second = project.commit({"train.py": "new\n"})
    project.write({"w.bin": b"\0b"})
    (tmp_path / "flash_attn-2.10.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["t.py", "--same=-1", "--lr=2", "--amp", "model.depth=3"])
    project.run("b", config={"optim": {"lr": "1", "clip": math.nan}, "note": "x" * 999 + "y"})
    a, b = project.runs / "a", project.runs / "b"

    found = compared(a, b)
    assert found["config"].keys() == {"optim.lr", "amp", "note"}
    assert found["config"]["amp"] == {"a": None}
    assert found["environment"]["packages"] == {"flash-attn": {"b": "2.10"}}
    assert found["environment"]["git"]["commit"] == {"a": first, "b": second}
    text = diff(a, b)
    lines = [" ".join(line.split()) for line in text.splitlines()]
    expected = ['optim.lr 1 "1"', "amp null unset", "--lr 1 2", "--amp unset (given)", "+only a"]
    expected += ["model.depth 2 3", "flash-attn unset 2.10", f"B ...{'x' * 40}y"]
    expected += ["As A changed it from its commit.", "w.bin"]
    assert [line for line in expected if line not in lines] == []
    assert f"git diff {first[:12]} {second[:12]}" in text
    assert "--same" not in text


def test_a_run_that_was_resumed_with_other_code_says_so(project, diff):
    project.commit({"train.py": "lr = 1\n"})
    project.run("a")
    project.run("b")
    project.write({"train.py": "lr = 2\n"})
    with project.open("b") as run:
        run.rewind(1)
        run.step()
    text = diff(project.runs / "a", project.runs / "b")
    assert "This is of B's attempt 2. Its attempt 1 ran other code." in text


def train(folder, *, every=1, steps=60, changed_from=math.inf):
    rng = random.Random(0)
    with sl.Run(folder, loggers=[], health=False, log_every=every) as run:
        for step in range(1, steps + 1):
            x, factor = rng.random(), 1 + (step >= changed_from)
            sl.log_averaged("mean", x * factor)
            sl.log_averaged("weighted", x + 9 * (factor - 1), weight=rng.randint(1, 9))
            sl.log_summed("sum", step * factor)
            sl.log_max("max", x + factor)
            sl.log_last("last", x * factor)
            sl.log_averaged("nan", math.nan if step > 5 else x)
            if step % 20 == 0:
                run.write({"written": factor}, step=step)
            run.step()
    return folder


@pytest.mark.parametrize(("a", "b", "step"), [(1, 1, 23), (1, 10, 30), (4, 10, 40), (10, 10, 30)])
def test_runs_are_compared_over_the_windows_of_both(tmp_path, compared, a, b, step):
    first = train(tmp_path / "a", every=a)
    found = compared(first, train(tmp_path / "same", every=b, steps=47))
    assert set(firsts(found).values()) == {None}
    assert all(one["compared"] for one in found["series"].values())
    found = compared(first, train(tmp_path / "b", every=b, changed_from=23))
    expected = dict.fromkeys(["mean", "weighted", "sum", "max", "last"], step)
    assert firsts(found) == expected | {"written": 40, "nan": None}


def test_the_earliest_difference_comes_first_and_timings_stand_apart(tmp_path, diff, compared):
    for seed, folder in enumerate("ab"):
        with sl.Run(tmp_path / folder, loggers=[], health=False) as run:
            for step in range(1, 11):
                with sl.timed("forward"):
                    sl.log_rate("tokens", 1 + seed)
                values = {
                    "late": 1 + 1e-12 * seed * (step >= 9),
                    "turns_nan": math.nan if seed and step >= 4 else 1.0,
                    "system/cpu_percent": seed,
                    "step_time": seed,
                    "grad_norm/time_embedding": seed,
                    "time_limit": seed * (step >= 6),
                    "sample": f"text {seed * (step >= 7)}",
                    "weights": sl.Histogram(edges=[0, 1], counts=[1 + seed * (step >= 8)]),
                    "picture": sl.Image(np.zeros((2, 2), np.uint8)),
                    f"only_{folder}": 1,
                }
                run.write(values | ({"alternate": 1} if step % 2 == seed else {}), step=step)
                run.step()
    found = compared(tmp_path / "a", tmp_path / "b")
    expected = {"grad_norm/time_embedding": 1, "turns_nan": 4, "time_limit": 6, "sample": 7}
    assert [*firsts(found).items()][:6] == [*expected.items(), ("weights", 8), ("late", 9)]
    timings = {name for name, one in found["series"].items() if one["timing"]}
    assert timings == {"forward", "tokens", "system/cpu_percent", "step_time"}
    assert (found["series"]["turns_nan"]["a"], found["series"]["turns_nan"]["b"]) == (1, "NaN")
    assert [found["series"][name]["compared"] for name in ("picture", "alternate")] == [0, 0]
    assert found["only_in"] == {"a": ["only_a"], "b": ["only_b"]}
    text = diff(tmp_path / "a", tmp_path / "b")
    assert re.findall(r"step (\d+)  ", text) == ["1", "4", "6", "7", "8", "9"]
    assert re.search(r" 1 +1\.000000000001 +late\n", text)
    assert "Neither run has a stored environment" in text


def test_of_600_series_the_first_of_a_family_stands_for_the_rest(tmp_path, diff, compared):
    a = layers(600, 30) | {"loss": np.ones(30)}
    b = {name: np.where(np.arange(1, 31) >= 20, 0, values) for name, values in a.items()}
    culprit = list(a)[411]
    b[culprit][11] = np.inf
    write_table(tmp_path / "a", a)
    write_table(tmp_path / "b", b)
    assert firsts(compared(tmp_path / "a", tmp_path / "b")) == dict.fromkeys(a, 20) | {culprit: 12}
    text = diff(tmp_path / "a", tmp_path / "b")
    assert re.findall(r"step (\d+) +\S+ +\S+ +(\S+)", text.partition("Series")[2]) == [
        ("12", culprit),
        ("20", "loss"),
    ]
    assert "and 599 more of grad_norm/*" in text


def test_an_import_compares_with_a_run_and_what_it_lacks_is_no_difference(project, diff, compared):
    from steplog.importers import convert, find_sources

    project.commit({"train.py": ""})
    with project.open("a", config={"lr": 1}) as run:
        for step in range(1, 41):
            sl.log_averaged("loss", 1 / step)
            run.step()
    rows = [f"{s},{float(np.float32(1 / s)) if s < 30 else 9}" for s in range(3, 41, 3)]
    (project.root / "metrics.csv").write_text("\n".join(["step,loss", *rows]))
    convert(next(iter(find_sources(project.root / "metrics.csv"))), project.runs / "b")

    found = compared(project.runs / "a", project.runs / "b")
    assert (firsts(found), found["environment"]) == ({"loss": 30}, {})
    text = diff(project.runs / "a", project.runs / "b")
    assert "B has no stored environment" in text
    assert "B has no config." in text
    assert "The same in both" not in text


def test_twins_that_part_for_no_known_reason_point_to_untracked_files(project, diff):
    project.commit({"train.py": ""})
    for name, loss in (("a", 1), ("same", 1), ("b", 2)):
        with project.open(name) as run:
            run.write({"loss": loss})
    assert "git does not track" in diff(project.runs / "a", project.runs / "b")
    assert "git does not track" not in diff(project.runs / "a", project.runs / "same")


def test_a_fork_differs_from_its_parent_only_after_the_fork(tmp_path, diff, compared):
    for name, parent, first in (("a", None, 1), ("b", tmp_path / "a", 5)):
        with sl.Run(tmp_path / name, loggers=[], health=False, parent=parent) as run:
            if parent:
                run.rewind(4)
            for step in range(first, 10):
                sl.log_averaged("loss", step if step < 7 else first)
                run.step()
    loss = compared(tmp_path / "a", tmp_path / "b")["series"]["loss"]
    assert (loss["first_difference"], loss["compared"]) == (7, 9)
    assert "B was forked from A at step 4" in diff(tmp_path / "a", tmp_path / "b")


def test_hidden_and_provisional_points_do_not_count(tmp_path, compared):
    write_attempt(tmp_path / "a", [(s, {"loss": s}) for s in range(1, 7)], log_every=1)
    write_attempt(tmp_path / "b", [(s, {"loss": min(s, 2)}) for s in range(1, 5)], log_every=1)
    rows = [(3, {"loss": 3}), (4, {"loss": 0}, {"provisional": True})]
    write_attempt(tmp_path / "b", rows, number=2, resumed=2, log_every=1)
    loss = compared(tmp_path / "a", tmp_path / "b")["series"]["loss"]
    assert (loss["first_difference"], loss["last_compared"]) == (None, 3)


def test_it_needs_two_single_runs(tmp_path, diff):
    for name in "ab":
        write_attempt(tmp_path / name)
    assert "holds 2 runs" in diff(tmp_path, tmp_path / "a", code=1)
    assert "no folder" in diff(tmp_path / "a", tmp_path / "c", code=1)
