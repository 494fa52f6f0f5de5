"""One series of thousands blows up: the time until it shows. `viewer` states the method."""

import time
from typing import Any

import numpy as np

from benchmarks.processes import Failed, Figures
from benchmarks.viewer_launch import APPEARS, PATIENCE, TOOLS, started
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer

SIZES = (600, 2000), (600, 10_000), (5000, 1000)  # Series, and steps.
MODULES = (
    *("input_layernorm", "self_attention.query_key_value", "self_attention.dense"),
    *("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
)
BATCH_POINTS = 50_000


def layer_names(count: int) -> list[str]:
    parameters = [f"{module}.{kind}" for module in MODULES for kind in ("weight", "bias")]
    return [f"grad_norm/layer_{i // 10}/{parameters[i % 10]}" for i in range(count)]


def culprit(count: int) -> int:
    return count * 7 // 10 + 2


def written(path: str, count: int, steps: int) -> Figures:
    """A loss and the layers' norms, each with its own size. From 70% on, one is 1,000 times it."""
    random, names, step = (
        np.random.default_rng(0),
        ["train/loss", *layer_names(count)],
        np.arange(steps),
    )
    table = random.lognormal(0, 0.2, (steps, count + 1)) * random.lognormal(-2, 1.5, count + 1)
    table *= 1 + 3 * np.exp(-5 * step / steps)[:, None]
    table[steps * 7 // 10 :, 1 + culprit(count)] *= 1000
    writer = Writer(path, name=None, config={}, rank_count=1, append=False, warn=print)
    for span in np.array_split(step, -(-table.size // BATCH_POINTS)):
        numbers = table[span].ravel()
        batch = Rows(
            steps=span + 1,
            times=1.8e9 + span + random.random(len(span)) / 10,
            values=[dict(zip(names, row, strict=True)) for row in table[span].tolist()],
            names=names,
            offsets=np.arange(len(span) + 1) * len(names),
            ids=np.tile(np.arange(len(names)), len(span)),
            numbers=numbers,
            low=numbers,
            high=numbers,
            high_rank=np.full(len(numbers), -1, np.int32),
        )
        writer.add_rows(batch)
        writer.barrier(False).wait()
    writer.close("finished").wait()
    return {}


def found(folder: str, run: str, count: int, browser: Any) -> Figures:
    """Seconds from opening the page until the culprit is named, and until it is drawn."""
    name = layer_names(count)[culprit(count)]
    tool = TOOLS["steplog"]._replace(arguments=("-m", "steplog", "view", run, "--port={port}"))
    shown = {
        "named": f'.findings button:first-of-type[data-series="{name}"]',
        "drawn": f'.pair:has(.ring) .card[data-name="{name}"]:not(.loading)',
    }
    with (
        browser.new_page(viewport={"width": 1440, "height": 900}) as page,
        started(tool, folder) as (url, _),
    ):
        seconds, start = {}, time.perf_counter()
        page.goto(url, wait_until="commit")
        for key, selector in shown.items():
            page.evaluate(APPEARS, [selector, 1000 * PATIENCE])
            seconds[key] = time.perf_counter() - start
        box = page.locator(shown["drawn"]).bounding_box()
        if not 0 < box["y"] < 900 - box["height"]:
            raise Failed(f"The chart of {name} is not on the first screen.")
    return seconds
