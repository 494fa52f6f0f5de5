"""Families of series and unusual ones, in a real Chromium."""

import io
import json
import re

import numpy as np
import PIL.Image
import pytest
from viewer.page_kit import START, card, eventually, expect, ink, press, write_attempt
from wide_runs import layers, write_table

FAMILY = "grad_norm/*"
NAMES = list(layers(1200, 1))
CULPRIT, SPIKED, BROKEN = 850, 851, 300


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """More layers than pixels, and more steps than columns. The sections before fill a screen."""
    root = tmp_path_factory.mktemp("model")
    series = layers(1200, 400)
    series[NAMES[CULPRIT]][280:] *= 1000
    series[NAMES[SPIKED]][120] *= 300
    series[NAMES[BROKEN]][360] = np.nan
    steps = np.arange(1, 401)
    plain = {f"{section}/loss": 1 / steps for section in "abcd"}
    write_table(root / "run", plain | {"tokens": 1000 * steps} | series)
    return root


def map_box(page):
    """In one call, since new data replace the canvas."""
    box = "() => document.querySelector('.heat')?.getBoundingClientRect().toJSON()"
    found = page.wait_for_function(box).json_value()
    return {key: found[key] for key in ("x", "y", "width", "height")}


def colours(page):
    """Where the heat map is deep red, and where it has the colour of a NaN, as shares of it."""
    shot = page.screenshot(clip=map_box(page), style=".ring { display: none }")
    red, green, blue = np.asarray(PIL.Image.open(io.BytesIO(shot)), int)[..., :3].transpose(2, 0, 1)
    masks = (red > 150) & (green < 40) & (blue < 60), (red > 200) & (green < 60) & (blue > 200)
    return [np.argwhere(mask) / mask.shape for mask in masks]


def beside(page):
    return page.locator(".pair .card:not(.family, .loading) h3")


def point_at(page, down, across):
    box = map_box(page)
    place = box["x"] + across * box["width"], box["y"] + down * box["height"]
    page.mouse.move(*place)
    return place


def test_the_culprit_is_on_the_first_screen_and_no_cell_hides_a_spike_or_a_nan(visit, model):
    page = visit(model)
    found = page.locator(".findings .list button")
    expect(found.locator("b")).to_have_text([NAMES[i] for i in (CULPRIT, SPIKED, BROKEN)])
    expect(found.first).to_contain_text("from step 281")
    expect(page.locator("section .label").first).to_have_text("Unusual")
    expect(beside(page)).to_have_text(NAMES[CULPRIT])
    expect(page.locator(".pair")).to_be_in_viewport(ratio=1)
    expect(card(page, FAMILY).locator(".alarm")).to_have_text("3 of 1,200 unusual")
    expect(page.locator(".rows .flagged").first).to_contain_text("425")
    expect(page.locator(".ring")).to_have_count(3)
    expect(page.get_by_label("X axis").locator("option")).to_have_count(2 + 5)

    red, nan = colours(page)
    assert red[:, 0] == pytest.approx(CULPRIT / 1200, abs=0.02)
    spike = red[red[:, 1] < 0.6]
    assert len(spike) >= 4
    assert spike[:, 1] == pytest.approx(0.3, abs=0.01)
    assert np.ptp(red[red[:, 1] >= 0.6, 1]) == pytest.approx(0.3, abs=0.02)
    assert len(nan) >= 4
    assert np.abs(nan - [BROKEN / 1200, 0.9]).max() < 0.02

    place = point_at(page, *spike.mean(axis=0) + 0.001)
    expect(page.locator(".tooltip")).to_contain_text(re.compile(f"120.121.*{NAMES[SPIKED]}"))
    page.mouse.click(*place)
    expect(beside(page)).to_have_text(NAMES[SPIKED])
    page.go_back()
    expect(beside(page)).to_have_text(NAMES[CULPRIT])
    page.get_by_label("Unusual first").uncheck()
    expect(page.locator("section .label")).to_have_text([*"abcd", "Metrics", "grad_norm"])
    page.set_viewport_size({"width": 1100, "height": 800})
    expect(found.last).to_be_hidden()  # It would be cut.
    page.get_by_role("button", name=re.compile(r"more: .*NaN")).click()
    found.last.click()
    expect(card(page, NAMES[BROKEN])).to_be_in_viewport()


