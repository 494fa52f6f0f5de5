"""What the server says to draw: lines, spikes, means, abandoned points and the x axis."""

import math
import random
import statistics

import numpy as np
import pytest
from starlette.testclient import TestClient
from viewer.page_kit import START, write_attempt

import steplog as sl
from steplog._base.settings import Settings
from steplog.store.read.series import StoredPoints
from steplog.viewer.app import build
from steplog.viewer.catalog import RunIndex
from steplog.viewer.curves.smoothing import shape_of
from steplog.viewer.tracks.buckets import Buckets

AMOUNTS = pytest.mark.parametrize("amount", [0.3, 1])
SIZES = pytest.mark.parametrize(("size", "shift"), [(400, 0), (25_600, 6)])


@pytest.fixture
def get(tmp_path):
    """A series of over 64 points is summarized, as one of many thousands usually is."""
    app = build(RunIndex([tmp_path], Settings(fewest_buckets=64)), None, [])
    with TestClient(app, base_url="http://localhost") as web:

        def get(route, status=200, **params):
            response = web.get(f"api/{route}", params={"run": "a", "name": "y"} | params)
            assert response.status_code == status, response.text
            answer = response.json()
            return answer["series"][0] if "series" in answer else answer

        yield get


def drawn(values, shift, amount):
    """The line's steps and values, and the values of its spikes."""
    steps = np.arange(len(values))
    buckets = Buckets.of(StoredPoints.plain(steps, steps / 1, values, 0)).merged(shift)
    y, spikes, _ = shape_of(buckets, amount)
    return buckets.table.step, y, [getattr(buckets.table, side)[i] for i, side in spikes]


def noise(size, deviation, seed=0):
    return np.random.default_rng(seed).normal(0, deviation, size)


@SIZES
@AMOUNTS
@pytest.mark.parametrize("where", [0.004, 0.5, 1])
def test_a_spike_is_drawn_by_itself_and_leaves_the_line_on_its_course(size, shift, amount, where):
    course = np.linspace(3, 2, size)
    values = course + noise(size, 0.02)
    values[int(where * (size - 1))] = 5000
    steps, y, spikes = drawn(values, shift, amount)
    assert np.abs(y - course[steps]).max() < 0.07
    assert [spike for spike in spikes if abs(spike - 2.5) > 0.6] == [5000]


@SIZES
@AMOUNTS
@pytest.mark.parametrize(
    "schedule",
    [
        lambda t: 0.1 ** np.floor(t * 2.9),
        lambda t: np.minimum(t * 20, 1),
        lambda t: np.minimum(t * 20, 1 + np.cos(np.pi * t)),
        lambda t: np.minimum(t * 20, 1.05 - t),
        lambda t: 1 + np.cos(np.pi * (t * 3.7 % 1)),
    ],
    ids=["drops", "warm-up", "cosine", "triangle", "restarts"],
)
def test_a_schedule_is_drawn_through_its_own_points_with_no_spike(size, shift, amount, schedule):
    values = schedule(np.arange(size) / size)
    steps, y, spikes = drawn(values, shift, amount)
    assert spikes == []
    # A bucket that holds a turn of the schedule is drawn at its mean.
    turns = np.flatnonzero(np.diff(np.sign(np.diff(values))) ** 2 == 4) + 1
    plain = ~np.isin(steps >> shift, turns >> shift) if shift else slice(None)
    assert y[plain].tolist() == values[steps][plain].tolist()


@AMOUNTS
def test_noise_is_smoothed_and_a_jump_in_it_stays_a_jump(amount):
    course = np.where(np.arange(500) < 250, 3.0, 2.0)
    values = course + noise(500, 0.05)
    _, y, _ = drawn(values, 0, amount)
    assert np.abs(y - course).max() < 0.2
    assert (y - course).std() < 0.5 * (values - course).std()


@AMOUNTS
def test_a_steep_start_keeps_its_first_value_and_its_bend(amount):
    course = 2 + 9 * np.exp(-np.arange(500) / 6)
    values = course + noise(500, 0.05)
    _, y, _ = drawn(values, 0, amount)
    assert (y[0], y[-1]) == (values[0], values[-1])
    assert np.abs(y - course).max() < 0.2


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("fall", "size", "shift"),
    [
        (lambda s: 3 * np.exp(-s / 40), 200, 3),
        (lambda s: 9 / np.sqrt(1 + s / 5), 25_600, 6),
        (lambda s: 9 / np.sqrt(1 + s / 5), 200_000, 9),
        (lambda s: 9 / (1 + s), 400, 0),
    ],
)
def test_the_top_of_a_fall_is_no_spike_but_a_first_value_far_above_it_is(fall, size, shift, sign):
    values = sign * (2 + fall(np.arange(size)) + noise(size, 0.02))
    assert drawn(values, shift, 0.3)[2] == []
    values[0] = sign * 5000
    assert drawn(values, shift, 0.3)[2] == [sign * 5000]


