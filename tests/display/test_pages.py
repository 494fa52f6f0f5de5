import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from bokeh.embed import file_html
from bokeh.models import DataRange1d
from bokeh.resources import Resources

import steplog as sl
from steplog.store.format.schema import Event

ODD = "<!--<script><img src=x onerror=alert(1)> $$x^2$$ @step"
TOOLTIP = "[class*=bk-tooltip-content]"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            pytest.skip("needs Chromium")
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-background-networking"]
        )


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test on a script error, a dialog or a request."""
    page, trouble = browser.new_context(offline=True).new_page(), []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.endswith(".html") or trouble.append(r.url))

    def open_file(name):
        page.goto(Path(name).resolve().as_uri())
        return page

    yield open_file
    page.context.close()
    assert trouble == []


def hover(page, step, value):
    """The tooltip's text at a point of the first chart."""
    page.wait_for_function("() => window.Bokeh?.documents[0]?.is_idle")
    place = """([step, value]) => {
        const view = Bokeh.index.roots[0], box = view.el.getBoundingClientRect();
        const {x_scale, y_scale} = view.frame;
        return [box.x + x_scale.compute(step), box.y + y_scale.compute(value)];
    }"""
    page.mouse.move(*page.evaluate(place, [step, value]), steps=3)
    return page.locator(TOOLTIP).first.inner_text()


def test_a_report_draws_a_one_step_spike_offline_and_keeps_text_as_text(cli, store, visit):
    values = [1 + i % 7 / 100 for i in range(6000)]
    values[3210], values[5000] = 77.25, math.nan
    name, events = "</script>" + ODD, [Event(1.0, 1, "stall", ODD)]
    label = ODD[:40]  # Which a chart does not shorten.
    more = {"config": {ODD: 1}, "events": events, "status": "failed", "error": ODD}
    store(f"runs/{label}", {name: values}, **more)
    store("runs/other", {name: [1.0]}, config={ODD: ODD})
    cli("report", "runs", "--title", "</title>" + ODD)
    page = visit("report.html")
    page.wait_for_selector(".drawn")
    tooltip = hover(page, 3211, 1.064)  # At the top of the frame, which the spike leaves.
    assert 1.06 < page.evaluate("Bokeh.index.roots[0].model.y_range.end") < 1.07
    assert "\\u25b2 77.25" in page.locator("figure script").first.text_content()
    assert all(part in tooltip for part in (label, "3,211", "77.25"))
    assert page.title() == page.inner_text("h1") == "</title>" + ODD
    assert (page.inner_text("figure h3"), page.inner_text("pre")) == (name, ODD)
    assert page.locator("img").count() == 0


def test_a_notebook_summary_shows_values_and_keeps_text_as_text(store, visit):
    store("run", {ODD: [3, 1, 2], "note": [ODD]}, config={ODD: ODD})
    Path("cell.html").write_text(sl.open_run("run")._repr_html_())
    page = visit("cell.html")
    assert page.locator("td").all_inner_texts()[:5] == [ODD, "3", "2", "1", "3"]
    assert (page.locator("img").count(), page.locator("svg polyline").count()) == (0, 1)


def test_a_plot_names_its_lines_as_text(store, visit):
    store("run", {ODD: [3, 1, 2], "note": ["text"], "system/cpu": [1]})
    figure = sl.open_run("run").plot()
    assert [item.label.value for item in figure.legend.items] == [ODD]
    resources = Resources(mode="inline")
    Path("plot.html").write_text(file_html(figure, resources), "utf-8")
    page = visit("plot.html")
    assert ODD in hover(page, 2, 1)
    assert page.locator("img").count() == 0


def test_plotting_text_or_an_unknown_name_says_so(store):
    store("run", {"loss": [1], "note": ["text"]})
    with pytest.raises(ValueError, match="'note' holds text"):
        sl.open_run("run").plot("note")
    with pytest.raises(KeyError, match="Did you mean 'loss'"):
        sl.open_run("run").plot(["los"])


def test_a_report_has_one_tooltip_for_all_runs_and_plain_ticks(cli, store, visit):
    for run in range(3):
        store(f"runs/r{run}", {"lr": [(step + run / 10) * 1e-5 for step in range(9)]})
    cli("report", "runs")
    page = visit("report.html")
    page.wait_for_selector(".drawn")
    rows = [line.split()[1:] for line in hover(page, 5, 4e-5).strip().splitlines()]
    values = ["4e-05", "4.1e-05", "4.2e-05"]
    assert rows == [[f"r{run}", value, "at", "step", "5"] for run, value in enumerate(values)]
    assert page.locator(TOOLTIP).count() == 1
    label = "(ticks) => Bokeh.index.roots[0].model.left[0].formatter.doFormat(ticks, {})"
    assert page.evaluate(label, [0, 2e-5, 4e-5]) == ["0", "2e-5", "4e-5"]
    assert page.evaluate(label, [0, 5e5, 1.5e6]) == ["0", "500k", "1.5M"]
    assert page.evaluate(label, [123_456, 123_458]) == ["123,456", "123,458"]


def test_a_best_result_that_flattens_nothing_stays_inside_a_plot(store):
    values = 0.8 + np.random.default_rng(1).normal(0, 0.01, 120)
    values[70] = 0.93
    store("run", {"val/acc": values.tolist()})
    assert isinstance(sl.open_run("run").plot().y_range, DataRange1d)  # Which holds all points.
