"""What the runs of one search are called: by their folder, and by their file where that tells."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path

from steplog.importers.formats import FORMATS
from steplog.importers.source import Sighting, Source, is_events

#: A file's name that has only these words says nothing of its run.
_STOCK_WORDS = frozenset(
    {"metrics", "result", "results", "scalars", "progress", "log", "logs", "history", "monitor"}
    | {"stats", "train", "training", "trainer", "state", "wandb", "summary"}
)
_STOCK_FOLDERS = ("vis_data",)  # mmengine's, inside the run's own.


def home_of(path: Path) -> Path:
    """What a run is named for, unless its format knows better."""
    if path.is_dir():
        return path
    if is_events(path.name):
        return path.parent
    words = set(re.split(r"[-_ .]", path.stem.lower()))
    # Alone, "train" tells the file from its neighbour "val".
    if not (words <= _STOCK_WORDS and words != {"train"} and path.parent.name):
        return path.with_suffix("")
    is_inner = path.parent.name in _STOCK_FOLDERS and path.parents[1].name
    return path.parents[1] if is_inner else path.parent


def named(found: list[tuple[str, Sighting]], top: Path) -> list[Source]:
    """Sorted by name. `found` holds each run with its kind."""
    homes = [_below(run.home, top) for _, run in found]
    shared = Counter(homes)
    taken = {home for home in homes if shared[home] == 1}
    sources = []
    for (kind, run), name in zip(found, homes, strict=True):
        if shared[name] > 1 or name == ".":
            if kind == "tensorboard" and len(found) > 1:
                name = f"{name}/tensorboard".removeprefix("./")
            elif shared[name] > 1 and run.part is None:
                name = _below(run.path, top)
            name = _unused(top.name or kind if name == "." else name, taken)
        settings = FORMATS[kind].settings
        sources.append(
            Source(
                run.path,
                name,
                kind,
                part=run.part,
                members=run.members,
                settings=settings,
                version=run.version,
            )
        )
    return sorted(sources, key=lambda source: source.name)


def _below(path: Path, top: Path) -> str:
    return path.relative_to(top).as_posix() if path.is_relative_to(top) else path.name


def _unused(name: str, taken: set[str]) -> str:
    if name in taken:
        name = f"{name}_{len(taken)}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name
