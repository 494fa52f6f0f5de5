"""Finds W&B's run folders, and takes the records out of their .wandb files.

The wandb library decodes each record. Its reader of the frames around them is gone from newer
versions and stopped at any damage, so that part is here. The layout is that of LevelDB's log:
blocks of 32 KiB, filled with pieces that each have a checksum, a length and a type.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from steplog.importers.remembering import remembered
from steplog.importers.source import (
    SearchScope,
    Sighting,
    SourceError,
    as_folder_name,
    reading,
)
from steplog.importers.trackers.common import library, told_apart

_MAGIC = b":W&B\xe1\xbe\x00"  # The last byte is the version.
BLOCK = 2**15
_HEAD = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_SEEDS = [zlib.crc32(bytes([kind])) for kind in range(256)]
_RUN_FOLDER = re.compile(r"(?:offline-|dry)?run-([0-9]{8}_[0-9]{6})-.+")


def find_files(folder: Path, folders: list[str], names: list[str]) -> list[Path]:
    return [folder / name for name in names if name.endswith(".wandb") and name[0] != "."]


def is_run_folder(folder: Path) -> bool:
    return folder.name == "latest-run" or _RUN_FOLDER.fullmatch(folder.name) is not None


def join_sessions(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    """Each `wandb.init` makes a folder, so a resumed run has several, side by side."""
    sessions: dict[tuple[Path, str], list[Path]] = {}
    for path in sorted((each.path for each in seen), key=_started):
        above = path.parents[1] if is_run_folder(path.parent) else path.parent
        sessions.setdefault((above, path.stem.removeprefix("run-")), []).append(path)
    runs = []
    for (above, run_id), paths in sessions.items():
        projects: dict[str, list[Path]] = {}  # An id counts within its project.
        for path in paths:
            projects.setdefault(_opening(path).project, []).append(path)
        if len(projects) > 1 and (unknown := projects.pop("", None)):
            first = next(iter(projects))
            projects[first] = sorted(projects[first] + unknown, key=_started)
        for files in projects.values():
            name = next(filter(None, (_opening(path).name for path in reversed(files))), run_id)
            run = Sighting(files[0], above / as_folder_name(name), members=tuple(files))
            runs.append((run, run_id))
    return told_apart(runs)


def records(path: Path, fault: Callable[[str, int], None]) -> Iterator[tuple[int, Any]]:
    """Each sound record, with how far the file has been read. `fault` gets a cause and its byte."""
    record_class = library("wandb.proto.wandb_internal_pb2", "wandb", "W&B's files").Record
    from google.protobuf.message import DecodeError

    for place, data in _frames(path, fault):
        try:
            yield place, record_class.FromString(data)
        except DecodeError:
            fault("A damaged record", place)


class _Opening(NamedTuple):
    project: str = ""
    name: str = ""


@remembered
def _opening(path: Path) -> _Opening:
    with suppress(SourceError):
        for _, record in islice(records(path, lambda cause, place: None), 20):
            if record.HasField("run"):
                return _Opening(record.run.project, record.run.display_name)
    return _Opening()


def _started(path: Path) -> tuple[str, Path]:
    return match[1] if (match := _RUN_FOLDER.fullmatch(path.parent.name)) else "", path


def _frames(path: Path, fault: Callable[[str, int], None]) -> Iterator[tuple[int, bytes]]:
    pieces: list[bytes] = []
    end = 0
    for end, kind, data in _pieces(path, fault):
        if kind in (_WHOLE, _FIRST):
            pieces = [data]
        elif kind in (_MIDDLE, _LAST) and pieces:
            pieces.append(data)
        else:  # A fault, or the rest of a record that one has cut.
            pieces = []
        if pieces and kind in (_WHOLE, _LAST):
            yield end, b"".join(pieces)
            pieces = []
    if pieces:
        fault("An unfinished last record", end)


def _pieces(path: Path, fault: Callable[[str, int], None]) -> Iterator[tuple[int, int, bytes]]:
    """Where each ends, its type and its bytes. Type 0 stands for a fault."""
    with reading(path):
        if not path.is_file():
            raise SourceError.at(path, None, "this is no regular file. Pass the run's own file.")
        with path.open("rb") as file:
            block, offset, place = file.read(BLOCK), 0, len(_MAGIC)
            if not _MAGIC.startswith(block[:place].rstrip(b"\0")):
                is_newer = block.startswith(_MAGIC[:-1])
                newer = "it is in a newer format of W&B's. Upgrade steplog."
                other = "it does not start as W&B's files do. Copy it again from where it was made."
                raise SourceError.at(path, None, newer if is_newer else other)
            while block:
                while place + _HEAD.size <= len(block):
                    checksum, size, kind = _HEAD.unpack_from(block, place)
                    start = place + _HEAD.size
                    data = block[start : start + size]
                    if zlib.crc32(data, _SEEDS[kind]) == checksum:
                        place = start + size
                        yield offset + place, kind, data
                        continue
                    if block[place:].strip(b"\0"):  # Zeros are padding.
                        is_torn = len(block) < start + size <= BLOCK
                        cause = "An unfinished last record" if is_torn else "A damaged stretch"
                        fault(cause, offset + place)
                        yield offset + place, 0, b""
                    break
                block, offset, place = file.read(BLOCK), offset + len(block), 0
