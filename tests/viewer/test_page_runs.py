"""Choosing and comparing runs on the page."""

import colorsys
import itertools
import re

from typer.testing import CliRunner
from viewer.page_kit import START, eventually, expect, press, write_attempt

from steplog.cli.app import app


def test_the_table_shows_differing_settings_and_sorts_filters_and_selects(visit, sweep):
    page = visit(sweep, "tab=runs")
    names = page.locator("tbody th")
    heads = ["Run", "Status", "Step", "train/loss", "val/acc", "lr", "seed", "Started"]
    expect(page.locator("thead span")).to_have_text(heads)
    page.get_by_role("button", name="train/loss").click()
    expect(names).to_have_text(["lr1-s0", "lr1-s1", "lr10-s0", "lr10-s1"])
    first = page.locator("tbody tr").first.locator("td.number")
    expect(first).to_have_text(["100", "1", "20"])
    page.get_by_label("Values").select_option("best")
    expect(first).to_have_text(["100", "1", "39"])
    page.get_by_label("Filter the table").fill("lr>2 s1")
    expect(names).to_have_text(["lr10-s1"])
    page.get_by_label("Filter the table").fill("width=64 lr=1")
    expect(names).to_have_text(["lr1-s0", "lr1-s1"])
    page.get_by_label("Filter the table").fill("")
    expect(names).to_have_count(4)
    names.first.click()
    page.keyboard.press("5")
    expect(page.locator(".config thead .who")).to_have_text(["lr10-s1", "lr10-s0", "lr1-s1"])
    expect(page.locator(".config .differs th")).to_have_text(["lr", "seed"])


def test_the_best_value_goes_the_servers_way_unless_the_column_says_another(visit, tmp_path):
    names = "val/acc_norm", "val/cross_entropy", "margin"
    write_attempt(tmp_path / "a", [(s, dict.fromkeys(names, v)) for s, v in enumerate([1, 9, 5])])
    page = visit(tmp_path, "tab=runs&stat=best&columns=val|margin")
    cells = page.locator("tbody td.number")
    expect(cells).to_have_text(["2", "9", "1", "5"])
    expect(page.locator("thead small")).to_have_text(["max", "min", "last"])
    page.get_by_label("Metric columns").fill("acc:min|entropy|margin:max")
    expect(cells).to_have_text(["2", "1", "1", "9"])
    expect(page.locator("thead small")).to_have_text(["min", "min", "max"])

    page.get_by_label("Values").select_option("last")
    page.get_by_label("Direction of val/cross_entropy").select_option("max")
    page.reload()
    expect(cells).to_have_text(["2", "5", "9", "5"])
    expect(page.locator("thead small")).to_have_text(["last", "max", "last"])
    page.get_by_label("Direction of val/cross_entropy").select_option("")
    expect(cells).to_have_text(["2", "5", "5", "5"])
    page.get_by_label("Metric columns").fill("marign")
    expect(page.locator(".tab > .bar")).to_contain_text("Did you mean 'margin'?")


def test_a_term_that_is_not_understood_says_so_beside_the_filter(visit, sweep):
    page = visit(sweep, "find=lr+>+2+sede=1")
    expect(page.locator("aside .doubts")).to_contain_text("No run has the key 'sede'")
    expect(page.locator(".run")).to_have_count(0)
    page.keyboard.press("2")
    expect(page.locator(".toolbar .doubts")).to_contain_text("Did you mean 'seed'?")
    page.get_by_label("Filter the table").fill("lr > 2 seed==1")
    expect(page.locator("tbody th")).to_have_text(["lr10-s1"])
    expect(page.locator(".doubts:visible")).to_have_count(0)


def test_long_names_of_runs_and_series_show_what_tells_them_apart(visit, tmp_path):
    series = [f"grad_norm/layer_{i}/self_attention.query_key_value.weight" for i in (10, 11)]
    runs = [f"llama_finetune_on_everything_warmup_cosine_wd0.1_seed{i}" for i in (1, 0)]
    for i, run in enumerate(runs):
        write_attempt(tmp_path / run, [(1, dict.fromkeys(series, 2 - i))], created=START - i)
    page = visit(tmp_path)

    def check(selector, *parts):
        found = page.locator(selector)
        expect(found).to_have_text([re.compile(f"….*{part}") for part in parts])
        assert found.evaluate_all("all => all.every((e) => e.scrollWidth <= e.clientWidth)")

    check(".run .name", "seed1", "seed0")
    check(".card .prefix", "layer_10/", "layer_11/")
    press(page, series[0], "End")
    check(".tooltip .who > :last-child", "seed1", "seed0")
    page.keyboard.press("2")
    check("tbody .who span", "seed1", "seed0")
    check("thead [data-key^=metric]", "layer_10/", "layer_11/")
    page.keyboard.press("5")
    check(".history .who > :last-child", "seed1", "seed0")
    page.locator("aside").evaluate("list => list.style.width = '500px'")
    expect(page.locator(".run .name")).to_have_text(runs)


