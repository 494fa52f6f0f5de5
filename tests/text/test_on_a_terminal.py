"""Lines beside live displays, on a real pty read by a terminal emulator."""

import contextlib
import fcntl
import os
import pty
import struct
import subprocess
import sys
import termios

import pyte
import pytest

SCRIPT = """
import os, sys, threading, time, steplog as sl
from tqdm import tqdm
sl.configure_logging()
log, bar = sl.get_logger("train"), sys.argv[1] == "tqdm"
with sl.Run("r", loggers=[] if bar else None) as run:
    for index in tqdm(range(6), mininterval=0) if bar else range(6):
        sl.log_averaged("loss", index)
        run.step()
        run.flush()
        time.sleep(0.1)  # Gives the display a chance to be in the way.
        log.info("a%d", index)
        (thread := threading.Thread(target=log.error, args=("b%d", index))).start()
        thread.join()
        sl.log(f"00:00:00 c{index}")
"""


@pytest.mark.parametrize(("display", "mark"), [("tqdm", "6/6"), ("steplog", "loss")])
def test_lines_stay_whole_beside_a_display(display, mark, tmp_path):
    screen = pyte.Screen(80, 40)
    stream = pyte.ByteStream(screen)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 80, 0, 0))
    command = [sys.executable, "-c", SCRIPT, display]
    env = os.environ | {"TERM": "xterm", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=tmp_path, env=env) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while data := os.read(ours, 65536):
                stream.feed(data)
    os.close(ours)
    lines = [line.rstrip() for line in screen.display if line.strip()]
    assert process.returncode == 0, lines
    assert [line[9:] for line in lines[:18]] == [
        text for n in range(6) for text in (f"INFO    train: a{n}", f"ERROR   train: b{n}", f"c{n}")
    ]
    assert mark in "".join(lines[18:])
