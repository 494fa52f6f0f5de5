"""The page in a real Chromium, against the real server."""

import contextlib
import importlib
import re
import shutil
import statistics

import numpy as np
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from viewer.page_kit import START, chromium, ink, serving, write_attempt

import steplog as sl
from steplog.viewer import make_app

MARKUP = "<img src=x onerror=document.title=1>$$\\frac{a}{b}$$@{y}&amp;"
BRIEF_MARKUP = "<img src=x>$$\\a$$@{y}&amp;"  # As a label, it is not shortened.
PATIENCE = 30_000  # In ms. Only a failing test waits this long.
SPIKE, LONG = 123_457, 200_000


def expect(locator):
    return importlib.import_module("playwright.sync_api").expect(locator)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        importlib.import_module("playwright.sync_api").expect.set_options(timeout=PATIENCE)
        yield browser


@pytest.fixture
def visit(browser):
    """Open a folder's page. Throughout, it must log no error and ask no other host."""
    faults = []
    with contextlib.ExitStack() as stack:

        def visit(root, fragment="", prefix="", refusals=False):
            app = make_app([str(root)])
            if prefix:
                app = Starlette(routes=[Mount(f"/{prefix.rstrip('/')}", app)])
            url = stack.enter_context(serving(app)) + prefix
            page = stack.enter_context(browser.new_page(viewport={"width": 1280, "height": 800}))

            def logged(message):
                refused = refusals and message.text.startswith("Failed to load resource")
                if message.type == "error" and not refused:
                    faults.append(message.text)

            page.set_default_timeout(PATIENCE)
            page.on("console", logged)
            page.on("pageerror", faults.append)
            page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
            page.goto(f"{url}#{fragment}")
            return page

        yield visit
    assert faults == []


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Two rates by two seeds. At step s the loss is (seed + 1) * lr * (101 - s)."""
    root = tmp_path_factory.mktemp("sweep")
    for i, (lr, seed) in enumerate([(1, 0), (1, 1), (10, 0), (10, 1)]):
        rows = [
            (s, {"train/loss": (seed + 1) * lr * (101 - s), "tokens": 1000 * s, "val/acc": s % 40})
            for s in range(1, 101)
        ]
        logs = [(s, s % 2, "INFO" if s % 250 else "ERROR", f"line {s}") for s in range(1, 1001)]
        config = {"lr": lr, "seed": seed, "model": {"width": 64}}
        write_attempt(root / f"lr{lr}-s{seed}", rows, logs=logs, config=config, created=START + i)
    return root


def card(page, name):
    found = page.locator(".tab:not([hidden]) .card:not(.loading)")
    found = found.filter(has=page.get_by_role("heading", name=name, exact=True))
    found.wait_for()
    return found


def press(page, name, *keys):
    card(page, name).locator(".surface").focus()
    for key in keys:
        page.keyboard.press(key)
    return page.locator(".tooltip")


def ready(page, charts):
    expect(page.locator("body")).to_have_attribute("data-ready", str(charts))


def eventually(page, condition):
    for _ in range(PATIENCE // 100):
        if condition():
            return
        page.wait_for_timeout(100)
    pytest.fail("the page never came to show it")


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
    expect(press(page, "loss", "ArrowRight")).to_contain_text(repr(float(values[SPIKE - 4])))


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


def test_a_reload_restores_what_was_chosen(visit, sweep):
    page = visit(sweep)
    page.get_by_label("Show lr10-s1", exact=True).click()
    loss = card(page, "train/loss")
    for tool in ("Log scale", "Pin to the top"):
        loss.hover()
        loss.get_by_label(tool).click()
    page.get_by_label("X axis").select_option("series:tokens")
    page.get_by_label("Light or dark").click()
    page.get_by_label("Filter charts").fill("^val|nothing")
    expect(page.locator(".card h3")).to_have_text(["train/loss", "val/acc"])

    page.reload()
    expect(page.locator("section .label")).to_have_text(["Pinned", "val"])
    expect(page.locator(".run.on")).to_have_count(3)
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(loss.get_by_label("Log scale")).to_have_attribute("aria-pressed", "true")
    expect(press(page, "train/loss", "End")).to_contain_text("tokens 100,000")


def test_a_log_scale_draws_an_exponential_decay_as_a_straight_line(visit, tmp_path):
    write_attempt(tmp_path / "a", [(s, {"loss": 0.9**s}) for s in range(90)])
    rows, columns = np.nonzero(ink(card(visit(tmp_path, "log=loss"), "loss")))
    assert np.corrcoef(rows, columns)[0, 1] > 0.999


def test_zoom_is_linked_and_the_back_button_undoes_it(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    press(page, "train/loss", "End", "+")  # A quarter of steps 1 to 100, about the last.
    eventually(page, lambda: "Step 75" in press(page, "val/acc", "Home").inner_text())
    page.go_back()
    eventually(page, lambda: "Step 1\n" in press(page, "val/acc", "Home").inner_text())


def test_seeds_of_one_config_give_their_mean_and_deviation(visit, sweep):
    page = visit(sweep, "group=seeds")
    cells = press(page, "train/loss", "Home").locator("td")
    deviation = f"± {statistics.stdev([100, 200]):.1f}"
    expect(cells).to_have_text(["lr=10", "1,500", "± 707", "2", "lr=1", "150", deviation, "2"])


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


def test_the_keyboard_goes_from_a_charts_step_to_its_log_lines_and_filters_them(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    card(page, "train/loss").get_by_label("Full width").press("Tab")
    expect(card(page, "train/loss").locator(".surface")).to_be_focused()
    press(page, "train/loss", "Home", "Shift+ArrowRight", "Enter")
    expect(page.locator(".line.focus .message")).to_have_text("line 21")
    expect(page.locator(".line.focus")).to_be_in_viewport()

    page.get_by_label("Follow").check()
    lines = page.locator(".line .message")
    expect(lines.last).to_have_text("line 1000")
    page.get_by_role("button", name="Older lines").click()
    expect(lines).to_have_text([f"line {s}" for s in range(601, 1001)])
    page.get_by_label("Level").select_option("ERROR")
    expect(lines).to_have_text(["line 250", "line 500", "line 750", "line 1000"])
    page.get_by_label("Level").select_option("")
    page.get_by_label("Rank").fill("1")
    page.locator(".log").focus()
    page.keyboard.press("/")
    page.keyboard.type("LINE 99")
    expect(lines).to_have_text([f"line {s}" for s in (99, 991, 993, 995, 997, 999)])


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


def test_distributions_images_and_texts_show_by_step(visit, tmp_path):
    with sl.Run(tmp_path / "a", loggers=[], health=False) as run:
        for step in (1, 2, 3):
            image = sl.Image(np.zeros((8, 8 * step), np.uint8), caption=f"epoch {step}")
            histogram = sl.Histogram([0.0, step, 2.0 * step], [5, 5], nonfinite=int(step == 2))
            run.write({"sample": image, "answer": f"text {step}", "weights": histogram}, step)
    page = visit(tmp_path, "tab=media")
    assert ink(card(page, "weights")).mean() > 0.1
    expect(card(page, "weights").locator(".mark.nonfinite")).to_have_count(1)
    expect(press(page, "weights", "End").locator("td").nth(3)).to_have_text("3")
    expect(card(page, "sample").locator("img")).to_have_js_property("naturalWidth", 24)
    page.get_by_label("Step of sample").press("ArrowLeft")
    expect(card(page, "sample").locator("img")).to_have_js_property("naturalWidth", 16)
    expect(card(page, "answer").locator("pre")).to_have_text("text 2")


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
    values = {f"layer{i // 10}/w{i % 10}": i for i in range(10_000)}
    write_attempt(tmp_path / "wide", [(1, values), (2, values)])
    page = visit(tmp_path)
    first = card(page, "layer0/w0")
    expect(page.locator(".selection")).to_have_text("8 of 1,000 runs")
    assert page.locator(".run").count() < 60
    page.locator("aside .scroll").evaluate("list => list.scrollTo(0, list.scrollHeight)")
    expect(page.locator(".run .name").last).to_have_text("old-998")

    page.locator('[data-name="layer9/w0"]').scroll_into_view_if_needed()
    assert ink(card(page, "layer9/w0")).any()
    expect(first).to_have_count(0)
    expect(page.locator('[data-name="layer0/w0"] canvas')).to_have_count(0)
    assert int(page.locator("body").get_attribute("data-ready")) < 30
    page.get_by_label("Filter charts").fill("^layer999/w9")
    expect(press(page, "layer999/w9", "End")).to_contain_text("9,999")
    ready(page, 1)
