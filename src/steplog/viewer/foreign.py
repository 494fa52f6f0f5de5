"""Other tools' logs, converted into a temporary folder when first asked for and when changed."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from steplog.store.format.files import LocalFolder
from steplog.viewer.entries import ListedRun, explain
from steplog.viewer.fence import Fence
from steplog.viewer.reading import Reader

if TYPE_CHECKING:
    from steplog.importers import Source

_REST = 4  # A source that keeps changing waits this many times as long as it took to convert.


class Scratch:
    """A temporary folder, made on first use. It is also removed at exit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._top: tempfile.TemporaryDirectory[str] | None = None

    def new(self) -> str:
        with self._lock:
            if self._top is None:
                self._top = tempfile.TemporaryDirectory("", "steplog-view-", None, True)
            return tempfile.mkdtemp(dir=self._top.name)

    def close(self) -> None:
        with self._lock:
            if self._top is not None:
                self._top.cleanup()
            self._top = None


def sources_below(root: str, note: Callable[[str], None]) -> list[Source]:
    try:
        from steplog.importers import find_sources

        return list(find_sources(root))
    except Exception as error:
        note(f"Cannot look for other tools' logs in {root}: {explain(error)}")
        return []


class Foreign(ListedRun):
    def __init__(self, source: Source, fence: Fence, scratch: Scratch) -> None:
        super().__init__(os.path.abspath(source.path))
        self.kind, self.place = source.kind, f"{source.kind}:{self.where}"
        self._source, self._fence, self._scratch = source, fence, scratch
        self._converted: str | None = None  # The version that was, or that failed.
        self._folders: list[str] = []
        self._next_conversion = 0.0

    def found_again(self, twin: ListedRun) -> None:
        if isinstance(twin, Foreign):
            self._source = twin._source
        self.look()

    def look(self) -> None:
        # The page asks again when the version changes, so it changes only if that will help.
        if time.monotonic() < self._next_conversion:
            return
        with suppress(OSError):
            self._version = f"{zlib.crc32(ascii(self._source.stamp()).encode()):x}"
            if not self._facts:
                changed = os.stat(self.where).st_mtime
                self._facts = {"name": self._source.name, "created": changed, "updated": changed}

    def reader(self) -> Reader:
        with self._lock:
            if self._converted != (version := self._version):
                start = time.monotonic()
                try:
                    self._convert()
                except Exception as error:
                    created = self._facts.get("created")
                    self._fail(error)
                    self._facts |= {"name": self._source.name, "created": created}
                self._converted, now = version, time.monotonic()
                self._next_conversion = now + _REST * (now - start)
            if self._reader is None:
                raise ValueError(self._facts["error"])
            return self._reader

    def _convert(self) -> None:
        from steplog.importers import convert

        if not all(map(self._fence.admits, self._source.files())):
            raise ValueError(f"{self.where} holds a link that leads out of the viewed folders.")
        while len(self._folders) > 1:  # A request may still be reading the newest.
            shutil.rmtree(self._folders.pop(0), ignore_errors=True)
        self._folders.append(self._scratch.new())
        # If the log itself was passed, the config beside it lies outside the roots.
        source = replace(self._source, with_config=self._fence.holds(self._source.config_file()))
        convert(source, dest := os.path.join(self._folders[-1], "run"))
        reader = Reader(LocalFolder(dest))
        # Its place in the table stays, whenever it was converted.
        kept = {key: self._facts.get(key) for key in ("created", "updated")}
        self._reader, self._facts = reader, reader.describe() | kept | {"name": self._source.name}
