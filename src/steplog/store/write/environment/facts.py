"""What a process can tell of itself and its machine. None of it starts a GPU's runtime."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from steplog._base.secrets import mask_config
from steplog.store.write.environment.programs import Shell

MOST_ARGUMENTS = 2**16  # In characters.
MOST_PACKAGES = 5000
#: The only environment variables whose values are stored. The first that is set counts.
_JOB_IDS = (
    "SLURM_JOB_ID",
    "PBS_JOBID",
    "LSB_JOBID",
    "OAR_JOB_ID",
    "FLUX_JOB_ID",
    "AWS_BATCH_JOB_ID",
    "CLOUD_ML_JOB_ID",  # Vertex AI
    "TRAINING_JOB_NAME",  # SageMaker
    "JOB_ID",  # Grid Engine
)
_INSTALLED = re.compile(r"([^-]+)(?:-([^-]+).*)?\.(?:dist|egg)-info")


def job_id() -> str | None:
    return next((os.environ[name][:200] for name in _JOB_IDS if os.environ.get(name)), None)


def arguments(argv: list[str]) -> tuple[list[str], bool]:
    """Masked, and whether that is all of them. None is cut before it is masked."""
    size = 0
    fitting = [word for word in argv if (size := size + len(word) + 1) <= MOST_ARGUMENTS]
    return mask_config({"argv": fitting})[0]["argv"], len(fitting) == len(argv)


def packages(folders: Iterable[str]) -> dict[str, str]:
    """Versions by name, as pip spells it. Of two, the one that Python would import.

    The names of pip's folders tell both. `importlib.metadata` would parse a file for each.
    """
    found: dict[str, str] = {}
    for folder in folders:
        with suppress(OSError):
            for name, version in _installed(folder):
                found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), version)
    return dict(sorted(found.items()))


def _installed(folder: str) -> Iterator[tuple[str, str]]:
    for entry in filter(None, map(_INSTALLED.fullmatch, sorted(os.listdir(folder)))):
        if version := entry[2] or _field(Path(folder, entry[0], "PKG-INFO"), "Version"):
            yield entry[1], version


def hardware() -> dict[str, Any]:
    return {
        "host": platform.node(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "cpu": _field(Path("/proc/cpuinfo"), "model name") or platform.machine(),
        "cpus": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
    }


def nvidia_gpus(shell: Shell) -> dict[str, Any]:
    """Asked of another process, since a driver can hang. Empty if there are none."""
    command = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    try:
        printed = shell.ask(command, 2**13)
    except OSError:
        return {}
    rows = [line.rpartition(", ") for line in os.fsdecode(printed.output).splitlines()]
    if printed.code != 0 or not rows:
        return {}
    return {"gpus": [name for name, _, _ in rows], "gpu_driver": rows[0][2]}


def _field(file: Path, name: str) -> str | None:
    """From the first line of the form `name: value` near a file's beginning."""
    with suppress(OSError), file.open(encoding="utf-8", errors="replace") as lines:
        if found := re.search(rf"(?m)^{name}\s*: *(.+)", lines.read(4096)):
            return found[1].strip()
    return None
