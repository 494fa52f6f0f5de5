"""Whether the process that a manifest names is still there."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from steplog.store.format.schema import Manifest

_START_TOLERANCE = 0.05  # seconds
_CLOCK_STEP = 2.0  # Seconds by which the time of the boot may move between two looks at it.


def process_start(pid: int) -> float | None:
    """In seconds after boot, which setting the clock does not change. None if it is not alive."""
    with suppress(OSError, ValueError, OverflowError):
        return _start(pid)
    return None


def _start(pid: int) -> float | None:
    """Raises OSError if the system does not tell."""
    import psutil  # here, since most readers meet no live run

    try:
        boot, process = psutil.boot_time(), psutil.Process(pid)
        is_alive = process.status() != psutil.STATUS_ZOMBIE
        return round(process.create_time() - boot, 2) if is_alive else None
    except psutil.NoSuchProcess:
        return None
    except psutil.Error as error:
        raise OSError(str(error)) from None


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


def is_gone(manifest: Manifest) -> bool:
    """Whether its process would be seen from here, and is not. In doubt, it is not gone."""
    pid, started, space = manifest.pid, manifest.process_start, manifest.pid_space
    if pid is None or started is None or space is None or space != pid_space():
        return False
    with suppress(OSError, ValueError, OverflowError):
        start = _start(pid)
        return start is None or abs(start - started) > _CLOCK_STEP
    return False
