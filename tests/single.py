"""Helpers for tests that use a run in one process."""

import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import steplog as sl
from steplog._base.settings import Settings


class Rows(sl.Logger):
    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step):
        if not next(iter(metrics)).startswith("system/"):
            self.rows.append((step, metrics))


class Total(sl.BaseMeter):
    """A user's meter with a constructor argument."""

    def __init__(self, scale=1):
        self.scale, self.total = scale, 0

    def log(self, value):
        self.total += float(value)

    def compute(self):
        return self.total * self.scale

    def merge(self, other_state):
        self.total += other_state["total"]


class Clock:
    """Stands in for `time.perf_counter_ns`."""

    def __init__(self, monkeypatch):
        self.ms = 0
        monkeypatch.setattr(time, "perf_counter_ns", lambda: self.ms * 10**6)


def tuned(**settings):
    """Return `Run` with other periods and bounds: see `Settings`."""
    return type("Run", (sl.Run,), {"_settings": Settings(**settings)})


def start(folder, settings=None, **options):
    return tuned(**settings or {})(folder, **{"loggers": [], "timeout": 30, **options})


def stored(run):
    """Close the run, and return its points as {name: {step: value}}."""
    run.close()
    reader = sl.open_run(run.model_dir)
    series = {name: reader.series(name) for name in reader.names() if "system/" not in name}
    return {
        name: dict(zip(each.steps.tolist(), each.values.tolist(), strict=True))
        for name, each in series.items()
    }


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def python(script, folder, code=0):
    """Run a script in a fresh interpreter."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == code, done.stderr
    return done