def test_the_few_points_of_a_last_bucket_put_no_hook_on_the_line():
    values = noise(64 * 300 + 1, 1)
    values[-1] = 2
    _, y, _ = drawn(values, 6, 0.3)
    assert abs(y[-1]) < 0.4  # About three standard errors of a full bucket's mean.


def test_frequent_ones_among_zeros_are_smoothed_to_their_rate():
    values = (np.random.default_rng(0).random(500) < 0.25) * 1.0
    _, y, _ = drawn(values, 0, 1)
    assert y.mean() == pytest.approx(values.mean(), abs=0.03)


@pytest.mark.parametrize("seed", range(20))
def test_a_line_has_gaps_only_at_nans_and_stays_within_the_values_nearby(seed):
    rng = np.random.default_rng(seed)
    size, shift = int(rng.choice([1, 2, 3, 7, 150, 900])), int(rng.integers(3))
    values = rng.standard_cauchy(size).clip(-99, 99) * rng.choice([1e-300, 1, 1e306])
    values[rng.random(size) < rng.choice([0, 0.1, 0.9])] = rng.choice([np.nan, np.inf])
    steps, y, spikes = drawn(values, shift, 1)
    assert set(spikes) <= set(values)
    for step, value in zip(steps, y, strict=True):
        assert np.isfinite(value) == np.isfinite(values[step : step + 2**shift]).any()
        near = values[max(0, step - (100 << shift)) : step + (100 << shift)]
        near = near[np.isfinite(near)]
        assert np.isnan(value) or near.min() <= value <= near.max()


@pytest.mark.parametrize(
    ("name", "every", "more", "as_logged"),
    [
        ("val/acc", 5, {}, True),
        ("accuracy", 500, {}, True),
        ("probe/acc", 5, {"source": "group"}, True),
        ("train/acc", 500, {}, False),
        ("interval", 5, {}, False),
    ],
)
def test_evaluations_are_drawn_as_logged(tmp_path, get, name, every, more, as_logged):
    values = 0.8 + noise(600, 0.01)
    values[400] = 0.93
    write_attempt(tmp_path / "a", [(every * i, {name: v}, more) for i, v in enumerate(values, 1)])
    shape = get("series", name=name, points=500, smooth=1)["shape"]
    assert (shape["as_logged"], shape["y"] == values.tolist()) == (as_logged, as_logged)
    assert 0.93 in [spike["y"] for spike in shape["spikes"]]


