"""What the page's tests stand on: run folders, a server, a browser, and the pixels it drew."""

import contextlib
import importlib
import io
import json
import os
import shutil
import socket
import threading
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import uvicorn

QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]
PATIENCE = 30_000  # In ms. Only a failing test waits this long.
START = 1_700_000_000.0


def write_attempt(
    run, rows=(), *, number=1, resumed=None, logs=(), events=(), created=START, **manifest
):
    """Write an attempt as docs/format.md specifies it. A row is (step, values[, other fields])."""
    folder = run / f"attempt-{number:04}"
    folder.mkdir(parents=True)
    rows = [
        {"step": step, "time": created + step - (resumed or 0), "values": values, **dict(*more)}
        for step, values, *more in rows
    ]
    files = {
        "journal": rows,
        "log": [
            {"time": created + step, "step": step, "rank": rank, "level": level}
            | {"logger": "train", "message": message}
            for step, rank, level, message in logs
        ],
        "event": [{"time": created, "ranks": [], "name": None, "stacks": {}} | e for e in events],
    }
    for stem, lines in files.items():
        if lines:
            text = "".join(json.dumps(line) + "\n" for line in lines)
            (folder / f"{stem}-000001.jsonl").write_text(text)
    defaults = {
        "format_version": 1,
        "status": "finished",
        "created": created,
        "heartbeat": rows[-1]["time"] if rows else created,
        "host": "node-1",
        "pid": 1,
        "world_size": 1,
        "start": {"step": resumed, "window_start": None},
        "last_step": rows[-1]["step"] if rows else None,
    }
    (folder / "manifest.json").write_text(json.dumps(defaults | manifest))
    return folder


@contextlib.contextmanager
def serving(app):
    """Serve `app` on a free loopback port, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def chromium():
    """The Chromium on PATH, else Playwright's own. Without one, skip; in CI, fail."""
    give_up = pytest.fail if os.environ.get("STEPLOG_REQUIRE_BROWSER") else pytest.skip
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        give_up("needs playwright, which `pip install '.[dev]'` installs")
    with sync_playwright() as playwright:
        found = [*map(shutil.which, ["chromium", "chromium-browser"])]
        found.append(playwright.chromium.executable_path)
        path = next((path for path in found if path and Path(path).exists()), None)
        if path is None:
            give_up("needs Chromium: put it on PATH, or run `playwright install chromium`")
        with playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
            yield browser


def ink(card):
    """Where a chart shows a run's colour: axes, grid and labels are grey."""
    pixels = np.asarray(PIL.Image.open(io.BytesIO(card.locator(".plot").screenshot())), int)
    return np.ptp(pixels[..., :3], axis=2) > 70


def expect(locator):
    return importlib.import_module("playwright.sync_api").expect(locator)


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
