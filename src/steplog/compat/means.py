"""The mean, low and high of the values that one name is given at one step."""

from __future__ import annotations

from typing import NamedTuple

from steplog.merging.protocol.outputs import Warn

#: Points are remembered in two generations of this many, besides each name's highest step.
GENERATION = 2**15


class StepTally(NamedTuple):
    """As in a meter's cell, NaN counts as the highest value."""

    step: int
    values: int
    total: float
    low: float
    high: float

    def plus(self, value: float) -> StepTally:
        low = value if value < self.low or self.low != self.low else self.low
        high = value if value > self.high or value != value else self.high
        return StepTally(self.step, self.values + 1, self.total + value, low, high)


class StepMeans:
    """It holds nothing back: each value gives the point so far, which replaces the stored one."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._newest: dict[str, StepTally] = {}
        self._recent: dict[tuple[str, int], StepTally] = {}
        self._older: dict[tuple[str, int], StepTally] = {}
        self._has_forgotten = False

    def add(self, name: str, step: int, value: float) -> StepTally:
        newest, alone = self._newest.get(name), StepTally(step, 1, value, value, value)
        if newest is None or step > newest.step:
            if newest is not None:
                self._remember(name, newest)
            tally = self._newest[name] = alone
        elif step == newest.step:
            tally = self._newest[name] = newest.plus(value)
        else:
            known = self._recent.get((name, step)) or self._older.get((name, step))
            if known is None and self._has_forgotten:
                self._warn(
                    "forgotten step",
                    f"{name!r} went back to step {step:,}, more than {GENERATION:,} points ago. "
                    "If it had a value there, the new one replaces it instead of joining its "
                    "mean. Pass a step that counts through the whole run.",
                )
            self._remember(name, tally := known.plus(value) if known else alone)
        return tally

    def _remember(self, name: str, tally: StepTally) -> None:
        if len(self._recent) >= GENERATION:
            self._has_forgotten |= bool(self._older)
            self._older, self._recent = self._recent, {}
        self._recent[name, tally.step] = tally
