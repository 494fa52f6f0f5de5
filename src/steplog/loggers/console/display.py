"""One showing of progress, from a first row to the end, and the thread that refreshes it.

Invariants:
- `take` only remembers. It has one caller at a time, and the drawing thread reads what it writes
  through single attribute reads and `dict.copy`, so they share no lock.
- The thread is stopped before the interpreter shuts down, and nothing here raises into training.
"""

import atexit
import contextlib
import os
import sys
import threading
from time import monotonic
from typing import Any

from steplog._base.notices import Notices
from steplog._base.process import at_fork
from steplog._base.threads import Flag
from steplog.loggers.console.status import Status
from steplog.loggers.console.terminal import is_terminal, screen
from steplog.loggers.rates import StepRate

REFRESH_SECONDS = 0.2
PLAIN_SECONDS = 5.0
#: Between layouts, which cost ten times a refresh: while rows come, and while none do.
_BUSY_SECONDS, _QUIET_SECONDS = 0.5, 0.9
_STOP_SECONDS = 2.0
_MAX_ORDERED_NAMES = 100

_showing: set["Display"] = set()


def merge_order(order: list[str], row: list[str]) -> list[str]:
    """`order` with the row's new names next to their neighbours in it, or else at the end."""
    merged = list(order)
    known = set(order)
    position = next((merged.index(name) for name in row if name in known), len(merged))
    for name in row:
        if name in known:
            position = merged.index(name) + 1
        else:
            merged.insert(position, name)
            position += 1
    return merged


class Display:
    """The newest value of each name, shown live on a terminal and as plain lines elsewhere."""

    def __init__(
        self, total: int | None, metrics: dict[str, Any], step: int, may_block: bool
    ) -> None:
        """Unless the caller `may_block`, even the first line is left to the thread."""
        self.ended = False
        self.total = total
        self._values: dict[str, Any] = {}
        self._order: list[str] = []
        self._started = self._printed_at = monotonic()
        self._newest = (step, self._started)
        self._previous_step = step
        self._rows = self._printed_rows = 0
        self._rate = StepRate()
        self._stream = sys.stdout
        self._live = is_terminal(self._stream)
        #: The last layout, and the room that it was made for.
        self._lines: list[str] = []
        self._room: tuple[int, int] | None = None
        self._notices = Notices()
        self._stop = Flag()
        self._thread = threading.Thread(target=self._refresh, name="steplog-progress", daemon=True)
        self.take(metrics, step)
        _showing.add(self)
        self._first = None if self._live else self._status(final=False)
        if may_block:
            self._draw_first()
        # No thread can start while the interpreter exits; `end` still shows the result.
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def take(self, metrics: dict[str, Any], step: int) -> None:
        values = self._values
        names = len(values)
        values.update(metrics)
        if len(values) != names:
            row = list(metrics)[:_MAX_ORDERED_NAMES]
            # What was written before training must not crowd the first training row out.
            starts_training = self._newest[0] <= 0 < step
            first, second = (row, self._order) if starts_training else (self._order, row)
            self._order = merge_order(first, second)[:_MAX_ORDERED_NAMES]
        # One row at an earlier step is a late result; a second that moves on from it is a rewind.
        if step > self._newest[0] or self._previous_step < step < self._newest[0]:
            self._newest = (step, monotonic())
        self._previous_step = step
        self._rows += 1

    def end(self) -> None:
        """Stop refreshing, and leave the final state in the output."""
        if self.ended or self not in _showing:
            return
        self.ended = True
        _showing.discard(self)
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_SECONDS)
        # A thread that is still alive is stuck on a full pipe, where this one would stick too.
        if not self._thread.is_alive() and (self._live or self._rows != self._printed_rows):
            self._draw(self._rows, self._status(final=True))

    def _draw_first(self) -> None:
        first, self._first = self._first, None
        if first is not None:
            self._draw(1, first)

    def _refresh(self) -> None:
        self._draw_first()
        pause, busy = REFRESH_SECONDS, _BUSY_SECONDS if self._live else PLAIN_SECONDS
        while not self._stop.wait(pause):
            self._rate.see(*self._newest)
            waited, is_new = monotonic() - self._printed_at, self._rows != self._printed_rows
            if (is_new and waited >= busy) or (self._live and waited >= _QUIET_SECONDS):
                self._draw(self._rows, self._status(final=False))
            elif self._live:
                self._draw(self._rows, None)
            if not self._live:
                pause = max(self._printed_at + PLAIN_SECONDS - monotonic(), _QUIET_SECONDS)

    def _status(self, final: bool) -> Status:
        if final:
            self._rate.see(*self._newest)
        order = self._order  # Read first: each of its names is then in the copy.
        values = self._values.copy()
        return Status(
            step=self._newest[0],
            total=self.total,
            metrics=[(name, values[name]) for name in order],
            names=len(values),
            rate=self._rate.overall if final else self._rate.recent,
            elapsed=monotonic() - self._started,
            final=final,
        )

    def _draw(self, rows: int, status: Status | None) -> None:
        """`status` covers the first `rows` rows. None repeats the last, if that still fits."""
        try:
            stream = self._stream
            room = screen.room(self, stream) if self._live else None
            if status is None and room == self._room:
                screen.show(self, stream, self._lines)
                return
            status = status or self._status(final=False)
            self._printed_rows, self._printed_at = rows, monotonic()
            if room is not None:
                from steplog.loggers.console.panel import render

                self._lines, self._room = render(status, *room, stream.encoding or "ascii"), room
                (screen.leave if status.final else screen.show)(self, stream, self._lines)
            else:
                _print(status.plain_line())
        except Exception as error:
            screen.unshare(self)
            self._notices.say(
                "write",
                f"ProgressLogger cannot write to standard output ({error!r}), so progress may not "
                "show. The store and other loggers are not affected.",
            )


def _print(line: str) -> None:
    stream = sys.stdout
    if stream is None:
        return
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = f"{line}\n".encode(encoding, "backslashreplace")
    stream.flush()
    is_original = stream is sys.__stdout__
    if is_original and os.name == "posix" and "\n".encode(encoding) == b"\n":
        # Text that a closed pipe left in the stream's buffer would turn the exit status into 120.
        while data:
            data = data[os.write(stream.fileno(), data) :]
    else:
        stream.write(data.decode(encoding))
        stream.flush()


def _end_all() -> None:
    for display in list(_showing):
        display.end()


# Registered on import so that it runs after a run's own exit hook, which delivers the last rows.
atexit.register(_end_all)
at_fork(after_in_child=_showing.clear)
