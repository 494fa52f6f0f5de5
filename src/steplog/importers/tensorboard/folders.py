"""Which folders of event files are parts of another's run.

`SummaryWriter` opens a sub-folder for each key of `add_scalars`, and one for each call of
`add_hparams`. Both are known by the first events in them, and belong to the run above.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from steplog.importers.remembering import remembered
from steplog.importers.source import PassedOver, SearchScope, Sighting, event_files
from steplog.importers.tensorboard.protobuf import Proto
from steplog.importers.tensorboard.summaries import hparams_of

_BYTES, _VALUES = 2**18, 200  # Of a file, that are looked at.
_SUMMARY = 5
_HPARAMS = [f"_hparams_/{end}" for end in ("experiment", "session_start_info", "session_end_info")]


class FirstEvents(NamedTuple):
    """What the first events of a file show."""

    is_empty: bool = True
    only_tag: str | None = None  # If all its values have this one.
    hparams: dict[str, Any] | None = None  # If it is all that one `add_hparams` writes.


def join_folders(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    """The runs, each with its sub-folders as `members`."""
    folders = {one.path: one for one in seen}
    members: defaultdict[Path, list[Path]] = defaultdict(list)
    calls: defaultdict[Path, list[Path]] = defaultdict(list)
    nested = set()
    for folder in folders:
        if above := [parent for parent in folder.parents if parent in folders]:
            nested.update([folder, *above])
            if top := next((p for p in above if series_name(folder, p) is not None), None):
                members[top].append(folder)
            elif _hparams(folder):
                calls[above[0]].append(folder)
    for top, below in calls.items():
        members[top] += _of_the_curves(top, below, bool(members[top]) or not _is_empty(top))
    taken, runs = {folder for below in members.values() for folder in below}, []
    for path, one in folders.items():
        if members.get(path):
            runs.append(one._replace(members=(path, *members[path])))
        elif path in nested and _is_empty(path):  # It only holds runs, or may yet be part of one.
            scope.passed_over.append(PassedOver(path, "Its own event files hold no values."))
        elif path not in taken:
            runs.append(one)
    return runs


def _of_the_curves(top: Path, calls: list[Path], has_curves: bool) -> list[Path]:
    """Which folders of `add_hparams` describe the run in `top`. Any other is a run of its own."""
    known: dict[str, str] = {}
    pairs = (pair for folder in calls for call in _hparams(folder) for pair in call.items())
    if all(known.setdefault(key, repr(value)) == repr(value) for key, value in pairs):
        return calls
    # One writer's calls that disagree are a sweep. If each job made one, the last job's shows.
    if has_curves and len(calls) <= len(_files(top)):
        return [max(calls, key=lambda folder: ([f.name for f in _files(folder)[-1:]], folder))]
    return []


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


def _is_empty(folder: Path) -> bool:
    return all(opening.is_empty for opening in _openings(folder))


def _files(folder: Path) -> list[Path]:
    with suppress(OSError):
        return event_files(folder)
    return []


def _openings(folder: Path) -> Iterator[FirstEvents]:
    return map(_opening, _files(folder))


@remembered
def _opening(path: Path) -> FirstEvents:
    try:
        with path.open("rb") as file:
            values = list(_values(file.read(_BYTES)))
        tags = [value.text(1) for value in values]
        if tags[:3] == _HPARAMS and len(set(tags)) == len(tags):
            return FirstEvents(False, None, hparams_of(values[1]))
    except (OSError, ValueError):  # Reading it will say what is wrong.
        return FirstEvents(False)
    return FirstEvents(not tags, tags[0] if len(set(tags)) == 1 else None)


def _values(data: bytes) -> Iterator[Proto]:
    """Those of the first records. Checksums are left to the reading."""
    place = count = 0
    while place + 12 <= len(data) and count < _VALUES:
        end = place + 12 + struct.unpack_from("<Q", data, place)[0]
        if end > len(data):
            if not count and end - place > 2**10:  # Too long for a record that is being written.
                raise ValueError("no value is in sight")
            return
        values = Proto(data, place + 12, end).child(_SUMMARY).children(1)
        yield from values
        place, count = end + 4, count + len(values)
