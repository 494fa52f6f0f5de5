"""Whether a new attempt hides anything, so that its user can be told."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from steplog._base import threads
from steplog.store.format import roles, schema
from steplog.store.format.files import Folder, LocalFolder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import MANIFEST, ROWS, Manifest, attempts_in, stream_in
from steplog.store.read.parts import AttemptFolder
from steplog.store.write.sealing import import_pyarrow


class HidingNotice:
    """Searches on a thread of its own: that takes a while, and rows must not wait for it."""

    def __init__(self, dir: Path, say: Callable[[object, str], None]) -> None:
        self._dir, self._say = dir, say
        self._thread: threading.Thread | None = None
        self._started = self._stopped = False

    def start(self, number: int, manifest: Manifest) -> None:
        """Take note of a manifest that was written. The first that has stepped counts."""
        if number > 1 and roles.stepped(manifest) and not self._started:
            self._started = True
            self._thread = threads.start("search", lambda: self._announce(number, manifest))

    def finish(self, timeout: float | None) -> None:
        if self._thread is not None:
            self._thread.join(timeout)
        self._stopped = True

    def _announce(self, number: int, manifest: Manifest) -> None:
        step = manifest.start.step if manifest.start else None
        with suppress(OSError):
            for found in _search(LocalFolder(str(self._dir)), number, manifest):
                if found:
                    self._say("hidden", f"Attempt {number} in {self._dir} {_describe(step)}")
                if found or self._stopped:
                    return


class _RowHead(msgspec.Struct, gc=False):
    step: int
    values: msgspec.Raw
    source: str = "window"
    closing: bool = False


def _search(run: Folder, number: int, manifest: Manifest) -> Iterator[bool]:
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
            earlier = schema.decode_manifest(folder.read(MANIFEST), name)
            horizon = horizon.behind(earlier)
            last = earlier.last_step
            if earlier.attached or (earlier.ended and (last is None or last <= own.closing_step)):
                continue
        files = folder.files()
        segments = dict(schema.segments_in(files))
        for i, file in sorted((dict(stream_in(ROWS, files)) | segments).items(), reverse=True):
            if i in segments:
                yield _newly_hidden(folder, file, files[file], before, own)
            else:
                heads = _heads_backwards(folder.read(file))
                yield any(own.hides(*head) and not before.hides(*head) for head in heads)


def _newly_hidden(folder: Folder, file: str, size: int, before: Horizon, own: Horizon) -> bool:
    import_pyarrow()
    from steplog.store.read.segment import Segment

    segment = Segment(AttemptFolder(folder, lambda file, problem: None), file, size)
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


def _describe(step: int | None) -> str:
    kept = "Nothing is deleted: series(name, attempt=...) still reads them."
    if step is None:
        return (
            f"starts afresh and hides the points of earlier attempts. {kept} To continue a run, "
            "call load_state_dict or rewind, or pass append=True."
        )
    hides = "hides the points of earlier attempts that it covers again"
    return f"resumes from step {step} and {hides}. {kept}"
