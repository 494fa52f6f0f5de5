"""The viewer's server, over HTTP, and its launch to the first chart in Chromium.

"Cold" is the first request to a new server process that has answered one for its page; the files
are in the operating system's cache. A launch runs from the start of the process, with the browser
already open, until the page says that it has drawn a chart. Every run is written once.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import psutil

from benchmarks import storage, workload
from benchmarks.processes import Failed, fresh
from benchmarks.table import Row
from steplog.store import Rows, Writer

STEPS = 200_000
SPIKES = {f"series{i}": 31_337 * (i + 1) for i in range(5)}
_open = build_opener(ProxyHandler({})).open


def _spiky(path: str) -> None:
    writer = Writer(path, name=None, config={}, rank_count=1, append=False, warn=print)
    for step, row in enumerate(workload.values(STEPS, 5).tolist()):
        values = {n: 1e3 if SPIKES[n] == step else v for n, v in zip(SPIKES, row, strict=True)}
        writer.add_rows(Rows.single(step, 1.8e9 + step, values))
        if step % 10_000 == 0:
            writer.barrier(False).wait()
    writer.close("finished").wait()


@contextmanager
def _server(path: str) -> Iterator[tuple[str, int]]:
    code = "import sys, steplog.viewer as v; v.serve(sys.argv[1], port=0)"
    with subprocess.Popen([sys.executable, "-c", code, path], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().split()[2], server.pid
        finally:
            server.terminate()


def _timed(url: str, route: str, **params: object) -> tuple[float, dict]:
    start = time.perf_counter()
    with _open(f"{url}api/{route}?{urlencode(params, doseq=True)}") as response:
        answer = json.load(response)
    return time.perf_counter() - start, answer


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Failed(f"expected {wanted}, got {got}")


def _requests(folder: str) -> dict[str, float]:
    seconds, name = {}, workload.metric_names(1)[0]
    with _server(f"{folder}/long") as (url, pid):
        _open(url).close()
        seconds["cold"], answer = _timed(url, "series", run="long", name=name)
        _expect(answer["series"][0]["count"], storage.LONG[0])
        zooms = [{"x_min": 3e6, "x_max": 3e6 + 10**power} for power in range(2, 7)]
        seconds["zoom"] = max(_timed(url, "series", run="long", name=name, **z)[0] for z in zooms)
        seconds["memory"] = psutil.Process(pid).memory_info().rss / 1e6
    with _server(f"{folder}/many") as (url, _):
        _open(url).close()
        seconds["list"], answer = _timed(url, "runs")
        _expect(len(answer["runs"]), 1000)
        seconds["summary"] = _timed(url, "summary", name="loss")[0]
    with _server(f"{folder}/wide") as (url, _):
        _open(url).close()
        seconds["names"], answer = _timed(url, "names", run="wide")
        _expect(len(answer["names"]), storage.WIDE[1])
        seconds["wide"] = _timed(url, "series", run="wide", name=answer["names"][-1]["name"])[0]
    return seconds


def _launches(path: str, chromium: str, repeats: int) -> Iterator[float]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        for _ in range(repeats):
            page, start = browser.new_page(), time.perf_counter()
            with _server(path) as (url, _):
                page.goto(url, wait_until="commit")
                page.wait_for_selector('body[data-ready]:not([data-ready="0"])', state="attached")
                yield time.perf_counter() - start
                for line in _timed(url, "series", run="spiky", name=[*SPIKES])[1]["series"]:
                    peak = max(zip(line["high"], line["high_step"], strict=True))
                    _expect(peak, (1e3, SPIKES[line["name"]]))
            page.close()


def rows(options: Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(prefix="steplog-viewer-") as folder:
        fresh(storage.written, f"{folder}/long", *storage.LONG)()
        fresh(storage.written, f"{folder}/wide", *storage.WIDE)()
        first = f"{folder}/many/0"
        writer = Writer(first, name=None, config={"lr": 1}, rank_count=1, append=False, warn=print)
        for step in range(100):
            writer.add_rows(Rows.single(step, 1.8e9, {"loss": 1 / (step + 1)}))
        writer.close("finished").wait()
        for i in range(1, 1000):
            shutil.copytree(first, f"{folder}/many/{i}")
        measured = [_requests(folder) for _ in range(options.repeats)]
        for key, work, unit, limit in (
            ("cold", "10,000,000 points, cold", "s", 0.5),
            ("zoom", "10,000,000 points, slowest of five zooms", "s", 0.1),
            ("memory", "10,000,000 points, the server's memory after", "MB", None),
            ("list", "1,000 runs listed, cold", "s", 1),
            ("summary", "1,000 runs, last and best of a series", "s", None),
            ("names", "10,000 names listed, cold", "s", None),
            ("wide", "10,000 names, one series", "s", None),
        ):
            yield Row(work, statistics.median(m[key] for m in measured), unit, at_most=limit)
        work = f"{STEPS:,} steps x 5, launch to first chart"
        if chromium := shutil.which("chromium"):
            _spiky(f"{folder}/spiky")
            launches = _launches(f"{folder}/spiky", chromium, options.repeats)
            yield Row(work, statistics.median(launches), "s")
        else:
            yield Row(work, "skipped: chromium is not on PATH")
