"""One log, as a run in a temporary folder that follows it.

Every log is read in the background, since its config, its step and its damage are only known then.
The folder is kept only for a log that is shown or still growing.
"""

from __future__ import annotations

import math
import os
import re
import tempfile
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steplog._base.escaping import encodable
from steplog._base.settings import Settings
from steplog.store.format.files import LocalFolder
from steplog.viewer.entries import ListedRun, explain
from steplog.viewer.fence import Fence
from steplog.viewer.foreign.chores import Chores
from steplog.viewer.reading import Reader

if TYPE_CHECKING:
    from steplog.importers import Source
    from steplog.importers.following.live_copy import LiveCopy

_NAMED_BY_ID = "wandb", "mlflow", "mlflow_db"  # Their paths say nothing to a reader.
_REST = 2  # A log that keeps changing waits this many times as long as its updates take.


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


def _measure(source: Source) -> tuple[float, int]:
    from steplog.importers.following.pulse import measure

    return measure(source)


def _guess_start(source: Source, changed: float, fence: Fence) -> float:
    """The table is in this order, which must not change while the logs are read."""
    from steplog.importers.tensorboard.events import opened_at

    with suppress(OSError, ValueError):
        if source.kind == "tensorboard":
            times = map(opened_at, filter(fence.holds, source.files()))
            return min([changed, *filter(math.isfinite, times)])
    return changed


class Foreign(ListedRun):
    def __init__(
        self, source: Source, fence: Fence, scratch: Scratch, chores: Chores, settings: Settings
    ) -> None:
        super().__init__(os.path.abspath(source.path))
        self.kind = source.kind
        self.part = None if source.part == source.path.name else source.part
        # A Trainer's log moves on to each new checkpoint.
        home = re.sub(r"checkpoint-[0-9]+(?=.trainer_state\.json$)", "checkpoint", self.where)
        self.place = f"{source.kind}:{home}" + ("" if self.part is None else f":{self.part}")
        self._source, self._fence, self._settings = source, fence, settings
        self._scratch, self._chores = scratch, chores
        self._copy: LiveCopy | None = None
        self._config: dict[str, Any] = {}
        self._read: tuple[str, str, str | None] | None = None  # The `_state` of the last update.
        self._is_due = False
        self._is_wanted = False  # Whether a request has asked for its points.
        self._took = self._next_update = 0.0

    @property
    def config(self) -> dict[str, Any]:
        return self._config

    @property
    def is_unread(self) -> bool:
        return self._read is None

    def row(self) -> dict[str, Any]:
        if self.kind not in _NAMED_BY_ID:
            return super().row()
        return super().row() | {"home": self.prefix + encodable(self._source.name)}

    def found_again(self, twin: ListedRun) -> None:
        if isinstance(twin, Foreign):
            self._source, self.where = twin._source, twin.where
        self.look()

    def look(self) -> None:
        # The page asks again when the version changes, so it changes only if that will help.
        if time.monotonic() < self._next_update:
            return
        state = self._state()
        self._is_due = state != self._read
        self._version = f"{zlib.crc32(ascii(state).encode()):x}"
        if self._is_due:
            changed, size = _measure(self._source)
            if not self._facts:
                created = _guess_start(self._source, changed, self._fence)
                self._facts = {"name": self._source.name, "created": created, "updated": changed}
            self._chores.add(self._catch_up, 0 if self.live else size)

    def reader(self) -> Reader:
        self._is_wanted = True
        with self._lock:
            if self._is_behind() or not (self._reader or self._is_unreadable()):
                self._update()
            if self._reader is None:
                raise ValueError(self._facts["error"])
            return self._reader

    def _is_behind(self) -> bool:
        is_due, self._is_due = self._is_due, False
        return is_due and self._state() != self._read

    def _is_unreadable(self) -> bool:
        return self._facts.get("status") == "unreadable"

    def _state(self) -> tuple[str, str, str | None]:
        return self._source.name, self._source.stamp(), self._status()

    def _status(self) -> str | None:
        return self._copy.pulse.status() if self._copy else None

    def _catch_up(self) -> None:
        with self._lock:
            if self._is_behind():
                self._update()
            if self._copy and not (self._is_wanted or self.live):
                self._reader = None
                self._copy.forget()

    def _update(self) -> None:
        start, source, is_first = time.monotonic(), self._source, self._reader is None
        name, stamp, _ = self._state()
        times = {"created": self._facts.get("created"), "updated": _measure(source)[0]}
        try:
            self._facts = self._follow(source, times)
            status = self._facts["status"]
        except Exception as error:
            self._reader, self._config, status = None, {}, self._status()
            self._facts = {"name": name, "status": "unreadable", "error": explain(error)} | times
            is_first = self._read is None
        self._read = name, stamp, status
        # One slow update, as for a file that was replaced, does not hold up the next.
        now = time.monotonic()
        before, self._took = self._took, 0.0 if is_first else now - start
        self._next_update = now + _REST * min(before, self._took)

    def _follow(self, source: Source, times: dict[str, Any]) -> dict[str, Any]:
        from steplog.importers.following.live_copy import LiveCopy
        from steplog.importers.source import ReadOptions

        if not all(map(self._fence.admits, source.files())):
            raise ValueError(f"{self.where} holds a link that leads out of the viewed folders.")
        if self._copy is None:
            options = ReadOptions(self._stop_if_closed, None, None, self._settings)
            self._copy = LiveCopy(Path(self._scratch.new(), "copy"), options)
        # If the log itself was passed, the config beside it lies outside the roots.
        inside = tuple(path.name for path in source.config_files() if self._fence.holds(path))
        folder = str(self._copy.update(replace(source, settings=inside)))
        reader = self._reader
        if reader is None or str(reader.run.folder) != folder:
            reader = Reader(LocalFolder(folder), self._settings)
        is_kept = self._is_wanted or self._copy.pulse.status() == "running"
        # The polls judge the health of a run whose reader is kept, at their own pace.
        facts = reader.describe(judge=not is_kept) | {"damage": self._copy.damage}
        self._reader, self._config = reader, reader.dotted_config
        return facts if self._copy.is_dated else facts | times

    def _stop_if_closed(self, done: int, total: int) -> None:
        if self._chores.closed:
            raise ValueError("The viewer is closing.")
