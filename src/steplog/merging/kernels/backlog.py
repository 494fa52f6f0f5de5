"""Values that wait, on a rank to be sent or on rank 0 for the other ranks."""

from __future__ import annotations

import heapq
import itertools
import math

import msgspec
import numpy as np

from steplog.merging.kernels import cells, marks, objects
from steplog.merging.kernels.cells import Cells, Floats
from steplog.merging.kernels.marks import Marks
from steplog.merging.protocol.messages import State, Values
from steplog.merging.protocol.specs import Spec

#: What Python spends on holding one message, whatever its size.
_OVERHEAD = 400


class Batch(msgspec.Struct):
    """Cells (with keys in ID), marks and states, from any steps and ranks."""

    cells: Cells = msgspec.field(default_factory=cells.NO_CELLS.copy)
    marks: Marks = msgspec.field(default_factory=marks.NO_MARKS.copy)
    states: list[State] = []

    def __bool__(self) -> bool:
        return bool(self.cells.size or self.marks.size or self.states)

    def between(self, after: float, upto: float) -> Batch:
        """Return the part whose steps lie after `after` and no later than `upto`."""

        def cut(array: Floats, steps: Floats) -> Floats:
            keep = (steps > after) & (steps <= upto)
            return array if keep.all() else array.compress(keep, axis=1)

        return Batch(
            cut(self.cells, self.cells[cells.STEP]),
            cut(self.marks, self.marks[marks.STEP]),
            [state for state in self.states if after < state.step <= upto],
        )

    def of_ranks(self, ranks: set[int]) -> Batch:
        """Return the values of some ranks, without marks."""
        theirs = np.isin(self.cells[cells.RANK], list(ranks))
        states = [state for state in self.states if state.rank in ranks]
        return Batch(self.cells.compress(theirs, axis=1), states=states)

    def widened(self, ends: Floats, specs: dict[int, Spec]) -> Batch:
        """Return the batch with each rank's steps merged into spans that stop at `ends`."""
        states = objects.widen(self.states, ends.tolist(), specs)
        return Batch(cells.widen(self.cells, ends), self.marks, states)

    def first(self) -> int:
        """Return the lowest step that the batch has anything of. It must not be empty."""
        return int(
            min(
                self.cells[cells.STEP].min(initial=math.inf),
                self.marks[marks.PREVIOUS].min(initial=math.inf) + 1,
                *(state.step for state in self.states),
            )
        )

    def size(self) -> int:
        """Return about how many bytes the batch holds."""
        states = sum(len(state.json) + _OVERHEAD for state in self.states)
        return self.cells.nbytes + self.marks.nbytes + states + _OVERHEAD


def _unpack(chunks: list[bytes], fields: int) -> Floats:
    return np.frombuffer(b"".join(chunks)).reshape(-1, fields).T


def join(parts: list[Batch | Values]) -> Batch:
    """Return batches and messages as one batch."""
    batches = [part for part in parts if isinstance(part, Batch)]
    if len(batches) == len(parts) == 1:
        return batches[0]
    packed = [part for part in parts if isinstance(part, Values)]
    all_cells = _unpack([part.cells for part in packed], cells.FIELDS)
    all_marks = _unpack([part.marks for part in packed], marks.FIELDS)
    return Batch(
        np.concatenate([*(batch.cells for batch in batches), all_cells], axis=1),
        np.concatenate([*(batch.marks for batch in batches), all_marks], axis=1),
        [state for part in parts for state in part.states],
    )


class Backlog:
    """Batches and messages, ordered by their first step so that taking never scans the rest."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, int, Batch | Values]] = []
        self._order = itertools.count()
        self.size = 0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, batch: Batch) -> None:
        if batch:
            self._push(batch.first(), batch.size(), batch)

    def add_message(self, message: Values) -> None:
        size = len(message.cells) + len(message.marks) + _OVERHEAD
        for state in message.states:
            size += len(state.json) + _OVERHEAD
        self._push(message.first, size, message)

    def _push(self, first: int, size: int, part: Batch | Values) -> None:
        self.size += size
        heapq.heappush(self._heap, (first, next(self._order), size, part))

    def peek(self, after: float, upto: float) -> Batch:
        """Return a span of steps, and keep it."""
        parts = [
            part
            for first, _, _, part in self._heap
            if first <= upto and (isinstance(part, Batch) or part.passed + 1 > after)
        ]
        return join(parts).between(after, upto)

    def pop(self, upto: float = math.inf) -> Batch:
        """Remove and join all parts that begin at or before `upto`. They may reach beyond it."""
        parts = []
        while self._heap and self._heap[0][0] <= upto:
            _, _, size, part = heapq.heappop(self._heap)
            self.size -= size
            parts.append(part)
        return join(parts)

    def take(self, upto: float) -> Batch:
        """Remove and return the steps up to `upto`."""
        batch = self.pop(upto)
        self.add(batch.between(upto, math.inf))
        return batch.between(-1, upto)

    def coalesce(self, factor: float, log_every: int, specs: dict[int, Spec]) -> Floats:
        """Shrink to about one step in `factor` by merging neighbours; return the steps left."""
        batch = self.pop()
        ends = marks.possible_ends(batch.marks)
        if len(ends) > 1:
            start = batch.marks[marks.PREVIOUS].min()
            steps = factor * (ends[-1] - start) / len(ends)
            ends = marks.last_of_each(ends, aligned_width(steps, log_every))
            batch = batch.widened(ends, specs)
            batch.marks = marks.settle(batch.marks, ends, start)
        self.add(batch)
        return ends


def aligned_width(steps: float, log_every: int) -> int:
    """Round up to `log_every` times a power of two: of two such widths one divides the other."""
    return log_every << max(0, math.ceil(math.log2(steps / log_every)))
