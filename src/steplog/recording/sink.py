"""Where rank 0's rows go: the store, each logger's queue, and `run.latest`."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from steplog.loggers import Feed, Logger
from steplog.merging.messages import Status, Text, Write
from steplog.merging.outputs import Begun, Merged, Output, Restarted, Said
from steplog.store import Histogram, Rows

if TYPE_CHECKING:
    from steplog.store import Mirror, Writer

#: Seconds that `close` waits after Ctrl-C, for the last manifest and then for the mirror.
_LAST_PATIENCE = 1.0


class Sink:
    """Called by the worker, except where a method says otherwise. Only `close` waits."""

    def __init__(
        self,
        new_writer: Callable[[threading.Event | None], Writer],
        loggers: Sequence[Logger],
        warn: Callable[[str], None],
        announce: str | None,
        mirror: Mirror | None = None,
        *,
        append: bool = False,
    ) -> None:
        """`announce` is the run's folder, if the other ranks need to be told it."""
        self.announce = announce
        self.mirror = mirror
        self.latest: dict[str, Any] = {}
        self.writer = new_writer(None)
        self._new_writer = new_writer
        self._earlier: list[Writer] = []
        #: Set once the loggers' `setup` has run, so that no row overtakes it.
        self.loggers_ready = threading.Event()
        self._feeds = [Feed(logger, warn, ready=self.loggers_ready) for logger in loggers]
        self._warn = warn
        self._append = append
        #: By rank, the lost rows of each writer that its flushes have been told of.
        self._reported: dict[int, dict[Writer, int]] = {}
        self._reported_journals: dict[int, int] = {}
        self.on_rows: Callable[[Rows], object] = lambda rows: None
        self.begun = False
        self._latest_step = -1
        #: The highest step that this attempt stored before its last restart.
        self._highest_step = -1
        #: Committed rows of this tick: the step whose row they follow, their steps, values, times.
        self._committed: list[tuple[list[int], list[int], list[dict[str, Any]], list[float]]] = []

    def take(self, output: Output) -> None:
        match output:
            case Merged():
                self._add(_as_rows(output))
            case Write():
                self._add(Rows.single(output.step, output.time, output.values), output.after)
            case Said():
                self.add_text(output.rank, output.text)
            case Begun():
                self.begun = True
                self.writer.begin(output.step, output.window_start)
                if not self._append:
                    self.pass_on()
                    for feed in self._feeds:
                        feed.restart(output.step)
            case Restarted():
                self.pass_on()
                self._highest_step = max(self._highest_step, self._latest_step)
                self._latest_step = -1
                # Only a new attempt can hide the steps that are taken again.
                if self.begun or self._highest_step > output.step:
                    self._highest_step = -1
                    written = self.writer.barrier(fsync=False)
                    self.writer.close("finished")
                    self._earlier = [*self._earlier[-7:], self.writer]
                    self.writer, self.begun = self._new_writer(written), False

    def add_text(self, rank: int, text: Text) -> None:
        """Store a line. Any thread may call this."""
        self.writer.add_log(text.time, text.step, rank, text.level, text.logger, text.message)

    def add_system(self, rows: Rows) -> None:
        """Store rows that are not the user's, and so stay out of `latest`."""
        self.writer.add_rows(rows)
        if self._feeds:
            steps = rows.steps.tolist()
            self._committed.append((steps, steps, rows.values, rows.times.tolist()))

    def _add(self, rows: Rows, after: int | None = None) -> None:
        self.writer.add_rows(rows)
        self.on_rows(rows)
        steps = rows.steps.tolist()
        if steps[-1] >= self._latest_step:
            held = self.latest if steps[-1] == self._latest_step else {}
            self.latest, self._latest_step = held | rows.values[-1], steps[-1]
        if self._feeds and not rows.provisional:
            places = steps if after is None else [after]
            self._committed.append((places, steps, rows.values, rows.times.tolist()))

    def pass_on(self) -> None:
        """Give the loggers the rows taken so far, with groups and writes among the windows."""
        batches, self._committed = self._committed, []
        if not batches:
            return
        _, steps, values, times = batches[0]
        if len(batches) > 1:
            rows = [row for batch in batches for row in zip(*batch, strict=True)]
            rows.sort(key=itemgetter(0))
            steps, values = [row[1] for row in rows], [row[2] for row in rows]
            times = [row[3] for row in rows]
        for feed in self._feeds:
            feed.put(steps, values, times)

    def sync(self) -> list[threading.Event]:
        """Return events that are set once the rows so far are on disk, or given up."""
        return [writer.barrier(fsync=True) for writer in (*self._earlier, self.writer)]

    def loss(self, ranks: Iterable[int] = (0,)) -> str:
        """Describe the lost rows that one of `ranks` has not heard of, if any. For any thread."""
        lost = {writer: writer.lost_rows for writer in (*self._earlier, self.writer)}
        journals = sum(writer.lost_journals for writer in lost)
        new, removed = 0, False
        for rank in ranks:
            removed |= journals > self._reported_journals.get(rank, 0)
            self._reported_journals[rank] = journals
            known, self._reported[rank] = self._reported.get(rank, {}), lost
            new = max(new, sum(count - known.get(writer, 0) for writer, count in lost.items()))
        if self.writer.gone:
            return "the run's folder was deleted or renamed, so the rows could not be saved in it"
        if removed:
            return "a journal was removed from the run's folder, so its rows may be lost"
        return f"{new:,} of the rows or their values could not be saved on disk" if new > 0 else ""

    def flush_loggers(self) -> list[threading.Event]:
        self.pass_on()
        return [feed.flush() for feed in self._feeds]

    def close(
        self,
        status: Status,
        error: str | None,
        disk: float,
        loggers: float,
        mirror_until: float | None = None,
    ) -> list[Logger]:
        """End the attempt, from the closing thread. Return the loggers that are still busy.

        `disk` and `loggers` are the seconds to wait for each. In a hurry, the mirror has until
        the monotonic time `mirror_until`.
        """
        start = time.monotonic()
        try:
            self.writer.close(status, error)
            if self.mirror is not None and mirror_until is not None:
                self.mirror.hurry()
            self.loggers_ready.set()
            for feed in self._feeds:
                feed.close(status)
            for writer in (self.writer, *self._earlier):
                writer.join(max(0.0, start + disk - time.monotonic()))
        except (KeyboardInterrupt, SystemExit):  # The latter from a user's signal handler.
            self._close_at_once(status, error)
            raise
        if self.mirror is not None:
            self.mirror.close(None if mirror_until is None else mirror_until - time.monotonic())
        busy = []
        for feed in self._feeds:
            if not feed.join(max(0.05, start + loggers - time.monotonic())):
                busy.append(feed.logger)
                self._warn(
                    f"{type(feed.logger).__name__} has not finished after {loggers:.0f} s and may "
                    "miss the last rows. The store has them."
                )
        return busy

    def _close_at_once(self, status: Status, error: str | None) -> None:
        """The process is about to end: leave the journals unsealed, but not the run `running`."""
        writers, until = (self.writer, *self._earlier), time.monotonic() + _LAST_PATIENCE
        for writer in writers:
            writer.hurry()
        self.writer.close(status, error)
        for writer in writers:
            writer.join(max(0.0, until - time.monotonic()))
        if self.mirror is not None:
            self.mirror.close(_LAST_PATIENCE)


def _as_rows(merged: Merged) -> Rows:
    for row, name in merged.binned:
        merged.values[row][name] = Histogram(**merged.values[row][name])
    return Rows(
        steps=merged.steps,
        times=merged.times,
        values=merged.values,
        names=merged.names,
        offsets=merged.offsets,
        ids=merged.ids,
        numbers=merged.numbers,
        low=merged.low,
        high=merged.high,
        high_rank=merged.high_rank,
        source="group" if merged.from_group else "window",
        closing=merged.closing,
        provisional=merged.provisional,
        missing=merged.missing,
    )
