"""Runs each measurement in fresh processes, offline, in an empty temporary folder.

A measurement is a module-level function that takes and returns plain JSON. Its output goes to a
file, so loggers behave as in a batch job. The processes of one measurement share their folder.
"""

import contextlib
import ctypes
import importlib
import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

Figures = dict[str, Any]
#: Seconds that one measurement may take.
PATIENCE = 900
#: Settings that could point a peer at a server, or make a process believe that it is a rank.
_FOREIGN = ("TRACKIO_", "WANDB_", "HF_", "SPACE_", "SLURM_", "OMPI_")
_FOREIGN += ("RANK", "WORLD_SIZE", "LOCAL_RANK")


class Failed(Exception):
    """A measurement crashed, hung or failed its own check."""


def environment(folder: str) -> dict[str, str]:
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(_FOREIGN)}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return inherited | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HOME": f"{folder}/hub",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TRACKIO_DIR": f"{folder}/trackio",
        "TRACKIO_RECORD_PROVENANCE": "0",
        "TRACKIO_LOGBOOK_AUTONOTE": "0",
        "WANDB_MODE": "offline",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
        "WANDB_CONSOLE": "off",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_X_DISABLE_{part}": "true" for part in ("STATS", "META", "MACHINE_INFO")},
        **{f"WANDB_{part}_DIR": f"{folder}/wandb-home" for part in ("CONFIG", "CACHE", "DATA")},
    }


def keep_freed_memory() -> None:
    """Spare this process the page faults of large tensors, whose time varies at random."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 25)


def together(*calls: "partial[Figures]") -> Figures:
    """Run each call in a process of its own, all at once, and join their figures."""
    with tempfile.TemporaryDirectory(prefix="steplog-bench-") as folder:
        children = []
        with contextlib.ExitStack() as cleanup:
            for index, call in enumerate(calls):
                job = [index, call.func.__module__, call.func.__name__, call.args]
                child = subprocess.Popen(
                    [sys.executable, "-m", __name__, json.dumps(job)],
                    cwd=folder,
                    env=environment(folder),
                    stdin=subprocess.DEVNULL,
                    stdout=cleanup.enter_context(open(f"{folder}/{index}.log", "w")),
                    stderr=subprocess.STDOUT,
                )
                cleanup.callback(child.wait)
                cleanup.callback(child.kill)
                children.append(child)
            deadline = time.monotonic() + PATIENCE
            while (codes := [child.poll() for child in children]) != [0] * len(children):
                for index, code in enumerate(codes):
                    if code or (code is None and time.monotonic() > deadline):
                        call, log = calls[index], Path(folder, f"{index}.log").read_text()
                        how = f"exited with {code}" if code else f"took over {PATIENCE} s"
                        raise Failed(f"{call.func.__name__}{call.args} {how}:\n{log[-3000:]}")
                time.sleep(0.05)
        figures: Figures = {}
        for index in range(len(calls)):
            figures |= receive(f"{folder}/figures-{index}")
        return figures


def fresh(function: Callable[..., Figures], *arguments: Any) -> Callable[[], Figures]:
    """Return a way, for `medians`, that calls `function` in one new process."""
    return partial(together, partial(function, *arguments))


def medians(ways: Mapping[Any, Callable[[], Figures]], repeats: int) -> dict[Any, Figures]:
    """Return each way's median figures. The ways take turns, so drift reaches all alike."""
    rounds = [{name: way() for name, way in ways.items()} for _ in range(repeats)]
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in figures}
        for name, figures in rounds[0].items()
    }


def announce(name: str, value: Any) -> None:
    """Leave a value for the other processes of this measurement."""
    Path(f"{name}.part").write_text(json.dumps(value))
    os.replace(f"{name}.part", name)


def receive(name: str) -> Any:
    while not os.path.exists(name):
        time.sleep(0.02)
    return json.loads(Path(name).read_text())


def sleep_until(moment: float) -> None:
    time.sleep(max(0.0, moment - time.monotonic()))


def host_store() -> Any:
    """Start a TCPStore server that listens on loopback only."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    announce("port", port)
    return store


def join_store() -> Any:
    from torch.distributed import TCPStore

    return TCPStore("127.0.0.1", receive("port"))


if __name__ == "__main__":
    number, module, name, arguments = json.loads(sys.argv[1])
    announce(f"figures-{number}", getattr(importlib.import_module(module), name)(*arguments))
