"""One row of the run table, and the reader behind it."""

from __future__ import annotations

import os
import threading
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from steplog._base.settings import Settings
from steplog.store.format.files import Folder, without_password
from steplog.store.format.schema import MANIFEST, attempts_in, decode_manifest
from steplog.viewer import lines
from steplog.viewer.judging import SeriesHealth
from steplog.viewer.reading import Reader

_DAMAGE_SHOWN = 10
_SUMMARIES = 64


def explain(error: BaseException) -> str:
    known = isinstance(error, OSError | ValueError)
    return without_password(str(error) if known else f"{type(error).__name__}: {error}")


@lru_cache(16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """The runs of a sweep have the same names, of which one copy will do."""
    return names


class ListedRun:
    kind = "steplog"

    def __init__(self, where: str) -> None:
        self.id = self.prefix = ""  # `prefix` names its root, if there are several.
        self.where = self.place = where  # `place` also tells apart two logs in one folder.
        self.part: str | None = None  # Which run, of a file that holds several.
        self.absent = False  # Not begun, or gone.
        self._lock = threading.RLock()
        self._reader: Reader | None = None
        self._version = ""
        self._facts: dict[str, Any] = {}
        self._summaries: dict[str, tuple[str, dict[str, Any] | None]] = {}
        self._scalars: tuple[str | None, tuple[str, ...]] = None, ()  # With their version.

    @property
    def config(self) -> dict[str, Any]:
        """Under dotted keys. Unlike the row's, it tells an infinity from the text "Infinity"."""
        return {} if (reader := self._reader) is None else reader.dotted_config

    @property
    def series_health(self) -> SeriesHealth | None:
        return None if (reader := self._reader) is None else reader.series_health

    @property
    def live(self) -> bool:
        return self._facts.get("status") == "running"

    @property
    def is_unread(self) -> bool:
        """Whether its config is not known yet."""
        return False

    def look(self) -> None:
        """Bring `_facts` and `_version` up to date. Never raises."""
        raise NotImplementedError

    def reader(self) -> Reader:
        raise NotImplementedError

    def found_again(self, twin: ListedRun) -> None:
        self.look()

    def row(self) -> dict[str, Any]:
        # Not under the reader's lock: a long read must not hold up the table.
        facts, reader = self._facts, self._reader
        damage = [*facts.get("damage", ()), *(reader.first_damage(_DAMAGE_SHOWN) if reader else ())]
        return {
            "id": self.id,
            "name": os.path.basename(self.where),
            "path": without_password(self.where),
            "kind": self.kind,
            **dict.fromkeys(("step", "created", "updated", "error", "failure", "notes")),
            "status": "finished",
            "attempts": [],
            "world_size": 1,
            "config": {},
            "tags": [],
            **facts,
            "health": facts.get("health") or (reader and reader.series_health.health),
            "damage": list(map(without_password, damage)),
            "version": self._version,
        }

    def scalars(self) -> tuple[str, ...]:
        """The names of its series of numbers."""
        if self._scalars[0] != (version := self._version):
            reader = self.reader()
            types = reader.look(reader.typed_names)
            self._scalars = version, _shared(tuple(n for n in types if types[n] == "scalar"))
        return self._scalars[1]

    def summary(self, names: list[str]) -> dict[str, Any]:
        """Remembered, as the tracks of a thousand runs may not all stay in the cache."""
        reader, version = self.reader(), self._version
        kept = {} if self.live else self._summaries
        known = {name: kept[name][1] for name in names if kept.get(name, ("-",))[0] == version}
        if lacking := [name for name in names if name not in known]:
            known |= reader.look(lambda v: {n: lines.summary(reader.track(v, n)) for n in lacking})
            merged = kept | {name: (version, known[name]) for name in lacking}
            self._summaries = dict(list(merged.items())[-_SUMMARIES:])
        return {name: known[name] for name in names if known[name] is not None}

    def _fail(self, error: Exception) -> None:
        self._reader = None
        self._facts = {"status": "unreadable", "error": explain(error)}


class OwnRun(ListedRun):
    def __init__(self, folder: Folder, settings: Settings) -> None:
        super().__init__(str(folder))
        self._folder, self._settings = folder, settings
        self._seen: dict[str, tuple[bytes, dict[str, int]]] = {}  # Manifest and sizes by attempt.

    def reader(self) -> Reader:
        if (reader := self._reader) is None:
            raise ValueError(self._facts.get("error") or f"There is no run in {self.where}.")
        return reader

    def look(self) -> None:
        with self._lock:
            try:
                self._look()
            except Exception as error:
                self.absent = isinstance(error, FileNotFoundError)
                self._fail(error)
                self._version = f"{zlib.crc32(ascii(self._facts).encode()):x}"

    def _look(self) -> None:
        seen = {"": (b"", self._folder.files())}
        for _, name in attempts_in(self._folder.folders()):
            folder, manifest = self._folder.child(name), b""
            with suppress(FileNotFoundError):
                manifest = folder.read(MANIFEST)
            seen[name] = manifest, folder.files()
        if self._reader is not None and seen == self._seen and not self.live:
            return
        if self._reader is None or any(_replaced(n, was, seen) for n, was in self._seen.items()):
            self._reader = Reader(self._folder, self._settings)
        elif self._reader.busy():  # The next poll will do.
            return
        self._seen, self._facts, self.absent = seen, self._reader.describe(), False
        self._version = f"{zlib.crc32(ascii((seen, self._facts['status'])).encode()):x}"


def _replaced(
    name: str, was: tuple[bytes, dict[str, int]], seen: dict[str, tuple[bytes, dict[str, int]]]
) -> bool:
    """Whether an attempt did more than grow, as when its run is deleted and started again."""
    if not name or was == seen.get(name):
        return False
    try:
        before, now = (decode_manifest(data, name) for data in (was[0], seen[name][0]))
    except (KeyError, ValueError):
        return True
    shrunk = any(seen[name][1].get(f, n) < n for f, n in was[1].items() if f.endswith(".jsonl"))
    return shrunk or before.ended or (before.created, before.pid) != (now.created, now.pid)