def test_wide_letters_do_not_push_the_ends_of_names_out_of_the_list(visit, tmp_path):
    for i in (0, 1):
        write_attempt(tmp_path / f"MMWM_WMMW_MWWM_WWMM_SEED{i}", created=START - i)
    names = visit(tmp_path).locator(".run .name")
    expect(names).to_have_text([re.compile("….*SEED0"), re.compile("….*SEED1")])
    fit = "all => all.every((e) => e.scrollWidth <= e.clientWidth)"
    eventually(names.page, lambda: names.evaluate_all(fit))


def test_config_shows_each_difference_under_headings_that_stay(visit, tmp_path):
    same = {f"same{i}": i for i in range(80)}
    configs = {
        "a": {"lr": 0.001, "note": "", "id": 2**63 - 1, "clip": "Infinity"} | same,
        "b": {"lr": "0.001", "id": 2**63 - 2, "clip": "Infinity"} | same,
        "c": {},
    }
    for i, (run, config) in enumerate(configs.items()):
        infinite = [["clip"]] * (run == "a")
        write_attempt(tmp_path / run, config=config, config_nonfinite=infinite, created=START - i)
    page = visit(tmp_path, "tab=config&picked=1&run=a&run=b")
    expect(page.locator(".config .differs > *")).to_have_text(
        [
            *("clip", "Infinity", '"Infinity"'),
            *("id", str(2**63 - 1), str(2**63 - 2)),
            *("lr", "0.001", '"0.001"'),
            *("note", '""', "unset"),
        ]
    )
    page.get_by_role("rowheader", name="same70").scroll_into_view_if_needed()
    expect(page.get_by_role("rowheader", name="clip")).not_to_be_in_viewport()
    expect(page.locator(".config thead .who").last).to_be_in_viewport(ratio=1)

    page.get_by_label("Only differences").check()
    for run in "bc":
        page.get_by_label(f"Show {run}", exact=True).click()
    expect(page.locator(".config thead th")).to_have_text(["Setting", "a", "cno config"])
    expect(page.locator(".config .differs")).to_have_count(84)
    page.keyboard.press("2")
    page.get_by_role("button", name="id", exact=True).click()
    expect(page.locator("tbody:visible th")).to_have_text(["b", "a", "c"])


def test_tags_and_notes_show_and_filter_as_they_change(visit, tmp_path):
    write_attempt(tmp_path / "a", tags=["old"], notes="<b>Too</b> slow", status="failed")
    write_attempt(tmp_path / "b", created=START - 1)
    page = visit(tmp_path, "tab=config")
    expect(page.locator(".run").first).to_contain_text("old<b>Too</b> slow")
    expect(page.locator(".config .remarks td")).to_have_text(["old", "", "<b>Too</b> slow", ""])
    page.get_by_label("Filter runs", exact=True).fill("tag!=old")
    expect(page.locator(".run .name")).to_have_text(["b"])

    edit = ["tag", str(tmp_path / "a"), "--remove", "old", "--add", "best", "--note", "Fine"]
    assert CliRunner().invoke(app, edit).exit_code == 0
    expect(page.locator(".config .remarks td")).to_have_text(["best", "", "Fine", ""])
    page.locator("nav").get_by_text("Runs").click()
    page.get_by_label("Filter the table").fill("tag=best")
    expect(page.locator(".runs td:is(.plain, .tags, .notes)")).to_have_text(
        ["failed", "best", "Fine"]
    )


def test_a_few_runs_get_colours_far_apart_whatever_their_places(visit, tmp_path):
    for i in range(10):
        write_attempt(tmp_path / f"r{i}", [(1, {"loss": i})], created=START + i)
    page = visit(tmp_path, "run=r1&run=r6&run=r9")  # Their own are orange, olive and brown.
    ticks = page.locator(".run.on .tick")
    expect(ticks).to_have_count(3)
    colors = ticks.evaluate_all("all => all.map(tick => tick.style.getPropertyValue('--color'))")
    hues = [360 * colorsys.rgb_to_hsv(*bytes.fromhex(color[1:]))[0] for color in colors]
    assert min(180 - abs(180 - abs(a - b)) for a, b in itertools.combinations(hues, 2)) > 45


def test_the_top_three_are_three_lines_although_the_runs_were_grouped(visit, sweep):
    page = visit(sweep, "tab=runs&group=seeds")
    expect(page.locator("main .bar .remark").last).to_contain_text("means of groups")
    page.get_by_role("button", name="Top 3").click()
    page.keyboard.press("1")
    eventually(page, lambda: "lr1-s1" in press(page, "train/loss", "Home").inner_text())
    expect(page.locator(".tooltip .who")).to_have_text(["lr10-s1", "lr10-s0", "lr1-s1"])
