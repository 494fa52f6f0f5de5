"""One attempt as a reader sees it: its manifest, and its parts as they were listed.

Each snapshot has its own `Attempt` objects, which share what they have parsed.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import Any

from steplog._base.settings import DEFAULT, Settings
from steplog.store.format import roles
from steplog.store.format.files import Folder
from steplog.store.format.schema import (
    EVENTS,
    FIRST_FORMAT,
    LOGS,
    MANIFEST,
    PROVISIONAL,
    ROWS,
    Event,
    LogRecord,
    Manifest,
    NewerFormatError,
    SegmentNames,
    Status,
    decode_manifest,
    segment_name,
    segments_in,
    stream_in,
    stream_name,
)
from steplog.store.read.journal import Journal, N, NoteFile
from steplog.store.read.parts import AttemptFolder, Part
from steplog.store.read.series import StoredPoints
from steplog.values import FOLDERS

_LISTINGS = 8
_TAIL_BYTES = (2**12, 2**16, 2**21)
_ROW_START = re.compile(rb'\n\{"step": ?(-?[0-9]{1,19})[,}]')
# A write may name any step, but the `system/` series are written at one that has ended.
_TRAINED_ROW = re.compile(
    _ROW_START.pattern + rb'(?:(?=.*"values":\{"system/)|(?!.*"source":"write"))'
)

Firsts = dict[str, tuple[int, int]]  # By name, in the order first written: see `first_point`.


class Attempt:
    def __init__(
        self,
        number: int,
        folder: Folder,
        report: Callable[[str, str], None],
        settings: Settings = DEFAULT,
        defers: bool = False,
    ) -> None:
        self.number = number
        # Until it is read, and if it is damaged: an attempt that hides nothing and is lost.
        self.manifest = Manifest(format_version=FIRST_FORMAT)
        self.exists = False  # False between the writer's mkdir and its first file.
        self.is_listed = False  # Whether `parts` are those of this snapshot.
        self._folder, self._report = folder, report
        self.place = AttemptFolder(folder, report, settings, defers)
        self._sizes: dict[str, int] | None = None  # Never older than the manifest.
        self._parts: dict[tuple[str, int], Part] = {}  # by file, and for a segment its size
        self._notes: dict[str, NoteFile[Any]] = {}
        self._settled: list[Part] = []  # The leading segments, whose names are in `_firsts`.
        self._firsts: Firsts = {}
        self._checked = self._checked_files = False

    def successor(self) -> Attempt:
        """For the next snapshot. This one stays as it is."""
        later = copy.copy(self)
        later._notes = dict(self._notes)
        later.forget_listing()
        return later

    def forget_listing(self) -> None:
        self.is_listed, self._sizes = False, None

    @property
    def status(self) -> Status:
        return roles.status(self.manifest)

    def files(self) -> dict[str, int]:
        if (sizes := self._sizes) is None:
            sizes = self._sizes = self._folder.files()
        return sizes

    def last_step(self) -> int | None:
        """The highest of any row."""
        return self._highest(self.manifest.last_step, _ROW_START)

    def reached(self) -> int | None:
        """As `last_step`, but of an attempt that stepped, not what it wrote at later steps."""
        trained = self.manifest.trained_to
        if trained is None or not roles.stepped(self.manifest):
            return self.last_step()
        return self._highest(trained, _TRAINED_ROW)

    def _highest(self, noted: int | None, rows: re.Pattern[bytes]) -> int | None:
        """A manifest is up to 10 s behind until its attempt ends, so the last rows count too."""
        manifest = self.manifest
        steps = [noted, manifest.start.step if manifest.start else None]
        sizes = {} if manifest.ended else self.files()
        for _, file in stream_in(ROWS, sizes)[-1:]:
            for length in _TAIL_BYTES:
                start, data = max(0, sizes[file] - length), b""
                with suppress(FileNotFoundError):
                    data = b"\n" * (not start) + self._folder.read(file, start, sizes[file])
                found = rows.findall(data, 0, max(data.rfind(b"\n"), 0))
                steps += map(int, found)
                if found or not start:
                    break
        return max((step for step in steps if step is not None), default=None)

    def read_manifest(self) -> None:
        if self.manifest.ended:
            return
        where, self._sizes = f"{self._folder}/{MANIFEST}", None
        try:
            self.manifest = decode_manifest(self._manifest_bytes(), where)
        except NewerFormatError:
            raise
        except FileNotFoundError:
            return
        except ValueError as error:
            self._report(where, f"the manifest is damaged ({error})")
        self.place.usual_rank = 0 if self.manifest.world_size == 1 else -1
        self.exists = True

    def list_parts(self) -> None:
        sizes, files = self._listing()
        parts: dict[tuple[str, int], Part] = {}
        for _, file in sorted(files.items()):
            key = file, -1 if file.startswith(ROWS) else sizes[file]
            part = parts[key] = self._parts.get(key) or self._new_part(*key)
            if isinstance(part, Journal):
                parts[key] = part.grown(sizes[file])
        self._parts, self._sizes = parts, sizes
        if self.manifest.ended or self.manifest.contents is not None:
            self._check_rows(sizes, files)
        self.is_listed = True

    def check(self) -> None:
        """Report all that an attempt held at its end, and that its folder lacks."""
        contents = self.manifest.contents
        if not self.is_listed and (self.manifest.ended or contents is not None):
            self.list_parts()
        if contents is None:
            return
        self.check_stream(LOGS)
        self.check_stream(EVENTS)
        for kind in () if self._checked_files else FOLDERS.values():
            if written := getattr(contents, kind.plural, 0):
                found = 0
                with suppress(FileNotFoundError):
                    names = self._folder.child(kind.plural).files()
                    found = sum(name.endswith(tuple(kind.suffixes)) for name in names)
                if found < written:
                    lacking = f"{written - found:,} of {written:,} {kind.plural}"
                    self.place.damaged(kind.plural, f"the folder lacks {lacking}")
        self._checked_files = True

    @property
    def parts(self) -> list[Part]:
        """As last listed, in the order written."""
        return list(self._parts.values())

    def logs(self) -> Iterator[LogRecord]:
        return self._records(LOGS, LogRecord)

    def events(self) -> Iterator[Event]:
        return self._records(EVENTS, Event)

    def _records(self, stream: str, record: type[N]) -> Iterator[N]:
        self.check_stream(stream)
        for _, file in stream_in(stream, sizes := self.files()):
            known = self._notes.get(file) or NoteFile(self.place, file, record)
            self._notes[file] = known.grown(sizes[file])
            yield from self._notes[file].records()

    def firsts(self) -> Firsts:
        parts = list(self._parts.values())
        if parts[: len(self._settled)] != self._settled:
            self._settled, self._firsts = [], {}
        for part in parts[len(self._settled) :]:
            if isinstance(part, Journal):
                break
            _note(self._firsts, part.names())
            self._settled.append(part)
        firsts = dict(self._firsts)
        for part in parts[len(self._settled) :]:
            _note(firsts, part.names())
        return firsts

    def points(self, name: str, start: int | None = None, stop: int | None = None) -> StoredPoints:
        """At least the points with `start <= step < stop`, in the order written."""
        parts = self._parts.values()
        most = sum(part.most(name, start, stop) for part in parts)
        points = StoredPoints.gathered(
            filter(None, (p.points(name, start, stop) for p in parts)), most
        )
        if stop is not None and points.flagged(PROVISIONAL) is not None:
            return self.points(name, start)  # What replaces them may lie past `stop`.
        return points.without_replaced()

    def everything(self, names: Container[str]) -> dict[str, StoredPoints]:
        """The points of many names, from one pass over the files."""
        found: dict[str, list[StoredPoints]] = {}
        for part in self._parts.values():
            for name, points in part.everything():
                if name in names:
                    found.setdefault(name, []).append(points)
        return {
            name: StoredPoints.joined(found.pop(name)).without_replaced() for name in list(found)
        }

    def _check_rows(self, sizes: dict[str, int], files: dict[int, str]) -> None:
        manifest = self.manifest
        written = manifest.contents.sizes.get(ROWS, []) if manifest.contents else []
        for number in range(1, max(len(files), len(written)) + 1):
            if number not in files:
                self.place.damaged(segment_name(number), "the file is missing, as is its journal")
            elif files[number].startswith(ROWS) and number <= len(written):
                self._check_size(files[number], sizes, written[number - 1])
        last = manifest.last_step
        if manifest.contents or last is None or manifest.dropped or self._checked:
            return
        # Without a record of its contents, the rows must at least reach the last step.
        whole = any(part.reaches(last) for part in reversed(self.parts))
        self._checked = True
        if not whole and not self.place.is_damaged:
            self.place.damaged(
                MANIFEST, f"the rows up to its last step, {last:,}, are not all there"
            )

    def check_stream(self, stream: str) -> None:
        """Report what the stream held at the attempt's end, and lacks now."""
        written = self.manifest.contents.sizes.get(stream, []) if self.manifest.contents else []
        for number, size in enumerate(written, 1):
            self._check_size(stream_name(stream, number), self.files(), size)

    def _check_size(self, file: str, sizes: dict[str, int], written: int) -> None:
        if file not in sizes:
            self.place.damaged(file, "the file is missing")
        elif sizes[file] < written:
            self.place.damaged(file, f"the file is cut to {sizes[file]:,} of {written:,} bytes")

    def _listing(self) -> tuple[dict[str, int], dict[int, str]]:
        """All sizes, and the file that stands for each number.

        A listing is no snapshot: it can miss both a journal and the segment that replaces it, or
        hold a new journal beside an outdated size of the one before. Numbers that two listings in a
        row agree on, taken from the second, have neither fault.
        """
        before = None
        for _ in range(_LISTINGS):
            sizes = self._folder.files()
            files = dict(stream_in(ROWS, sizes)) | dict(segments_in(sizes))
            if self.manifest.ended or files.keys() == before:
                break
            before = set(files)
        return sizes, files

    def _new_part(self, file: str, size: int) -> Part:
        if size < 0:
            return Journal(self.place, file)
        from steplog.store.read.segment import Segment

        return Segment(self.place, file, size)

    def _manifest_bytes(self) -> bytes:
        try:
            return self._folder.read(MANIFEST)
        except FileNotFoundError:
            files = self._folder.files()
            if MANIFEST in files:
                return self._folder.read(MANIFEST)
            if stream_in(ROWS, files) or stream_in(LOGS, files) or segments_in(files):
                raise ValueError("the file is missing") from None
            raise


def _note(firsts: Firsts, names: SegmentNames) -> None:
    for name, step, flags in names:
        known = firsts.get(name)
        if known is None or (step, flags) < known:
            firsts[name] = step, flags
