"""Storing a line of text, and `steplog tail` on a long log.

Each way logs `LINES` different lines back to back, with standard output going to a file. The figure
is the whole process's CPU time until the lines are on disk. In each process a logger with only a
`logging.FileHandler`, and the console's format, takes turns with the way, which prints each line as
well as storing it. "Two handlers" is the standard library's way to do both.

`tail` is the whole command, with Python's start, on a run of 10,000 lines and one of 1,000,000.
"""

import contextlib
import logging
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator

import steplog as sl
from benchmarks.processes import Figures, fresh, medians
from benchmarks.table import Row

LINES, BLOCKS = 50_000, 25
FORMAT = logging.Formatter("%(asctime)s %(levelname)-7s %(name)s: %(message)s", "%H:%M:%S")


def _plain_logger(name: str, *handlers: logging.Handler) -> logging.Logger:
    logger = logging.Logger(name, logging.INFO)
    for handler in handlers:
        handler.setFormatter(FORMAT)
        logger.addHandler(handler)
    return logger


@contextlib.contextmanager
def _unseen_by_steplog() -> Iterator[None]:
    ours = logging.getLogRecordFactory()
    logging.setLogRecordFactory(logging.LogRecord)
    yield
    logging.setLogRecordFactory(ours)


def lines(way: str) -> Figures:
    alone = _plain_logger("alone", logging.FileHandler("alone.log"))
    both = _plain_logger("both", logging.FileHandler("both.log"), logging.StreamHandler(sys.stdout))
    if way == "logging":
        sl.configure_logging(own="train")
    log = {"logging": logging.getLogger("train").info, "sl.log": sl.log, "two": both.info}[way]
    texts = [f"step {step}: the loss is {1 / (step + 1):.6f}" for step in range(LINES)]
    with sl.Run("run") as run:
        run.flush()
        spent, theirs, size = time.process_time(), 0.0, LINES // BLOCKS
        for start in range(0, LINES, size):
            for text in texts[start : start + size]:
                log(text)
            with _unseen_by_steplog():
                began = time.thread_time()
                for text in texts[start : start + size]:
                    alone.info(text)
                theirs += time.thread_time() - began
        run.flush()
        spent = time.process_time() - spent - theirs
    if way != "two" and [record.message for record in sl.open_run("run").logs()] != texts:
        raise AssertionError(f"{way} did not store every line.")
    return {"handler": theirs / LINES * 1e6, "ratio": spent / theirs}


def tailed(count: int) -> Figures:
    writing = "import steplog as sl\nwith sl.Run('run') as run:\n"
    writing += f"    for i in range({count}): sl.log(f'line {{i}}'), i % 50_000 or run.flush()"
    subprocess.run([sys.executable, "-c", writing], stdout=subprocess.DEVNULL, check=True)
    figures = {}
    for name, options, expected in (("last", [], 20), ("all", ["--all"], count)):
        with open("out.txt", "w+") as out:
            command = [sys.executable, "-m", "steplog", "tail", "run", *options]
            usage = os.wait4(subprocess.Popen(command, stdout=out).pid, 0)[2]
            out.seek(0)
            if sum(1 for _ in out) != expected:
                raise AssertionError(f"tail {options} did not print {expected} lines.")
        figures |= {name: usage.ru_utime + usage.ru_stime, f"{name} MB": usage.ru_maxrss / 1e3}
    return figures


def rows(options: Namespace) -> Iterator[Row]:
    labels = {"logging": "a logging line", "sl.log": "an sl.log line", "two": "two handlers"}
    got = medians({way: fresh(lines, way) for way in labels}, options.repeats)
    for way, label in labels.items():
        peer, target = ("FileHandler", got[way]["handler"]), None if way == "two" else 1.5
        yield Row(label, got[way]["ratio"] * peer[1], "us", peer, ratio_at_most=target)
    short, long = fresh(tailed, 10_000)(), fresh(tailed, 1_000_000)()
    for work, figure, unit in (
        ("", "last", "s"),
        ("", "last MB", "MB"),
        (" --all", "all MB", "MB"),
    ):
        peer = ("10,000 lines", short[figure])
        yield Row(f"tail{work} of 1,000,000 lines", long[figure], unit, peer, ratio_at_most=1.5)
