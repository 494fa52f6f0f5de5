"""Meters that read the clock.

A timestamp means nothing in another process, so none is part of a state: only elapsed
nanoseconds are.
"""

import time
from typing import Any

from typing_extensions import Self

from .base import BaseMeter
from .scalars import safe_round, scalar


class _IntervalMeter(BaseMeter):
    """The mean length of intervals in milliseconds; 0 when empty."""

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.elapsed = 0
        self.counter = 0

    def compute(self) -> Any:
        return safe_round(self.elapsed / self.counter / 1e6 if self.counter else 0, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.elapsed += other_state["elapsed"]
        self.counter += other_state["counter"]


class FrequencyMeter(_IntervalMeter):
    """Mean milliseconds between calls of `log`. The first call only starts the clock."""

    _transient = frozenset({"start"})
    start: int | None = None

    def log(self) -> None:
        now = time.perf_counter_ns()
        if self.start is not None:
            self.elapsed += now - self.start
            self.counter += 1
        self.start = now

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.start = None

    def _hand_over(self, successor: Self) -> None:
        successor.start = self.start


class StopwatchMeter(_IntervalMeter):
    """Mean milliseconds from `start` to `end`. Starting again forgets the earlier start."""

    _transient = frozenset({"_start"})
    _start: int | None = None

    def log(self, mode: str) -> None:
        if mode == "start":
            self.start()
        elif mode == "end":
            self.end()
        else:
            raise AssertionError("Unknown mode")

    def start(self) -> None:
        self._start = time.perf_counter_ns()

    def end(self) -> None:
        if self._start is None:
            raise AssertionError("Stopwatch was never started")
        self.elapsed += time.perf_counter_ns() - self._start
        self.counter += 1
        self._start = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._start = None

    def _hand_over(self, successor: Self) -> None:
        successor._start = self._start


class RateMeter(BaseMeter):
    """The sum over ranks per second of the first rank's time; 0 when no time has passed.

    On its own, its clock runs from construction or loading to the latest `log`.
    """

    _transient = frozenset({"_since"})

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.sum: float = 0
        self.elapsed = 0
        self._since = time.perf_counter_ns()

    def log(self, value: Any) -> None:
        self.sum += scalar(value)
        now = time.perf_counter_ns()
        self.elapsed += now - self._since
        self._since = now

    def compute(self) -> Any:
        return safe_round(self.sum * 1e9 / self.elapsed if self.elapsed else 0, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.sum += other_state["sum"]
        self.elapsed = self.elapsed or other_state["elapsed"]

    def _extend(self, later_state: dict[str, Any]) -> None:
        self.sum += later_state["sum"]
        self.elapsed += later_state["elapsed"]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._since = time.perf_counter_ns()
