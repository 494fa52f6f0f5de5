"""The viewer's server, over HTTP, and its launch to the first chart beside its peers'.

"Cold" is the first request to a new `steplog view` that has answered one for its page; the files
are in the operating system's cache. Every run is written once.

A launch runs from the start of the process until a chart is on the page. Chromium is already open,
has an empty cache and no GPU, and can reach only 127.0.0.1. The page is opened as soon as the
server answers, and TensorBoard's as soon as it has read a series, since it would not look again for
30 s. TensorBoard uses its Rust loader, and draws SVG. steplog's spikes are counted in screenshots.
A live point is timed from its `step()` until the chart's hover gives it.

Among many layers, one blows up. That is timed from opening the page of a new server, which has read
nothing yet, until the page names the series, and until its chart and the heat map are both drawn
on the first screen.
"""

import importlib.util
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial
from urllib.parse import urlencode

import psutil

from benchmarks import storage, viewer_launch, viewer_layers, workload
from benchmarks.processes import Failed, environment, fresh, medians, together
from benchmarks.table import Row
from benchmarks.viewer_launch import SPIKES, STEPS, TOOLS, fetch
from steplog.store.format.rows import Rows
from steplog.store.write.writer import Writer


def _server(folder: str, run: str) -> AbstractContextManager[tuple[str, int]]:
    arguments = "-m", "steplog", "view", run, "--port={port}"
    return viewer_launch.started(TOOLS["steplog"]._replace(arguments=arguments), folder)


def _timed(url: str, route: str, **params: object) -> tuple[float, dict]:
    start = time.perf_counter()
    with fetch(f"{url}api/{route}?{urlencode(params, doseq=True)}") as response:
        answer = json.load(response)
    return time.perf_counter() - start, answer


def _expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise Failed(f"expected {wanted}, got {got}")


def _requests(folder: str) -> dict[str, float]:
    seconds, name = {}, workload.metric_names(1)[0]
    with _server(folder, "long") as (url, pid):
        seconds["cold"], answer = _timed(url, "series", run="long", name=name)
        _expect(answer["series"][0]["count"], storage.LONG[0])
        zooms = [{"x_min": 3e6, "x_max": 3e6 + 10**power} for power in range(2, 7)]
        seconds["zoom"] = max(_timed(url, "series", run="long", name=name, **z)[0] for z in zooms)
        seconds["memory"] = psutil.Process(pid).memory_info().rss / 1e6
    with _server(folder, "many") as (url, _):
        seconds["list"], answer = _timed(url, "runs")
        _expect(len(answer["runs"]), 1000)
        seconds["summary"] = _timed(url, "summary", name="loss")[0]
    command, start = [sys.executable, "-m", "steplog", "ls", "many"], time.perf_counter()
    listed = subprocess.check_output(command, cwd=folder, env=environment(folder))
    seconds["ls"] = time.perf_counter() - start
    _expect(listed.count(b"finished"), 1000)
    with _server(folder, "wide") as (url, _):
        seconds["names"], answer = _timed(url, "names", run="wide")
        _expect(len(answer["names"]), storage.WIDE[1])
        seconds["wide"] = _timed(url, "series", run="wide", name=answer["names"][-1]["name"])[0]
    return seconds


def _culprits(folder: str, repeats: int, browser: object) -> Iterator[Row]:
    for count, steps in viewer_layers.SIZES:
        run, work = f"layers-{count}-{steps}", f"one of {count:,} series x {steps:,} steps"
        fresh(viewer_layers.written, f"{folder}/{run}", count, steps)()
        way = partial(viewer_layers.found, folder, run, count, browser)
        for key, seconds in medians({run: way}, repeats)[run].items():
            yield Row(f"{work} blows up: {key}", seconds, "s", at_most=2)


def _launches(folder: str, repeats: int) -> Iterator[Row]:
    work, path = f"{STEPS:,} steps x {len(SPIKES)}", viewer_launch.find_chromium()
    if path is None or not importlib.util.find_spec("playwright"):
        yield Row(work, "skipped: needs playwright, and chromium on PATH")
        return
    tools = {name: tool for name, tool in TOOLS.items() if importlib.util.find_spec(tool.package)}
    together(*(partial(tool.write, folder) for tool in tools.values()))
    with viewer_launch.chromium(path) as browser:
        ways = {
            n: partial(viewer_launch.launch, tool, folder, browser) for n, tool in tools.items()
        }
        got = medians(ways, repeats)
        with _server(folder, "spiky") as (url, _):
            lag = viewer_launch.lag(url, f"{folder}/spiky/live", browser)
        yield from _culprits(folder, repeats, browser)
    yield Row("from step() to the chart, slowest of 10", lag, "s", at_most=2)
    ours, launch = got.pop("steplog"), f"{work}, launch to first chart"
    for peer in [name for name in TOOLS if name != "steplog"]:
        if peer in got:
            yield Row(launch, ours["seconds"], "s", (peer, got[peer]["seconds"]), ratio_at_most=0.5)
        else:
            yield Row(f"{launch} ({peer} is not installed)", ours["seconds"], "s")
    yield Row(f"{work}, one-step spikes not drawn", len(SPIKES) - ours["spikes"], at_most=0)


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
            ("ls", "1,000 runs, all of `steplog ls`", "s", None),
            ("names", "10,000 names listed, cold", "s", None),
            ("wide", "10,000 names, one series", "s", None),
        ):
            yield Row(work, statistics.median(m[key] for m in measured), unit, at_most=limit)
        yield from _launches(folder, options.repeats)
