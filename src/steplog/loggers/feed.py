"""One logger's queue and thread.

Invariants:
- Only the feed's thread calls the logger, in the order of `put` and `flush`. No method but `join`
  waits for it, and nothing it raises gets out.
- Queued rows, and those being delivered, hold at most `max_points` values. What does not fit is
  dropped and counted.
- The queue holds whole batches, so the lock is taken per batch, never per row.
- A call that meets a passing fault is repeated before any later one is made. Once a call has been
  given up, the next ones get one try each until a row gets through. Neither a flush nor closing
  waits out the back-off.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from steplog.loggers.base import Logger
from steplog.loggers.progress import ProgressLogger

MAX_POINTS = 3_000_000
#: Seconds before each further try: 51 in all.
PAUSES = tuple(0.05 * 2**k for k in range(10))
#: Seconds after which a fault is reported although tries are left, as each may take minutes.
_QUIET = 60.0
#: The pauses that a flush sits through, and all that are left once the feed is closed.
_QUICK_TRIES = 3
#: Seconds of nothing but failures, once closed, after which the remaining rows are given up.
_CLOSING_PATIENCE = 1.0
_WHEN = {"_restart": ", told of a restart,", "_end": ", told of the run's end,"}
_LASTING = (
    BrokenPipeError,
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


class _Batch(NamedTuple):
    steps: list[int]
    rows: list[dict[str, Any]]
    times: list[float]
    points: int


class _Call(NamedTuple):
    hook: str
    argument: Any


class Feed:
    """Hands rows to a logger on a daemon thread, so that it can hold up nobody else."""

    def __init__(
        self,
        logger: Logger,
        warn: Callable[[str], None],
        *,
        max_points: int = MAX_POINTS,
        ready: threading.Event | None = None,
    ) -> None:
        """The logger is not called before `ready` is set."""
        self._ready = ready
        self.logger = logger
        self._name = type(logger).__name__
        self._warn = warn
        self._room = max_points
        self._dropped = 0
        self._has_raised = False
        self._is_broken = False
        self._closing_tries = 0
        self._failing_since: float | None = None
        self._flushing: threading.Event | None = None
        # An event in the queue asks for a flush.
        self._queue: deque[_Batch | _Call | threading.Event] = deque()
        self._closed: threading.Event | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._serve, name=f"steplog-{self._name}", daemon=True
        )
        self._thread.start()

    def put(
        self, steps: list[int], rows: list[dict[str, Any]], times: list[float] | None = None
    ) -> None:
        """Queue `rows[i]` for `steps[i]`. The dicts are shared: do not change them afterwards."""
        if len(steps) != len(rows):
            raise ValueError(f"Feed.put: got {len(steps)} steps for {len(rows)} rows.")
        times = [time.time()] * len(rows) if times is None else times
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
                self._queue.append(_Batch(steps[:kept], rows[:kept], times[:kept], points))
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
        """Return an event that is set after the rows queued so far and `logger.flush()`.

        It is set early if the logger is failing and its calls are being repeated.
        """
        with self._changed:
            if self._closed is not None:
                return self._closed
            # Sharing the last request keeps a stalled logger's queue from growing with each call.
            if self._queue and isinstance(last := self._queue[-1], threading.Event):
                if not last.is_set():
                    return last
                self._queue.pop()  # It was let go during a fault.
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
        """Wait for the thread to end after `close`, and return whether it has.

        If it has not, the caller warns, and the feed keeps quiet about the fault that may follow.
        """
        self._thread.join(timeout)
        is_busy = self._thread.is_alive()
        self._has_raised |= is_busy
        return not is_busy

    def _serve(self) -> None:
        if self._ready is not None:
            self._ready.wait()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                item = self._queue.popleft()
            if isinstance(item, _Batch):
                self._deliver(item)
            elif isinstance(item, _Call):
                self._call(_WHEN[item.hook], item.hook, item.argument)
            else:
                self._flushing = item
                self._call(".flush", "flush")
                item.set()
                if item is self._closed:
                    return

    def _deliver(self, batch: _Batch) -> None:
        if type(self.logger) is ProgressLogger:
            # Every run pays for it, and it needs neither copies of the rows nor retries.
            self._call(".log_metrics", "_show", batch.rows, batch.steps)
        else:
            self._deliver_each(batch)
        with self._changed:
            self._room += batch.points

    def _deliver_each(self, batch: _Batch) -> None:
        for step, row, at in zip(batch.steps, batch.rows, batch.times, strict=True):
            since = self._failing_since
            if since is not None and time.monotonic() - since > _CLOSING_PATIENCE:
                break
            if self._call(f".log_metrics at step {step}", "_log_at", row, step, at):
                self._is_broken, self._failing_since = False, None
            elif self._closed is not None and since is None:
                self._failing_since = time.monotonic()
        self._call(".flush", "_after_batch")

    def _call(self, where: str, method: str, *arguments: Any) -> bool:
        """Call the logger until it succeeds or is given up, and return which."""
        tries, began = 0, time.monotonic()
        while True:
            try:
                copies = [dict(each) if isinstance(each, dict) else each for each in arguments]
                getattr(self.logger, method)(*copies)
                return True
            except BaseException as error:  # A client's sys.exit() must not end the thread either.
                may_pass = isinstance(error, OSError) and not isinstance(error, _LASTING)
                if time.monotonic() - began >= _QUIET:
                    self._report(where, error)
                if not (may_pass and self._pause(tries)):
                    self._is_broken |= may_pass
                    self._report(where, error)
                    return False
            tries += 1

    def _pause(self, tries: int) -> bool:
        """Wait before another try, or return False if there is to be none."""
        if self._is_broken or tries == len(PAUSES):
            return False
        if self._closed is not None:
            if self._closing_tries == _QUICK_TRIES:
                return False
            time.sleep(PAUSES[self._closing_tries])
            self._closing_tries += 1
            return True
        until = time.monotonic() + PAUSES[tries]
        with self._changed:
            while self._closed is None and (left := until - time.monotonic()) > 0:
                # The training thread may be waiting for a flush. The request stays in the queue.
                for item in (self._flushing, *self._queue) if tries >= _QUICK_TRIES else ():
                    if isinstance(item, threading.Event):
                        item.set()
                self._changed.wait(left)
        return True

    def _report(self, where: str, error: BaseException) -> None:
        if self._has_raised:
            return
        self._has_raised = True
        what = type(error).__name__
        with contextlib.suppress(Exception):
            what += f": {error}".rstrip(":. ")
        loss = "It still gets later rows, but may miss any on which it fails; this is said once."
        if where == _WHEN["_end"]:
            loss = "It may miss the last rows and the final status."
        self._say(
            f"{self._name}{where} raised {what}. {loss} The store and other loggers are not "
            "affected."
        )

    def _say(self, message: str) -> None:
        # `warn` raises under `-W error` or on a closed stream; the rows must still flow.
        with contextlib.suppress(Exception):
            self._warn(f"{message} {self.logger._CURE}".rstrip())
