"""One logger's queue and thread.

Invariants:
- Only the feed's thread calls the logger, in the order of `put` and `flush`. No method but `join`
  waits for it, and nothing it raises gets out. A plain `ProgressLogger` only remembers its rows, so
  it is called directly, and its feed has no thread.
- Queued rows, and those being delivered, hold at most `max_points` values. What does not fit is
  dropped and counted. Values with files have a bound of their own, in bytes, past which they are
  left out of their rows.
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

from steplog._base.notices import Notices
from steplog._base.settings import DEFAULT, Settings
from steplog.loggers.base import Logger, declarer, refused_types
from steplog.loggers.progress import ProgressLogger
from steplog.values import file_bytes

MAX_POINTS = 3_000_000
MAX_MEDIA_BYTES = 512 * 2**20
_NUMBERS = frozenset({float, int})
#: The pauses that a flush sits through, and all that are left once the feed is closed.
_QUICK_TRIES = 3
#: Seconds of nothing but failures, once closed, after which the remaining rows are given up.
_CLOSING_PATIENCE = 1.0
_AT_END = ", told of the run's end,"
_LASTING = (
    BrokenPipeError,
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


class _QueuedRows(NamedTuple):
    steps: list[int]
    rows: list[dict[str, Any] | None]
    times: list[float]
    points: int
    media_bytes: int


class _QueuedRestart(NamedTuple):
    step: int | None


#: An event asks for a flush, and a str is the run's final status.
_Item = _QueuedRows | _QueuedRestart | str | threading.Event


class Feed:
    """Hands rows to a logger on a daemon thread, so that it can hold up nobody else."""

    def __init__(
        self,
        logger: Logger,
        warn: Callable[[str], None],
        *,
        max_points: int = MAX_POINTS,
        max_media: int = MAX_MEDIA_BYTES,
        ready: threading.Event | None = None,
        settings: Settings = DEFAULT,
    ) -> None:
        """The logger is not called before `ready` is set."""
        self._ready, self._settings = ready, settings
        self.logger, self._class, self._refused = logger, declarer(logger), refused_types(logger)
        self._name = type(logger).__name__
        self._notices = Notices(warn)
        self._room, self._media_room = max_points, max_media
        self._dropped = 0
        self._is_abandoned = self._is_broken = False
        self._closing_tries = 0
        self._failing_since: float | None = None
        self._flushing: threading.Event | None = None
        self._queue: deque[_Item] = deque()
        self._closed: threading.Event | None = None
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        # A subclass, or a method that was replaced, may be slow.
        if type(logger) is not ProgressLogger or vars(logger).keys() & {"log_metrics", "flush"}:
            name = f"steplog-{self._name}"
            self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
            self._thread.start()

    def put(
        self, steps: list[int], rows: list[dict[str, Any]], times: list[float] | None = None
    ) -> None:
        """Queue `rows[i]` for `steps[i]`. The dicts are shared: do not change them afterwards."""
        if len(steps) != len(rows):
            raise ValueError(f"Feed.put: got {len(steps)} steps for {len(rows)} rows.")
        if self._thread is None and self._closed is None:
            # Every run pays for this, so the rows are neither counted nor copied.
            self._call(".log_metrics", ProgressLogger._show, rows, steps)
            return
        times = [time.time()] * len(rows) if times is None else times
        # A row counts for one more than its values, so that empty rows are bounded too.
        points = sum(map(len, rows)) + len(rows)
        left_out: list[str] = []
        with self._changed:
            closed = self._closed is not None
            kept = len(rows)
            while kept and (closed or points > self._room):
                kept -= 1
                points -= len(rows[kept]) + 1
            if kept:
                self._room -= points
                room = self._media_room
                fitting = [self._fitting(row, left_out) for row in rows[:kept]]
                size = room - self._media_room
                self._add(_QueuedRows(steps[:kept], fitting, times[:kept], points, size))
            self._dropped += len(rows) - kept
        for name in left_out:
            self._say(
                "media",
                f"{self._name} is not keeping up: it will miss large values, such as one of "
                f"{name!r}, but not numbers. The store and other loggers are not affected.",
            )
        if kept < len(rows):
            why = "is closed" if closed else "is not keeping up and its queue is full"
            self._say(
                "full",
                f"{self._name} {why}: it will miss rows, starting at step {steps[kept]}. "
                "The store and other loggers are not affected.",
            )

    def _fitting(self, row: dict[str, Any], left_out: list[str]) -> dict[str, Any] | None:
        """The row without the values with files that have no room, or None if that is all."""
        if _NUMBERS.issuperset(map(type, row.values())):
            return row
        fitting = {}
        for name, value in row.items():
            if (size := file_bytes(value)) and self._media_room <= 0:
                left_out.append(name)
            else:
                self._media_room -= size
                fitting[name] = value
        return fitting or None

    def put_alike(self, steps: list[int], rows: list[dict[str, Any]], times: list[float]) -> None:
        """As `put`, for rows that all have the same names and whose steps rise."""
        if self._thread is None and len(rows) > 2:  # A display keeps only the newest values.
            ends = slice(None, None, len(rows) - 1)
            steps, rows, times = steps[ends], rows[ends], times[ends]
        self.put(steps, rows, times)

    def restart(self, step: int | None) -> None:
        """Queue the news that an attempt goes on from `step`, or starts afresh if None."""
        with self._changed:
            if self._closed is not None:
                return
            # Neighbours become the one that voids more, which bounds a stalled logger's queue.
            if self._queue and isinstance(last := self._queue[-1], _QueuedRestart):
                self._queue.pop()
                step = None if step is None or last.step is None else min(step, last.step)
            self._add(_QueuedRestart(step))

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
            self._add(done := threading.Event())
            return done

    def close(self, status: str = "finished") -> threading.Event:
        """Tell the logger `status`, then `flush`, after which the thread ends. Safe to repeat."""
        with self._changed:
            if self._closed is not None:
                return self._closed
            self._add(status)
            done = self._closed = self.flush()
            dropped = self._dropped
        # Said here, since a stalled logger's thread may never get to it.
        if dropped:
            self._say("sum", f"{self._name} could not keep up and missed {dropped:,} of the rows.")
        return done

    def join(self, timeout: float | None = None) -> bool:
        """Wait for the thread to end after `close`, and return whether it has.

        If it has not, the caller warns, and the feed keeps quiet about the fault that may follow.
        """
        if self._thread is None:
            return True
        self._thread.join(timeout)
        self._is_abandoned |= (is_busy := self._thread.is_alive())
        return not is_busy

    def _add(self, item: _Item) -> None:
        if self._thread is None:
            self._handle(item)
        else:
            self._queue.append(item)
            self._changed.notify()

    def _serve(self) -> None:
        if self._ready is not None:
            self._ready.wait()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                item = self._queue.popleft()
            self._handle(item)
            if item is self._closed:
                return

    def _handle(self, item: _Item) -> None:
        if isinstance(item, _QueuedRows):
            self._deliver(item)
            with self._changed:
                self._room += item.points
                self._media_room += item.media_bytes
        elif isinstance(item, _QueuedRestart):
            self._call(", told of a restart,", self._class.restart_after, item.step)
        elif isinstance(item, str):
            self._call(_AT_END, self._class.end_run, item)
        else:
            self._flushing = item
            self._call(".flush", lambda logger: logger.flush())
            item.set()

    def _deliver(self, batch: _QueuedRows) -> None:
        for step, row, at in zip(batch.steps, batch.rows, batch.times, strict=True):
            since = self._failing_since
            if since is not None and time.monotonic() - since > _CLOSING_PATIENCE:
                break
            if row is None or (self._refused and row and not (row := self._taken(row))):
                continue
            if self._call(f".log_metrics at step {step}", self._class.log_row, row, step, at):
                self._is_broken, self._failing_since = False, None
            elif self._closed is not None and since is None:
                self._failing_since = time.monotonic()
        self._call(".flush", self._class.end_batch)

    def _taken(self, row: dict[str, Any]) -> dict[str, Any]:
        out = {name: type(x).__name__ for name, x in row.items() if isinstance(x, self._refused)}
        for name, kind in out.items():
            kind = "list of images" if kind == "list" else kind
            message = f"{self._name} takes no {kind}, such as {name!r}. The store has them."
            self._notices.say(kind, message)
        return {name: x for name, x in row.items() if name not in out} if out else row

    def _call(self, where: str, method: Callable[..., object], *arguments: Any) -> bool:
        """Call the logger until it succeeds or is given up, and return which."""
        tries, began = 0, time.monotonic()
        while True:
            try:
                copies = [dict(each) if isinstance(each, dict) else each for each in arguments]
                method(self.logger, *copies)
                return True
            except BaseException as error:  # A client's sys.exit() must not end the thread either.
                may_pass = isinstance(error, OSError) and not isinstance(error, _LASTING)
                if time.monotonic() - began >= self._settings.logger_quiet:
                    self._report(where, error)
                if not (may_pass and self._pause(tries)):
                    self._is_broken |= may_pass
                    self._report(where, error)
                    return False
            tries += 1

    def _pause(self, tries: int) -> bool:
        """Wait before another try, or return False if there is to be none."""
        pauses = self._settings.logger_pauses
        if self._is_broken or tries == len(pauses):
            return False
        if self._closed is not None:
            if self._closing_tries == _QUICK_TRIES:
                return False
            time.sleep(pauses[self._closing_tries])
            self._closing_tries += 1
            return True
        until = time.monotonic() + pauses[tries]
        with self._changed:
            while self._closed is None and (left := until - time.monotonic()) > 0:
                # The training thread may be waiting for a flush. The request stays in the queue.
                for item in (self._flushing, *self._queue) if tries >= _QUICK_TRIES else ():
                    if isinstance(item, threading.Event):
                        item.set()
                self._changed.wait(left)
        return True

    def _report(self, where: str, error: BaseException) -> None:
        if self._is_abandoned:
            return
        what = type(error).__name__
        with contextlib.suppress(Exception):
            what += f": {error}".rstrip(":. ")
        loss = "It still gets later rows, but may miss any on which it fails; this is said once."
        if where == _AT_END:
            loss = "It may miss the last rows and the final status."
        self._say(
            "raised",
            f"{self._name}{where} raised {what}. {loss} The store and other loggers are not "
            "affected.",
        )

    def _say(self, cause: str, message: str) -> None:
        self._notices.say(cause, f"{message} {self.logger._CURE}".rstrip())
