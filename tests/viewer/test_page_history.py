"""What the page remembers: on a reload, on Back, and in a copied link."""

from viewer.page_kit import START, card, eventually, expect, press, ready, write_attempt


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


def test_zoom_is_linked_and_the_back_button_undoes_it(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    press(page, "train/loss", "End", "+")  # A quarter of steps 1 to 100, about the last.
    eventually(page, lambda: "Step 75" in press(page, "val/acc", "Home").inner_text())
    page.go_back()
    eventually(page, lambda: "Step 1\n" in press(page, "val/acc", "Home").inner_text())


def pin(page, name):
    card(page, name).hover()
    card(page, name).get_by_label("Pin to the top").click()


def go_to(page, tab):
    page.get_by_role("navigation").get_by_role("button", name=tab).click()


def test_back_undoes_a_zoom_or_a_change_of_tab_and_keeps_pins_and_ticks(visit, sweep):
    page = visit(sweep)
    press(page, "train/loss", "End", "+")
    reset, pinned = page.get_by_role("button", name="Reset zoom"), page.locator("section").first
    expect(reset).to_be_visible()
    pin(page, "train/loss")
    pin(page, "val/acc")
    go_to(page, "Runs")
    page.locator("main").get_by_label("Show lr1-s0", exact=True).uncheck()

    page.go_back()
    expect(page.locator(".run.on")).to_have_count(3)
    expect(reset).to_be_visible()
    page.go_back()
    expect(reset).to_be_hidden()
    page.reload()
    expect(pinned.locator(".card h3")).to_have_text(["train/loss", "val/acc"])
    expect(page.locator(".run.on")).to_have_count(3)
    page.go_forward()
    expect(reset).to_be_visible()
    expect(pinned.locator(".card h3")).to_have_count(2)


def test_back_after_only_choices_gives_the_page_as_it_was_opened(visit, sweep):
    page = visit(sweep, "pin=tokens")
    pinned = page.locator("section").first.locator(".card h3")
    pin(page, "val/acc")
    expect(pinned).to_have_count(2)
    page.go_back()
    expect(pinned).to_have_text(["tokens"])
    page.go_forward()
    expect(pinned).to_have_count(2)


def test_a_copied_link_keeps_its_runs_while_the_page_follows_new_ones(visit, tmp_path):
    write_attempt(tmp_path / "old", [(1, {"loss": 1})])
    page = visit(tmp_path, "later=kept")
    card(page, "loss")
    fragment = page.url.partition("#")[2]
    assert "later=kept" in fragment  # As the key of a module that is not loaded yet would be.
    write_attempt(tmp_path / "new", [(1, {"loss": 2})], created=START + 9)
    page.reload()
    expect(page.locator(".run.on .name")).to_have_text(["new", "old"])
    other = visit(tmp_path, fragment)
    expect(other.locator(".run .name")).to_have_count(2)
    expect(other.locator(".run.on .name")).to_have_text(["old"])


def test_a_link_that_only_names_runs_shows_those(visit, sweep):
    page = visit(sweep, "run=lr1-s0&run=lr10-s0")
    expect(page.locator(".run.on .name")).to_have_text(["lr10-s0", "lr1-s0"])


def test_the_logs_keep_their_run_until_it_is_unticked_and_leave_the_media_alone(visit, tmp_path):
    def start(name, age):
        weights = {"type": "histogram", "edges": [0, 1], "counts": [3]}
        logs = [(0, 0, "INFO", f"this is {name}")]
        write_attempt(tmp_path / name, [(1, {"w": weights})], logs=logs, created=START + age)

    start("a", 0)
    start("b", 1)
    page = visit(tmp_path, "tab=logs&of=a")  # As older releases wrote it.
    lines = page.locator(".line .message")
    expect(lines).to_have_text(["this is a"])
    page.get_by_label("Show a", exact=True).uncheck()
    expect(lines).to_have_text(["this is b"])

    page.get_by_role("button", name="Newest").click()
    start("c", 2)
    expect(page.locator(".toolbar select.labels option")).to_have_text(["c", "b", "a"])
    expect(page.locator(".toolbar select.labels")).to_have_value("b")
    page.locator(".toolbar select.labels").select_option("c")
    expect(lines).to_have_text(["this is c"])
    go_to(page, "Media")
    expect(card(page, "w").get_by_label("Run", exact=True)).to_have_value("")
