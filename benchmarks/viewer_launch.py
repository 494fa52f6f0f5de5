"""Launch to first chart in Chromium, for steplog and its peers. `viewer` states the method."""

import io
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

import numpy as np
import PIL.Image

import steplog as sl
from benchmarks import workload
from benchmarks.processes import Failed, Figures, environment
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer

STEPS = 200_000
# In letters, since numbered series would share one card.
SPIKES = {f"series_{letter}": 31_337 * i for i, letter in enumerate("abcde", 1)}
PATIENCE = 60
OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # This also covers addresses.
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
]
fetch = build_opener(ProxyHandler({})).open


def _rows() -> list[dict[str, float]]:
    table = workload.values(STEPS, len(SPIKES))
    table[list(SPIKES.values()), range(len(SPIKES))] = 1e3
    return [dict(zip(SPIKES, row, strict=True)) for row in table.tolist()]


def for_steplog(folder: str) -> Figures:
    writer = Writer(f"{folder}/spiky", name=None, config={}, rank_count=1, append=False, warn=print)
    for step, row in enumerate(_rows()):
        writer.add_rows(Rows.single(step, 1.8e9 + step, row))
        if step % 10_000 == 0:
            writer.barrier(False).wait()
    writer.close("finished").wait()
    return {}


def for_tensorboard(folder: str) -> Figures:
    """An event for each value, as `SummaryWriter.add_scalar` writes them."""
    from google_crc32c import value as crc32c
    from tensorboard.compat.proto.event_pb2 import Event

    def checked(data: bytes) -> bytes:
        crc = crc32c(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    def framed(event: Any) -> bytes:
        data = event.SerializeToString()
        return checked(struct.pack("<Q", len(data))) + checked(data)

    os.makedirs(f"{folder}/events/spiky")
    event = Event()
    entry = event.summary.value.add()
    with open(f"{folder}/events/spiky/events.out.tfevents.1800000000.host", "wb") as file:
        file.write(framed(Event(wall_time=1.8e9, file_version="brain.Event:2")))
        for step, row in enumerate(_rows()):
            event.step, event.wall_time = step, 1.8e9 + step
            for entry.tag, entry.simple_value in row.items():
                file.write(framed(event))
    return {}


def for_trackio(folder: str) -> Figures:
    os.environ["TRACKIO_DIR"] = environment(folder)["TRACKIO_DIR"]
    from trackio.sqlite_storage import SQLiteStorage

    times = np.datetime_as_string((1_800_000_000 + np.arange(STEPS)).astype("datetime64[s]"))
    SQLiteStorage.bulk_log("bench", "spiky", _rows(), timestamps=[f"{t}+00:00" for t in times])
    return {}


class Tool(NamedTuple):
    package: str
    write: Callable[[str], Figures]
    arguments: tuple[str, ...]  # of Python, in the data's folder
    page: str
    chart: str  # a selector
    ready: tuple[str, bytes] = "", b""  # a URL, and what it holds once the page can be opened


_SHOW = "import trackio; trackio.show('bench', open_browser=False, share=False, mcp_server=False, "
TOOLS = {
    "steplog": Tool(
        "steplog",
        for_steplog,
        ("-m", "steplog", "view", "spiky", "--port={port}"),
        "",
        'body[data-ready]:not([data-ready="0"])',
    ),
    "TensorBoard": Tool(
        "tensorboard",
        for_tensorboard,
        ("-m", "tensorboard.main", "--logdir=events", "--host=127.0.0.1", "--port={port}"),
        "?forceSVG=true",
        "scalar-card line-chart svg path[d]",
        ("data/plugin/timeseries/tags", b"series_a"),
    ),
    "trackio": Tool(
        "trackio",
        for_trackio,
        ("-c", _SHOW + "host='127.0.0.1', server_port={port})"),
        "?project=bench",
        ".vega-embed canvas",
    ),
}


@contextmanager
def chromium(path: str) -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser,
    ):
        yield browser


def find_chromium() -> str | None:
    return shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def started(tool: Tool, folder: str) -> Iterator[tuple[str, int]]:
    """The tool's URL and process id, as soon as it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}/", Path(folder, "server.log")
    command = [sys.executable, *(argument.format(port=port) for argument in tool.arguments)]
    settings = environment(folder) | {"GRADIO_ANALYTICS_ENABLED": "0", "TMPDIR": folder}
    settings.pop("STEPLOG_TOKEN", None)
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=settings, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not _answers(url + tool.ready[0], tool.ready[1]):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise Failed(f"{tool.package} did not start:\n{log.read_text()[-3000:]}")
                time.sleep(0.05 if tool.ready[0] else 0.01)
            yield url, server.pid
        finally:
            server.kill()


def _answers(url: str, wanted: bytes) -> bool:
    with suppress(OSError), fetch(url, timeout=PATIENCE) as response:
        return wanted in response.read()
    return False


def launch(tool: Tool, folder: str, browser: Any) -> Figures:
    from playwright.sync_api import Error

    with browser.new_page(viewport={"width": 1440, "height": 900}) as page:
        page.set_default_timeout(1000 * PATIENCE)
        start = time.perf_counter()
        try:
            with started(tool, folder) as (url, _):
                page.goto(url + tool.page, wait_until="commit")
                # Not `wait_for_selector`, which looks only twice a second after a while.
                page.evaluate(APPEARS, [tool.chart, 1000 * PATIENCE])
                seconds = time.perf_counter() - start
                return {
                    "seconds": seconds,
                    "spikes": _spikes(page) if tool.package == "steplog" else 0,
                }
        except Error as error:
            raise Failed(f"{tool.package} drew no chart: {error}") from None


def lag(url: str, path: str, browser: Any) -> float:
    """The longest that one of ten points takes. The pauses vary where in a poll each falls."""
    lags = []
    with browser.new_page() as page, sl.Run(path, loggers=[], health=False) as run:
        page.set_default_timeout(1000 * PATIENCE)
        page.goto(f"{url}#filter=live")
        for step in range(1, 12):
            time.sleep(step / 15)
            start = time.perf_counter()
            sl.log_last("live", step)
            run.step()
            while not re.search(rf"Step {step}\b", page.locator("body").inner_text()):
                if time.perf_counter() - start > PATIENCE:
                    raise Failed(f"Step {step} did not reach the chart.")
                page.locator(".surface").press("End")
            lags.append(time.perf_counter() - start)
    return max(lags[1:])  # The first includes loading the page.


APPEARS = """([selector, patience]) => new Promise((resolve, reject) => {
  setInterval(() => document.querySelector(selector) && resolve(), 10);
  setTimeout(reject, patience, new Error(`nothing matches ${selector}`));
})"""


def _spikes(page: Any) -> int:
    """The charts whose only tall stroke of colour is at the spike's step. All else is grey."""
    page.evaluate(APPEARS, [f'body[data-ready="{len(SPIKES)}"]', 1000 * PATIENCE])
    drawn = 0
    for name, step in SPIKES.items():
        picture = page.locator(".card", has_text=name).locator(".plot").screenshot()
        ink = np.ptp(np.asarray(PIL.Image.open(io.BytesIO(picture)), int)[..., :3], axis=2) > 70
        first, last = np.flatnonzero(ink.any(axis=0))[[0, -1]]
        tall = np.flatnonzero(ink.sum(axis=0) > 0.6 * len(ink))
        drawn += bool(len(tall) and np.abs(tall - first - (last - first) * step / STEPS).max() <= 3)
    return drawn
