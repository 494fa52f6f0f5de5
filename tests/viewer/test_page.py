"""The page as a whole, in a real Chromium, against the real server."""

import re
import shutil
from pathlib import Path
from string import digits

from viewer.page_kit import (
    START,
    card,
    eventually,
    expect,
    ink,
    press,
    ready,
    write_attempt,
)

import steplog.viewer

MARKUP = "<img src=x onerror=document.title=1>$$\\frac{a}{b}$$@{y}&amp;"
BRIEF_MARKUP = "<img src=x>$$\\a$$@{y}&amp;"  # As a label, it is not shortened.


def test_the_first_page_shows_charts_of_the_runs_in_sections_below_a_path_prefix(visit, sweep):
    page = visit(sweep, prefix="user/ada/proxy/6006/")
    ready(page, 3)
    expect(page.locator("section .label")).to_have_text(["train", "Metrics", "val"])
    expect(page.locator(".run.on .name")).to_have_text(["lr10-s1", "lr10-s0", "lr1-s1", "lr1-s0"])
    assert ink(card(page, "train/loss")).sum() > 500
    cells = press(page, "train/loss", "Home").locator("td")
    expect(cells).to_have_text(
        ["lr10-s1", "2,000", "lr10-s0", "1,000", "lr1-s1", "200", "lr1-s0", "100"]
    )


def test_a_folder_made_anew_replaces_the_chart_and_the_logs(visit, tmp_path):
    def write(run, value, steps, created):
        rows = [(s, {"loss": value}) for s in range(1, steps + 1)]
        logs = [(s, 0, "INFO", f"{value} at {s}") for s in range(1, steps + 1)]
        write_attempt(tmp_path / run, rows, logs=logs, created=created)

    write("runs/a", 11, 2, START)
    write("new", 22, 3, START + 9)
    page = visit(tmp_path / "runs", "picked=1&run=a", refusals=True)
    expect(press(page, "loss", "Home").locator("td")).to_have_text(["a", "11"])
    page.keyboard.press("3")
    expect(page.locator(".line .message")).to_have_text(["11 at 1", "11 at 2"])
    shutil.rmtree(tmp_path / "runs/a")
    (tmp_path / "new").rename(tmp_path / "runs/a")
    expect(page.locator(".line .message")).to_have_text(["22 at 1", "22 at 2", "22 at 3"])
    page.keyboard.press("1")
    eventually(page, lambda: "a\t22" in press(page, "loss", "Home").inner_text().replace("\n", ""))


def test_names_config_and_log_lines_stay_text(visit, tmp_path):
    rows = [
        (s, {MARKUP: s, "__proto__": s, "said": {"type": "text", "text": MARKUP}}) for s in (1, 2)
    ]
    for i in (0, 1):
        config = {MARKUP: MARKUP * i, "constructor": i}
        logs = [(1, 0, "INFO", MARKUP)]
        name = f"{BRIEF_MARKUP}{i}"
        write_attempt(tmp_path / f"#{i}&?%", rows, name=name, config=config, logs=logs)
    page = visit(tmp_path)
    ready(page, 2)
    expect(press(page, MARKUP, "End")).to_contain_text(f"{BRIEF_MARKUP}1")
    for key in "2345":
        page.keyboard.press(key)
        expect(page.locator(".tab:not([hidden]) .scroll")).to_contain_text(MARKUP)
    page.get_by_label("Filter runs").fill(f"{MARKUP}=")
    expect(page.locator("aside .doubts")).to_contain_text("<img")
    expect(page.locator("img")).to_have_count(1)  # The logo.
    assert page.title() == "steplog"


def test_a_damaged_run_is_named_and_the_others_are_drawn(visit, tmp_path):
    rows = [(s, {"loss": s}) for s in range(1, 11)]
    write_attempt(tmp_path / "good", rows)
    write_attempt(tmp_path / "future", rows, format_version=99)
    with (write_attempt(tmp_path / "torn", rows) / "journal-000001.jsonl").open("a") as journal:
        journal.write("not json\n")
    page = visit(tmp_path, "picked=1&run=good&run=future&run=torn&run=gone", refusals=True)
    expect(press(page, "loss", "End").locator(".who")).to_have_count(2)
    expect(page.locator(".run", has_text="future")).to_contain_text("unreadable")
    expect(page.get_by_role("alert")).to_contain_text("future cannot be read")
    page.keyboard.press("5")
    expect(page.locator(".history", has_text="future").locator("pre")).to_contain_text("99")


def test_a_lost_connection_is_reported_and_the_page_recovers(visit, sweep):
    page = visit(sweep, "zoom=b&zoom=a&smooth=much&tab=none", refusals=True)
    ready(page, 3)
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    press(page, "train/loss", "End", "+")
    expect(card(page, "train/loss").locator(".note")).to_have_text("The server does not answer.")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(card(page, "train/loss").locator(".note")).to_be_hidden()


def test_of_10_000_names_and_1000_runs_only_those_in_sight_are_made(visit, tmp_path):
    for i in range(999):
        write_attempt(tmp_path / f"old-{i:03}", config={"i": i}, created=START - 1 - i)
    # In letters, since names that differ in a number would be one card.
    names = [
        f"{i // 10}/{i % 10}".translate(str.maketrans(digits, "abcdefghij")) for i in range(10_000)
    ]
    values = dict(zip(names, range(10_000), strict=True))
    write_attempt(tmp_path / "wide", [(1, values), (2, values)])
    page = visit(tmp_path)
    first = card(page, "a/a")
    expect(page.locator(".selection")).to_have_text("8 of 1,000 runs")
    assert page.locator(".run").count() < 60
    page.locator("aside .scroll").evaluate("list => list.scrollTo(0, list.scrollHeight)")
    expect(page.locator(".run .name").last).to_have_text("old-998")

    page.locator('[data-name="j/a"]').scroll_into_view_if_needed()
    assert ink(card(page, "j/a")).any()
    expect(first).to_have_count(0)
    expect(page.locator('[data-name="a/a"] canvas')).to_have_count(0)
    assert int(page.locator("body").get_attribute("data-ready")) < 30
    page.get_by_label("Filter charts").fill("^jjj/j")
    expect(press(page, "jjj/j", "End")).to_contain_text("9,999")
    ready(page, 1)


def test_the_page_does_without_what_old_browsers_lack():
    newer = re.compile(
        r"(Map|Object)\.groupBy|\.(toSorted|toReversed|toSpliced|withResolvers|fromAsync)\("
        r"|\.(union|intersection|difference|isSubsetOf)\(|AbortSignal\.any|:has\(|light-dark\("
    )
    files = [p for p in (Path(steplog.viewer.__file__).parent / "static").rglob("*") if p.is_file()]
    assert files
    assert [(p.name, m[0]) for p in files for m in newer.finditer(p.read_text("utf-8"))] == []
