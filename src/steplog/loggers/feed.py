"""One logger's queue and thread.

Invariants:
- Only the feed's thread calls the logger, in the order of `put` and `flush`. No method but `join`
  waits for it, and nothing it raises gets out.
- Queued rows, and those being delivered, hold at most `max_points` values. What does not fit is
  dropped and counted.
- The queue holds whole batches, so the lock is taken per batch, never per row.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from steplog.loggers.base import Logger

MAX_POINTS = 3_000_000


class _Batch(NamedTuple):
    steps: list[int]
    rows: list[dict[str, Any]]
    points: int


class _Call(NamedTuple):
    hook: str
    argument: Any


class Feed:
    """Hands rows to a logger on a daemon thread, so that it can hold up nobody else."""

    def __init__(
        self, logger: Logger, warn: Callable[[str], None], *, max_points: int = MAX_POINTS
    ) -> None:
        self.logger = logger
        self._name = type(logger).__name__
        self._warn = warn
        self._room = max_points
        self._dropped = 0
        self._has_raised = False
        # An event in the queue asks for a flush.
        self._queue: deque[_Batch | _Call | threading.Event] = deque()
        self._closed: threading.Event | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._serve, name=f"steplog-{self._name}", daemon=True
        )
        self._thread.start()

    def put(self, steps: list[int], rows: list[dict[str, Any]]) -> None:
        """Queue `rows[i]` for `steps[i]`. The dicts are shared: do not change them afterwards."""
        if len(steps) != len(rows):
            raise ValueError(f"Feed.put: got {len(steps)} steps for {len(rows)} rows.")
        # A row counts for one more than its values, so that empty rows are bounded too.
        points = sum(map(len, rows)) + len(rows)
        with self._changed:
            closed = self._closed is not None
            kept = len(rows)
            while kept and (closed or points > self._room):
                kept -= 1
                points -= len(rows[kept]) + 1
            if kept:
                self._room -= points
                self._queue.append(_Batch(steps[:kept], rows[:kept], points))
                self._changed.notify()
            is_first_drop = kept < len(rows) and not self._dropped
            self._dropped += len(rows) - kept
        if is_first_drop:
            why = "is closed" if closed else "is not keeping up and its queue is full"
            self._say(
                f"{self._name} {why}: it will miss rows, starting at step {steps[kept]}. "
                "The store and other loggers are not affected."
            )

    def restart(self, step: int | None) -> None:
        """Queue the news that an attempt goes on from `step`, or starts afresh if None."""
        with self._changed:
            if self._closed is not None:
                return
            # Neighbours become the one that voids more, which bounds a stalled logger's queue.
            if self._queue and isinstance(last := self._queue[-1], _Call):
                self._queue.pop()
                step = None if step is None or last.argument is None else min(step, last.argument)
            self._queue.append(_Call("_restart", step))
            self._changed.notify()

    def flush(self) -> threading.Event:
        """Return an event that is set after the rows queued so far and `logger.flush()`."""
        with self._changed:
            if self._closed is not None:
                return self._closed
            # Sharing the last request keeps a stalled logger's queue from growing with each call.
            if self._queue and isinstance(last := self._queue[-1], threading.Event):
                return last
            done = threading.Event()
            self._queue.append(done)
            self._changed.notify()
            return done

    def close(self, status: str = "finished") -> threading.Event:
        """Tell the logger `status`, then `flush`, after which the thread ends. Safe to repeat."""
        with self._changed:
            if self._closed is not None:
                return self._closed
            self._queue.append(_Call("_end", status))
            done = self._closed = self.flush()
            dropped = self._dropped
        # Said here, since a stalled logger's thread may never get to it.
        if dropped:
            self._say(f"{self._name} could not keep up and missed {dropped:,} of the rows.")
        return done

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the thread to end after `close`, and return whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                item = self._queue.popleft()
            if isinstance(item, _Batch):
                self._deliver(item)
                continue
            if isinstance(item, _Call):
                try:
                    getattr(self.logger, item.hook)(item.argument)
                except BaseException as error:
                    self._report(item.hook, error)
                continue
            try:
                self.logger.flush()
            except BaseException as error:
                self._report("flush", error)
            item.set()
            if item is self._closed:
                return

    def _deliver(self, batch: _Batch) -> None:
        logger = self.logger
        for step, row in zip(batch.steps, batch.rows, strict=True):
            try:
                logger.log_metrics(dict(row), step)
            except BaseException as error:  # A client's sys.exit() must not end the thread either.
                self._report(f"log_metrics at step {step}", error)
        with self._changed:
            self._room += batch.points

    def _report(self, where: str, error: BaseException) -> None:
        if self._has_raised:
            return
        self._has_raised = True
        what = type(error).__name__
        with contextlib.suppress(Exception):
            what += f": {error}"
        self._say(
            f"{self._name}.{where} raised {what}. It still gets later rows, but may miss any on "
            "which it fails; this is said once. The store and other loggers are not affected."
        )

    def _say(self, message: str) -> None:
        # `warn` raises under `-W error` or on a closed stream; the rows must still flow.
        with contextlib.suppress(Exception):
            self._warn(message)
