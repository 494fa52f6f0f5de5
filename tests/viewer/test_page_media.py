"""The page's Media tab."""


import numpy as np
from viewer.page_kit import (
    card,
    expect,
    ink,
    press,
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
