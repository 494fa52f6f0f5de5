"""Writes one attempt. Its callers only encode and enqueue, and a thread of its own does the rest.

In a forked child, which has no such thread, every method does nothing.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec

from steplog._base.escaping import encodable
from steplog._base.notices import Notices
from steplog._base.settings import DEFAULT, Settings
from steplog.store.format import schema
from steplog.store.format.rows import Rows
from steplog.store.write.columns import Packer
from steplog.store.write.disk import AttemptFiles
from steplog.store.write.encoding import encode_lines
from steplog.store.write.manifest import LiveManifest
from steplog.store.write.media import ValueKeeper
from steplog.store.write.queue import Item, WriteQueue
from steplog.store.write.scribe import Scribe
from steplog.store.write.sealing import Sealer
from steplog.values import TYPES

_LINES_AT_ONCE = 100  # The queue takes or drops them together.
_QUEUE_BYTES = {"messages": 16 * 2**20, "events": 64 * 2**20}
_QUEUE_BYTES |= {each.plural: each.queue_bytes for each in TYPES.values()}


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
        after: threading.Event | None = None,
        taken: Callable[[], int] = lambda: 0,
        updated: Mapping[str, float] | None = None,
        side: bool = False,
        log_every: int | None = None,
        attached: schema.Attachment | None = None,
        parent: schema.Origin | None = None,
        judged: bool = False,
        settings: Settings = DEFAULT,
    ) -> None:
        """`after` is a barrier of the attempt before, which must take its number first.

        `taken` gives the highest attempt number used elsewhere, and may block for a while.
        `updated` is as for `set_config`. `side` makes it a side job, whatever it finds.
        `attached` needs format 2, since other rules say which of its points are visible.
        """
        run, notices = Path(os.path.abspath(dir)), Notices(warn)
        self._pid, self._say = os.getpid(), notices.say
        first = schema.Manifest(
            format_version=2 if attached else schema.FIRST_FORMAT,
            name=name and encodable(name),
            created=time.time(),
            heartbeat_timeout=settings.lost_after,
            pid=self._pid,
            world_size=int(rank_count),
            log_every=log_every,
            judged=judged,
            append=bool(append),
            role=schema.SIDE if side or attached else None,
            attached=attached,
            parent=parent,
        )
        self._packer = Packer()
        self._queue = WriteQueue(run, _QUEUE_BYTES | {"rows": settings.queued_rows}, notices)
        self._manifest = LiveManifest(first, self._queue, settings, notices)
        self._keeper = ValueKeeper(self._queue, self._manifest, self._packer, notices)
        self._sealer = Sealer(self._packer.names, settings, notices)
        parts = self._queue, self._manifest, self._sealer, notices
        self._scribe = Scribe(lambda: AttemptFiles(run, taken(), settings.journal_bytes), *parts)
        self.set_config(config or {}, updated)
        work = partial(self._scribe.run, after, settings.write_retry)
        self._thread = threading.Thread(target=work, name="steplog-store", daemon=True)
        self._thread.start()

    @property
    def failing(self) -> bool:
        """Whether the last try to write failed."""
        return self._scribe.failing

    @property
    def gone(self) -> bool:
        return self._scribe.gone

    @property
    def lost_journals(self) -> int:
        return self._scribe.files.lost_journals if self._scribe.files else 0

    @property
    def lost_rows(self) -> int:
        """How many rows and large values were dropped, or are unwritten after the attempt's end."""
        losses = self._queue.losses(waiting_too=self._queue.closed)
        return losses.total() - losses["messages"] - losses["events"]

    @property
    def is_side_job(self) -> bool:
        """Whether it is known to be one, whatever it goes on to do."""
        return self._manifest.now.role == schema.SIDE

    def add_rows(self, rows: Rows, after: int | None = None) -> None:
        """`after` is the step that the trainer had finished when it made a write."""
        if not rows.values or self._forked():
            return
        self._manifest.reach(int(rows.steps.max()), after)
        self._keeper.add_rows(rows)

    def add_plain(
        self, names: tuple[str, ...], steps: list[int], times: list[float], values: list[Any]
    ) -> None:
        """Add windows, in order of step, that all have `names`, finite numbers and no extremes."""
        lines = encode_lines(list(map(schema.RowRecord, steps, times, values)))
        columns = self._packer.pack_plain(names, steps, times, values)
        self._manifest.reach(steps[-1], None)
        self._queue.add(Item("rows", lines, len(steps), {"rows": len(lines)}, columns))

    def add_logs(self, records: list[schema.LogRecord]) -> None:
        """Their texts must be `encodable`."""
        for start in range(0, len(records), _LINES_AT_ONCE):
            self._add_lines("messages", records[start : start + _LINES_AT_ONCE])

    def add_event(self, event: schema.Event) -> None:
        fields = msgspec.structs.asdict(event)
        del fields["abandoned"]
        self._add_lines("events", [fields])

    def add_file(self, name: str, data: bytes) -> None:
        """Store a small file in the attempt's folder, after the rows that wait."""
        self._scribe.add_file(name, data)

    def set_config(
        self, config: Mapping[str, Any], updated: Mapping[str, float] | None = None
    ) -> None:
        """Replace the whole config. `updated` says when `update_config` last set each key."""
        if not self._forked():
            packed, nonfinite = schema.pack_config(dict(config))
            times = {encodable(key): when for key, when in (updated or {}).items()}
            self._manifest.change(config=packed, config_nonfinite=nonfinite, config_updates=times)

    def describe(self, tags: list[str] | None, notes: str | None) -> None:
        if not self._forked():
            self._manifest.change(tags=tags, notes=notes)

    def note_timings(self, names: set[str]) -> None:
        """`names` are those of the run's timers and rates, to which more may be added."""
        if len(names) != len(self._manifest.now.timings) and not self._forked():
            self._manifest.change(timings=sorted(names))

    def rename(self, name: str) -> None:
        if not self._forked():
            self._manifest.change(name=encodable(name))

    def set_parent(self, origin: schema.Origin) -> None:
        if not self._forked():
            self._manifest.change(parent=origin)

    def note_finished(self, step: int) -> None:
        """Record a step that no row shows to have ended, so that a fork can begin there."""
        now = self._manifest.now
        shown = now.last_step if now.trained_to is None else now.trained_to
        if not self._forked() and step > max(shown or 0, now.stepped_to or 0):
            self._manifest.change(stepped_to=step)

    def write_again_from(self, step: int) -> None:
        """For a script that never steps: hide the points of earlier attempts from `step` on."""
        if not self._forked():
            start = schema.Start(step - 1 if step > 0 else None)
            self._manifest.change(start=start, role=schema.WRITER)

    def set_rank_count(self, count: int) -> None:
        if not self._forked():
            self._manifest.change(world_size=count)

    def begin(self, step: int | None, window_start: int | None) -> None:
        """Record, at the first step, where training took up: this hides what was abandoned."""
        if not self._forked():
            steps = (None if each is None else int(each) for each in (step, window_start))
            self._manifest.begin(schema.Start(*steps))

    def note_interrupt(self) -> None:
        """Say "interrupted" without closing, as the process may be about to die.

        A following barrier covers it. If the process lives on, a later heartbeat takes it back.
        """
        if not self._forked():
            self._manifest.interrupt()

    def barrier(self, fsync: bool) -> threading.Event:
        """An event set once all queued so far is written; with `fsync`, also what is being encoded.

        It is also set when `close` gives up, or the folder is `gone`; `failing` then stays true.
        """
        if self._forked():
            (reached := threading.Event()).set()
            return reached
        with self._queue.lock:
            return self._scribe.done if self._queue.closed else self._queue.add_barrier(fsync)

    def close(
        self, status: Literal["finished", "failed", "interrupted"], error: str | None = None
    ) -> threading.Event:
        """End the attempt; the first call counts. The event is set when the thread is done."""
        if not self._forked():
            self._manifest.end(status, error and encodable(error))
        return self.barrier(False)

    def hurry(self) -> None:
        """Give up sealing and encoding, so that the attempt ends soon after `close`."""
        self._queue.give_up_held()
        self._sealer.stop_soon()

    def join(self, timeout: float | None = None) -> None:
        """Wait for the thread after `close`; if the disk holds it up, say what is at stake."""
        if self._forked():
            return
        # Not `join` at once: after Ctrl-C in it, a thread passes for ended.
        if self._scribe.wait(timeout):
            self._thread.join()
        elif self._queue.closed and not self._scribe.safe:
            self._say(
                "stalled",
                f"The disk under {self._queue.dir} has not finished writing. "
                f"{self._queue.describe_unsaved()} may be lost if the process ends now.",
            )

    def _forked(self) -> bool:
        return os.getpid() != self._pid

    def _add_lines(self, kind: str, records: list[Any]) -> None:
        if not self._forked():
            lines = encode_lines(records)
            self._queue.add(Item(kind, lines, len(records), {kind: len(lines)}))
