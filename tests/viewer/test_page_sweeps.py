"""A sweep of 60 runs in a real Chromium: its groups, its top three, and its scatter."""

import json
import math
import re
import statistics

import numpy as np
import pytest
from viewer.page_kit import START, eventually, expect, press, write_attempt

RATES = 3e-4, 1e-5, 1e-4, 1e-3, 1e-2  # The best is the oldest.
GRID = [(lr, wd, seed) for lr in RATES for wd in (0, 0.01, 0.1) for seed in range(4)]
LOSSES = [f"train/loss{part}" for part in ("", "_ce", "_aux", "_z")]


def name(lr, wd, seed):
    return f"lr{lr}_wd{wd}_seed{seed}"


def loss(lr, wd, seed):
    return 100 * RATES.index(lr) + 100 * wd + seed / 4 + 1


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    root = tmp_path_factory.mktemp("grid")
    layers = {f"layers/{i}/{part}": 1 for i in range(300) for part in ("norm", "quant_error")}
    for i, (lr, wd, seed) in enumerate(GRID):
        results = {"val/loss": loss(lr, wd, seed)}
        first = (layers if i == 30 else {}) | dict.fromkeys(LOSSES, 1) | {"val/loss": 999}
        config = {"optim": {"lr": lr, "wd": wd}, "seed": seed, "output_dir": f"out/{i}"}
        rows = [(1, first), (2, results)]
        write_attempt(root / name(lr, wd, seed), rows, config=config, created=START + i)
    return root


def legend(page):
    return page.get_by_role("region", name="Legend")


def test_each_group_is_whole_however_the_runs_are_grouped(visit, grid):
    page = visit(grid, "filter=val/loss")
    names, sizes = legend(page).locator(".name"), legend(page).locator(".size")
    page.get_by_label("Group").select_option("key:optim.lr")
    expect(names).to_have_text([f"optim.lr={lr}" for lr in sorted(RATES)])
    expect(sizes).to_have_text(["12"] * 5)
    for lr in RATES:
        mean = statistics.mean(loss(*run) for run in GRID if run[0] == lr)
        said = re.compile(rf"optim.lr={lr}\s+{int(mean)}\.\d")
        eventually(page, lambda s=said: s.search(press(page, "val/loss", "End").inner_text()))

    page.get_by_label("and by").select_option("key:optim.wd")
    expect(legend(page)).to_contain_text("15 of 15 groups")
    page.reload()
    expect(sizes).to_have_text(["4"] * 15)
    page.get_by_label("Group").select_option("seeds")
    expect(page.get_by_label("and by")).to_have_count(0)
    expect(sizes).to_have_text(["4"] * 15)


def test_a_ticked_run_brings_its_group_and_a_partial_group_says_so(visit, grid):
    newest = name(*GRID[-1])
    page = visit(grid, f"tab=config&picked=1&run={newest}")
    page.get_by_label("Group").select_option("key:optim.lr")
    expect(page.locator(".selection")).to_have_text("12 of 60 runs")
    expect(legend(page)).to_contain_text("1 of 5 groups")
    page.get_by_label("Group").select_option("")
    expect(page.locator(".selection")).to_have_text("1 of 60 runs")
    page.get_by_label("Group").select_option("key:optim.lr")
    page.get_by_label("Draw optim.lr=0.0003").click()
    page.get_by_label(f"Show {newest}").click()
    expect(legend(page).locator(".partial")).to_have_text(["11 of 12"])
    page.get_by_label("Draw optim.lr=0.01").click()
    expect(page.locator(".selection")).to_have_text("24 of 60 runs")


def test_groups_past_the_limit_are_absent_as_a_whole_and_counted(visit, tmp_path):
    for i in range(320):
        write_attempt(tmp_path / str(i), config={"k": i % 4}, created=START + i)
    page = visit(tmp_path, "group=key:k")
    expect(page.locator(".selection")).to_have_text("240 of 320 runs")
    expect(page.locator("aside .limit")).to_contain_text("1 whole group left out")
    page.get_by_label("Draw k=0").click()
    expect(page.get_by_label("Draw k=0")).to_be_checked()
    expect(page.locator(".selection")).to_have_text("240 of 320 runs")
    expect(legend(page).locator(".size")).to_have_text(["80"] * 4)


