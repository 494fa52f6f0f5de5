"""Writes one attempt, on a thread of its own.

- Callers only encode and enqueue. The lock is never held during I/O or a warning.
- What waits is bounded for each kind, whether the disk fails or stalls, so that a flood of
  messages or pictures cannot push out rows. Past the bound the newest is dropped and counted.
- A changed manifest is written before the rows queued after the change, and a picture before its
  row. An item leaves the queue only once it is written, so a retry repeats the same call.
- In a forked child, which has no such thread, every method does nothing.
"""

from __future__ import annotations

import itertools
import math
import os
import platform
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from steplog.store.columns import Columns, Packer
from steplog.store.disk import AttemptFiles
from steplog.store.encoding import encode_log, encode_rows
from steplog.store.files import LocalFolder
from steplog.store.git import current_commit
from steplog.store.hiding import describe_hiding, search_hidden
from steplog.store.image import Image
from steplog.store.rows import Rows
from steplog.store.schema import (
    EVENTS,
    FORMAT_VERSION,
    LOGS,
    MANIFEST,
    ROWS,
    Event,
    Manifest,
    Start,
    encodable,
    image_name,
    pack_config,
)
from steplog.store.sealing import Sealer

HEARTBEAT_SECONDS = 10.0
LOST_AFTER_SECONDS = 60.0
INTERRUPT_SECONDS = 30.0  # A process that outlives a signal by this long is running again.
RETRY_SECONDS = 0.5
SEARCH_PATIENCE = 0.5  # After a failure, how long `close` waits to say what was hidden.
QUEUE_BYTES = {
    "rows": 64 * 2**20,
    "messages": 16 * 2**20,
    "events": 64 * 2**20,
    "images": 256 * 2**20,
}
_CHUNK_BYTES = 2**18  # Lines that wait are joined up to this size, to save system calls.
_ITEM_BYTES = 256  # What an item takes beside its data.
_STREAMS = {"rows": ROWS, "messages": LOGS, "events": EVENTS}


@dataclass(slots=True)
class _Item:
    kind: str
    data: bytes | bytearray | tuple[str, Image]
    count: int
    size: int
    columns: Columns | None = None  # of rows


@dataclass(slots=True)
class _Barrier:
    fsync: bool
    reached: threading.Event = field(default_factory=threading.Event)


