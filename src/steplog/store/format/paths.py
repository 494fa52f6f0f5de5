"""Choosing and checking the folder of a run."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from steplog.store.format.schema import NewerFormatError, attempts_in, read_manifest


def default_root() -> str:
    """Where runs go, and are looked for, if no folder is named."""
    return os.environ.get("STEPLOG_DIR") or "runs"


def new_run_dir(root: str | os.PathLike[str], name: str | None) -> Path:
    """A path under `root` that no other run has. Nothing is created."""
    slug = re.sub(r"[^\w.]+", "-", name or "")[:48].strip("-.")
    # Not the `random` module: training scripts seed it alike.
    parts = time.strftime("%Y%m%d-%H%M%S"), slug, os.urandom(3).hex()
    return Path(root) / "-".join(filter(None, parts))


def check_run_dir(path: str | os.PathLike[str]) -> None:
    """Raise if a run must not be written at `path`. Faults of the disk are left to the writer."""
    if "://" in os.fspath(path):
        raise ValueError(
            f"A run is written to a local folder, got the URL {os.fspath(path)!r}. Pass a folder, "
            "and the URL as mirror=."
        )
    folder = Path(path)
    for place in (folder, *folder.parents):
        if os.path.exists(place) and not os.path.isdir(place):
            raise NotADirectoryError(
                f"Cannot store a run in {str(folder)!r}: {str(place)!r} is a file. "
                "Pass a folder, new or existing."
            )
    try:
        attempts = attempts_in(os.listdir(folder))
    except OSError:
        return
    for _, name in attempts:
        try:
            read_manifest(folder / name)
        except NewerFormatError:
            raise
        except (OSError, ValueError):
            continue
