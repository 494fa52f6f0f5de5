"""Rank 0's side of merging: messages from all ranks in, rows and answers out.

The ledger has no thread and reads no clock. Each rank's messages must arrive in the order sent;
how the ranks' messages interleave does not change what is committed.
"""

from __future__ import annotations

import functools
import math
from typing import Literal

import numpy as np

from steplog._base.formatting import name_ranks
from steplog._base.settings import DEFAULT, Settings
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.ledger.groups import Groups
from steplog.merging.ledger.sources import Sources
from steplog.merging.ledger.timeline import Timeline
from steplog.merging.protocol import messages
from steplog.merging.protocol.messages import DenseSteps, Values
from steplog.merging.protocol.outputs import Merged, Noted, Output, Restarted, Said, Warn

#: A rank is dropped this long after `timeout`, so that a call which has waited for it all that
#: time raises instead of returning a result without it.
_DROP_GRACE = 1.0


class Ledger:
    """Knows where each rank is, and drives the run's timelines and groups.

    Each restart begins another timeline. A rank may be in a later one than the others; only the
    oldest is committed, and it ends when every rank has moved on, closed or been dropped.
    """

    def __init__(
        self,
        world_size: int,
        log_every: int,
        timeout: float,
        warn: Warn,
        settings: Settings = DEFAULT,
    ) -> None:
        self._settings = settings
        self.closed: dict[int, messages.Closed] = {}
        self.dropped: set[int] = set()
        self.heard: set[int] = set()
        self._cut_short: set[int] = set()
        self._world = range(world_size)
        self._log_every = log_every
        self._notice_after = min(timeout, self._settings.patience) / 2
        self._timeout = timeout
        self._warn = warn
        self._out: list[Output] = []
        self._catalog = Catalog(warn)
        self._sources = Sources(self._catalog)
        self.timings = self._catalog.timings
        self._groups = Groups(world_size, warn, self._out, self._store_group, self.timings)
        self._now = 0.0
        self._stale_checked = -math.inf
        #: Timelines by number; the one being committed; the one that each rank is in.
        self._timelines = {0: self._new_timeline(0)}
        self._era = 0
        self._eras = [0] * world_size
        self._restarts: dict[int, dict[int, messages.Restart]] = {}
        self._layouts: dict[int, bytes] = {}
        self._restart_since: float | None = None
        #: For each timeline that has ended, the step that the next went on from.
        self._resumed_at: list[int] = []

    def _new_timeline(self, era: int) -> Timeline:
        fold = functools.partial(self._groups.fold, era)
        return Timeline(
            self._catalog,
            len(self._world),
            self._log_every,
            self._out,
            fold,
            self._settings.patience,
        )

    def grow(self, world_size: int) -> None:
        """Count on more ranks from here on, which begin as this one did."""
        added = [0] * (world_size - len(self._world))
        self._world = self._groups.world = range(world_size)
        self._eras += added
        for timeline in self._timelines.values():
            timeline.passed += added

    @property
    def timeline(self) -> Timeline:
        """The timeline that is being committed."""
        return self._timelines[self._era]

    @property
    def is_clear(self) -> bool:
        """Whether this is a lone rank's, all of whose steps have been handed on."""
        alone = len(self._world) == 1 and len(self._timelines) == 1
        return alone and not self.closed and self._timelines[self._era].is_clear

    def receive(self, rank: int, message: messages.Message, now: float) -> None:
        """Take a rank's next message."""
        self.heard.add(rank)
        era = self._eras[rank]
        # None: a dropped rank is still on steps that a restart has abandoned.
        timeline = self._timelines.get(era)
        # Not in the `match`, which is slow for what a thousand ranks send at every step.
        if type(message) is DenseSteps or (type(message) is Values and message.group is None):
            if type(message) is DenseSteps:
                message.layout = self._layouts[rank] = message.layout or self._layouts[rank]
            if message.specs:
                self._declare(rank, message)
            if timeline is not None:
                timeline.add_steps(rank, message)
                self.dropped.discard(rank)
            return
        match message:
            case Values(group=messages.GroupId() as group):
                self._groups.add_values(rank, era, group, message)
            case messages.Left():
                self._groups.leave(rank, era, message, now)
            case messages.Release():
                self._groups.release(rank, message.group)
            case messages.Write():
                self._sources.claim(message.values, "write()", rank)
                message.values = self._sources.kept(message.values, "write()")
                if not self._abandoned(era, message.step):
                    (timeline or self.timeline).add_extra(rank, message.after, message, now)
            case messages.Text():
                self._out.append(Said(rank, message))
            case messages.Note():
                self._out.append(Noted(rank, message))
            case messages.Ask(group=messages.GroupId() as group):
                self._groups.ask(rank, group, message, now)
            case messages.Ask():
                (timeline or self.timeline).ask(rank, message, now)
            case messages.Restart():
                self._restart(rank, message)
            case messages.Closed():
                self.closed[rank] = message
                self._groups.release_all(rank)
                if message.cut_short:
                    self._cut_short.add(rank)
                if message.error is not None:
                    self._out.append(Said(rank, message.error))

    def _declare(self, rank: int, message: Values | DenseSteps) -> None:
        for spec in message.specs:
            self._catalog.declare(spec, rank)
        self._sources.claim([spec.name for spec in message.specs], "a meter", rank)

    def _restart(self, rank: int, message: messages.Restart) -> None:
        self._eras[rank] = era = self._eras[rank] + 1
        if era > self._era:
            self._restarts.setdefault(era, {})[rank] = message
            self._catalog.totals_restart_at = None  # What is declared now follows this restart.
            if era not in self._timelines:
                self._timelines[era] = self._new_timeline(era)
        if era >= self._era:
            self._timelines[era].arrive(rank, message.step)

    def _abandoned(self, era: int, step: int) -> bool:
        """Say whether a point comes too late: for an attempt that ended, and is hidden there."""
        return any(step > resumed for resumed in self._resumed_at[era:])

    def _store_group(self, row: Merged, era: int, rank: int) -> None:
        step = int(row.steps[0])
        if self._abandoned(era, step) or not self._sources.keep_group(row, rank):
            return
        if row.provisional:
            self._out.append(row)
        else:
            self._timelines.get(era, self.timeline).add_extra(rank, step, row, self._now)

    def awaited(self, what: Literal["close", "groups"]) -> list[int]:
        """Return the ranks that have yet to close, or to leave a group that others have left."""
        if what == "groups":
            return sorted(self._groups.awaited(self.closed))
        return [
            rank for rank in self._world if rank not in self.closed and rank not in self.dropped
        ]

    def failure(self) -> messages.Closed | None:
        """Return how the first rank to close in trouble did."""
        return next((said for said in self.closed.values() if said.status != "finished"), None)

    def drop(self, ranks: list[int], why: str) -> None:
        """Stop waiting for `ranks`, until they send more steps."""
        ranks = [rank for rank in ranks if rank not in self.dropped and rank not in self.closed]
        self.dropped.update(ranks)
        if ranks:
            self._warn(
                f"dropped {ranks}",
                f"Going on without {name_ranks(ranks)}: {why}. Rows hold the other ranks' values "
                f"and record who is missing.{self._advice(ranks)}",
            )

    def _advice(self, ranks: list[int]) -> str:
        if silent := [rank for rank in ranks if rank not in self.heard]:
            return (
                f" Nothing has come from {name_ranks(silent)}: open the Run on every rank and "
                "start torch.distributed, or pass local=True to Run()."
            )
        return ""

    @np.errstate(all="ignore")
    def advance(self, now: float) -> list[Output]:
        """Commit what is complete, and return all that is to be stored or answered."""
        self._now = now
        self._advance_groups(now)
        while self._advance_timeline(now):
            self._advance_groups(now)  # A rank may just have been dropped.
            self._next_timeline()
        for era, timeline in self._timelines.items():
            self._bound(era, timeline)
            self._send_notices(timeline, now)
        out = self._out.copy()
        self._out.clear()
        return out

    @np.errstate(all="ignore")
    def finish(self, now: float, time: float) -> list[Output]:
        """End the run, once rank 0 has closed and no rank is awaited. `time` is the wall clock."""
        out = self.advance(now)
        self.timeline.end(self._missing(self.timeline.committed), time, self.closed[0].elapsed)
        return out + self._out

    def _missing(self, step: int) -> tuple[int, ...]:
        """Return the ranks that are given up, or were cut short, before `step`."""
        passed = self.timeline.passed
        gone = self.dropped | self._cut_short
        return tuple(sorted(rank for rank in gone if passed[rank] < step))

    def counted_on(self) -> list[int]:
        """Return the ranks that a step waits for."""
        if not self.closed and not self.dropped and not self._restarts:
            return list(self._world)
        return [
            rank
            for rank in self._world
            if self._eras[rank] > self._era or not (rank in self.closed or rank in self.dropped)
        ]

    def _advance_groups(self, now: float) -> None:
        self._groups.advance(
            now,
            self._era,
            self.closed,
            self.dropped,
            notice_after=self._notice_after,
            patience=self._settings.patience,
            give_up_after=self._timeout + _DROP_GRACE,
        )

    def _advance_timeline(self, now: float) -> bool:
        """Commit the oldest timeline as far as it goes; say whether it has ended."""
        timeline = self.timeline
        passed, ranks = timeline.passed, self.counted_on()
        frontier = min(map(passed.__getitem__, ranks), default=timeline.top)
        # Rows name a rank as missing from the step after the last that it finished before failing.
        for stop in sorted({passed[rank] for rank in self._cut_short}):
            if timeline.committed < stop < frontier:
                timeline.commit(stop, self._missing(stop), now)
        timeline.commit(frontier, self._missing(frontier), now)

        moved = self._restarts.get(self._era + 1, {})
        if moved:
            staying = [rank for rank in ranks if rank not in moved]
            if not staying:
                return True
            if self._await_restart(staying, now):
                return self._advance_timeline(now)
        oldest = timeline.oldest_incomplete(frontier, now)
        if oldest is None or oldest[1] < min(self._settings.patience, self._timeout):
            return False
        step, waited = oldest
        behind = [rank for rank in ranks if passed[rank] < step and rank not in moved]
        if behind and waited >= self._timeout + _DROP_GRACE:
            first = min(map(passed.__getitem__, behind)) + 1
            self.drop(behind, f"step {first} has waited more than {self._timeout:g} s")
            return self._advance_timeline(now)
        if behind and waited >= self._settings.patience and now - self._stale_checked >= 0.5:
            self._stale_checked = now
            self._warn(
                f"behind {behind}",
                f"Step {passed[behind[0]] + 1} has waited {waited:.0f} s for {name_ranks(behind)}. "
                f"Rows are stored provisionally until it is complete.{self._advice(behind)}",
            )
            limit = min((passed[rank] for rank in moved), default=math.inf)
            timeline.store_provisionally(now, limit, ranks)
        return False

    def _await_restart(self, staying: list[int], now: float) -> bool:
        """Wait for the ranks that have not restarted; say whether they were dropped just now."""
        self._restart_since = now if self._restart_since is None else self._restart_since
        why = "every rank must call load_state_dict() or rewind(), and only others did"
        if now - self._restart_since >= self._timeout + _DROP_GRACE:
            self.drop(staying, why)
            return True
        if now - self._restart_since >= self._settings.patience:
            self._warn(f"restart {staying}", f"No rows until {name_ranks(staying)} resumes: {why}.")
        return False

    def _next_timeline(self) -> None:
        old = self._timelines.pop(self._era)
        self._era += 1
        self._restart_since = None
        restarts = self._restarts.pop(self._era)
        if late := [rank for rank in self.closed if rank not in restarts and rank != 0]:
            self._warn(
                f"restart {late}",
                f"{name_ranks(late)} closed the run without calling load_state_dict() or rewind(). "
                "Rows after the restart hold the other ranks' values.",
            )
        old.end(tuple(sorted(self.dropped)), old.windows.now.time, last=False)
        for question in old.questions.values():
            self._out.append(question.answer(error="the other ranks went back to a checkpoint"))
        lowest = restarts[min(restarts)]
        self._groups.abandon(self._era - 1, lowest.step, self.closed)
        self._resumed_at.append(lowest.step)
        self._out.append(Restarted(lowest.step))
        if others := [rank for rank, restart in restarts.items() if restart.step != lowest.step]:
            self._warn(
                f"resumed apart {self._era}",
                f"{name_ranks(others)} did not resume at step {lowest.step}, as rank "
                f"{min(restarts)} did. Values for steps up to it are ignored; load the same "
                "checkpoint on every rank.",
            )
        if lowest.meters is None and lowest.step and not self._restarts:
            self._catalog.totals_restart_at = lowest.step
            for spec in self._catalog.specs:
                self._catalog.warn_of_restarted_total(spec)
        self.timeline.resume(lowest.step, lowest.meters)

    def _bound(self, era: int, timeline: Timeline) -> None:
        if timeline.tables.size > self._settings.max_backlog // 16:
            timeline.spill_tables()
        if timeline.backlog.size > self._settings.max_backlog:
            self._warn(
                "backlog",
                "Too many steps are waiting for a slow or absent rank, so they are coalesced into "
                "wider rows. Totals stay exact.",
            )
            ends = timeline.backlog.coalesce(8, self._log_every, self._catalog.by_key)
            self._groups.coalesce(era, ends)

    def _send_notices(self, timeline: Timeline, now: float) -> None:
        for (step, _), question in timeline.questions.items():
            if now - question.since >= self._notice_after:
                ranks = self.counted_on()
                if timeline is self.timeline:
                    awaited = [rank for rank in ranks if timeline.passed[rank] < step]
                else:
                    awaited = [rank for rank in ranks if self._eras[rank] == self._era]
                self._out += question.notice(tuple(awaited))
