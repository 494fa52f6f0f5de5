"""Groups on rank 0: who has left them, their results, and who may still ask for those.

A restart makes step numbers repeat, so a step is known here by its number and its *era*: how many
restarts its rank had made. A group's row belongs to the latest era and step at which it was left.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection

import msgspec

from steplog._base.formatting import name_ranks
from steplog.merging.kernels.backlog import Backlog, Batch
from steplog.merging.kernels.cells import Floats
from steplog.merging.ledger import checkpoint
from steplog.merging.ledger.asks import WaitingAsk
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.ledger.windows import Moment, Windows
from steplog.merging.protocol.messages import Ask, GroupId, Left, Values
from steplog.merging.protocol.outputs import Merged, Output, Warn


class _OpenGroup(msgspec.Struct):
    windows: Windows
    #: By era.
    backlogs: defaultdict[int, Backlog] = msgspec.field(
        default_factory=lambda: defaultdict(Backlog)
    )
    left: dict[int, Left] = {}
    #: The era and step of its row, as far as the ranks that have left tell.
    place: tuple[int, int] = (0, 0)
    first_left: float = math.inf
    #: Ranks that have left and may yet ask for the result.
    holders: set[int] = msgspec.field(default_factory=set)
    question: WaitingAsk | None = None
    stored_provisionally: bool = False


class _Result(msgspec.Struct):
    windows: Windows | None
    error: str
    holders: set[int]
    _json: str = ""

    def json(self) -> str:
        if self.windows is not None:
            self._json, self.windows = checkpoint.dump_values(self.windows.compute()), None
        return self._json


class Groups:
    """Completes groups. A result is kept until each rank has fetched or released it."""

    def __init__(
        self,
        world_size: int,
        warn: Warn,
        out: list[Output],
        store: Callable[[Merged, int, int], None],
        timings: set[str],
    ) -> None:
        """`store` takes a group's row, its era, and the lowest rank that left the group."""
        self.world = range(world_size)
        self._warn = warn
        self._out = out
        self._store = store
        self._timings = timings
        self._open: dict[GroupId, _OpenGroup] = {}
        self._results: dict[GroupId, _Result] = {}
        #: By path, the last entry that was completed without some rank.
        self._given_up: dict[str, int] = {}

    def _find(self, group: GroupId) -> _OpenGroup | None:
        if group not in self._open:
            if group.owner < 0 and group.entry <= self._given_up.get(group.path, 0):
                return None
            catalog = Catalog(self._warn, f"{group.path}/", self._timings)
            self._open[group] = _OpenGroup(Windows(catalog))
        return self._open[group]

    def add_values(self, rank: int, era: int, group: GroupId, message: Values) -> None:
        if (state := self._find(group)) is not None:
            for spec in message.specs:
                state.windows.catalog.declare(spec, rank)
            state.backlogs[era].add_message(message)

    def leave(self, rank: int, era: int, message: Left, now: float) -> None:
        if (state := self._find(message.group)) is not None:
            state.left[rank] = message
            state.place = max(state.place, (era, message.step))
            state.first_left = min(state.first_left, now)
            if not message.failed:
                state.holders.add(rank)

    def ask(self, rank: int, group: GroupId, message: Ask, now: float) -> None:
        question = WaitingAsk(message.token, message.topic, now)
        if (state := self._open.get(group)) is not None:
            state.question = state.question or question
            state.question.ranks.append(rank)
            return
        question.ranks.append(rank)
        result = self._results.get(group)
        if result is None or rank not in result.holders:
            error = f"it was completed without rank {rank}, which left it too late"
            self._out.append(question.answer(error=error))
        else:
            self._out.append(question.answer(result.json(), error=result.error))

    def release(self, rank: int, group: GroupId) -> None:
        if (state := self._open.get(group)) is not None:
            state.holders.discard(rank)
        elif (result := self._results.get(group)) is not None:
            result.holders.discard(rank)
            if not result.holders:
                del self._results[group]

    def release_all(self, rank: int) -> None:
        for group in [*self._open, *self._results]:
            self.release(rank, group)

    def fold(self, era: int, upto: int, ends: Floats | None) -> None:
        """Merge the committed steps of groups that stay open over steps, to keep them small."""
        for state in self._open.values():
            for ended in sorted(each for each in state.backlogs if each < era):
                state.windows.add_to_open(state.backlogs.pop(ended).pop())
            if (backlog := state.backlogs.get(era)) and (batch := backlog.take(upto)):
                state.windows.add_to_open(self._widened(state, batch, ends))

    def coalesce(self, era: int, ends: Floats) -> None:
        for state in self._open.values():
            if backlog := state.backlogs.get(era):
                backlog.add(self._widened(state, backlog.pop(), ends))

    def abandon(self, era: int, step: int, closed: Collection[int]) -> None:
        """Store, while their attempt lasts, the incomplete groups that `era` left after `step`."""
        for group, state in self._open.items():
            failed = any(left.failed for left in state.left.values())
            if state.place[0] <= era and state.place[1] > step and not failed:
                self._end(state, self._absent(group, state, closed), provisional=True)

    @staticmethod
    def _widened(state: _OpenGroup, batch: Batch, ends: Floats | None) -> Batch:
        return batch if ends is None else batch.widened(ends, state.windows.catalog.by_key)

    def _absent(
        self, group: GroupId, state: _OpenGroup, closed: Collection[int]
    ) -> tuple[int, ...]:
        entering = self.world if group.owner < 0 else [group.owner]
        return tuple(rank for rank in entering if rank not in state.left and rank not in closed)

    def awaited(self, closed: Collection[int]) -> set[int]:
        """Return the ranks that some group is waiting for."""
        waiting = (item for item in self._open.items() if item[1].left)
        return {rank for group, state in waiting for rank in self._absent(group, state, closed)}

    def advance(
        self,
        now: float,
        era: int,
        closed: Collection[int],
        dropped: set[int],
        *,
        notice_after: float,
        patience: float,
        give_up_after: float,
    ) -> None:
        """Complete the groups that can be. `era` is the one being committed."""
        for group, state in list(self._open.items()):
            absent = self._absent(group, state, closed)
            waited = now - state.first_left
            failed = [rank for rank, left in state.left.items() if left.failed]
            error = f"{name_ranks(failed)} left it by an exception" if failed else ""
            if state.left and (dropped.issuperset(absent) or waited >= give_up_after):
                del self._open[group]
                self._complete(group, state, absent, error)
                continue
            if failed:
                if state.question is not None:
                    self._out.append(state.question.answer(error=error))
                    state.question = None
                continue
            if waited >= patience and not state.stored_provisionally and state.place[0] <= era:
                state.stored_provisionally = True
                self._end(state, absent, provisional=True)
            if state.question is not None and now - state.question.since >= notice_after:
                self._out += state.question.notice(absent)

    def _complete(
        self, group: GroupId, state: _OpenGroup, absent: tuple[int, ...], error: str
    ) -> None:
        if absent:
            self._given_up[group.path] = max(group.entry, self._given_up.get(group.path, 0))
            self._warn(
                f"group {group.path}",
                f'{name_ranks(absent)} did not leave the group "{group.path}"; its result is that '
                "of the other ranks. If only some ranks enter it, pass local=True to group().",
            )
        if not error:
            self._end(state, absent, provisional=False)
        result = _Result(None if error else state.windows, error, state.holders)
        if state.question is not None:
            self._out.append(state.question.answer(result.json(), error=error))
        if result.holders:
            self._results[group] = result

    def _end(self, state: _OpenGroup, absent: tuple[int, ...], *, provisional: bool) -> None:
        windows = state.windows.fork() if provisional else state.windows
        for _, backlog in sorted(state.backlogs.items()):
            windows.add_to_open(backlog.peek(-1, math.inf))
        lowest = state.left[min(state.left)]
        era, step = state.place
        windows.now = Moment(step, lowest.time, lowest.seconds)
        if (row := windows.end_window()) is not None:
            row.from_group, row.provisional, row.missing = True, provisional, absent
            self._store(row, era, min(state.left))
