"""Writes one attempt, on a thread of its own.

- Callers only encode and enqueue. The lock is never held during I/O or a warning.
- What waits is bounded, whether the disk fails or stalls. Past the bound the newest is dropped.
- A changed manifest is written before the rows queued after the change, and a picture before its
  row. An item leaves the queue only once it is written, so a retry repeats the same call.
- The final status is written before the sealing, as tentative, since files still change then.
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
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from steplog._base.escaping import encodable
from steplog.store.format.files import LocalFolder
from steplog.store.format.roles import stepped
from steplog.store.format.rows import Rows
from steplog.store.format.schema import (
    EVENTS,
    FORMAT_VERSION,
    LOGS,
    MANIFEST,
    ROWS,
    SIDE,
    TRAINER,
    Event,
    Manifest,
    Start,
    encode_manifest,
    image_name,
    pack_config,
    unencodable,
)
from steplog.store.write.backlog import QUEUE_BYTES, Backlog, Barrier, Item
from steplog.store.write.columns import Columns, Packer
from steplog.store.write.disk import AttemptFiles, Gone
from steplog.store.write.encoding import encode_event, encode_log, encode_rows
from steplog.store.write.git import current_commit
from steplog.store.write.hidden import describe_hiding, search_hidden
from steplog.store.write.neighbours import Neighbours, process_start
from steplog.store.write.reruns import Reruns
from steplog.store.write.sealing import Sealer
from steplog.values import Image

HEARTBEAT_SECONDS = 10.0
LOST_AFTER_SECONDS = 60.0
INTERRUPT_SECONDS = 30.0  # A process that outlives a signal by this long is running again.
RETRY_SECONDS = 0.5
SEARCH_PATIENCE = 0.5  # After a failure, how long `close` waits to say what was hidden.
_STREAMS = {"rows": ROWS, "messages": LOGS, "events": EVENTS}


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
        after: threading.Event | None = None,
        warn: Callable[[str], None],
        taken: Callable[[], int] | None = None,
        updated: Mapping[str, float] | None = None,
        side: bool = False,
    ) -> None:
        """`taken` gives the highest attempt number used elsewhere, and may block for a while.

        `updated` is as for `set_config`. `side` makes it a side job, whatever it finds.
        """
        self._taken_elsewhere = taken or (lambda: 0)
        self._dir = Path(os.path.abspath(dir))
        #: A barrier of the attempt that this one follows, which must take its number first.
        self._after = after
        self._rank_count = rank_count
        self._warn = warn
        self._pid = os.getpid()
        self._image_numbers = itertools.count(1)
        self._packer = Packer()
        self._done = threading.Event()

        # Reentrant, since a signal handler may log while its thread is in here.
        self._lock = threading.Condition(threading.RLock())
        self._backlog = Backlog()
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
            role=SIDE if side else None,
        )
        self.set_config(config or {}, updated)

        # Changed by the thread alone.
        self._files: AttemptFiles | None = None
        self._taken: deque[Item | Barrier] = deque()
        self._sealer = Sealer(self._packer.names, self._say)
        self._neighbours = Neighbours(self._dir, self._say)
        self._reruns: Reruns | None = None
        self._gone = False
        self._lost_journals = 0
        self._manifest_due = True
        self._next_heartbeat = 0.0
        self._failing = False
        self._safe = False  # All is written, the final status too. Only sealing may be left.
        self._search: threading.Thread | None = None

        self._thread = threading.Thread(target=self._run, name="steplog-store", daemon=True)
        self._thread.start()

    @property
    def failing(self) -> bool:
        """Whether the last try to write failed."""
        return self._failing

    @property
    def gone(self) -> bool:
        """Whether the folder was deleted or renamed. Barriers then give up at once."""
        return self._gone

    @property
    def lost_journals(self) -> int:
        """How many journals were removed while they were being written."""
        return self._lost_journals

    @property
    def lost_rows(self) -> int:
        """How many rows and large values were dropped, or are unwritten after the attempt's end."""
        with self._lock:
            backlog = self._backlog
            counts = backlog.dropped + backlog.waiting if self._ending else backlog.dropped
            return sum(counts[kind] for kind in ("rows", "texts", "histograms", "images"))

    @property
    def is_side_job(self) -> bool:
        """Whether it is known to be one, whatever it goes on to do."""
        return self._manifest.role == SIDE

    def add_rows(self, rows: Rows) -> None:
        if not rows.values or self._forked():
            return
        sizes: Counter[str] = Counter()
        keep = self._keep_image, partial(self._keep_bytes, sizes)
        lines, columns = encode_rows(rows, self._rank_count, *keep, self._packer)
        sizes["rows"] = len(lines) - sizes.total()
        last = int(rows.steps.max())
        with self._lock:
            known = self._manifest.last_step
            self._manifest.last_step = last if known is None else max(known, last)
        self._enqueue(Item("rows", lines, len(rows), sizes, columns))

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
            self._enqueue(Item("messages", line, 1, Counter(messages=len(line))))

    def add_event(self, event: Event) -> None:
        if not self._forked():
            line = encode_event(event)
            self._enqueue(Item("events", line, 1, Counter(events=len(line))))

    def set_config(
        self, config: Mapping[str, Any], updated: Mapping[str, float] | None = None
    ) -> None:
        """Replace the whole config. `updated` says when `update_config` last set each key."""
        packed, nonfinite = pack_config(dict(config))
        times = {encodable(key): when for key, when in (updated or {}).items()}
        self._change(config=packed, config_nonfinite=nonfinite, config_updates=times)

    def set_rank_count(self, count: int) -> None:
        self._rank_count = count
        self._change(world_size=count)

    def begin(self, step: int | None, window_start: int | None) -> None:
        """Record, at the first step, where training took up: this hides what was abandoned."""
        start = Start(*(None if s is None else int(s) for s in (step, window_start)))
        if not self._forked():
            with self._lock:
                # With `append`, it may yet turn out to have opened beside a live trainer.
                role = SIDE if self.is_side_job else None if self._manifest.append else TRAINER
                self._change(start=start, role=role)

    def note_interrupt(self) -> None:
        """Say "interrupted" without closing, as the process may be about to die.

        A following barrier covers it. If the process lives on, a later heartbeat takes it back.
        """
        self._interrupted_until = time.monotonic() + INTERRUPT_SECONDS
        self._change()

    def barrier(self, fsync: bool) -> threading.Event:
        """An event set once all queued so far is written.

        It is also set when `close` gives up, or the folder is `gone`; `failing` then stays true.
        """
        if self._forked():
            reached = threading.Event()
            reached.set()
            return reached
        with self._lock:
            if self._ending is not None:
                return self._done
            self._lock.notify()
            return self._backlog.add_barrier(fsync)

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

    def hurry(self) -> None:
        """Give up sealing, so that the attempt ends soon after `close`."""
        self._sealer.stop_soon()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread after `close`; if the disk holds it up, say what is at stake."""
        if self._forked():
            return
        if self._done.wait(timeout):  # Not `join`: after Ctrl-C in it, a thread passes for ended.
            self._thread.join()
        if self._ending is not None and not (self._done.is_set() or self._safe):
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
        size = Counter(images=4 * image.width * image.height)
        return path if self._enqueue(Item("images", (path, image), 1, size)) else None

    def _keep_bytes(self, kept: Counter[str], kind: str, size: int) -> bool:
        with self._lock:
            if self._backlog.has_room(kind, kept[kind]):
                kept[kind] += size
                return True
            self._backlog.dropped[kind] += 1
        self._say_full(kind)
        return False

    def _enqueue(self, item: Item) -> bool:
        kind = item.kind
        with self._lock:
            closed = self._ending is not None
            if not closed and self._backlog.add(item):
                self._lock.notify()
                return True
        if closed:
            self._say("closed", f"The run in {self._dir} is closed: later {kind} are not stored.")
        else:
            self._say_full(kind)
        return False

    def _say_full(self, kind: str) -> None:
        self._say(
            ("full", kind),
            f"{QUEUE_BYTES[kind] / 2**20:.0f} MiB of {kind} are waiting for the disk under "
            f"{self._dir}. New {kind} are dropped until it catches up.",
        )

    def _say(self, cause: object, message: str) -> None:
        with self._lock:
            if cause in self._warned:
                return
            self._warned.add(cause)
        with suppress(Exception):  # The console may be on the same full disk.
            self._warn(message)

    def _unsaved(self) -> str:
        with self._lock:
            counts = self._backlog.waiting + self._backlog.dropped
        parts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in counts.items()]
        return ", ".join(parts) or "The final status"

    def _run(self) -> None:
        try:
            host, started = encodable(platform.node()), process_start(self._pid)
            self._change(host=host, process_start=started, git_commit=current_commit())
            if self._after is not None:
                self._after.wait()
            while self._wait():
                self._try(self._write_waiting)
            # The second try takes what was queued behind an outage that has just ended.
            self._try(self._write_waiting)
            saved = self._try(self._write_waiting)
            unhurried = self._ending is not None and self._ending["status"] == "finished"
            if saved and unhurried and self._sealer.has_work:
                self._try(self._seal_the_rest)
            self._sealer.cancel()
            ended = self._try(self._write_ending)
            self._failing = not (saved and ended)
            if self._search is not None and self._search.is_alive():
                self._search.join(None if unhurried else SEARCH_PATIENCE)
            if self._failing or self._backlog.dropped:
                self._say("lost", f"{self._unsaved()} could not be saved in {self._dir}.")
        finally:
            if self._files is not None:
                self._files.release()
            self._give_up_barriers()
            self._taken.clear()
            self._done.set()

    def _give_up_barriers(self) -> None:
        with self._lock:
            left = [*self._taken, *self._backlog.inbox]
            self._backlog.inbox.clear()
        self._taken = deque(item for item in left if isinstance(item, Item))
        for item in left:
            if isinstance(item, Barrier):
                item.reached.set()

    def _wait(self) -> bool:
        """Sleep until there is something to do. False once the attempt is to end."""
        with self._lock:
            if self._failing:
                self._lock.wait_for(lambda: self._ending, RETRY_SECONDS)
            else:
                self._lock.wait_for(
                    lambda: self._backlog.inbox or self._changed or self._ending,
                    self._next_heartbeat - time.monotonic(),
                )
            return self._ending is None

    def _try(self, write: Callable[[AttemptFiles], None]) -> bool:
        try:
            if self._files is None:
                self._files = AttemptFiles(self._dir, self._taken_elsewhere())
            self._files.check(self._manifest.created if self._gone else None)
            self._gone = False
            write(self._files)
        except Gone:
            self._failing = self._gone = True
            self._say(
                "gone",
                f"The folder of this attempt in {self._dir} was deleted or renamed, with what was "
                "stored in it. Training goes on: what is logged from here on waits in memory, up "
                "to a limit, and is lost unless the folder is put back before the end.",
            )
            self._give_up_barriers()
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
                self._taken.extend(self._backlog.inbox)
                self._backlog.inbox.clear()
            self._manifest_due |= self._changed
            self._changed = False
        if self._manifest_due:
            self._write_manifest(files)
        while self._taken:
            item = self._taken[0]
            if isinstance(item, Barrier):
                if item.fsync:
                    if self._look(files) or self._changed:
                        self._write_manifest(files)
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
        self._write_manifest(files, **self._last_fields(files), tentative=True)
        self._safe = True
        self._sealer.finish(files)

    def _write_item(self, files: AttemptFiles, item: Item) -> None:
        if isinstance(item.data, tuple):
            path, image = item.data
            try:
                png = image.to_png()
            except Exception as error:  # Trying again would only hold up the rows behind it.
                self._say("image", f"Cannot encode {image!r} ({error}). It is not stored.")
                with self._lock:
                    self._backlog.dropped[item.kind] += 1
            else:
                files.put(path, png)
        else:
            files.append(_STREAMS[item.kind], bytes(item.data))
            if item.columns is not None:
                self._sealer.written(files, item.columns, len(item.data))
                if self._manifest.start is None:
                    self._judge_writes(files, item.columns)
        with self._lock:
            self._backlog.written(item)

    def _judge_writes(self, files: AttemptFiles, columns: Columns) -> None:
        with suppress(OSError, ValueError):  # The rows are written, and must not be tried again.
            if self._reruns is None:
                earlier = {n: m for n, m in self._neighbours.manifests.items() if n < files.number}
                self._reruns = Reruns(self._dir, earlier, self._packer.names, self._say)
            if fields := self._reruns.written(columns, self._manifest):
                with self._lock:
                    if self._manifest.start is None and not self.is_side_job:
                        self._change(**fields)

    def _look(self, files: AttemptFiles) -> bool:
        """Look at the folder and at the other attempts. Say whether the manifest has changed."""
        files.check(self._manifest.created)
        if files.lost_journal():
            self._lost_journals += 1
            self._say("journal", f"A journal in {self._dir} was removed. Its rows may be lost.")
        fields = self._neighbours.look(files.number, self._manifest)
        stopped = self._ending is not None and self._ending["status"] == "interrupted"
        if stopped or time.monotonic() < self._interrupted_until:  # What opens is its successor.
            fields.pop("outlived", None)
        with self._lock:
            self._manifest = msgspec.structs.replace(self._manifest, **fields)
        return bool(fields)

    def _write_manifest(self, files: AttemptFiles, **fields: Any) -> None:
        self._look(files)
        with self._lock:
            backlog = self._backlog
            dropped = dict(backlog.dropped + backlog.waiting if fields else backlog.dropped)
            if not fields and time.monotonic() < self._interrupted_until:
                fields = {"status": "interrupted", "tentative": True}
            manifest = msgspec.structs.replace(
                self._manifest, heartbeat=time.time(), dropped=dropped, **fields
            )
        files.put(MANIFEST, self._encoded(manifest))
        self._manifest_due = False
        self._next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        if manifest.start is not None and stepped(manifest) and self._search is None:
            # Reading earlier attempts takes a while, and rows must not wait for it.
            announce = partial(self._announce_hidden, files.number, manifest, manifest.start)
            self._search = threading.Thread(target=announce, name="steplog-search", daemon=True)
            if files.number > 1:
                try:
                    self._search.start()
                except RuntimeError:  # At exit, Python starts no thread.
                    announce()

    def _encoded(self, manifest: Manifest) -> bytes:
        try:
            return encode_manifest(manifest)
        except Exception as error:  # Trying again would hold up all rows for good.
            keys = unencodable(manifest.config)
            self._say(
                ("config", *keys),
                f"The config's {', '.join(map(repr, keys))} cannot be stored as JSON ({error}). "
                "The rest is stored.",
            )
            config = manifest.config | dict.fromkeys(keys, "(could not be stored)")
            return encode_manifest(msgspec.structs.replace(manifest, config=config))

    def _last_fields(self, files: AttemptFiles) -> dict[str, Any]:
        fields, own = {**(self._ending or {}), "contents": files.contents()}, self._manifest
        others = self._neighbours.manifests.values()
        if fields["status"] == "finished" and not stepped(own):
            beside_writer = self._reruns and self._reruns.is_aside and own.role is None
            if beside_writer or any(stepped(m) and m.role != SIDE for m in others):
                fields["role"] = SIDE
        return fields

    def _write_ending(self, files: AttemptFiles) -> None:
        self._safe = False
        self._write_manifest(files, **self._last_fields(files))
        files.sync()

    def _announce_hidden(self, number: int, manifest: Manifest, start: Start) -> None:
        with suppress(OSError):
            for found in search_hidden(LocalFolder(str(self._dir)), number, manifest):
                if found:
                    self._say("hidden", describe_hiding(self._dir, number, start))
                if found or self._done.is_set():
                    return
