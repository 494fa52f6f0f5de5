"""Which folders of event files are parts of another's run.

`SummaryWriter` opens a sub-folder for each key of `add_scalars`, and one for each call of
`add_hparams`. Both are known by the first events in them, and belong to the run above.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from steplog.importers.remembering import remembered
from steplog.importers.source import SearchScope, Sighting, is_events
from steplog.importers.tensorboard.protobuf import Proto
from steplog.importers.tensorboard.summaries import hparams_of

_BYTES, _VALUES = 2**18, 200  # Of a file, that are looked at.
_SUMMARY = 5
_HPARAMS = [f"_hparams_/{end}" for end in ("experiment", "session_start_info", "session_end_info")]


class Opening(NamedTuple):
    """What the first events of a file show."""

    is_empty: bool = True
    only_tag: str | None = None  # If all its values have this one.
    hparams: dict[str, Any] | None = None  # If it is all that one `add_hparams` writes.


def join_folders(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    """The runs, each with its sub-folders as `members`."""
    folders = {one.path: one for one in seen}
    keyed: dict[Path, list[Path]] = {}
    trials: dict[Path, list[Path]] = {}
    parents = set()
    for folder in folders:
        above = [parent for parent in folder.parents if parent in folders]
        parents.update(above)
        if owner := next((p for p in above if series_name(folder, p) is not None), None):
            keyed.setdefault(owner, []).append(folder)
        elif above and _hparams(folder):
            trials.setdefault(above[0], []).append(folder)
    # Calls that disagree are the trials of a sweep, each a run of its own.
    joined = {top: below for top, below in trials.items() if _agree(below)}
    for top, below in keyed.items():
        joined[top] = below + joined.get(top, [])
    taken = {folder for below in joined.values() for folder in below}
    return [
        one._replace(members=(path, *joined[path])) if path in joined else one
        for path, one in folders.items()
        if path in joined
        or not (path in taken or (path in parents and all(o.is_empty for o in _openings(path))))
    ]


def series_name(folder: Path, top: Path) -> str | None:
    """`main_tag/key`, if `add_scalars` of the writer in `top` made this folder."""
    tags = {opening.only_tag for opening in _openings(folder) if not opening.is_empty}
    if len(tags) != 1 or (tag := tags.pop()) is None:
        return None
    below = folder.relative_to(top).as_posix()
    for start in (tag.replace("/", "_") + "_", tag + "/"):  # PyTorch's, and tensorboardX's.
        if below.startswith(start):
            return f"{tag}/{below.removeprefix(start)}"
    return None


def _hparams(folder: Path) -> list[dict[str, Any]]:
    """Empty unless `add_hparams` wrote each file that holds anything."""
    found = [opening.hparams for opening in _openings(folder) if not opening.is_empty]
    return [] if None in found else [each for each in found if each is not None]


def _agree(folders: list[Path]) -> bool:
    known: dict[str, str] = {}
    pairs = (pair for folder in folders for call in _hparams(folder) for pair in call.items())
    return all(known.setdefault(key, repr(value)) == repr(value) for key, value in pairs)


def _openings(folder: Path) -> Iterator[Opening]:
    with suppress(OSError):
        for name in filter(is_events, os.listdir(folder)):
            if (folder / name).is_file():
                yield _opening(folder / name)


@remembered
def _opening(path: Path) -> Opening:
    try:
        with path.open("rb") as file:
            values = list(_values(file.read(_BYTES)))
        tags = [value.text(1) for value in values]
        if tags[:3] == _HPARAMS and len(set(tags)) == len(tags):
            return Opening(False, None, hparams_of(values[1]))
    except (OSError, ValueError):  # Reading it will say what is wrong.
        return Opening(False)
    return Opening(not tags, tags[0] if len(set(tags)) == 1 else None)


def _values(data: bytes) -> Iterator[Proto]:
    """Those of the first records. Checksums are left to the reading."""
    place = count = 0
    while place + 12 <= len(data) and count < _VALUES:
        end = place + 12 + struct.unpack_from("<Q", data, place)[0]
        if end > len(data):
            if not count and len(data) == _BYTES:
                raise ValueError("no value is in sight")
            return
        values = Proto(data, place + 12, end).child(_SUMMARY).children(1)
        yield from values
        place, count = end + 4, count + len(values)
