"""Where rank 0's rows go: the store, each logger's queue, and `run.latest`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from steplog._base.notices import Notices
from steplog.loggers import Feed, Logger
from steplog.merging.protocol.messages import Status, Text, Write
from steplog.merging.protocol.outputs import Begun, Merged, Output, PlainRows, Restarted, Said
from steplog.runtime.plan import Config, Plan
from steplog.runtime.worker.early_lines import EarlyLines
from steplog.runtime.worker.placing import placing_of
from steplog.store.format.rows import Rows
from steplog.store.format.schema import HISTORY, Event, Origin, attempt_name
from steplog.values import Histogram

if TYPE_CHECKING:
    from steplog.store.mirror.keeper import Mirror
    from steplog.store.write.forks.copier import HistoryCopier
    from steplog.store.write.writer import Writer

#: Seconds that `close` waits after Ctrl-C, for the last manifest and then for the mirror.
_LAST_PATIENCE = 1.0
_MERGED_FIELDS = Rows.__annotations__.keys() - {"source"}


class Outlet:
    """Called by the worker, except where a method says otherwise. Only `close` waits."""

    def __init__(
        self,
        plan: Plan,
        config: Config,
        world_size: int,
        notices: Notices,
        origin: Origin | None = None,
    ) -> None:
        """`origin` is what is known of a fork's parent when it opens."""
        assert plan.target is not None
        target, settings, self._log_every = plan.target, plan.settings, plan.log_every
        self._target, self._config, self._world_size = target, config, world_size
        self._warn, self._settings = notices.tell, settings
        self._placing = placing_of(target.attached)
        self._mirror: Mirror | None = None
        if target.mirror is not None:
            from steplog.store.mirror import keeper

            self._mirror = keeper.Mirror(
                target.mirror, target.dir, self._warn, settings, target.attached
            )
        from steplog.store.write.environment.gatherer import Gatherer

        self._environment = Gatherer(settings, self._warn)
        self.latest: dict[str, Any] = {}
        self._early = EarlyLines(settings.patience)
        self._origin = origin
        self._copier: HistoryCopier | None = None
        self._told_of_copy: set[int] = set()  # The ranks whose flushes have heard that it fails.
        self.writer = self._new_writer(None, side=False)
        self._earlier: list[Writer] = []
        #: Set once the loggers' `setup` has run, so that no row overtakes it.
        self.loggers_ready = threading.Event()
        loggers = [each for each in target.callbacks if isinstance(each, Logger)]
        self._feeds = [
            Feed(each, self._warn, ready=self.loggers_ready, settings=settings) for each in loggers
        ]
        #: By rank, the lost rows of each writer that its flushes have been told of.
        self._reported: dict[int, dict[Writer, int]] = {}
        self._reported_journals: dict[int, int] = {}
        self.begun = self.is_closing = False
        self._latest_step = -1
        self._finished_step = 0
        #: The highest step that this attempt stored before its last restart.
        self._highest_step = -1
        #: Committed rows of this tick: the step whose row they follow, their steps, values, times.
        self._committed: list[tuple[list[int], list[int], list[dict[str, Any]], list[float]]] = []

    def _new_writer(self, after: threading.Event | None, *, side: bool) -> Writer:
        from steplog.store.write.writer import Writer  # here, since most ranks never write

        writer = Writer(
            self._target.dir,
            name=self._target.name,
            config=self._config.values,
            updated=self._config.updated,
            rank_count=self._world_size,
            append=self._target.append,
            after=after,
            warn=self._warn,
            taken=self._mirror.last_number if self._mirror else lambda: 0,
            side=side,
            log_every=self._log_every,
            attached=self._target.attached,
            parent=self._origin,
            judged=self._target.judged,
            settings=self._settings,
        )
        writer.describe(self._config.tags, self._config.notes)
        self._environment.store_with(writer.add_file)
        return writer

    def set_config(self, config: Config) -> None:
        self._config = config
        self.writer.set_config(config.values, config.updated)
        self.writer.describe(config.tags, config.notes)

    def set_parent(self, origin: Origin) -> None:
        self._origin = origin
        self.writer.set_parent(origin)

    def copy_history(self, origin: Origin, where: str) -> None:
        """Begin or go on with a fork's copy, from the parent in `where`."""
        from steplog.store.write.forks.copier import HistoryCopier

        if self._copier is None and not os.path.exists(self._target.dir / attempt_name(HISTORY)):
            self._copier = HistoryCopier(
                self._target.dir,
                origin,
                where,
                mirror=self._target.mirror,
                after=self.writer.barrier(fsync=False),
                warn=self._warn,
                settings=self._settings,
            )

    def grow(self, world_size: int) -> None:
        self._world_size = world_size
        self.writer.set_rank_count(world_size)

    def note_interrupt(self) -> None:
        """A signal has come, and the process may be about to end."""
        self.writer.note_interrupt()
        if self._mirror is not None:
            self._mirror.hurry()

    def take(self, output: Output) -> Rows | None:
        """Act on what the ledger hands on. Return the rows, if that is what it was."""
        match output:
            case Merged():
                return self._add(_as_rows(output))
            case Write():
                return self._add(Rows.single(output.step, output.time, output.values), output.after)
            case Said():
                self.add_text(output.rank, output.text)
            case Begun():
                self.begun = True
                self._placing.note_move(rewound=False)
                if self._target.attached is None:
                    self.writer.begin(output.step, output.window_start)
                if not self._target.append:
                    self.pass_on()
                    for feed in self._feeds:
                        feed.restart(output.step)
            case Restarted():
                self._placing.note_move(rewound=True)
                self.pass_on()
                self._highest_step = max(self._highest_step, self._latest_step)
                self._latest_step = -1
                # Only a new attempt can hide the steps that are taken again.
                if self.begun or self._highest_step > output.step:
                    self._highest_step = -1
                    written = self.writer.barrier(fsync=False)
                    self.writer.close("finished")
                    self._earlier = [*self._earlier[-7:], self.writer]
                    side = self.writer.is_side_job  # A rollback does not change the role.
                    self.writer, self.begun = self._new_writer(written, side=side), False
                self._early.era += 1
                self.writer.add_logs(self._early.due())
        return None

    def add_text(self, rank: int, text: Text, ranks: tuple[int, ...] = ()) -> None:
        """`ranks` are all who said it, if several did."""
        self.writer.add_logs(self._early.admit([text], rank, ranks))

    def add_own_texts(self, texts: Iterable[Text]) -> None:
        self.writer.add_logs(self._early.admit(texts, 0))

    def add_event(self, event: Event) -> None:
        self.writer.add_event(self._placing.event(event))

    def note_step(self, step: int) -> None:
        """All ranks have finished `step`, whether or not it has a row."""
        self._finished_step = step
        self.writer.add_logs(self._early.due())
        if (marker := self._placing.marker(step)) is not None and step > self._latest_step:
            self.writer.add_rows(marker)

    def note_checkpoint(self) -> None:
        """A fork may begin at the last finished step."""
        if self.begun and self._target.attached is None:
            self.writer.note_finished(self._finished_step)

    def add_system(self, sampled: Rows) -> None:
        """Store rows that are not the user's, and so stay out of `latest`."""
        if (rows := self._placing.system(sampled)) is None:
            return
        self.writer.add_rows(rows)
        if self._feeds:
            steps = rows.steps.tolist()
            self._committed.append((steps, steps, rows.values, rows.times.tolist()))

    def add_plain(self, batches: list[PlainRows]) -> None:
        """Store rows that follow all that has been taken, and give them to the loggers."""
        for rows in map(self._placing.plain, batches):
            self.writer.add_plain(*rows)
            self._note_latest(rows.steps[-1], rows.values[-1])
            for feed in self._feeds:
                feed.put_alike(rows.steps, rows.values, rows.times)

    def _note_latest(self, step: int, values: dict[str, Any]) -> None:
        if step > self._latest_step:
            self.latest, self._latest_step = values, step
        elif step == self._latest_step:
            self.latest = self.latest | values

    def _add(self, rows: Rows, after: int | None = None) -> Rows:
        taken, rows = rows, self._placing.rows(rows)
        self.writer.add_rows(rows, after)
        steps = rows.steps.tolist()
        self._note_latest(steps[-1], rows.values[-1])
        if self._feeds and not rows.provisional:
            places = steps if after is None else [after]
            self._committed.append((places, steps, rows.values, rows.times.tolist()))
        return taken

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
        writers = *self._earlier, self.writer
        return [*(writer.barrier(fsync=True) for writer in writers), *self.history()]

    def history(self) -> list[threading.Event]:
        """Likewise for a fork's copy of its parent's history."""
        return [self._copier.barrier()] if self._copier else []

    def loss(self, ranks: Iterable[int] = (0,)) -> str:
        """Describe the lost rows that one of `ranks` has not heard of, if any. For any thread."""
        lost = {writer: writer.lost_rows for writer in (*self._earlier, self.writer)}
        journals = sum(writer.lost_journals for writer in lost)
        new, removed, ranks = 0, False, set(ranks)
        for rank in ranks:
            removed |= journals > self._reported_journals.get(rank, 0)
            self._reported_journals[rank] = journals
            known, self._reported[rank] = self._reported.get(rank, {}), lost
            new = max(new, sum(count - known.get(writer, 0) for writer, count in lost.items()))
        if self.writer.gone:
            return "the run's folder was deleted or renamed, so the rows could not be saved in it"
        if removed:
            return "a journal was removed from the run's folder, so its rows may be lost"
        if self._copier and self._copier.fault and not new and ranks - self._told_of_copy:
            self._told_of_copy |= ranks
            return f"the parent's history could not be copied ({self._copier.fault})"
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
        start, self.is_closing = time.monotonic(), True
        try:
            self.writer.add_logs(self._early.close())
            self.note_checkpoint()
            if self._copier is not None and mirror_until is None:
                self._copier.close(disk)  # First, so that a fork that has finished is whole.
                start = time.monotonic()
            self._environment.finish(disk / 4)
            self.writer.close(status, error)
            if self._mirror is not None and mirror_until is not None:
                self._mirror.hurry()
            self.loggers_ready.set()
            for feed in self._feeds:
                feed.close(status)
            for writer in (self.writer, *self._earlier):
                writer.join(max(0.0, start + disk - time.monotonic()))
            if self._copier is not None and mirror_until is not None:
                until = start + disk if self._mirror else mirror_until - _LAST_PATIENCE / 2
                self._copier.close(until - time.monotonic())
        except (KeyboardInterrupt, SystemExit):  # The latter from a user's signal handler.
            self._close_at_once(status, error)
            raise
        if self._mirror is not None:
            self._mirror.close(None if mirror_until is None else mirror_until - time.monotonic())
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
        self._environment.finish(0)
        for writer in writers:
            writer.hurry()
        self.writer.close(status, error)
        for writer in writers:
            writer.join(max(0.0, until - time.monotonic()))
        if self._copier is not None:
            self._copier.close(0.0)
        if self._mirror is not None:
            self._mirror.close(_LAST_PATIENCE)


def _as_rows(merged: Merged) -> Rows:
    for row, name in merged.binned:
        merged.values[row][name] = Histogram(**merged.values[row][name])
    alike = {name: getattr(merged, name) for name in _MERGED_FIELDS}
    return Rows(**alike, source="group" if merged.from_group else "window")
