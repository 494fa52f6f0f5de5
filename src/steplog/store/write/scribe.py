"""What the writer's thread does: move the queue to the disk, try again after a fault, and end.

- A changed manifest is written before the rows queued after the change, and a value's file before
  its row. An item leaves the queue only once it is written, so a retry repeats the same call.
- The final status is written before the sealing, as tentative, since files still change then.
"""

from __future__ import annotations

import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from steplog._base.escaping import encodable
from steplog._base.notices import Notices
from steplog.store.format.processes import pid_space, process_start
from steplog.store.format.schema import EVENTS, LOGS, ROWS
from steplog.store.write.disk import AttemptFiles, Gone
from steplog.store.write.git import current_commit
from steplog.store.write.manifest import LiveManifest
from steplog.store.write.queue import Barrier, Item, WriteQueue
from steplog.store.write.sealing import Sealer

_SEARCH_PATIENCE = 0.5  # After a failure, how long the end waits to say what was hidden.
# What was logged just before a failure is often what explains it.
_ENCODING_PATIENCE, _ENDING_PATIENCE = 1.0, 0.4
_CHECK_EVERY = 1.0  # Seconds between looks for the folder, which cost as much as a write.
_STREAMS = {"rows": ROWS, "messages": LOGS, "events": EVENTS}


