"""v1/ was written by the first release, and every later one must read it. Never regenerate it.

The run has windows of two steps. Attempt 1 is sealed: it logged the losses 8, 6, 5, NaN, 4, saved
state.json, and went on with 100, 100, 100. Attempt 2 resumed from there with 2, inf, 1, 0.5, 0.25,
and was killed: its journal ends in a torn row for step 10. Each step counted 10 tokens.
"""

import json
import shutil
from math import inf, nan
from pathlib import Path

import pytest
from numpy.testing import assert_array_equal

import steplog as sl

V1 = Path(__file__).parent / "v1"


@pytest.fixture
def run():
    run = sl.open_run(V1 / "run")
    yield run
    assert run.damage == []


def test_the_run_describes_itself(run):
    assert (run.name, run.status, run.attempts) == ("golden", "lost", [1, 2])
    assert run.config == {"lr": 0.001, "clip": inf}
    assert run.names() == ["loss", "tokens", "partial", "note", "weights", "sample"]
    assert [(r.step, r.rank, r.level, r.message) for r in run.logs() if r.level == "INFO"] == [
        (4, 0, "INFO", "first attempt"),
        (6, 0, "INFO", "second attempt"),
    ]


def test_numbers_and_extremes_follow_the_resume(run):
    loss = run.series("loss")
    assert_array_equal(loss.steps, [2, 4, 6, 8])
    assert_array_equal(loss.values, [7, nan, 3, inf])
    assert_array_equal(loss.low, [6, 5, 2, 1])
    assert_array_equal(loss.high, [8, nan, 4, inf])
    assert_array_equal(loss.high_rank, [0, 0, 0, 0])
    assert_array_equal(run.series("loss", attempt=1).values, [7, nan, 52, 100])
    assert_array_equal(run.series("tokens").values, [20, 40, 60, 80])
    assert run.table().num_rows == 10


def test_provisional_points_name_their_missing_ranks(run):
    partial = run.series("partial")
    assert (partial.values.tolist(), partial.provisional.tolist()) == ([2, 3], [True, True])
    assert (partial.times.tolist(), partial.missing) == ([1798195200] * 2, {4: (1,), 6: (1,)})


def test_text_histograms_and_images_read_from_segment_and_journal(run):
    assert run.series("note").values.tolist() == ["text é 1", "text é 2"]
    assert [(list(h.edges), list(h.counts), h.sum) for h in run.series("weights").values] == [
        ([0, 1, 2], [1, 3], 4.5),
        ([0, 1, 2], [2, 3], 4.5),
    ]
    assert [(i.caption, i.to_numpy().tolist()) for i in run.series("sample").values] == [
        ("picture 1", [[0, 1], [128, 255]]),
        ("picture 2", [[0, 2], [128, 255]]),
    ]


def test_the_checkpoint_resumes_in_the_middle_of_its_window(tmp_path):
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    with sl.Run(folder, log_every=2, loggers=[]) as run:
        run.load_state_dict(json.loads((V1 / "state.json").read_text()))
        sl.log_averaged("loss", 1.0)
        sl.log_summed("tokens", 7, reset=False)
        run.step()
    stored = sl.open_run(folder)
    assert_array_equal(stored.series("loss").values, [7, nan, 2.5])
    assert_array_equal(stored.series("tokens").values, [20, 40, 57])
