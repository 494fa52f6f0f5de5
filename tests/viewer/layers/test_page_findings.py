"""A click on a finding, in a real Chromium."""

from urllib.parse import parse_qs, urlsplit

import numpy as np
from viewer.page_kit import card, expect, press, write_attempt

LAYERS = [f"blocks.{i}.<b>mlp" for i in range(12)]


def write_run(folder):
    """Layer 3's gradient spikes at step 150, and layer 7's output is huge from 400 on."""
    noise = np.random.default_rng(0).normal(1, 0.02, (601, 25)).tolist()
    rows = []
    for step in range(1, 601):
        spiked, broken = step == 150, step >= 400
        sizes = {"loss": 20 if spiked or broken else 1}
        for i, layer in enumerate(LAYERS):
            sizes[f"layers/activation_max/{layer}"] = 100 if broken and i >= 7 else 1
        for i, layer in enumerate(LAYERS):
            sizes[f"layers/grad_norm/{layer}"] = 50 if broken or (spiked and i <= 3) else 1
        values = {
            name: n * size for (name, size), n in zip(sizes.items(), noise[step], strict=True)
        }
        rows.append((step, values, {"extremes": {n: [v, v, 1] for n, v in values.items()}}))
    write_attempt(folder, rows, world_size=2)


def test_a_click_on_a_finding_goes_to_its_step_and_layer(visit, tmp_path):
    write_run(tmp_path / "run")
    page = visit(tmp_path, "x=elapsed&filter=^loss")
    expect(page.locator("aside .status")).to_contain_text(["diverged"])
    diverged, spike = (page.locator(".findings .lead").nth(i) for i in range(2))
    expect(diverged).to_contain_text(f"diverged at step 400 on rank 1· first in layer {LAYERS[7]}")
    expect(spike).to_contain_text(f"spiked at step 150 on rank 1· first in layer {LAYERS[3]}")
    expect(spike).to_contain_text("recovered")

    page.get_by_label("Filter charts").fill("")
    first = page.locator(".pair .card:not(.family) h3").first
    expect(first).to_have_text(f"layers/activation_max/{LAYERS[7]}")  # Already before a click.
    page.get_by_label("Filter charts").fill("^loss")
    page.set_viewport_size({"width": 1600, "height": 800})  # Both fit.
    for chip, step, name in (
        (diverged, 400, f"layers/activation_max/{LAYERS[7]}"),
        (spike, 150, f"layers/grad_norm/{LAYERS[3]}"),
    ):
        chip.click()
        expect(card(page, name)).to_be_in_viewport()
        expect(card(page, name)).to_contain_class("opened")
        view = parse_qs(urlsplit(page.url).fragment)
        assert (view["zoom"], "x" in view) == ([str(step - 25), str(step + 25)], False)
    expect(page.locator(".findings .list button")).to_have_count(2)  # No unusual one repeats them.
    page.go_back()
    expect(press(page, f"layers/activation_max/{LAYERS[7]}", "Home")).to_contain_text("Step 375")
