"""A failed run's rank, step and traceback come first, and a step's lines agree with its point."""

import html
import json
import math
import re
from pathlib import Path

import launch
import pytest

import steplog as sl

WHERE = "in step 40 on rank 1"


def train(rank, folder):
    import steplog as sl

    with sl.Run(folder, loggers=[], health=False, tags=["big", "v2"], notes="Try\ntwo") as run:
        for step in range(1, 41):
            sl.log(f"working on {step}")
            sl.log_averaged("loss", 1 / step)
            if (rank, step) == (1, 40):
                raise ValueError("bad batch\nof two lines")
            run.step()


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures") / "crashed"
    launch.ranks(2, train, folder, check=False)
    return folder


def in_order(text, *parts):
    return re.search(".*".join(map(re.escape, parts)), text, re.DOTALL)


def test_show_opens_with_the_failure_and_on_a_terminal_ends_with_it(cli, on_terminal, crashed):
    text = cli("show", crashed).stdout
    assert text.startswith(f"crashed  failed {WHERE}\n")
    assert in_order(text, "tags: big, v2", f"Error {WHERE}", "Traceback", "  Try\n  two", "loss")
    assert f"{WHERE}: ValueError: bad batch" in on_terminal("show", str(crashed)).splitlines()[-1]
    facts = json.loads(cli("show", crashed, "--json").stdout)
    assert (facts["tags"], facts["notes"]) == (["big", "v2"], "Try\ntwo")
    found = [facts["failure"][key] for key in ("rank", "step", "summary")]
    assert found == [1, 40, "ValueError: bad batch"]


def test_the_report_and_the_notebook_open_with_the_failure(cli, crashed):
    run = sl.open_run(crashed)
    report = cli("report", crashed, "-o", "-").stdout.partition("</main>")[0]
    for page in report.partition("<main>")[2], run._repr_html_():
        assert in_order(html.unescape(page), f"Error {WHERE}", "ValueError: bad batch", "<table")
        assert "big, v2" in page
        assert "Try\ntwo" in page
    assert f"Error   {WHERE}: ValueError: bad batch\n" in str(run)


def test_tail_gives_the_step_under_way_and_a_traceback_that_it_did_not_print(cli, crashed):
    result = cli("tail", crashed, "--all")
    assert re.findall(r"(\d+) r0 +INFO +working on (\d+)", result.stdout) == [
        (str(step), str(step)) for step in range(1, 41)
    ]
    assert re.search(r" 40 r1 +ERROR +Traceback", result.stdout)
    assert result.stderr == f"steplog: error {WHERE}: ValueError: bad batch\n"
    result = cli("tail", crashed, "--rank", 0, "-n", 1, "--json")
    assert [json.loads(result.stdout)[key] for key in ("step", "shown_step")] == [39, 40]
    assert in_order(result.stderr, WHERE, "Traceback", "of two lines")


@pytest.mark.parametrize(("steps", "where"), [(0, "on rank 0"), (2, "in step 3 on rank 0")])
def test_a_failure_is_that_of_the_newest_attempt(cli, steps, where):
    for count in 7, steps:
        with pytest.raises(KeyError), sl.Run("run", loggers=[], health=False) as run:  # noqa: PT012
            for _ in range(count):
                sl.log_averaged("loss", 1)
                run.step()
            raise KeyError("lr")
    assert f"\nError {where}\n" in cli("show", "run").stdout


def test_tail_marks_abandoned_printed_and_side_jobs_lines(cli):
    with sl.Run("run", loggers=[], health=False, capture_output=True) as run:
        for step in 1, 2:
            print("printed", step)
            sl.log_averaged("loss", 1)
            run.step()
    with sl.Run("run", loggers=[], health=False) as run:
        run.rewind(1)
        run.step()
    with sl.attach("run", "actor/3") as run:
        sl.log("acting")
        sl.log_averaged("reward", 1)
        run.step()
    assert [line.split()[1:] for line in cli("tail", "run").stdout.splitlines()] == [
        ["1", "r0", "stdout", "printed", "1"],
        ["2", "r0", "stdout", "[abandoned]", "printed", "2"],
        ["1", "r0", "INFO", "[actor/3]", "acting"],
    ]


def test_following_says_which_printed_lines_a_resume_abandons(store, spawn):
    store("run", {"x": [1, 2, 3]}, status="interrupted")
    tail = spawn("tail", "-f", "run")
    assert "interrupted" in tail.stderr.readline()
    store("run", {"x": [2]}, start=1, status="running")
    told = "attempt 2 is running; the lines of attempt 1 after step 1 are abandoned"
    assert any(told in line for line in tail.stderr)


def test_a_nan_or_infinity_does_not_hide_the_spike_before_it(cli, store):
    store("run", {"x": [2, 77, math.nan, -math.inf, 3], "void": [math.nan]})
    rows = [line.split()[:4] for line in cli("show", "run").stdout.splitlines()]
    assert ["x", "3", "2", "77"] in rows
    assert ["void", "nan", "-", "-"] in rows
    assert in_order(sl.open_run("run")._repr_html_(), ">77<", ">1 nan, 1 inf<")


def test_a_pipe_gets_whole_names_and_a_terminal_different_ones(cli, store, on_terminal):
    names = [f"grad_norm/layer_{i}/self_attention.query_key_value.weight" for i in (10, 11)]
    run = Path("adamw_" * 20 + "wd0.1_seed0")
    store(run, {name: [1, 2] for name in names}, config=dict.fromkeys(names, 1))
    text = cli("show", run).stdout
    assert text.startswith(f"{run} ")
    assert [text.count(name) for name in names] == [2, 2]
    shown = re.findall(r"layer_1[01]", on_terminal("show", str(run)))
    assert shown == ["layer_10", "layer_11"] * 2