class Writer:
    """One attempt of the run in `dir`. No method waits for the disk or raises for its faults."""

    def __init__(
        self,
        dir: str | os.PathLike[str],
        *,
        name: str | None,
        config: Mapping[str, Any] | None,
        rank_count: int,
        append: bool,
        warn: Callable[[str], None],
        taken: Callable[[], int] | None = None,
    ) -> None:
        """`taken` gives the highest attempt number used elsewhere, and may block for a while."""
        self._taken_elsewhere = taken or (lambda: 0)
        self._dir = Path(os.path.abspath(dir))
        self._rank_count = rank_count
        self._warn = warn
        self._pid = os.getpid()
        self._image_numbers = itertools.count(1)
        self._packer = Packer()
        self._done = threading.Event()

        # Reentrant, since a signal handler may log while its thread is in here.
        self._lock = threading.Condition(threading.RLock())
        self._inbox: list[_Item | _Barrier] = []
        self._waiting_bytes: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._warned: set[object] = set()
        self._changed = True
        self._interrupted_until = -math.inf
        self._ending: dict[str, Any] | None = None
        self._manifest = Manifest(
            format_version=FORMAT_VERSION,
            name=name and encodable(name),
            created=time.time(),
            heartbeat_timeout=LOST_AFTER_SECONDS,
            pid=self._pid,
            world_size=int(rank_count),
            append=bool(append),
        )
        self.set_config(config or {})

        # Changed by the thread alone.
        self._files: AttemptFiles | None = None
        self._taken: deque[_Item | _Barrier] = deque()
        self._sealer = Sealer(self._packer.names, self._say)
        self._manifest_due = True
        self._next_heartbeat = 0.0
        self._failing = False
        self._search: threading.Thread | None = None

        self._thread = threading.Thread(target=self._run, name="steplog-store", daemon=True)
        self._thread.start()

    @property
    def failing(self) -> bool:
        """Whether the last try to write failed."""
        return self._failing

    @property
    def lost_rows(self) -> int:
        """How many rows and pictures were dropped, or are unwritten although the attempt ended."""
        with self._lock:
            counts = self._dropped + self._waiting if self._ending else self._dropped
            return counts["rows"] + counts["images"]

    def add_rows(self, rows: Rows) -> None:
        if not rows.values or self._forked():
            return
        lines, columns = encode_rows(rows, self._rank_count, self._keep_image, self._packer)
        last = int(rows.steps.max())
        with self._lock:
            known = self._manifest.last_step
            self._manifest.last_step = last if known is None else max(known, last)
        self._enqueue(_Item("rows", lines, len(rows), len(lines), columns))

    def add_log(
        self,
        time: float,
        step: int,
        rank: int,
        level: str,
        logger: str,
        message: str,
        ranks: tuple[int, ...] = (),
    ) -> None:
        if not self._forked():
            line = encode_log(time, step, rank, level, logger, message, ranks)
            self._enqueue(_Item("messages", line, 1, len(line)))

    def add_event(self, event: Event) -> None:
        if not self._forked():
            line = msgspec.json.encode(event) + b"\n"
            self._enqueue(_Item("events", line, 1, len(line)))

    def set_config(self, config: Mapping[str, Any]) -> None:
        """Replace the whole config."""
        packed, nonfinite = pack_config(dict(config))
        self._change(config=packed, config_nonfinite=nonfinite)

    def begin(self, step: int | None, window_start: int | None) -> None:
        """Record, at the first step, where training took up: this hides what was abandoned."""
        self._change(start=Start(*(None if s is None else int(s) for s in (step, window_start))))

    def note_interrupt(self) -> None:
        """Say "interrupted" without closing, as the process may be about to die.

        A following barrier covers it. If the process lives on, a later heartbeat takes it back.
        """
        self._interrupted_until = time.monotonic() + INTERRUPT_SECONDS
        self._change()

    def barrier(self, fsync: bool) -> threading.Event:
        """An event set once all queued so far is written.

        It is also set when `close` gives up; `failing` then stays true.
        """
        barrier = _Barrier(fsync)
        if self._forked():
            barrier.reached.set()
            return barrier.reached
        with self._lock:
            if self._ending is not None:
                return self._done
            if self._inbox and isinstance(last := self._inbox[-1], _Barrier):
                last.fsync |= fsync
                return last.reached
            self._inbox.append(barrier)
            self._lock.notify()
        return barrier.reached

    def close(
        self, status: Literal["finished", "failed", "interrupted"], error: str | None = None
    ) -> threading.Event:
        """End the attempt; the first call counts. The event is set when the thread is done."""
        if self._forked():
            return self.barrier(False)
        with self._lock:
            if self._ending is None:
                self._ending = {"status": status, "error": error and encodable(error)}
                self._lock.notify()
        return self._done

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread after `close`; if the disk holds it up, say what is at stake."""
        if self._forked():
            return
        self._thread.join(timeout)
        if self._ending is not None and not self._done.is_set():
            self._say(
                "stalled",
                f"The disk under {self._dir} has not finished writing. "
                f"{self._unsaved()} may be lost if the process ends now.",
            )

    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def _change(self, **fields: Any) -> None:
        if not self._forked():
            with self._lock:
                self._manifest = msgspec.structs.replace(self._manifest, **fields)
                self._changed = True
                self._lock.notify()

    def _keep_image(self, image: Image) -> str | None:
        path = image_name(next(self._image_numbers))
        kept = self._enqueue(_Item("images", (path, image), 1, 4 * image.width * image.height))
        return path if kept else None

    def _enqueue(self, item: _Item) -> bool:
        kind = item.kind
        with self._lock:
            closed = self._ending is not None
            if not closed and self._waiting_bytes[kind] < QUEUE_BYTES[kind]:
                last = self._inbox[-1] if self._inbox else None
                if not (isinstance(last, _Item) and _absorb(last, item)):
                    item.size += _ITEM_BYTES
                    self._inbox.append(item)
                self._waiting_bytes[kind] += item.size
                self._waiting[kind] += item.count
                self._lock.notify()
                return True
            if not closed:
                self._dropped[kind] += item.count
        if closed:
            self._say("closed", f"The run in {self._dir} is closed: later {kind} are not stored.")
        else:
            self._say(
                ("full", kind),
                f"{QUEUE_BYTES[kind] / 2**20:.0f} MiB of {kind} are waiting for the disk under "
                f"{self._dir}. New {kind} are dropped until it catches up.",
            )
        return False

    def _say(self, cause: object, message: str) -> None:
        with self._lock:
            if cause in self._warned:
                return
            self._warned.add(cause)
        with suppress(Exception):  # The console may be on the same full disk.
            self._warn(message)

    def _unsaved(self) -> str:
        with self._lock:
            counts = self._waiting + self._dropped
        parts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in counts.items()]
        return ", ".join(parts) or "The final status"

    def _run(self) -> None:
        try:
            self._change(host=encodable(platform.node()), git_commit=current_commit())
            while self._wait():
                self._try(self._write_waiting)
            # The second try takes what was queued behind an outage that has just ended.
            self._try(self._write_waiting)
            saved = self._try(self._write_waiting)
            unhurried = self._ending is not None and self._ending["status"] == "finished"
            if saved and unhurried:
                self._try(self._seal_the_rest)
            self._sealer.cancel()
            ended = self._try(self._write_ending)
            self._failing = not (saved and ended)
            if self._search is not None and self._search.is_alive():
                self._search.join(None if unhurried else SEARCH_PATIENCE)
            if self._failing or self._dropped:
                self._say("lost", f"{self._unsaved()} could not be saved in {self._dir}.")
        finally:
            if self._files is not None:
                self._files.release()
            with self._lock:
                left = [*self._taken, *self._inbox]
                self._taken.clear()
                self._inbox.clear()
            for item in left:
                if isinstance(item, _Barrier):
                    item.reached.set()
            self._done.set()

    def _wait(self) -> bool:
        """Sleep until there is something to do. False once the attempt is to end."""
        with self._lock:
            if self._failing:
                self._lock.wait_for(lambda: self._ending, RETRY_SECONDS)
            else:
                self._lock.wait_for(
                    lambda: self._inbox or self._changed or self._ending,
                    self._next_heartbeat - time.monotonic(),
                )
            return self._ending is None

    def _try(self, write: Callable[[AttemptFiles], None]) -> bool:
        try:
            if self._files is None:
                self._files = AttemptFiles(self._dir, self._taken_elsewhere())
            write(self._files)
        except Exception as error:
            self._failing = True
            self._say(
                (type(error), getattr(error, "errno", None)),
                f"Cannot write to {self._dir} ({error}). Training goes on: what is logged waits "
                "in memory, up to a limit, and is lost unless writing works again before the end.",
            )
        else:
            self._failing = False
        return not self._failing

    def _write_waiting(self, files: AttemptFiles) -> None:
        with self._lock:
            if not self._taken:
                self._taken.extend(self._inbox)
                self._inbox.clear()
            self._manifest_due |= self._changed
            self._changed = False
        if self._manifest_due:
            self._write_manifest(files)
        while self._taken:
            item = self._taken[0]
            if isinstance(item, _Barrier):
                if item.fsync:
                    files.sync()
                self._failing = False
                item.reached.set()
            else:
                self._write_item(files, item)
            self._taken.popleft()
            if self._taken and time.monotonic() >= self._next_heartbeat:
                with suppress(OSError):  # Appending may work where a new file does not.
                    self._write_manifest(files)
        if time.monotonic() >= self._next_heartbeat:
            self._write_manifest(files)
        self._sealer.end_if_old(files)

    def _seal_the_rest(self, files: AttemptFiles) -> None:
        files.release()
        self._sealer.finish(files)

    def _write_item(self, files: AttemptFiles, item: _Item) -> None:
        if isinstance(item.data, tuple):
            path, image = item.data
            try:
                png = image.to_png()
            except Exception as error:  # Trying again would only hold up the rows behind it.
                self._say("image", f"Cannot encode {image!r} ({error}). It is not stored.")
                with self._lock:
                    self._dropped[item.kind] += 1
            else:
                files.put(path, png)
        else:
            files.append(_STREAMS[item.kind], bytes(item.data))
            if item.columns is not None:
                self._sealer.written(files, item.columns, len(item.data))
        with self._lock:
            self._waiting_bytes[item.kind] -= item.size
            self._waiting[item.kind] -= item.count

    def _write_manifest(self, files: AttemptFiles, **fields: Any) -> None:
        with self._lock:
            dropped = dict(self._dropped + self._waiting if fields else self._dropped)
            if not fields and time.monotonic() < self._interrupted_until:
                fields = {"status": "interrupted", "tentative": True}
            manifest = msgspec.structs.replace(
                self._manifest, heartbeat=time.time(), dropped=dropped, **fields
            )
        files.put(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        self._manifest_due = False
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        if manifest.start is not None and self._search is None:
            # Reading earlier attempts takes a while, and rows must not wait for it.
            announce = partial(self._announce_hidden, files.number, manifest, manifest.start)
            self._search = threading.Thread(target=announce, name="steplog-search", daemon=True)
            if files.number > 1:
                try:
                    self._search.start()
                except RuntimeError:  # At exit, Python starts no thread.
                    announce()

    def _write_ending(self, files: AttemptFiles) -> None:
        self._write_manifest(files, **(self._ending or {}))
        files.sync()

    def _announce_hidden(self, number: int, manifest: Manifest, start: Start) -> None:
        with suppress(OSError):
            for found in search_hidden(LocalFolder(str(self._dir)), number, manifest):
                if found:
                    self._say("hidden", describe_hiding(self._dir, number, start))
                if found or self._done.is_set():
                    return


def _absorb(last: _Item, item: _Item) -> bool:
    """Join an item's lines to those of the one queued before it, if they belong together."""
    if last.kind != item.kind or last.size + item.size > _CHUNK_BYTES:
        return False
    if isinstance(last.data, tuple) or isinstance(item.data, tuple):
        return False
    if isinstance(last.data, bytes):
        last.data = bytearray(last.data)
    last.data += item.data
    if last.columns is not None and item.columns is not None:
        last.columns.extend(item.columns)
    last.count += item.count
    last.size += item.size
    return True
