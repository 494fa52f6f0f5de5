"""The manifest of the attempt being written: what it says, and when it must be written again."""

from __future__ import annotations

import math
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from steplog._base.notices import Notices
from steplog._base.settings import Settings
from steplog.store.format.roles import stepped
from steplog.store.format.schema import MANIFEST, SIDE, TRAINER, Manifest, Start, encode_manifest
from steplog.store.write.columns import Columns
from steplog.store.write.disk import AttemptFiles
from steplog.store.write.hidden import HidingNotice
from steplog.store.write.neighbours import Forerunners, Neighbours
from steplog.store.write.queue import WriteQueue
from steplog.store.write.reruns import Reruns, SharedNames


class LiveManifest:
    """Any thread changes it, under the queue's lock. What takes `files` is for the writer's."""

    def __init__(
        self, first: Manifest, queue: WriteQueue, settings: Settings, notices: Notices
    ) -> None:
        self._queue, self._settings, self._say = queue, settings, notices.say
        self._dir, self.now = queue.dir, first
        #: The final status and error, once the attempt is closed.
        self.ending: dict[str, Any] = {}
        self.hiding = HidingNotice(queue.dir, notices.say)
        self._neighbours = (Forerunners if first.attached else Neighbours)(queue.dir, notices.say)
        self._reruns: Reruns | None = None
        self._shared: SharedNames | None = None
        self._changes, self._changes_written = 1, 0
        self._next_heartbeat, self._interrupted_until = 0.0, -math.inf

    @property
    def changed(self) -> bool:
        return self._changes != self._changes_written

    @property
    def until_heartbeat(self) -> float:
        return self._next_heartbeat - time.monotonic()

    def change(self, **fields: Any) -> None:
        with self._queue.lock:
            self.now = replace(self.now, **fields)
            self._changes += 1
            self._queue.bell.ring()

    def reach(self, step: int, after: int | None) -> None:
        """Note a row's step, which can wait for the next heartbeat."""
        with self._queue.lock:
            now, trained = self.now, step if after is None else min(step, after)
            if now.last_step is not None:
                step = max(step, now.last_step)
                trained = max(trained, now.last_step if now.trained_to is None else now.trained_to)
            now.last_step, now.trained_to = step, trained if trained < step else None

    def begin(self, start: Start) -> None:
        with self._queue.lock:
            # With `append`, it may yet turn out to have opened beside a live trainer.
            role = SIDE if self.now.role == SIDE else None if self.now.append else TRAINER
            self.change(start=start, role=role)

    def interrupt(self) -> None:
        self._interrupted_until = time.monotonic() + self._settings.outlive_signal
        self.change()

    def end(self, status: str, error: str | None) -> None:
        """Note the final status, and close the queue. The first call counts."""
        with self._queue.lock:
            self.ending = self.ending or {"status": status, "error": error}
            self._queue.closed = True
            self._queue.bell.ring()

    def judge(self, files: AttemptFiles, columns: Columns, names: list[str]) -> None:
        """Learn the role of an attempt that has not stepped from the rows that it has written."""
        with suppress(OSError, ValueError):  # The rows are written, and must not be tried again.
            if (attached := self.now.attached) is not None:
                if attached.name is None:
                    earlier = self._neighbours.manifests
                    self._shared = self._shared or SharedNames(self._dir, earlier, names, self._say)
                    self._shared.check()
                return
            if self._reruns is None:
                earlier = {n: m for n, m in self._neighbours.manifests.items() if n < files.number}
                self._reruns = Reruns(self._dir, earlier, names, self._say)
            if fields := self._reruns.written(columns, self.now):
                with self._queue.lock:
                    if self.now.start is None and self.now.role != SIDE:
                        self.change(**fields)

    def look(self, files: AttemptFiles) -> bool:
        """Look at the folder and at the other attempts. Say whether that has changed anything."""
        files.check(self.now.created)
        if files.lost_journal():
            self._say("journal", f"A journal in {self._dir} was removed. Its rows may be lost.")
        fields = self._neighbours.look(files.number, self.now)
        if self.ending.get("status") == "interrupted" or time.monotonic() < self._interrupted_until:
            fields.pop("outlived", None)  # What opens now is its successor.
        with self._queue.lock:
            self.now = replace(self.now, **fields)
        return bool(fields)

    def write(self, files: AttemptFiles, **last: Any) -> None:
        self.look(files)
        with self._queue.lock:
            changes, dropped = self._changes, dict(self._queue.losses(waiting_too=bool(last)))
            if not last and time.monotonic() < self._interrupted_until:
                last = {"status": "interrupted", "tentative": True}
            manifest = replace(self.now, heartbeat=time.time(), dropped=dropped, **last)
        files.put(MANIFEST, self._encoded(manifest))
        self._changes_written = changes
        self._next_heartbeat = time.monotonic() + self._settings.heartbeat_every
        self.hiding.start(files.number, manifest)

    def write_last(self, files: AttemptFiles, tentative: bool) -> None:
        last, own = self.ending | {"contents": files.contents(), "tentative": tentative}, self.now
        if last["status"] == "finished" and not stepped(own):
            beside_writer = self._reruns and self._reruns.is_aside and own.role is None
            others = self._neighbours.manifests.values()
            if beside_writer or any(stepped(m) and m.role != SIDE for m in others):
                last["role"] = SIDE
        self.write(files, **last)

    def _encoded(self, manifest: Manifest) -> bytes:
        with suppress(Exception):  # Trying again would hold up all rows for good.
            return encode_manifest(manifest)
        config = dict(manifest.config)
        for key, value in manifest.config.items():
            try:
                msgspec.json.encode(value)
            except Exception as error:  # Such as for an integer of 5,000 digits.
                config[key] = "(could not be stored)"
                problem = f"The config's {key!r} cannot be stored as JSON ({error})."
                self._say(("config", key), f"{problem} The rest is stored.")
        return encode_manifest(replace(manifest, config=config))
