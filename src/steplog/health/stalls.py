"""A run that has stopped taking steps: who is behind, and what every rank is doing."""

from __future__ import annotations

import statistics
import sys
import threading
import traceback
from collections import Counter, deque
from collections.abc import Sequence

from steplog._base.escaping import encodable
from steplog._base.formatting import name_ranks
from steplog.health.finding import Finding
from steplog.health.notes import Whereabouts

#: A pause is a stall after at least `stall_floor` seconds, this many times the usual step, and
#: twice the longest pause that has ended well. Compiling and saving may take `SLOW` times as long.
TIMES_USUAL, SLOW = 10.0, 20.0
#: Seconds that the ranks have to say where they are.
ANSWER_WITHIN = 5.0

_SLOW_FILES = (
    "torch/_dynamo/convert_frame",
    "torch/_inductor/compile_fx",
    "torch/serialization",
    "torch/distributed/checkpoint/",
    "jax/_src/compiler",
)
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd")
_MAX_FRAMES, _MAX_THREADS = 60, 16


def whereabouts(stepper: int, in_group: bool) -> Whereabouts:
    """Describe this process's threads, the one that takes the steps first."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    parts: list[str] = []
    files: set[str] = set()
    for ident in sorted(frames, key=lambda ident: ident != stepper):
        name = names.get(ident, "(native)")
        if len(parts) < _MAX_THREADS and (ident == stepper or not name.startswith("steplog")):
            stack = traceback.extract_stack(frames[ident])
            if ident == stepper:
                files = {frame.filename.replace("\\", "/") for frame in stack}
            parts.append(f"Thread {name}:\n{''.join(traceback.format_list(stack[-_MAX_FRAMES:]))}")

    def inside(places: Sequence[str]) -> bool:
        return any(place in file for file in files for place in places)

    excuse = "group" if in_group or inside(_DEBUGGERS) else "slow" if inside(_SLOW_FILES) else ""
    return Whereabouts(encodable("".join(parts)), excuse)


class Stalls:
    """Rank 0's side. It is told the time, so that a test need not wait."""

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._step: int | None = None
        self._since = self._ended = 0.0
        self._gaps: deque[float] = deque(maxlen=101)
        self._longest = 0.0
        self._ask_at: float | None = None
        self._asked_at: float | None = None
        self._answers: dict[int, Whereabouts] = {}

    def _limit(self) -> float:
        return max(self._floor, TIMES_USUAL * statistics.median(self._gaps), 2 * self._longest)

    def must_ask(self, step: int, now: float, ended: float | None = None) -> bool:
        """Take the step that all ranks have finished; say whether to ask them where they are.

        `ended` is when it did, on any one clock. Without it, that is taken to be `now`.
        """
        if step != self._step:
            before, self._ended = self._ended, now if ended is None else ended
            if self._step is not None and step > self._step:
                gap = (now - self._since) / (step - self._step)
                # Not the first step, which holds the start-up; nor a pause that has been reported.
                if self._gaps and self._ask_at is not None:
                    self._longest = max(self._longest, gap)
                self._gaps.append(min(max(self._ended - before, 0) / (step - self._step), 2 * gap))
            self._step, self._since, self._asked_at = step, now, None
            self._ask_at = now + self._limit() if self._gaps else None
        if self._ask_at is None or now < self._ask_at or self._asked_at is not None:
            return False
        self._asked_at, self._answers = now, {}
        return True

    def add(self, rank: int, answer: Whereabouts) -> None:
        if self._asked_at is not None:
            self._answers[rank] = answer

    @property
    def is_asking(self) -> bool:
        return self._asked_at is not None

    def verdict(self, passed: dict[int, int], top: int, now: float) -> Finding | None:
        """Return the stall once the answers are in, given each open rank's step and the highest."""
        if self._asked_at is None or self._step is None:
            return None
        silent = [rank for rank in passed if rank not in self._answers]
        if silent and now - self._asked_at < ANSWER_WITHIN:
            return None
        self._asked_at, paused, limit = None, now - self._since, self._limit()
        excuses = {answer.excuse for answer in self._answers.values()}
        if "group" in excuses or ("slow" in excuses and paused < SLOW * limit):
            self._ask_at = now + limit
            return None
        self._ask_at = None
        lowest = min(passed.values())
        behind = [rank for rank, step in passed.items() if step == lowest < top]
        odd = self._odd_ones()
        usual = statistics.median(self._gaps)
        message = (
            f"Step {self._step + 1} has not ended after {paused:,.0f} s; steps take {usual:.3g} s."
        )
        for ranks, what in (
            (behind, "Behind the others"),
            (silent, "Not answering, so dead or holding the GIL"),
            (odd, "Somewhere else in the code than most"),
        ):
            message += f" {what}: {name_ranks(ranks)}." if ranks else ""
        message += " The stacks are in the run's events."
        stacks = {rank: answer.stack for rank, answer in sorted(self._answers.items())}
        suspects = tuple(sorted(behind or silent or odd))
        return Finding("stall", self._step, suspects, message, stacks=stacks)

    def _odd_ones(self) -> list[int]:
        """Return the ranks whose first thread is not where more than half of the ranks' are."""
        places = {rank: each.stack.split("\nThread ")[0] for rank, each in self._answers.items()}
        for place, count in Counter(places.values()).most_common(1):
            if 2 * count > len(places):
                return [rank for rank in places if places[rank] != place]
        return []