def test_the_map_follows_the_zoom_the_x_axis_and_the_filter_and_a_link_keeps_its_mode(visit, model):
    page = visit(model, f"x=series:tokens&zoom=260000&zoom=300000&pin={FAMILY}&open={NAMES[9]}")
    expect(page.locator("section .label").first).to_have_text("Pinned")
    expect(beside(page)).to_have_text(NAMES[9])
    red, nan = colours(page)
    assert (red[:, 1].min(), len(nan)) == (pytest.approx(0.51, abs=0.02), 0)
    expect(press(page, FAMILY, "Home")).to_contain_text("Step 260")

    card(page, FAMILY).get_by_label("Pin to the top").click()
    page.get_by_label("Filter charts").fill("layer_42[0-9]/self")
    rows = page.locator(".rows span")
    expect(rows).to_have_count(10)
    tops = rows.evaluate_all("all => all.map((row) => [row.offsetTop, row.textContent])")
    assert [re.search(r"\d+", text)[0] for _, text in sorted(tops)] == [*map(str, range(420, 430))]
    press(page, FAMILY, "End", "ArrowDown", "o")
    expect(beside(page)).to_have_text(NAMES[CULPRIT + 2])

    page.get_by_role("button", name="Relative").click()
    expect(page.locator(".explained")).not_to_contain_text("÷100")
    page.get_by_role("button", name="Lines").click()
    page.reload()
    expect(page.locator(".explained .key")).to_have_count(10)
    expect(beside(page)).to_have_text(NAMES[CULPRIT + 2])
    assert ink(card(page, FAMILY)).any(axis=1).mean() > 0.3
    page.get_by_label("Filter charts").fill("layer_425/")
    expect(page.locator(".card")).to_have_count(2)


def rows_of(series):
    table = np.column_stack(list(series.values())).tolist()
    return [(s, dict(zip(series, row, strict=True))) for s, row in enumerate(table, 1)]


def test_of_several_runs_the_map_shows_the_one_that_broke_and_the_lines_show_all(visit, tmp_path):
    for seed, run in enumerate(["broke", "well"]):
        series = layers(12, 60, seed)
        series[NAMES[5]][40:] *= 1000 if run == "broke" else 1
        write_attempt(tmp_path / run, rows_of(series), created=START + seed)
    page = visit(tmp_path)
    expect(page.locator(".findings .list button")).to_contain_text(f"broke{NAMES[5]}")
    expect(page.locator(".ring")).to_have_count(1)
    expect(page.get_by_label(f"Run of {FAMILY}")).to_have_value("broke")
    page.get_by_role("button", name="Lines").click()
    expect(page.get_by_label(f"Run of {FAMILY}")).to_have_value("")
    expect(page.locator(".heat")).to_have_count(0)
    box = card(page, FAMILY).locator(".surface").bounding_box()
    page.mouse.move(box["x"] + 0.9 * box["width"], box["y"] + 15)
    expect(page.locator(".tooltip")).to_contain_text(f"broke{NAMES[5]}")
    page.get_by_role("button", name="Heat map").click()
    page.get_by_label(f"Run of {FAMILY}").select_option("well")
    expect(page.locator(".rows span")).to_have_count(12)
    expect(page.locator(".ring")).to_have_count(0)


def test_a_live_finding_moves_no_card_under_the_pointer_and_a_resume_undoes_it(visit, tmp_path):
    series = {"train/loss": np.linspace(2, 1, 80)} | layers(12, 80)
    series[NAMES[5]][60:] *= 1000
    rows = rows_of(series)
    folder = write_attempt(tmp_path / "a", rows[:50], status="running", heartbeat=9e9)
    page = visit(tmp_path)
    sections, bar = page.locator("section .label"), page.locator(".findings")
    expect(bar).to_contain_text("No series is unusual")
    loss = card(page, "train/loss")
    loss.hover()
    before = loss.bounding_box()
    with (folder / "journal-000001.jsonl").open("a") as journal:
        journal.writelines(
            json.dumps({"step": s, "time": START + s, "values": v}) + "\n" for s, v in rows[50:]
        )
    expect(bar).to_contain_text("from step 61")
    expect(page.locator(".family .alarm")).to_have_text("1 of 12 unusual")
    assert loss.bounding_box() == before
    page.mouse.move(5, 5)
    expect(sections).to_have_text(["Unusual", "train"])
    eventually(page, lambda: len(colours(page)[0]))

    again = [(step + 30, values) for step, values in rows[20:50]]
    write_attempt(tmp_path / "a", again, number=2, resumed=50, created=START + 99)
    expect(bar).to_contain_text("No series is unusual")
    expect(sections).to_have_text(["train", "grad_norm"])
    expect(page.locator(".family .mark.restart")).to_have_count(1)
    eventually(page, lambda: not len(colours(page)[0]))


def test_a_finding_names_all_the_steps_of_its_row(visit, tmp_path):
    rows = [(s, {"loss": 1 if s <= 600 else "NaN"}) for s in range(10, 801, 10)]
    write_attempt(tmp_path / "a", rows, log_every=10)
    said = "is NaN or ∞ from steps 601\N{EN DASH}610 on"
    expect(visit(tmp_path).locator(".findings")).to_contain_text(said)
