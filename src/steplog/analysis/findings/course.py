"""One series, point by point: when it spikes, when it has diverged, and when it is back.

A point above the baseline's limit is a spike, and begins an episode. The baseline stands still
until that ends: the series comes back, settles a little higher, or stays far up and has diverged.
A loss may also diverge without a spike, by climbing. Memory does not grow with the series.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from steplog.analysis.findings.baseline import LEVEL, Baseline, Limits, middle
from steplog.analysis.findings.names import Role, may_rise

#: An episode is judged after this many steps, if it has so many points.
LASTING, _FEW = 20, 4
#: It is judged at once if `_FEW` points in a row are this many times too far up.
_EXPLODED = 100.0
#: A climb must exceed this many noises. One will do for a loss that has multiplied its first value
#: by so much within so many points.
_CLIMB_NOISES = 6.0
_AT_ONCE, _FIRST_POINTS = 3.0, 32
_NONE = 0, 0, 0.0


class Reading(NamedTuple):
    """A series at one step: its highest and lowest value on any rank, and the rank of the first."""

    step: int
    high: float
    low: float
    rank: int


class Shift(NamedTuple):
    """A change in a series' state, which became known at step `known`."""

    known: int
    kind: Literal["spike", "diverged", "recovered"]
    #: The episode's first point, the level before it, and the level at `known`.
    onset: Reading
    usual: float
    now: float


@dataclass
class _Episode:
    onset: Reading
    limits: Limits
    has_diverged: bool = False
    points: deque[float] = field(default_factory=lambda: deque(maxlen=LASTING + 1))


class Course:
    def __init__(self, name: str, role: Role) -> None:
        self._role = role
        self._can_climb = role == "loss" and not may_rise(name)
        self._has_moving_target = False
        self._begin()

    def expect_moving_target(self) -> None:
        """From now on only a far larger spike counts, and no climb."""
        self._has_moving_target = self._baseline.has_moving_target = True
        self._can_climb = False

    @property
    def onset(self) -> int | None:
        """The first step of the episode that is going on, if any."""
        return None if self._episode is None else self._episode.onset.step

    @property
    def last_finite(self) -> int:
        """The step of the newest finite point, or -1."""
        return self._step

    def _begin(self) -> None:
        self._baseline = Baseline(self._role)
        self._baseline.has_moving_target = self._has_moving_target
        self._episode: _Episode | None = None
        self._step = -1
        self._first, self._first_step = math.nan, 0
        #: How many of the newest points are non-finite, and the step and value of the first.
        self.nonfinite = _NONE
        #: The lowest level, what counts as near it, and the first point since the last that was.
        self._best = self._near_best = math.inf
        self._left_best: Reading | None = None

    def add(self, readings: Iterable[tuple[int, float, float, int]]) -> list[Shift]:
        """Take `Reading`s in order of step. If the steps go back, the series begins anew."""
        shifts: list[Shift] = []
        for reading in readings:
            step, value = reading[0], reading[1]
            if step == self._step:
                continue
            if not math.isfinite(value):
                count, since, first = self.nonfinite
                self.nonfinite = (count + 1, since, first) if count else (1, step, value)
                continue
            if step < self._step:
                if self._episode is not None and self._episode.has_diverged:
                    shifts.append(Shift(step, "recovered", self._episode.onset, value, value))
                self._begin()
            self._step, self.nonfinite, baseline = step, _NONE, self._baseline
            if self._episode is not None:
                shifts += self._go_on(self._episode, step, value)
                continue
            if value <= self._near_best:
                self._left_best = None
            elif self._left_best is None:
                self._left_best = Reading(*reading)
            if value > baseline.limits.spike:
                baseline.fit()
            if value > baseline.limits.spike:
                self._episode = episode = _Episode(Reading(*reading), baseline.limits)
                episode.points.append(value)
                shifts.append(Shift(step, "spike", episode.onset, baseline.limits.level, value))
            elif baseline.add(value) and self._can_climb:
                shifts += self._look_for_climb(step)
        return shifts

    def _go_on(self, episode: _Episode, step: int, value: float) -> list[Shift]:
        episode.points.append(value)
        points, (level, _, spike, diverged) = list(episode.points), episode.limits
        now, latest = middle(points[-LEVEL:]), points[-_FEW:]
        if episode.has_diverged:
            if now > (level + diverged) / 2:
                return []
            self._end(points[-LEVEL // 2 :])
            return [Shift(step, "recovered", episode.onset, level, now)]
        if len(points) < _FEW:
            return []
        if max(latest) <= spike:
            self._end(latest)
        elif min(latest) - level > _EXPLODED * (diverged - level):
            episode.has_diverged = True
        elif step - episode.onset.step >= LASTING:
            episode.has_diverged = now > diverged
            if not episode.has_diverged:
                self._end(points[1:])
        return [Shift(step, "diverged", episode.onset, level, now)] if episode.has_diverged else []

    def _end(self, ordinary: list[float]) -> None:
        self._episode = None
        for value in ordinary:
            self._baseline.add(value)
        self._baseline.fit()
        if ordinary[-1] <= self._near_best:
            self._left_best = None

    def _look_for_climb(self, step: int) -> list[Shift]:
        """A loss has diverged once it has doubled and given up half of what it had gained."""
        baseline = self._baseline
        level, noise, *_ = baseline.limits
        if baseline.count == 1:
            self._first, self._first_step = level, step
        self._best = best = min(self._best, level)
        far = max((self._first - best) / 2, abs(best))
        self._near_best = best + far / 5
        if level <= best + far or self._left_best is None or baseline.count <= LEVEL or not far:
            return []
        points = list(baseline.points)
        times_first = min(points[-LEVEL:]) / self._first if self._first > 0 else 0.0
        is_at_once = baseline.count <= _FIRST_POINTS and times_first > _AT_ONCE
        is_clear = level - best > noise * (1 if is_at_once else _CLIMB_NOISES)
        # What has only ever risen may be a sum or a count, unless it outruns any such.
        may_be_a_sum = best == self._first and points == sorted(points)
        if (may_be_a_sum or not is_clear) and times_first <= 2 * (step - self._first_step + 1):
            return []
        limits = Limits(best, noise, best + far, best + far)
        self._episode = _Episode(self._left_best, limits, has_diverged=True)
        self._episode.points.extend(baseline.points)
        return [Shift(step, "diverged", self._left_best, best, level)]
