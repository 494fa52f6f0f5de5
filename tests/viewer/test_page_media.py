"""The page's Media tab."""

import numpy as np
from single import start
from viewer.page_kit import (
    card,
    expect,
    ink,
    press,
    write_attempt,
)

import steplog as sl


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


def test_the_slider_pairs_the_same_steps_and_an_outlier_flattens_nothing(visit, tmp_path):
    def row(name, step):
        counts = {"edges": [0, 1, 5e4, 5e4], "counts": [100, 0, int(step == 333)]}
        histogram = {"type": "histogram", "nonfinite": int(step == 607), **counts}
        return step, {"t": {"type": "text", "text": f"{name} {step}"}, "h": histogram}

    for name, last in {"a": 1000, "b": 700}.items():
        write_attempt(tmp_path / name, [row(name, step) for step in range(1, last + 1)])
    page = visit(tmp_path, "tab=media&picked=1&run=a&run=b&of=a")
    texts, slider = card(page, "t").locator("pre"), page.get_by_label("Step of t")
    expect(texts).to_have_text(["a 1000", "b 700"])
    expect(card(page, "t").locator(".earlier")).to_have_text(["step 700"])
    for step in (350, 351, 352):
        slider.fill(str(step - 1))
        expect(texts).to_have_text([f"a {step}", f"b {step}"])
    expect(card(page, "t").locator(".earlier")).to_have_count(0)

    assert ink(card(page, "h")).mean() > 0.4
    expect(card(page, "h").locator(".tip.high")).to_have_text(["50,000"])
    expect(card(page, "h").locator(".mark.nonfinite")).to_have_count(1)
    expect(press(page, "h", "Home", *["ArrowRight"] * 26)).to_contain_text("50,000 at step 333")
    page.keyboard.press("Escape")
    tip = card(page, "h").locator(".tip.high").bounding_box()
    page.mouse.move(tip["x"] - 4, tip["y"] + 12)  # Over another column.
    expect(page.locator(".tooltip")).to_be_visible()
    expect(page.locator(".tooltip")).to_contain_text("50,000 at step 333")


def test_two_runs_tables_are_read_sorted_and_searched_step_by_step(visit, tmp_path):
    rows = range(10_000)
    for name, sign in {"b": -1, "a": 1}.items():  # The newer one comes first.
        with start(tmp_path / name) as run:
            for step in (1, 2):
                data = {
                    "prompt": [f"<b>Question {i}</b>" for i in rows],
                    "completion": [f"{name}{step} says {i}. " + "More words. " * 60 for i in rows],
                    "reward": [sign * i / 4 for i in rows],
                }
                run.write({"rollouts": sl.Table(data)}, step)
    page = visit(tmp_path, "tab=media&picked=1&run=a&run=b")
    table = card(page, "rollouts")
    first, scroller = table.locator("tbody tr").first.locator("td"), table.locator(".cells")
    expect(first).to_contain_text(["1", "<b>Question 0</b>", "a2 says 0.", "0", "b2 says 0.", "0"])
    expect(table.locator(".pager")).to_contain_text("50 of 10,000 rows")
    for width in 760, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert scroller.evaluate("box => box.scrollWidth <= box.clientWidth")
    folded = first.first.bounding_box()["height"]
    first.get_by_role("button", name="Show all").first.click()
    assert first.first.bounding_box()["height"] > folded

    table.get_by_role("button", name="reward").last.click()
    expect(first).to_contain_text(["10,000", "Question 9999", "a2 says 9999.", "b2 says 9999."])
    table.get_by_label("Next rows").click()
    expect(first.first).to_have_text("9,950")
    page.get_by_label("Search rollouts").fill("SAYS 123")
    expect(table.locator(".pager")).to_have_text("11 found in 10,000")
    table.get_by_label("Previous step").click()
    expect(first).to_contain_text(["a1 says 1239.", "309.75", "b1 says 1239.", "-309.75"])
    table.get_by_label("Run beside it").select_option(label="No second run")
    expect(first).to_have_count(4)
    page.reload()
    expect(first).to_contain_text(["124", "a1 says 123."])
    expect(first.locator("mark")).to_have_text(["says 123"])


def test_sounds_seek_and_pictures_keep_their_size_under_a_long_caption(visit, tmp_path):
    picture = sl.Image(np.eye(8), "A long caption that goes on and on. " * 9)
    for name in "abc":
        with start(tmp_path / name) as run:
            run.write({"picture": picture, "list": [picture] * 3})
            run.write(
                {"sound": sl.Audio(np.zeros(80_000), 8000), "video": sl.Video(np.ones((2, 4, 6)))}
            )
    page = visit(tmp_path, "tab=media")
    for name, width, count in (("picture", 8, 3), ("list", 8, 9), ("video", 6, 3)):
        pictures = card(page, name).locator("img")
        expect(pictures).to_have_count(count)
        expect(pictures.first).to_have_js_property("naturalWidth", width)
    assert card(page, "picture").locator("img").first.bounding_box()["height"] >= 128
    sound = card(page, "sound").locator("audio").first
    expect(sound).to_have_js_property("duration", 10)
    assert sound.evaluate("sound => sound.seekable.end(0)") == 10


def test_a_live_table_stays_while_it_is_read(visit, tmp_path):
    def write(step):
        run.write({"t": sl.Table({"said": [f"step {step}. " + "More words. " * 60]})}, step)
        run.flush()

    with start(tmp_path / "a") as run:
        write(1)
        page = visit(tmp_path, "tab=media")
        table = card(page, "t")
        table.get_by_role("button", name="Show all").click()
        page.mouse.move(0, 0)
        write(2)
        expect(page.get_by_label("Step of t")).to_have_attribute("max", "1")
        expect(page.get_by_label("Step of t")).to_have_value("0")
        table.get_by_role("button", name="Show less").click()
        expect(table.locator("tbody")).to_contain_text("step 1.")
        page.mouse.move(0, 0)
        expect(table.locator("tbody")).to_contain_text("step 2.")