@pytest.mark.parametrize("axis", [{}, {"log_x": 1}, {"x": "series:k"}])
def test_the_pieces_of_a_live_line_add_up_to_the_whole_one(tmp_path, get, axis):
    rng, y, xs, cursor, kept = random.Random(0), [], [], "", 0
    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        for turn in range(12):
            for _ in range(rng.choice([0, 3, 40]) if turn else 700):
                sl.log_averaged("y", rng.choice([rng.random()] * 50 + [99, math.nan]))
                if run.global_step % 25 == 10:
                    sl.log_last("k", 3 * run.global_step)
                run.step()
            run.flush()
            asked = {"points": 500, "smooth": 0.3 + turn // 9 / 2} | axis
            new, whole = get("series", cursor=cursor, **asked), get("series", **asked)
            cursor, shape = new["cursor"], new.get("shape", {"keep": len(y), "y": []})
            y, kept = y[: shape["keep"]] + shape["y"], kept + bool(shape["keep"] and shape["y"])
            xs = [pair for pair in xs if new["from"] is not None and pair[0] < new["from"]]
            xs += zip(new["step"], new["x"], strict=True)
            assert y == whole["shape"]["y"]
            assert xs == list(zip(whole["step"], whole["x"], strict=True))
    assert kept > 0


def test_points_beyond_the_ends_of_the_x_series_are_left_out(tmp_path, get):
    rows = [(s, {"y": s} | ({"k": 10 * s} if s in (101, 300, 699) else {})) for s in range(1, 1001)]
    events = [{"step": step, "kind": "stall", "message": ""} for step in (50, 200)]
    write_attempt(tmp_path / "a", rows, events=events)
    for points in 50, 1000:
        line = get("series", x="series:k", points=points)
        assert (line["count"], line["unplaced"]) == (599, [101, 699])
        assert (line["low"][0], line["high"][-1]) == (101, 699)
        assert line["x"] == pytest.approx([10 * step for step in line["step"]])
    assert get("series", name="k", x="series:y")["unplaced"] is None
    assert [e["x"] for e in get("marks", x="series:k")["runs"]["a"]["events"]] == [None, 2000]


def test_a_log_x_axis_has_single_points_at_its_start_and_wide_buckets_at_its_end(tmp_path, get):
    write_attempt(tmp_path / "a", [(s, {"y": s}) for s in range(5001)])
    line = get("series", points=200, log_x=1)
    first, last = np.array(line["step"]), np.array(line["last_step"])
    assert 100 < len(first) <= 200
    assert first.tolist() == [0, *(last[:-1] + 1)]
    assert line["value"] == ((first + last) / 2).tolist()
    assert (last[1:] / first[1:]).max() < 1.07
    assert get("series", points=200, log_x=1, x_min=10, x_max=20)["step"] == list(range(9, 22))


def test_a_row_says_which_steps_it_covers(tmp_path, get):
    with sl.Run(tmp_path / "a", log_every=10, loggers=[], health=False) as run:
        for step in range(1, 26):
            sl.log_averaged("y", step)
            if step == 15:
                sl.log_averaged("rare", 1)
                run.write({"written": 1}, step)
            run.step()
    with sl.Run(tmp_path / "a", log_every=4, loggers=[], health=False) as run:
        run.rewind(25)
        for _ in range(7):
            sl.log_averaged("y", 0)
            run.step()

    def covered(name):
        line = get("series", name=name)
        return list(zip(line["since"], line["step"], strict=True))

    assert covered("y") == [(1, 10), (11, 20), (21, 25), (26, 28), (29, 32)]
    assert (covered("rare"), covered("written")) == ([(11, 20)], [(15, 15)])


def test_an_abandoned_line_has_just_the_hidden_points_with_their_extremes(tmp_path, get):
    odd = {999: 70, 1500: 9.5, 1700: "NaN"}
    write_attempt(tmp_path / "a", [(s, {"y": odd.get(s, 2)}) for s in range(1, 1801)])
    write_attempt(tmp_path / "a", [(1001, {"y": 3})], number=2, resumed=1000, created=START + 9999)
    line = get("series", attempt=1, abandoned=1, points=50, smooth=0.3)
    assert (line["step"][0], line["count"], set(line["shape"]["y"])) == (1001, 800, {2})
    assert [(spike["step"], spike["y"]) for spike in line["shape"]["spikes"]] == [(1500, 9.5)]
    assert [mark["step"] for mark in line["nonfinite"]] == [1700]
    assert get("series", attempt=1, abandoned=1, x_min=990, x_max=1002)["step"][0] == 1001
    assert get("series", attempt=2, abandoned=1)["absent"]
    assert get("series")["nonfinite"] == []


def test_a_mean_is_over_the_same_steps_of_each_run_and_counts_who_is_there(tmp_path, get):
    values = {"a": noise(640, 1), "b": noise(640, 1, seed=1), "short": noise(160, 1, seed=2)}
    values["b"][320:384] = math.nan
    for run, own in values.items():
        rows = [(s, {"y": v if v == v else "NaN"}) for s, v in enumerate(own)]
        write_attempt(tmp_path / run, rows)
    write_attempt(tmp_path / "other", [(1, {"z": 1})])
    runs = [*values, "other", "gone"]
    mean, nothing = get("means", run=runs, group=list("00001"), points=20)["means"]
    assert mean["x"] == list(range(0, 640, 32))
    for i, x in enumerate(range(0, 640, 32)):
        parts = [own[x : x + 32].mean() for own in values.values() if x < len(own)]
        parts = [part for part in parts if not math.isnan(part)]
        expected = len(parts), statistics.mean(parts), len(parts) > 1 and statistics.stdev(parts)
        assert (mean["n"][i], mean["value"][i], mean["deviation"][i]) == pytest.approx(
            [float(number) for number in expected]
        )
    assert [mark["step"] for mark in mean["members"]["b"]["nonfinite"]] == [320]
    assert mean["members"]["other"] == {"absent": True}
    assert "no run 'gone'" in nothing["members"]["gone"]["error"]


def test_a_mean_interpolates_along_x_and_is_not_lifted_by_one_runs_spike(tmp_path, get):
    for run, speed in ("a", 2), ("b", 3):
        rows = [(s, {"y": speed * s + 0.0, "k": speed * s}) for s in range(301)]
        rows[100][1]["y"] += 1e6 * (run == "b")
        write_attempt(tmp_path / run, rows)
    (mean,) = get("means", run=["a", "b"], group=["g", "g"], x="series:k", smooth=0.3)["means"]
    assert mean["y"] == pytest.approx(mean["x"])
    assert mean["n"] == [1 + (x <= 600) for x in mean["x"]]
    assert [(s["run"], s["step"], mean["x"][s["index"]]) for s in mean["spikes"]] == [
        ("b", 100, 300)
    ]


@pytest.mark.parametrize(
    ("route", "params", "cure"),
    [
        ("series", {"smooth": 2}, "from 0 to 1"),
        ("series", {"smooth": 1, "points": 100_000}, "at most 5,000 points"),
        ("series", {"abandoned": 1}, "Pass the attempt"),
        ("means", {}, "one group for each run"),
    ],
)
def test_a_bad_request_names_the_cure(get, route, params, cure):
    assert cure in get(route, 400, **params)["error"]
