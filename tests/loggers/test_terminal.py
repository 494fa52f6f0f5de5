"""The live display, on a real pty read by a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pyte
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from steplog.loggers.console.panel import render
from steplog.loggers.console.status import Status

PRELUDE = """
import logging, os, subprocess, sys
from steplog.loggers import ProgressLogger, share_terminal
logging.basicConfig(format="%(message)s")
logger = ProgressLogger(10)
logger.log_metrics({"train/loss": 0.5, "[red]x": "[/]"}, 5)
pause = sys.stdin.readline
"""
METRICS = "train/loss 0.5          [red]x [/]"


class Terminal:
    def __init__(self, script, columns, env):
        self.screen = pyte.Screen(columns, 12)
        self.stream = pyte.ByteStream(self.screen)
        self.fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", 12, columns, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-c", PRELUDE + script],
            stdin=subprocess.PIPE,
            stdout=child,
            stderr=child,
            env=os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"} | env,
        )
        os.close(child)

    @property
    def lines(self):
        return [line.rstrip() for line in self.screen.display if line.strip()]

    def read(self):
        """Whether the terminal is still open."""
        assert select.select([self.fd], [], [], 30)[0], self.lines
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self.fd, 65536)
        self.stream.feed(data)
        return bool(data)

    def until(self, *texts):
        deadline = time.monotonic() + 30
        while not all(any(text in line for line in self.lines) for text in texts):
            assert self.read(), self.lines
            assert time.monotonic() < deadline, self.lines

    def resume(self):
        os.write(self.process.stdin.fileno(), b"\n")

    def finish(self, status=0):
        self.process.stdin.close()
        while self.read():
            pass
        assert self.process.wait(30) == status, self.lines
        return self.lines


@pytest.fixture
def start():
    started = []

    def start(script, columns=80, **env):
        started.append(Terminal(script, columns, env))
        return started[-1]

    yield start
    for terminal in started:
        terminal.process.kill()
        terminal.process.stdin.close()
        terminal.process.wait()
        os.close(terminal.fd)


def test_the_display_is_redrawn_in_place_and_left_at_the_end(start):
    terminal = start("""
pause()
logger.log_metrics({"train/loss": 0.25}, 8)
pause()
logger.finalize()
print("after", "write" in vars(sys.stdout))
""")
    terminal.until("step 5/10", " 50%", "━", METRICS)
    terminal.resume()
    terminal.until("step 8/10", "left")
    headline, metrics, after = terminal.finish()
    assert re.fullmatch(r"step 8/10  ━+─+   80%  \S+ (steps/s|s/step)  \S+ elapsed", headline)
    assert (metrics, after) == ("train/loss 0.25         [red]x [/]", "after False")


WRITERS = {
    "print": r"print('a', 'b', 'c', 'd', sep='\n')",
    "an older logging handler": r"logging.warning('a\nb\nc\nd')",
    "a forked child": "os.wait() if os.fork() else (print(*'abcd', sep='\\n'), sys.exit())",
    "another rank": r"""subprocess.run([sys.executable, "-uc",
        "import steplog.loggers as l; l.share_terminal(); print(*'abcd', sep='\\n')"])""",
}


@pytest.mark.parametrize("writer", WRITERS)
def test_lines_of_other_writers_stay_intact(start, writer):
    terminal = start(f"print('\\n' * 30); pause()\n{WRITERS[writer]}")
    terminal.until(METRICS)
    *other, headline, metrics = terminal.finish()
    assert other == ["a", "b", "c", "d"]
    assert (headline[:9], metrics) == ("step 5/10", METRICS)


def test_lines_written_straight_to_the_terminal_stay_intact(start):
    terminal = start(r"""
for step, text in enumerate([b"a\nb\n", b"c", b"d\n"], 6):
    pause()
    os.write(1, text)
    logger.log_metrics({}, step)
""")
    for step in (5, 6, 7):
        terminal.until(f"step {step}/10", METRICS)
        terminal.resume()
    assert terminal.finish()[:-2] == ["a", "b", "cd"]


def test_full_and_unfinished_lines_survive_a_refresh(start):
    terminal = start(r"""
pause()
print("=" * 80)
print("loading", end="\r", flush=True)
logger.log_metrics({}, 6)
pause()
""")
    terminal.until(METRICS)
    terminal.resume()
    terminal.until("step 6/10")
    assert terminal.finish()[:-2] == ["=" * 80, "loading"]


def test_a_kill_leaves_the_terminal_usable(start):
    terminal = start("print('before'); pause()")
    terminal.until(METRICS)
    terminal.process.kill()
    terminal.finish(status=-9)
    screen = terminal.screen
    assert (screen.cursor.x, screen.cursor.y, screen.cursor.hidden) == (0, 1, False)
    assert (screen.margins, screen.mode) == (None, pyte.Screen(1, 1).mode)
    assert screen.cursor.attrs == screen.default_char


def test_two_loggers_stack(start):
    terminal = start("other = ProgressLogger(); other.log_metrics({'b': 2}, 77); pause()")
    terminal.until(METRICS, "b 2")
    lines = terminal.finish()
    assert sorted(line[:7] for line in lines) == ["b 2", "step 5/", "step 77", "train/l"]


def test_an_ascii_terminal_gets_an_ascii_bar(start):
    headline, _ = start("", PYTHONIOENCODING="ascii").finish()
    assert re.match(r"step 5/10  #+-+   50%", headline)


def test_a_dumb_terminal_gets_plain_lines(start):
    [line] = start("", TERM="dumb").finish()
    assert line.startswith("step 5/10 | train/loss=0.5  [red]x=[/] |")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    metrics=st.dictionaries(st.text(), st.floats() | st.integers() | st.text(), max_size=30),
    width=st.integers(1, 200),
    height=st.integers(1, 10),
    encoding=st.sampled_from(["utf-8", "ascii"]),
)
def test_a_panel_fits_any_terminal_and_holds_no_control_code(metrics, width, height, encoding):
    status = Status(5, 10, list(metrics.items()), len(metrics), 2.0, 1.0, final=False)
    lines = [
        re.sub("\x1b\\[[\\d;]*m", "", line) for line in render(status, width, height, encoding)
    ]
    assert 1 <= len(lines) <= height
    for line in lines:
        assert cell_len(line) <= width
        assert line.encode(encoding).decode(encoding).isprintable()


@pytest.mark.parametrize("width", [20, 50, 100])
def test_metrics_that_do_not_fit_are_counted(width):
    status = Status(5, None, [(f"m{i}", 0.5) for i in range(100)], 300, None, 1.0, final=False)
    text = "".join(render(status, width, 4, "utf-8"))
    assert f"+{300 - text.count('0.5')} more" in text
