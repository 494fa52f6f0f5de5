"""The page's line charts."""

import re
import statistics

import numpy as np
from launch import ranks, script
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
STILL = "unusualFirst=0"  # Or a chart with a spike would move while it is looked at.


def test_a_one_step_spike_among_200_000_is_drawn_and_zoom_reaches_the_single_points(
    visit, tmp_path
):
    values = 1 + np.random.default_rng(0).random(LONG + 1) / 10
    values[SPIKE] = 9.25
    write_attempt(tmp_path / "a", [(s, {"loss": values[s]}) for s in range(1, LONG + 1)])
    page = visit(tmp_path, f"{STILL}&wide=loss")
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

    page.goto(page.url.split("#")[0] + f"#{STILL}&wide=loss&zoom={SPIKE - 5}&zoom={SPIKE + 5}")
    eventually(page, lambda: "Step 123,452" in press(page, "loss", "Home").inner_text())
    expect(press(page, "loss", "ArrowRight")).to_contain_text(f"{values[SPIKE - 4]:.5g}")


def test_a_spike_that_would_flatten_the_curve_leaves_the_frame_with_its_value(visit, tmp_path):
    values = np.linspace(2, 1, 20_000)
    values[[5000, 15_000]] = 80, -40
    write_attempt(tmp_path / "a", [(s, {"loss": v}) for s, v in enumerate(values)])
    page = visit(tmp_path, f"{STILL}&wide=loss")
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
    rows, columns = np.nonzero(ink(card(visit(tmp_path, f"{STILL}&log=loss"), "loss")))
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
    page = visit(tmp_path, f"{STILL}&wide=loss")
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


def trace(chart):
    """The drawn columns of pixels from left to right, and how high the ink lies in each."""
    drawn = ink(chart)[20:]  # Below the badges.
    columns = np.flatnonzero(drawn.any(axis=0))
    return columns, np.array([-np.flatnonzero(drawn[:, x]).mean() for x in columns])


def test_smoothing_keeps_a_curve_beside_a_spike_a_drop_and_the_best_evaluation(visit, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for s in range(1, 401):
        loss = 5000 if s == 200 else 3 - s / 400 + rng.normal(0, 0.02)
        acc = 0.93 if s == 300 else 0.8 + rng.normal(0, 0.01)
        rows.append((500 * s, {"train/loss": loss, "train/lr": 1 if s < 200 else 0.1, "acc": acc}))
    write_attempt(tmp_path / "a", rows)
    page = visit(tmp_path, f"{STILL}&smooth=1&band=0")

    expect(card(page, "train/loss").locator(".tip")).to_have_text(["5,000"])
    _, heights = trace(card(page, "train/loss"))
    assert heights[3] - heights[-3] > 80
    assert (np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))) > 12).sum() <= 4

    _, heights = trace(card(page, "train/lr"))
    assert ((heights < heights[3] - 2) & (heights > heights[-3] + 2)).sum() <= 3

    drawn = ink(card(page, "acc"))
    columns, top = np.flatnonzero(drawn.any(axis=0)), np.flatnonzero(drawn.any(axis=1))[0]
    assert abs(drawn[top].argmax() - columns[int(0.75 * len(columns))]) <= 3
    assert top < 30
    expect(card(page, "acc").locator(".tip")).to_have_count(0)


