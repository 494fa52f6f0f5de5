"""Whether a new attempt hides anything, so that its user can be told."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from steplog.store.format.files import Folder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import (
    MANIFEST,
    ROWS,
    Manifest,
    Start,
    attempts_in,
    decode_manifest,
    segments_in,
    stream_in,
)
from steplog.store.read.parts import Place
from steplog.store.write.sealing import import_pyarrow


class _RowHead(msgspec.Struct, gc=False):
    step: int
    values: msgspec.Raw
    source: str = "window"
    closing: bool = False


def search_hidden(run: Folder, number: int, manifest: Manifest) -> Iterator[bool]:
    """Look for a row that was visible until attempt `number` began as `manifest` says.

    Yields whether one was found after each file, so that the caller can stop early.
    """
    own = Horizon().behind(manifest)
    horizon = Horizon()
    for _, name in reversed([a for a in attempts_in(run.folders()) if a[0] < number]):
        before = horizon
        if before.step <= own.closing_step:
            return
        folder = run.child(name)
        with suppress(OSError, ValueError):
            earlier = decode_manifest(folder.read(MANIFEST), name)
            horizon = horizon.behind(earlier)
            last = earlier.last_step
            if earlier.ended and (last is None or last <= own.closing_step):
                continue
        files = folder.files()
        segments = dict(segments_in(files))
        for i, file in sorted((dict(stream_in(ROWS, files)) | segments).items(), reverse=True):
            if i in segments:
                yield _newly_hidden(folder, file, files[file], before, own)
            else:
                heads = _heads_backwards(folder.read(file))
                yield any(own.hides(*head) and not before.hides(*head) for head in heads)


def _newly_hidden(folder: Folder, file: str, size: int, before: Horizon, own: Horizon) -> bool:
    import_pyarrow()
    from steplog.store.read.segment import Segment

    segment = Segment(Place(folder, lambda file, problem: None), file, size)
    for points in segment.reaching(own.closing_step + 1, before.step):
        if len(points.within(before).within(own).steps) < len(points.within(before).steps):
            return True
    return False


def _heads_backwards(journal: bytes) -> Iterator[tuple[int, bool]]:
    decode = msgspec.json.Decoder(_RowHead).decode
    for line in reversed(journal.split(b"\n")[:-1]):
        try:
            head = decode(line)
        except (msgspec.DecodeError, ValueError, RecursionError):
            continue
        if len(head.values) > len("{}"):
            yield head.step, head.closing and head.source == "window"


def describe_hiding(dir: Path, number: int, start: Start) -> str:
    """Return what the user is told once an attempt is known to hide something."""
    kept = "Nothing is deleted: series(name, attempt=...) still reads them."
    if start.step is None:
        return (
            f"Attempt {number} in {dir} starts afresh and hides the points of earlier attempts. "
            f"{kept} To continue a run, call load_state_dict or rewind, or pass append=True."
        )
    return (
        f"Attempt {number} in {dir} resumes from step {start.step} and hides the points of "
        f"earlier attempts that it covers again. {kept}"
    )
