"""Writes a fork's history into a draft folder, which becomes its attempt 0 by one rename.

Each file of the draft is written whole, under a name that its source decides. So a copy that was
cut off goes on where it stopped, and two processes that work on one draft write the same.
"""

from __future__ import annotations

import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path

import msgspec

from steplog._base.files import write_whole
from steplog._base.python310 import level_names
from steplog._base.settings import Settings
from steplog.store.format import roles, schema
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import EVENTS, HISTORY, LOGS, Event, LogRecord, Manifest, Origin
from steplog.store.read.attempt import Attempt
from steplog.store.read.messages import LogCursor, level_number
from steplog.store.read.parts import Part
from steplog.store.write.disk import fsync
from steplog.store.write.encoding import encode_lines
from steplog.store.write.forks import parents, points
from steplog.store.write.forks.parents import Share
from steplog.store.write.segment_writing import encode_segment
from steplog.values import FOLDERS, type_of

_LINES_A_FILE = 50_000
_VERSIONS = range(schema.FIRST_FORMAT, schema.FORMAT_VERSION + 1)


class Draft:
    """One try at the copy. Every call may block, and `check` raises to give it up."""

    def __init__(
        self, run: Path, origin: Origin, settings: Settings, check: Callable[[], None]
    ) -> None:
        self._origin, self._settings, self._check = origin, settings, check
        self._final = run / schema.attempt_name(HISTORY)
        key = zlib.crc32(repr((origin.step, origin.as_of)).encode())
        self._path = self._final.with_suffix(f".{key:08x}.tmp")

    def write(self, where: str) -> list[str]:
        """Copy from the parent in `where`. Return what was found damaged there."""
        shares = list(parents.shares(where, self._origin))
        manifest = self._manifest(shares)
        self._path.mkdir(exist_ok=True)
        usual_rank = 0 if manifest.world_size == 1 else -1
        made = [p for s in shares for p in s.run.read(partial(self._segments, s, usual_rank))]
        sizes = {
            LOGS: self._lines(LOGS, chain.from_iterable(map(_messages, shares))),
            EVENTS: self._lines(EVENTS, chain.from_iterable(map(_events, shares))),
        }
        list(parents.shares(where, self._origin))  # It must not have gone meanwhile.
        for number, path in enumerate(made, 1):
            manifest.format_version = max(manifest.format_version, int(path.suffix[1:]))
            path.replace(self._path / schema.segment_name(number))
        for leftover in (*self._path.glob("*.part.*"), *self._path.rglob("*.tmp")):
            leftover.unlink(missing_ok=True)
        sizes[schema.ROWS] = [0] * len(made)  # A segment stands for a journal of any size.
        counts = {f: len(os.listdir(self._path / f)) for f in FOLDERS if (self._path / f).is_dir()}
        manifest.contents = schema.Contents({k: v for k, v in sizes.items() if v}, **counts)
        write_whole(self._path / schema.MANIFEST, schema.encode_manifest(manifest))
        for path in (*self._path.rglob("*"), self._path):
            self._check()
            fsync(path)
        self._path.rename(self._final)
        fsync(self._final.parent)
        return [problem for share in shares for problem in share.run.run.damage]

    def tidy(self) -> None:
        """Remove the drafts that killed jobs have left, once the history is there."""
        for leftover in self._final.parent.glob(f"{self._final.name}.*.tmp"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _manifest(self, shares: list[Share]) -> Manifest:
        every = [attempt.manifest for share in shares for attempt in share.views]
        trained = [m for m in every if m.start is not None and not m.attached] or every
        return Manifest(
            format_version=schema.FIRST_FORMAT,
            status="finished",
            created=min(m.created for m in every),
            heartbeat=time.time(),
            world_size=max(m.world_size for m in trained),
            log_every=max(m.log_every or 0 for m in trained) or None,
            judged=all(m.judged for m in trained),
            timings=[*dict.fromkeys(name for m in every for name in m.timings)],
            append=True,
            role=schema.SIDE,
            start=schema.Start() if any(map(roles.stepped, every)) else None,
            last_step=self._origin.step,
            parent=self._origin,
            inherited=True,
        )

    def _segments(self, share: Share, usual_rank: int, _: object) -> list[Path]:
        """Their names end in the format version that their values need."""
        made = []
        for attempt, horizon in share.views.items():
            attempt.list_parts()
            for number, part in enumerate(attempt.parts):
                stem = f"{_key(attempt)}-{number}"
                done = [path for v in _VERSIONS if (path := self._part(stem, v)).exists()]
                made += done[:1] or self._segment(stem, attempt, part, horizon, usual_rank)
        return made

    def _part(self, stem: str, version: int) -> Path:
        return self._path / f"{stem}.part.{version}"

    def _segment(
        self, stem: str, attempt: Attempt, part: Part, horizon: Horizon, usual_rank: int
    ) -> list[Path]:
        """One, or none if no point of the part belongs to the history."""

        def cancelled() -> bool:
            self._check()
            return False

        self._check()
        if not (named := points.visible(attempt, part, horizon, self._check)):
            return []
        columns = points.as_columns(named, usual_rank, partial(self._adopt, attempt))
        data = encode_segment(columns, [*named], HISTORY, cancelled, self._settings.group_points)
        assert data is not None
        versions = (kind.version for kind in map(type_of, columns.objects) if kind)
        write_whole(path := self._part(stem, max(versions, default=_VERSIONS[0])), bytes(data))
        return [path]

    def _adopt(self, attempt: Attempt, path: str) -> str:
        """Each attempt numbers its files from 1, so they get its key in front."""
        self._check()
        folder, _, name = path.partition("/")
        new = path if attempt.manifest.inherited else f"{folder}/{_key(attempt)}{name}"
        if not (self._path / new).exists():
            try:
                data = attempt.place.folder.read(path)
            except FileNotFoundError:
                attempt.place.folder.read(schema.MANIFEST)  # Raises if all of it has gone.
                if attempt.status == "running":  # A mirror may send the file after its row.
                    raise
                attempt.place.damaged(path, "the file is missing")
                return new
            with suppress(FileExistsError):
                (self._path / folder).mkdir()
            write_whole(self._path / new, data)
        return new

    def _lines(self, stream: str, records: Iterator[object]) -> list[int]:
        """Write a stream's files, and return their sizes."""
        sizes: list[int] = []
        while batch := list(islice(records, _LINES_A_FILE)):
            self._check()
            sizes.append(len(data := encode_lines(batch)))
            write_whole(self._path / schema.stream_name(stream, len(sizes)), data)
        return sizes


def _key(attempt: Attempt) -> str:
    """Digits that no other attempt of any ancestor has."""
    return f"{abs(round(attempt.manifest.created * 1e6))}{attempt.number:04d}"


def _messages(share: Share) -> Iterator[LogRecord]:
    """In order of time. One that has the last step was said during the next, which is not ours."""
    horizons = {attempt.number: horizon for attempt, horizon in share.views.items()}
    levels = level_names()
    for attempt, record in LogCursor(share.run, lambda _: True).advance():
        if (horizon := horizons.get(attempt.number)) is not None:
            is_error = level_number(record.level, levels) >= logging.ERROR
            if not horizon.hides(record.step + is_error, False, record.time):
                yield record


def _events(share: Share) -> Iterator[dict[str, object]]:
    """In order of time. A stall at a step is one of the next."""
    found: list[Event] = []
    for attempt, horizon in share.views.items():
        events = attempt.events()
        found += (
            e for e in events if not horizon.hides(e.step + (e.kind == "stall"), False, e.time)
        )
    for event in sorted(found, key=lambda event: event.time):
        fields = msgspec.structs.asdict(event)
        del fields["abandoned"]
        yield fields