def test_three_ticks_chart_the_top_three_and_the_legend_has_them_in_sight(visit, grid):
    page = visit(grid, "tab=runs&filter=val/loss")
    heads = page.locator("thead span")
    settings = ["optim.lr", "optim.wd", "seed", "output_dir"]
    columns = ["Run", "Status", "Step", *LOSSES, "val/loss", *settings, "Started"]
    expect(heads).to_have_text(columns)
    page.get_by_role("button", name="val/loss").click()
    best = [name(*run) for run in sorted(GRID, key=lambda run: loss(*run))]
    rows = page.locator("tbody th")
    eventually(page, lambda: rows.all_inner_texts()[:9] == best[:9])
    for i in range(3):
        rows.nth(i).locator("input").check()
    expect(page.locator(".bar .count")).to_have_text("3 of 60 runs charted")

    page.keyboard.press("1")
    expect(legend(page).locator(".name")).to_have_text(best[2::-1])
    expect(legend(page).locator(".name").last).to_be_in_viewport()
    expect(press(page, "val/loss", "End").locator(".who")).to_have_count(3)

    page.keyboard.press("2")
    page.get_by_role("button", name="None").click()
    expect(page.locator("tbody :checked")).to_have_count(0)
    page.get_by_role("button", name=f"Show only {best[4]}").click()
    expect(page.locator("tbody tr:has(:checked) th")).to_have_text([best[4]])
    page.get_by_role("button", name="Top 3").click()
    expect(page.locator("tbody tr:has(:checked) th")).to_have_text(best[:3])
    page.get_by_label("Filter the table").fill("seed=0 wd=0")
    expect(page.locator(".bar .count")).to_have_text("1 of 5 runs charted, and 2 not listed")


def test_the_columns_do_not_depend_on_the_ticks_and_rows_stay_under_the_pointer(visit, tmp_path):
    write_attempt(tmp_path / "a", [(1, {"val/loss": 1})])
    journal = write_attempt(tmp_path / "b", [(1, {"val/loss": 2})]) / "journal-000001.jsonl"
    page = visit(tmp_path, "tab=runs&picked=1&sort=metric:val/loss")
    rows, values = page.locator("tbody th"), page.locator("tbody td.number:nth-last-child(2)")
    expect(values).to_have_text(["1", "2"])
    rows.first.hover()
    page.mouse.down()
    with journal.open("a") as file:
        file.write(json.dumps({"step": 2, "time": START + 2, "values": {"val/loss": 0.5}}) + "\n")
    expect(page.locator(".tab > .bar")).to_contain_text("The order is held")
    page.mouse.up()  # The click still counts.
    expect(values).to_have_text(["1", "0.5"])
    expect(page.locator("tbody tr:has(:checked) th")).to_have_text(["a"])
    page.locator("h1").hover()
    expect(rows).to_have_text(["b", "a"])


def test_the_scatter_puts_each_run_at_its_setting_and_result(visit, grid):
    page = visit(grid, "tab=runs")
    page.get_by_label("Scatter").check()
    dots = page.locator(".scatter .dot")
    expect(dots).to_have_count(60)
    expect(page.locator(".scatter .x")).to_have_text([str(lr) for lr in sorted(RATES)])
    middle = "(e) => { const r = e.getBoundingClientRect(); return [r.x + r.width / 2, r.y]; }"
    x, y = np.array(dots.evaluate_all(f"all => all.map({middle})"))[::-1].T
    ticks = page.locator(".scatter .x").evaluate_all(f"all => all.map({middle})")
    ticks = np.array(ticks)[:, 0]
    assert np.corrcoef(ticks, [math.log(lr) for lr in sorted(RATES)])[0, 1] > 0.9999
    assert [sorted(RATES)[np.abs(ticks - at).argmin()] for at in x] == [run[0] for run in GRID]
    assert np.corrcoef(y, [loss(*run) for run in GRID])[0, 1] < -0.9999

    page.get_by_label("against").select_option("seed")
    page.get_by_label("Filter the table").fill("wd=0 lr<1e-3")
    expect(dots).to_have_count(12)
    page.get_by_role("img", name="lr0.0001_wd0_seed2").click()
    expect(page.locator(".tooltip")).to_contain_text("last val/loss = 201.5 at step 2")
    expect(page.locator("tbody tr:has(:checked) th")).to_have_text(["lr0.0001_wd0_seed2"])


def test_the_scatter_accounts_for_the_runs_that_it_cannot_place(visit, tmp_path):
    for i, value in enumerate([1, 5000, 0, "NaN", 2]):
        write_attempt(tmp_path / str(i), [(1, {"loss": value})], config={"clip": i or None})
    write_attempt(tmp_path / "bare", [(1, {"loss": 1})])
    page = visit(tmp_path, "tab=runs&scatter=1")
    note = page.locator(".scatter .remark")
    said = "1 run with no finite value. Arrows mark 1 run far off the scale. Left out: 1 run"
    expect(note).to_contain_text(said)
    expect(page.locator(".scatter .above")).to_have_accessible_name(re.compile("5,000"))
    expect(page.locator(".scatter .x")).to_have_text(["1", "2", "3", "4", "null"])
    page.get_by_label("Direction of loss").select_option("max")
    expect(note).to_contain_text("no finite value. Left out")
    page.get_by_label("Log scale").check()
    expect(note).to_contain_text("marks 2 runs with no positive value")
    expect(page.locator(".scatter .dot.off")).to_have_count(2)