class Scribe:
    """`claim` makes the attempt's folder. Other threads only read the public attributes."""

    def __init__(
        self,
        claim: Callable[[], AttemptFiles],
        queue: WriteQueue,
        manifest: LiveManifest,
        sealer: Sealer,
        notices: Notices,
    ) -> None:
        self._claim, self._queue, self._manifest = claim, queue, manifest
        self._sealer, self._say = sealer, notices.say
        self.files: AttemptFiles | None = None
        self.failing = False
        self.gone = False  # The folder was deleted or renamed. Barriers then give up at once.
        self.safe = False  # All is written, the final status too. Only sealing may be left.
        self.done = threading.Event()
        self._check_due = 0.0
        self._side_files: deque[tuple[str, bytes]] = deque()

    def add_file(self, name: str, data: bytes) -> None:
        """For any thread."""
        self._side_files.append((name, data))
        self._queue.bell.ring()

    def run(self, after: threading.Event | None, retry: float) -> None:
        try:
            host, started = encodable(platform.node()), process_start(os.getpid())
            self._manifest.change(
                host=host, process_start=started, pid_space=pid_space(), git_commit=current_commit()
            )
            if after is not None:
                after.wait()
            while self._wait(retry):
                self._try(self._write_waiting)
            self._end()
        finally:
            if self.files is not None:
                self.files.release()
            self._queue.give_up_held()
            self._queue.give_up_barriers()
            self._queue.taken.clear()
            self.done.set()

    def wait(self, timeout: float | None) -> bool:
        """For the thread that closes: whether the attempt has ended. Encoding gets a little longer.

        What is not encoded by then is given up, so that the final status is written.
        """
        if self.done.wait(timeout) or not (self._queue.closed and self._queue.held):
            return self.done.is_set()
        if not self.done.wait(_ENCODING_PATIENCE):
            self._queue.give_up_held()
        return self.done.wait(_ENDING_PATIENCE)

    def _wait(self, retry: float) -> bool:
        """Sleep until there is something to do. False once the attempt is to end."""
        queue, manifest = self._queue, self._manifest
        if self.failing:
            until = time.monotonic() + retry
            while not queue.closed and (left := until - time.monotonic()) > 0:
                queue.bell.wait(left)
        elif not (queue.closed or queue.inbox or manifest.changed):
            queue.bell.wait(manifest.until_heartbeat)
        return not queue.closed

    def _end(self) -> None:
        self._try(self._write_waiting)
        while self._queue.held:
            self._queue.bell.wait(_CHECK_EVERY)
            self._try(self._write_waiting)
        # The last try takes what was queued behind an outage that has just ended.
        saved = self._try(self._write_waiting)
        unwritten = [name for name, _ in self._side_files.copy()]
        unhurried = self._manifest.ending["status"] == "finished"
        if saved and unhurried and self._sealer.has_work:
            self._try(self._seal_the_rest)
        self._sealer.cancel()
        ended = self._try(self._write_ending)
        self.failing = not (saved and ended)
        self._manifest.hiding.finish(None if unhurried else _SEARCH_PATIENCE)
        if self.failing or self._queue.losses(waiting_too=False):
            unsaved = self._queue.describe_unsaved()
            self._say("lost", f"{unsaved} could not be saved in {self._queue.dir}.")
        elif names := ", ".join(unwritten):
            self._say("lost", f"{names} could not be saved in {self._queue.dir}.")

    def _try(self, write: Callable[[AttemptFiles], None]) -> bool:
        try:
            self.files = self.files or self._claim()
            if (now := time.monotonic()) >= self._check_due or self.failing or self._queue.closed:
                self.files.check(self._manifest.now.created if self.gone else None)
                self.gone, self._check_due = False, now + _CHECK_EVERY
            write(self.files)
        except Gone:
            self.failing = self.gone = True
            self._say(
                "gone",
                f"The folder of this attempt in {self._queue.dir} was deleted or renamed, with "
                "what was stored in it. Training goes on: what is logged from here on waits in "
                "memory, up to a limit, and is lost unless the folder is put back before the end.",
            )
            self._queue.give_up_barriers()
        except Exception as error:
            self.failing = True
            self._say(
                (type(error).__name__, getattr(error, "errno", None)),
                f"Cannot write to {self._queue.dir} ({error}). Training goes on: what is logged "
                "waits in memory, up to a limit, and is lost unless writing works again before "
                "the end.",
            )
        else:
            self.failing = False
        return not self.failing

    def _write_waiting(self, files: AttemptFiles) -> None:
        manifest, taken = self._manifest, self._queue.taken
        if not taken:  # During an outage, new lines are still joined in the inbox.
            self._queue.take()
        if manifest.changed:
            manifest.write(files)
        while taken:
            if isinstance(item := taken[0], Barrier):
                if item.fsync:
                    if manifest.look(files) or manifest.changed:
                        manifest.write(files)
                    files.sync()
                self.failing = False
                item.reached.set()
            else:
                self._queue.done(item, self._write_item(files, item))
            taken.popleft()
            if taken and manifest.until_heartbeat <= 0:
                with suppress(OSError):  # Appending may work where a new file does not.
                    manifest.write(files)
        if manifest.until_heartbeat <= 0:
            manifest.write(files)
        self._sealer.end_if_old(files)
        self._write_side_files(files)

    def _write_side_files(self, files: AttemptFiles) -> None:
        """One that fails is tried again in the next round, and never holds up rows."""
        with suppress(OSError):
            while self._side_files:
                files.put(*self._side_files[0])
                self._side_files.popleft()

    def _write_item(self, files: AttemptFiles, item: Item) -> bool:
        if isinstance(item.data, dict):
            for path, encode in list(item.data.items()):
                try:
                    data = encode()
                except Exception as error:  # Trying again would only hold up the rows behind it.
                    self._say(item.kind, f"Cannot encode {path} ({error}). It is not stored.")
                    return False
                files.put(path, data)
                del item.data[path]
            return True
        files.append(_STREAMS[item.kind], bytes(item.data))
        if item.columns is not None:
            self._sealer.written(files, item.columns, len(item.data))
            if self._manifest.now.start is None:
                self._manifest.judge(files, item.columns, self._sealer.names)
        return True

    def _seal_the_rest(self, files: AttemptFiles) -> None:
        files.release()
        self._manifest.write_last(files, tentative=True)
        self.safe = True
        self._sealer.finish(files)

    def _write_ending(self, files: AttemptFiles) -> None:
        self.safe = False
        self._manifest.write_last(files, tentative=False)
        files.sync()
