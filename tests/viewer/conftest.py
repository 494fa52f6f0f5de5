"""A browser for the tests of the page, and a small sweep to look at."""

import contextlib
import importlib

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from viewer.page_kit import (
    PATIENCE,
    START,
    chromium,
    serving,
    write_attempt,
)

from steplog.viewer import make_app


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


@pytest.fixture(scope="session")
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
