"""Runs the benchmarks and prints a table for each. Exits with 1 if one could not be measured."""

import argparse
import importlib
import os
import platform
import sys
import time
from importlib import metadata
from pathlib import Path

from benchmarks import table
from benchmarks.processes import Failed

#: Each is a module whose docstring states the method, and whose `rows(options)` measures.
TOPICS = (
    "pace",
    "cost",
    "drop_ins",
    "wide",
    "watch",
    "text",
    "media",
    "ranks",
    "gpu",
    "scale",
    "names",
    "actors",
    "storage",
    "environment",
    "forks",
    "viewer",
    "check",
    "imports",
    "memory",
    "faults",
    "findings",
    "importing",
    "trackers",
    "runners",
)
PACKAGES = ("steplog", "numpy", "torch", "trackio", "tensorboard", "lightning", "torchmetrics")


def processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"any of {', '.join(TOPICS)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="runs behind a median; default: 3")
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        default="cuda",
        help="for the gpu topic; cpu only checks that its code runs",
    )
    options = parser.parse_args()
    if unknown := [topic for topic in options.topics if topic not in TOPICS]:
        parser.error(f"no topic is called {unknown[0]!r}. Choose from {', '.join(TOPICS)}.")
    if options.repeats < 1:
        parser.error(f"--repeats must be 1 or more, got {options.repeats}.")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    print(f"{processor()}, {cores} cores, load {os.getloadavg()[0]:.1f}, {platform.platform()}")
    print(f"Python {platform.python_version()}, {', '.join(map(version, PACKAGES))}")
    failed = False
    for topic in options.topics or TOPICS:
        module = importlib.import_module(f"benchmarks.{topic}")
        print(f"\n{topic}: {str(module.__doc__).splitlines()[0]}", flush=True)
        start = time.monotonic()
        try:
            print(table.render(module.rows(options)))
        except Failed as error:
            print(f"FAILED: {error}")
            failed = True
        print(f"  (took {time.monotonic() - start:.0f} s)", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
