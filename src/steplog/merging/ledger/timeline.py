"""The steps of a run from its start, or from a restart, on rank 0.

Invariants: `committed` never passes a step that a rank still counted on has not passed, nor the
step of an unanswered request; so a request sees exactly the steps that its asker had finished.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steplog.merging.kernels import marks
from steplog.merging.kernels.backlog import Backlog, Batch, join
from steplog.merging.kernels.cells import Floats
from steplog.merging.kernels.dense import DenseBacklog
from steplog.merging.ledger import checkpoint
from steplog.merging.ledger.asks import WaitingAsk
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.ledger.windows import Moment, Windows
from steplog.merging.protocol.messages import Answer, Ask, DenseSteps, Topic, Values, Write
from steplog.merging.protocol.outputs import AddressedAnswer, Begun, Merged, Output

#: Seconds for which another rank's write or local group waits for a lower rank's of that name.
_WRITE_GRACE = 0.2


class _Trailing(NamedTuple):
    """A group's row or a `write`, which follows the row of step `after`."""

    after: int
    rank: int
    order: int
    since: float
    output: Merged | Write


class Timeline:
    """Commits steps in order, and stores provisionally those that stay incomplete."""

    def __init__(
        self,
        catalog: Catalog,
        world_size: int,
        log_every: int,
        out: list[Output],
        on_commit: Callable[[int, Floats | None], None],
        patience: float,
    ) -> None:
        """`on_commit` gets each new commit point and, if steps were coalesced, their spans."""
        self.windows = Windows(catalog)
        self.backlog = Backlog()
        self.tables = DenseBacklog()
        #: Each rank's last finished step, and the highest of them.
        self.passed = [0] * world_size
        self.top = 0
        self.questions: dict[tuple[int, str], WaitingAsk] = {}
        self._log_every, self._patience = log_every, patience
        self._out = out
        self._on_commit = on_commit
        self._begun: Begun | None = Begun(None, None)
        #: When each new highest step was first seen, for those not yet complete.
        self._seen: deque[tuple[int, float]] = deque()
        self._shadow: Windows | None = None
        self._extras: list[_Trailing] = []
        self._order = itertools.count()
        self._has_extras = False
        self._writers: dict[int, dict[tuple[int, str], int]] = {}

    @property
    def committed(self) -> int:
        return self.windows.now.step

    @property
    def is_clear(self) -> bool:
        """Whether a step has been committed, and nothing waits or lies in the open window."""
        windows = self.windows
        waits = self._begun or self.backlog or self.questions or self._extras
        return not waits and windows.start.step == self.top and not windows.open_cells.size

    def pass_over(self, moment: Moment) -> None:
        """Go on after a step of a lone rank, whose row was made elsewhere."""
        self.windows.start = self.windows.now = moment
        self.passed[0] = self.top = moment.step

    def resume(self, step: int, meters: str | None) -> None:
        """Go on from a checkpoint, before anything is committed."""
        catalog = self.windows.catalog
        if meters is None:
            self.windows = Windows(catalog, now=Moment(step), start=Moment(step))
        else:
            self.windows = checkpoint.load(meters, step, catalog)
        start = self.windows.start.step
        self._begun = Begun(step, start if start < step else None)

    def arrive(self, rank: int, step: int) -> None:
        self.passed[rank] = step
        self.top = max(self.top, step)

    def add_steps(self, rank: int, message: Values | DenseSteps) -> None:
        self.passed[rank] = passed = message.passed
        if passed > self.top:
            self.top = passed
        if isinstance(message, DenseSteps):
            self.tables.add(message.layout, message.lines)
        else:
            self.backlog.add_message(message)

    def spill_tables(self) -> None:
        """Move the tables to the backlog, which can hold, coalesce and look into many steps."""
        self.backlog.add(self.tables.take(self.committed))

    def add_extra(self, rank: int, after: int, output: Merged | Write, now: float) -> None:
        self._has_extras = True
        heapq.heappush(self._extras, _Trailing(after, rank, next(self._order), now, output))

    def ask(self, rank: int, message: Ask, now: float) -> None:
        key = (self.passed[rank], message.token)
        self.questions.setdefault(key, WaitingAsk(message.token, message.topic, now))
        self.questions[key].ranks.append(rank)

    def oldest_incomplete(self, frontier: int, now: float) -> tuple[int, float] | None:
        """Return a step beyond `frontier` that has waited longest, and for how long."""
        if self.top > (self._seen[-1][0] if self._seen else frontier):
            self._seen.append((self.top, now))
        while self._seen and self._seen[0][0] <= frontier:
            self._seen.popleft()
        return (self._seen[0][0], now - self._seen[0][1]) if self._seen else None

    def commit(self, frontier: int, missing: tuple[int, ...], now: float) -> None:
        """Commit up to `frontier`, pausing at each request to answer it."""
        for step, token in sorted(key for key in self.questions if key[0] <= frontier):
            self._commit(step, missing, exactly=True)
            self.release_extras(math.inf, upto=step)
            question = self.questions.pop((step, token))
            self._out.append(
                AddressedAnswer(question.ranks, question.topic, self.answer(question.topic, token))
            )
        self._commit(frontier, missing, exactly=False)
        self.release_extras(now)

    @np.errstate(all="ignore")
    def answer(self, topic: Topic, token: str = "") -> Answer:
        """Return the answer as of the commit point."""
        answer = Answer(token, step=self.committed)
        if topic in ("compute", "final"):
            answer.values = checkpoint.dump_values(self.windows.compute())
        if topic in ("state", "final"):
            answer.meters = checkpoint.dump(self.windows)
        return answer

    def _commit(self, upto: int, missing: tuple[int, ...], *, exactly: bool) -> None:
        if upto <= self.committed:
            return
        batch = self.backlog.pop(upto).between(self.committed, math.inf)
        if self.tables.size:
            # Coalesced spans are merged over time first, for which the ranks must still be apart.
            merge = not batch.marks[marks.WIDE].any()
            batch = join([batch, self.tables.take(self.committed, upto, merge=merge)])
        rows, spans = self._add(self.windows, batch, upto, exactly=exactly)
        self.backlog.add(batch.between(self.committed, math.inf))
        self._on_commit(self.committed, spans)
        if self._shadow is not None and self._shadow.now.step <= self.committed:
            self._shadow = None
        if rows is not None:
            rows.missing = missing
            self._out.append(rows)

    def _add(
        self, windows: Windows, batch: Batch, upto: int, *, exactly: bool
    ) -> tuple[Merged | None, Floats | None]:
        """Add as many of the batch's steps up to `upto` as coalesced spans allow."""
        ends = marks.possible_ends(batch.marks)
        ends = ends[: ends.searchsorted(upto, "right")]
        if exactly and upto not in ends and upto in batch.marks[marks.STEP]:
            ends = np.append(ends, upto)
        if not len(ends):
            return None, None
        if self._begun is not None:
            self._out.append(self._begun)
            self._begun = None
        wide = batch.marks[marks.WIDE].any()
        batch = batch.between(-1, ends[-1])
        if wide:
            batch = batch.widened(ends, windows.catalog.by_key)
        steps = marks.settle(batch.marks, ends, windows.now.step)
        see = self._out.append if self._log_every > 1 and windows is self.windows else None
        return windows.add_steps(batch, steps, self._log_every, see), ends if wide else None

    def store_provisionally(self, now: float, limit: float, behind: list[int]) -> None:
        """Store the steps up to `limit` that have waited too long, with the values there are."""
        stale = max(
            (step for step, since in self._seen if now - since >= self._patience), default=0
        )
        upto = int(min(stale, limit))
        done = (self._shadow or self.windows).now.step
        if upto <= done:
            return
        self._shadow = self._shadow or self.windows.fork()
        self.spill_tables()
        batch = self.backlog.peek(done, math.inf)
        rows, _ = self._add(self._shadow, batch, upto, exactly=False)
        if rows is not None:
            rows.provisional = True
            rows.missing = tuple(rank for rank in behind if self.passed[rank] < upto)
            self._out.append(rows)

    def release_extras(self, now: float, upto: float = math.inf) -> None:
        """Hand on the groups' rows and writes whose turn has come, or that have waited too long."""
        while self._extras and self._extras[0].after <= upto:
            after, rank, _, since, output = self._extras[0]
            if after > self.committed:
                wait = self._patience
            elif after == self.committed and rank:
                wait = _WRITE_GRACE
            else:
                wait = 0
            if now - since < wait:
                break
            heapq.heappop(self._extras)
            if isinstance(output, Write):
                kept = output.values = self._unrepeated(rank, after, output.step, output.values)
            else:
                output.keep(kept := self._unrepeated(rank, after, after, output.values[0]))
            if kept:
                self._out.append(output)
        for after in [after for after in self._writers if after < self.committed]:
            del self._writers[after]

    def _unrepeated(
        self, rank: int, after: int, step: int, values: dict[str, Any]
    ) -> dict[str, Any]:
        """When several ranks store one name at one step, keep the lowest rank's value."""
        if len(self.passed) == 1:
            return values
        writers = self._writers.setdefault(after, {})
        kept = {}
        for name, value in values.items():
            if rank <= writers.get((step, name), rank):
                writers[step, name], kept[name] = rank, value
        return kept

    def end(
        self, missing: tuple[int, ...], time: float, seconds: float = 0.0, *, last: bool = True
    ) -> None:
        """Write the rows of the open window and of an unfinished step, which took `seconds`.

        The window stays open, for a `state_dict()` that comes later. `last` says that no
        restart follows.
        """
        # A loaded window without a step of its own belongs to a training that goes on elsewhere,
        # unless nothing at all was left to do: a kill may have come just after the last checkpoint.
        is_ours = self._begun is None or (last and not self._has_extras)
        ended = self.windows.fork()
        if (row := ended.end_window()) is not None and is_ours:
            row.closing, row.missing = True, missing
            self._out.append(row)
        self.release_extras(math.inf)
        step = self.committed + 1
        # A rank that finished this step too has had it abandoned by the others' restart.
        ranks = {rank for rank, passed in enumerate(self.passed) if passed == self.committed}
        if unfinished := self.backlog.pop().between(self.committed, step).of_ranks(ranks):
            ended.add_to_open(unfinished)
            ended.now = Moment(step, time, ended.now.clock + seconds)
            if (row := ended.end_window()) is not None:
                row.missing = missing
                self._out.append(row)
