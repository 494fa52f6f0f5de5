"""A fork in the page: its mark, its parent's lines and media, and where it came from."""

import numpy as np
from single import start
from viewer.page_kit import card, eventually, expect, press

import steplog as sl


def train(run, to):
    for step in range(run.global_step + 1, to + 1):
        sl.log_averaged("loss", 1 / step)
        run._session.add_text("INFO", "train", f"{run.model_dir.name} in {step}")
        run.step()


def test_the_fork_point_is_marked_and_the_history_shows_as_the_runs_own(visit, tmp_path):
    parent = tmp_path / "<i>base"
    with start(parent, health=False) as run:
        run.write({"sample": sl.Image(np.zeros((3, 7), np.uint8))})
        train(run, 8)
    with start(tmp_path / "runs" / "child", parent=parent, health=False) as run:
        run.rewind(5)
        train(run, 9)
    page = visit(tmp_path / "runs")
    loss = card(page, "loss")
    expect(loss.locator(".mark")).to_have_text(["↳"])  # The fork is no restart as well.
    tooltip = press(page, "loss", "Home", *["ArrowRight"] * 4)
    expect(tooltip).to_contain_text("Step 5")
    expect(tooltip).to_contain_text("forked from <i>base at step 5")

    def go_to(tab):
        page.get_by_role("navigation").get_by_role("button", name=tab).click()

    go_to("Media")
    image = card(page, "sample").locator("img").first
    eventually(page, lambda: image.evaluate("image => image.naturalWidth") == 7)
    go_to("Config")
    expect(page.locator(".history")).to_contain_text(f"Forked from{parent}, at step 5")
    expect(page.locator(".history")).not_to_contain_text("Attempt 0")
    go_to("Logs")
    for text in ("<i>base in 1", "<i>base in 5", "child in 9"):
        expect(page.get_by_text(text, exact=True)).to_be_visible()
    expect(page.get_by_text("base in 7")).to_have_count(0)
    expect(page.get_by_text("attempt 0", exact=True)).to_have_count(0)