KILLED = """
    import math, os, signal, sys
    import steplog as sl

    with sl.Run(sys.argv[1], loggers=[]) as run:
        for step in range(1, 1801):
            sl.log_averaged("loss", {1500: 9.5, 1700: math.nan}.get(step, 3 - step / 2000))
            run.step()
        run.flush()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_an_abandoned_attempt_keeps_its_spike_and_its_nan_to_itself(visit, tmp_path):
    assert "first became NaN" in script(KILLED, tmp_path / "a").stderr
    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        run.rewind(1000)
        for _ in range(1000):
            sl.log_averaged("loss", 2.125)
            run.step()
    page = visit(tmp_path, STILL)
    chart, tooltip = card(page, "loss"), page.locator(".tooltip")
    expect(chart.locator(".mark.restart")).to_have_count(1)
    expect(chart.locator(".mark.nonfinite, .tip")).to_have_count(0)

    page.get_by_label("Hidden attempts").check()
    chart.locator(".mark.nonfinite[data-abandoned] b").hover(force=True)
    expect(tooltip).to_contain_text("a (attempt 1, abandoned): NaN at step 1,700")
    expect(chart.locator(".tip")).to_have_text(["9.5"])
    chart.locator(".tip").hover(force=True)
    expect(tooltip).to_contain_text("a (attempt 1, abandoned): 9.5 at step 1,500")
    expect(tooltip.locator("tr.nearest")).to_contain_text("attempt 1")
    expect(tooltip.locator("tr:not(.nearest) td").nth(1)).to_have_text("2.125")
    chart.locator(".tip").click(force=True, modifiers=["Shift"])
    expect(page).to_have_url(re.compile(r"(?=.*\bstep=1500\b)(?=.*\battempt=1\b)"))


def test_the_hover_gives_the_mean_the_extremes_and_the_rank_of_real_ranks(visit, tmp_path):
    def train(rank, folder):
        with sl.Run(folder, log_every=10, loggers=[], health=False) as run:
            for step in range(1, 201):
                loss = 300 if (step, rank) == (65, 1) else rank + 1 / 3
                sl.log_averaged("loss", loss, weight=rank + 1)
                run.step()

    ranks(3, train, tmp_path / "a")
    page = visit(tmp_path, STILL)
    tooltip = press(page, "loss", "Home")
    expect(tooltip.locator(".title b")).to_have_text("Steps 1\N{EN DASH}10")
    mean = np.average([0, 1, 2], weights=[1, 2, 3]) + 1 / 3
    expect(tooltip.locator("td")).to_have_text(["a", f"{mean:.5g}", "0.33333", "2.3333", "2"])

    press(page, "loss", *["ArrowRight"] * 6)
    expect(tooltip.locator(".title b")).to_have_text("Steps 61\N{EN DASH}70")
    mean += (300 - 4 / 3) * 2 / 60
    expect(tooltip.locator("td")).to_have_text(["a", f"{mean:.5g}", "0.33333", "300", "1"])
    card(page, "loss").locator(".tip").hover(force=True)
    expect(tooltip).to_contain_text("300 in steps 61\N{EN DASH}70 on rank 1")


def test_each_value_in_the_hover_has_its_own_x_and_long_names_stay_whole(visit, tmp_path):
    stem = "llama_finetune_on_everything_warmup_cosine_wd0.1_seed"
    for seed, tokens in enumerate([131_072_000, 524_288_000]):
        extremes = {"extremes": {"loss": [-1 / 3e7, 12345.678, 511]}}
        rows = [(s, {"loss": s / 7 + seed, "tokens": tokens * s}, extremes) for s in range(1, 9)]
        rows.append((9, {"loss": 0}))
        write_attempt(tmp_path / f"{stem}{seed}", rows, world_size=512)
    page = visit(tmp_path, "x=series:tokens")
    tooltip = press(page, "loss", "Home", *["ArrowRight"] * 4)
    expect(tooltip.locator(".title b")).to_have_text("tokens 655,360,000")
    expect(tooltip.locator("tr > :last-child")).to_have_text(
        ["tokens", "524,288,000", "655,360,000"]
    )
    expect(tooltip.locator("td:nth-child(2)")).to_have_text(["1.1429", "0.71429"])
    names = tooltip.locator(".who > :last-child")
    expect(names).to_have_text([re.compile("seed1$"), re.compile("seed0$")])
    assert names.evaluate_all("all => all.every((e) => e.scrollWidth <= e.clientWidth)")
    assert tooltip.evaluate("e => e.scrollWidth") <= 460
    expect(card(page, "loss").locator(".note")).to_contain_text("outside steps 1\N{EN DASH}8")


def test_log_scales_draw_a_power_law_straight_and_say_what_they_leave_out(visit, tmp_path):
    rows = [(s, {"loss": s and s**-0.5}) for s in range(5001)]
    write_attempt(tmp_path / "a", rows)
    page = visit(tmp_path, f"{STILL}&log=loss")
    chart = card(page, "loss")
    expect(chart.locator(".note")).to_contain_text("zero and negative values, such as 0 at step 0")
    page.get_by_label("Log x").check()
    expect(chart.locator(".note")).to_contain_text("an x of zero or less")
    eventually(page, lambda: np.corrcoef(*trace(chart))[0, 1] < -0.999)
    expect(press(page, "loss", "Home").locator("td")).to_have_text(["a", "1"])
    page.keyboard.press("+")
    expect(page).to_have_url(re.compile(r"zoom=1&zoom=9\b"))  # The fourth root of 5,000 is 8.4.


def test_a_sweep_of_60_gives_whole_groups_and_marks_a_mean_that_lacks_runs(visit, tmp_path):
    for i in range(60):
        lr, seed = divmod(i, 12)
        rows = [(s, {"loss": 100 * lr + seed}) for s in range(1, 4 if i == 11 else 7)]
        write_attempt(tmp_path / f"{i}", rows, config={"lr": lr, "seed": seed}, created=START + i)
    page = visit(tmp_path, "group=key:lr")
    rows = press(page, "loss", "Home").locator("tr:has(td)")
    deviation = f"± {statistics.stdev(range(12)):.3}"
    expect(rows).to_have_text([f"lr={lr}{100 * lr + 5.5}{deviation}12" for lr in range(4, -1, -1)])
    expect(press(page, "loss", "End").locator("tr").last.locator("td")).to_have_text(
        ["lr=0", "5", f"± {statistics.stdev(range(11)):.3}", "11 of 12"]
    )
    expect(card(page, "loss").locator(".note")).to_contain_text("missing from the mean: lr=0.")


def test_a_title_is_not_cut_by_the_buttons_beside_it(visit, tmp_path):
    names = [f"attention/query_key_value.weight_norm_{end}" for end in ("left", "right")]
    write_attempt(tmp_path / "a", [(1, dict.fromkeys(names, 1))])
    page = visit(tmp_path)
    card(page, names[0]).hover()
    title = card(page, names[0]).locator("h3")
    expect(title).to_contain_text("left")
    assert title.evaluate("e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight")
