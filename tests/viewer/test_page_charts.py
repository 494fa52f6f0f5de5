"""The page's line charts."""

import re
import statistics

import numpy as np
from viewer.page_kit import (
    START,
    card,
    eventually,
    expect,
    ink,
    press,
    write_attempt,
)

import steplog as sl

SPIKE, LONG = 123_457, 200_000


def test_a_one_step_spike_among_200_000_is_drawn_and_zoom_reaches_the_single_points(
    visit, tmp_path
):
    values = 1 + np.random.default_rng(0).random(LONG + 1) / 10
    values[SPIKE] = 9.25
    write_attempt(tmp_path / "a", [(s, {"loss": values[s]}) for s in range(1, LONG + 1)])
    page = visit(tmp_path, "wide=loss")
    chart = card(page, "loss")

    drawn = ink(chart)
    columns = np.flatnonzero(drawn.any(axis=0))
    tall = np.flatnonzero(drawn.sum(axis=0) > 0.7 * len(drawn))
    expected = columns[0] + (columns[-1] - columns[0]) * SPIKE / LONG
    assert len(tall) > 0
    assert np.abs(tall - expected).max() <= 3

    box = chart.locator(".plot").bounding_box()
    x, y = box["x"] + int(tall[0]), box["y"] + 40
    page.mouse.move(x, y)
    expect(page.locator(".tooltip")).to_contain_text("9.25 at step 123,457")

    page.mouse.move(x - 5, y)
    page.mouse.down()
    page.mouse.move(x + 5, y)
    page.mouse.up()
    expect(page).to_have_url(re.compile("zoom="))
    low, high = map(int, re.findall(r"zoom=(\d+)", page.url))
    assert low < SPIKE < high < low + LONG / 50

    page.goto(page.url.split("#")[0] + f"#wide=loss&zoom={SPIKE - 5}&zoom={SPIKE + 5}")
    eventually(page, lambda: "Step 123,452" in press(page, "loss", "Home").inner_text())
    expect(press(page, "loss", "ArrowRight")).to_contain_text(f"{values[SPIKE - 4]:.5g}")


def test_a_spike_that_would_flatten_the_curve_leaves_the_frame_with_its_value(visit, tmp_path):
    values = np.linspace(2, 1, 20_000)
    values[[5000, 15_000]] = 80, -40
    write_attempt(tmp_path / "a", [(s, {"loss": v}) for s, v in enumerate(values)])
    page = visit(tmp_path, "wide=loss")
    chart = card(page, "loss")
    expect(chart.locator(".tip.high")).to_have_text("80")
    expect(chart.locator(".tip.low")).to_have_text("-40")
    drawn = ink(chart)
    first, last = (np.flatnonzero(drawn[:, x]).mean() for x in np.nonzero(drawn.any(0))[0][[3, -3]])
    assert last - first > 0.4 * len(drawn)
    chart.locator(".tip.low").hover(force=True)
    expect(page.locator(".tooltip")).to_contain_text("-40 at step 15,000")


def test_a_log_scale_draws_an_exponential_decay_as_a_straight_line(visit, tmp_path):
    write_attempt(tmp_path / "a", [(s, {"loss": 0.9**s}) for s in range(90)])
    rows, columns = np.nonzero(ink(card(visit(tmp_path, "log=loss"), "loss")))
    assert np.corrcoef(rows, columns)[0, 1] > 0.999


def test_seeds_of_one_config_give_their_mean_and_deviation(visit, sweep):
    page = visit(sweep, "group=seeds")
    cells = press(page, "train/loss", "Home").locator("td")
    deviation = f"± {statistics.stdev([100, 200]):.1f}"
    expect(cells).to_have_text(["lr=10", "1,500", "± 707", "2", "lr=1", "150", deviation, "2"])


def test_nans_restarts_provisional_rows_health_and_the_worst_rank_show(visit, tmp_path):
    stall = {"step": 10, "kind": "stall", "message": "rank 2 is behind"}
    first = [(s, {"loss": 1.0 if s <= 20 else 50.0}) for s in range(1, 31)]
    first[0] = (1, {"loss": 1.0}, {"extremes": {"loss": [0.5, 1.75, 3]}})
    second = [(s, {"loss": "NaN" if s == 35 else 1.0}) for s in range(21, 40)]
    second.append((40, {"loss": 1.0}, {"provisional": True, "missing": [2]}))
    write_attempt(tmp_path / "a", first, events=[stall], world_size=4, status="interrupted")
    write_attempt(tmp_path / "a", second, number=2, resumed=20, world_size=4, created=START + 99)
    page = visit(tmp_path, "wide=loss")
    chart = card(page, "loss")
    marks = {
        "health": "rank 2 is behind",
        "restart": "attempt 2 resumed from step 20",
        "nonfinite": "NaN at step 35",
    }
    for kind, text in marks.items():
        chart.locator(f".mark.{kind} b").hover(force=True)
        expect(page.locator(".tooltip")).to_contain_text(text)
    expect(press(page, "loss", "End")).to_contain_text("step 40 is provisional: rank 2")
    expect(press(page, "loss", "Home").locator("td")).to_have_text(["a", "1", "0.5", "1.75", "3"])

    def abandoned_steps_show():
        drawn = ink(chart)
        height, width = drawn.shape
        return drawn[20 : height // 4, int(0.6 * width) : int(0.7 * width)].any()

    page.keyboard.press("Escape")
    assert not abandoned_steps_show()
    page.get_by_label("Hidden attempts").check()
    eventually(page, abandoned_steps_show)


def test_a_live_run_appears_and_grows_by_its_new_points_only(visit, tmp_path):
    page = visit(tmp_path)
    expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
    with sl.Run(tmp_path / "live", loggers=[], health=False) as run:

        def train(steps):
            for _ in range(steps):
                sl.log_averaged("loss", run.global_step / 4)
                run.step()
            sl.log(f"reached {run.global_step}")
            run.flush()

        train(100)
        eventually(page, lambda: "Step 100" in press(page, "loss", "End").inner_text())
        with page.expect_response(re.compile("api/series")) as update:
            train(3)
        eventually(page, lambda: "25.5" in press(page, "loss", "End").inner_text())
        assert len(update.value.json()["series"][0]["step"]) < 10
        expect(press(page, "loss", "Home")).to_contain_text("Step 1")

        page.keyboard.press("3")
        expect(page.locator(".line .message")).to_have_text(["reached 100", "reached 103"])
        train(1)
        expect(page.locator(".line .message").last).to_have_text("reached 104")
    expect(page.locator(".status.running:visible")).to_have_count(0)
