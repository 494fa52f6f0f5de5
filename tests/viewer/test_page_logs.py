"""The page's log lines, and what it remembers."""


from viewer.page_kit import (
    card,
    eventually,
    expect,
    press,
    ready,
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


def test_zoom_is_linked_and_the_back_button_undoes_it(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    press(page, "train/loss", "End", "+")  # A quarter of steps 1 to 100, about the last.
    eventually(page, lambda: "Step 75" in press(page, "val/acc", "Home").inner_text())
    page.go_back()
    eventually(page, lambda: "Step 1\n" in press(page, "val/acc", "Home").inner_text())


def test_the_keyboard_goes_from_a_charts_step_to_its_log_lines_and_filters_them(visit, sweep):
    page = visit(sweep)
    ready(page, 3)
    card(page, "train/loss").get_by_label("Full width").press("Tab")
    expect(card(page, "train/loss").locator(".surface")).to_be_focused()
    press(page, "train/loss", "Home", "Shift+ArrowRight", "Enter")
    expect(page.locator(".line.focus .message")).to_have_text("line 20")  # Said in step 21.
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
