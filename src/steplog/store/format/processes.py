"""Whether the process that a manifest names is still there."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

import psutil

from steplog.store.format.schema import Manifest

_START_TOLERANCE = 0.05  # seconds


def process_start(pid: int) -> float | None:
    """In seconds after boot, which setting the clock does not change. None if it is not alive."""
    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        boot, process = psutil.boot_time(), psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - boot, 2)
    return None


def pid_space() -> str | None:
    """The same for processes that see each other's ids. None where there is no `/proc`.

    A host's name does not tell: containers may share it, and `/proc` may hide other users.
    """
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text("ascii").strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}"
    return None


def is_found(manifest: Manifest) -> bool:
    """Whether a process here has its id and its start time."""
    if manifest.pid is None or manifest.process_start is None:
        return False
    start = process_start(manifest.pid)
    return start is not None and abs(start - manifest.process_start) < _START_TOLERANCE
