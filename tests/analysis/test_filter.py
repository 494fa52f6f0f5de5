"""The filter's grammar."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from steplog.analysis.filter import Candidate, matching

A = {"optim.lr": 0.001, "amp": True, "clip": None, "model": "gpt2", "betas": [0.9, 0.99]}
B = {"optim.lr": 0.01, "amp": False, "clip": 5, "model": "gpt10", "id": 2**63 - 1, "top": math.inf}
C = {"optim.lr": "1e-4", "amp": 1, "clip": "auto", "model": "my net", "id": 2**63 - 2}
RUNS = {
    "a": Candidate("adamw", "sweep/0", "finished", A, tags=["best", "long"]),
    "b": Candidate("adamw-v2", "sweep/1", "failed", B, health="nonfinite"),
    "c": Candidate("SGD (old", "old/2", "running", C, damaged=True),
    "d": Candidate("wd=0.1", "wd=0.1", "finished", {}),
}


def kept(text, runs=RUNS):
    passed, problems = matching(text, list(runs.values()))
    assert problems == []
    return "".join(key for key, passes in zip(runs, passed, strict=True) if passes)


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        " ": "abcd",
        "ADAM.*v2": "b",
        "^old/": "c",
        "^(?!.*v2)adam": "a",
        "^((?!adam|sweep).)*$": "cd",
        "(old": "c",
        "nothing": "",
        "failed": "b",
        "damaged": "c",
        "nonfinite": "b",
        "status=nonfinite": "b",
        "status=stalled": "",
        r"(\w+-)+v2": "b",
        "(?<first>a)damw$": "a",
        "status=failed": "b",
        "status=damaged": "c",
        "run.status != finished": "bc",
        "name=adamw": "a",
        'run.name="SGD (old"': "c",
        "run.tag=best": "a",
        "run.tag!=best": "bcd",
        "tag=best tag=long": "a",
        "tag!=best": "bcd",
        "tag!=old": "abcd",
        "tag=bes": "",
        "lr > 1e-3": "b",
        "lr>=1e-3 optim.lr <0.01": "a",
        "lr==0.001": "a",
        "config.lr<1e-3": "c",
        "lr=0.0001": "c",
        "lr!=0.001": "bc",
        "amp=True": "a",
        "amp=false": "b",
        "amp=1": "c",
        "amp>0": "c",
        "clip=None": "a",
        "clip=null": "a",
        "clip!=None": "bc",
        "clip>2": "b",
        "clip<2": "",
        "clip=auto": "c",
        "model='my net'": "c",
        "model>gpt2 model<h": "b",
        "betas=[0.9, 0.99]": "a",
        f"id={2**63 - 1}": "b",
        "top=inf": "b",
        "wd=0.1": "d",
        "adamw lr < 1 finished": "a",
    }.items(),
)
def test_a_run_passes_if_all_terms_hold(text, expected):
    assert kept(text) == expected


def test_a_bare_key_is_the_configs_if_it_has_one():
    config = {"optimizer.name": "adamw", "status": "draft", "run.name": "inner"}
    runs = {
        "a": Candidate("first", "0", "failed", config),
        "b": Candidate("adamw", "1", "lost", {}),
    }
    expected = {
        "name=adamw": "ab",
        "name=first": "",
        "config.name=adamw": "a",
        "run.name=adamw": "b",
        "run.name=inner": "",
        "config.run.name=inner": "a",
        "status=draft": "a",
        "status=failed": "",
        "run.status=failed": "a",
    }
    assert {text: kept(text, runs) for text in expected} == expected


@pytest.mark.parametrize(
    ("term", "says"),
    {
        "modle=gpt2": "No run has the key 'modle'. Did you mean 'model'",
        "run.stauts=failed": "Did you mean 'run.status'",
        "config.status=failed": "No run has the key 'config.status'",
        "status=faild": "There is no such status. Did you mean 'failed'",
        "lr>": "Write terms such as",
        "lr=>1": "Write terms such as",
        "or": "All must hold",
        "clip>None": "Try clip=None",
        "id>big": "'big' is text",
        "lr>1e-4,amp=True": "with spaces between them",
        "0<lr<1": "No run has the key '0'",
        "[adam": "not a regular expression",
        "(?V0)(?V1)x": "not a regular expression",
        "((a|b){1000}){1000}": "repeats too much",
    }.items(),
)
def test_a_term_that_is_not_understood_says_why_and_keeps_no_run(term, says):
    passed, (problem,) = matching(f"sweep {term}", list(RUNS.values()))
    assert problem.startswith(f"{term}: ")
    assert says in problem
    assert not any(passed)


def test_a_pattern_that_would_take_hours_is_given_up():
    passed, (problem,) = matching("(a|aa)+$", [Candidate("a" * 200 + "!", "0", "lost", {})])
    assert (passed, "too long to match" in problem) == ([False], True)


def test_tags_are_text_and_need_not_be_in_use():
    runs = {
        "a": Candidate("a", "0", "lost", {}, tags=["1.10", "for the paper"]),
        "b": Candidate("b", "1", "lost", {}, tags=["1.1", "None"]),
    }
    expected = {"tag=1.1": "b", "run.tag!=1.10": "b", "tag='for the paper'": "a", "tag=None": "b"}
    assert {text: kept(text, runs) for text in expected} == expected
    untagged = {"c": Candidate("c", "2", "lost", {})}
    assert (kept("tag=best", untagged), kept("tag!=old", untagged)) == ("", "c")


def test_a_run_without_tags_lacks_the_key_tag_where_only_configs_have_it():
    runs = {
        "a": Candidate("a", "0", "lost", {"tag": 1}),
        "b": Candidate("b", "1", "lost", {"tag": 2}),
        "c": Candidate("c", "2", "lost", {}),
    }
    assert kept("tag!=1", runs) == "b"


@given(st.lists(st.sampled_from([*"<>=!\"'[]{}(\\*, 1", "lr", "betas", "nan", "run.tag", "None"])))
def test_no_text_makes_the_filter_raise(parts):
    assert len(matching("".join(parts), list(RUNS.values())).passed) == len(RUNS)
