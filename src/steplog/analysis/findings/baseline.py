"""What is usual for one series, from its latest points, and how far above that is too far.

The level is a median, and the noise a quantile of the moves from one point to the next. So neither
a trend nor a few wild points disturb them. docs/health.md gives the rules in words.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from operator import sub
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from steplog.analysis.findings.names import Role

#: Points behind the noise and behind the level, and the fewest by which another is judged.
WINDOW, LEVEL, FEWEST = 64, 9, 6
#: Points between two fits. A point that is over the limit gets a fit of its own.
_REFIT = 32
#: A spike is this many noises above the level. For a positive series it must be so on a logarithmic
#: scale too, and for any other twice as far.
_NOISES, _LOG_NOISES = 4.0, 2.5
#: But a loss that has fallen by this factor need only go most of the way back.
_FALLEN = 20.0
#: It is also this many times as far above the level as any ordinary point in so many fits.
_OVER_RECORD, _RECORDS = 3.0, 16
#: And it exceeds the level by this share of the level.
_SHARE = {"loss": 0.2, "gradient": 7.0}
#: Near zero, where that says little, also by this share of the highest level, up to 1.
_SHARE_OF_HIGHEST = {"loss": 0.25, "gradient": 4.0}
#: Where the targets move, as in reinforcement learning, also by this many times the highest level.
_MOVING = 25.0
#: A gradient norm has diverged at this many times its level.
_GRADIENT_DIVERGES = 30.0
#: A loss has diverged only if it exceeds its level by at least this share.
_LOSS_DIVERGES = 0.3


class Limits(NamedTuple):
    level: float
    noise: float
    #: A point above `spike` is one, and a series that stays above `diverged` has done so.
    spike: float
    diverged: float


def middle(values: Sequence[float]) -> float:
    """The median, or the lower of the two in the middle."""
    return sorted(values)[(len(values) - 1) // 2]


def _noise(values: Sequence[float]) -> float:
    """The move from one point to the next that nine in ten do not exceed."""
    moves = sorted(map(abs, map(sub, values[1:], values)))
    return moves[len(moves) * 9 // 10] if moves else 0.0


def least_divergence(role: Role, level: float, highest: float) -> float:
    """How far above its level a series without noise must stay.

    For a loss that is half of what it has gained, but from 30% to 100% of its level.
    """
    if role == "gradient":
        far = (_GRADIENT_DIVERGES - 1) * abs(level)
    else:
        far = min(max((highest - level) / 2, _LOSS_DIVERGES * abs(level)), abs(level))
    return max(far, _near_zero(role, highest))


def _near_zero(role: Role, highest: float) -> float:
    return _SHARE_OF_HIGHEST[role] * min(abs(highest), 1.0)


def ends_raised(values: NDArray[np.float64], role: Role) -> bool:
    """Whether a series may be diverged at its end. If not, it need not be judged point by point."""
    if len(values := values[np.isfinite(values)]) <= LEVEL:
        return True
    levels = np.median(sliding_window_view(values, LEVEL), axis=1)
    lowest = float(min(levels.min(), values[:LEVEL].min()))
    # It has come back at half of the least that `least_divergence` can be.
    least = _LOSS_DIVERGES if role == "loss" else _GRADIENT_DIVERGES - 1
    now = max(float(levels[-1]), float(np.median(values[-LEVEL // 2 :])))
    return lowest <= 0 or now > lowest * (1 + least / 2)


class Baseline:
    """Takes only the ordinary points of a series, which are finite."""

    def __init__(self, role: Role) -> None:
        self._role = role
        self.has_moving_target = False
        self.points: deque[float] = deque(maxlen=WINDOW)
        self.limits = Limits(0.0, 0.0, math.inf, math.inf)
        self.count = 0
        #: The highest level so far, which for a loss is usually where it began.
        self.highest = -math.inf
        self._fitted = self._due = 0
        #: For each of the latest fits, how far above the level any point since then has been.
        self._records: deque[float] = deque(maxlen=_RECORDS)

    def add(self, value: float) -> bool:
        """Say whether the limits have been fitted anew."""
        self.points.append(value)
        self.count += 1
        if self.count < self._due:
            return False
        self._due = self.count + min(_REFIT, self.count // 4)
        self.fit()
        return True

    def fit(self) -> None:
        if not (new := self.count - self._fitted):
            return
        points, role = list(self.points), self._role
        level, noise = middle(points[-LEVEL:]), _noise(points)
        if self._fitted:
            self._records.append(max(points[-new:]) - max(level, self.limits.level))
        self._fitted, self.highest = self.count, max(self.highest, level)
        doubt = 1 + (16 / self.count) ** 2  # Few points may be quiet by chance.
        rises = [
            _NOISES * doubt * noise,
            _OVER_RECORD * max(self._records, default=0.0),
            _SHARE[role] * abs(level),
            _near_zero(role, self.highest),
            _MOVING * self.has_moving_target * abs(self.highest),
        ]
        if min(points) > 0:
            log_rise = _LOG_NOISES * doubt * _noise(list(map(math.log, points)))
            rises.append(level * math.expm1(min(log_rise, 100.0)))
            if role == "loss" and self.highest > _FALLEN * level:
                rises[-1] = min(rises[-1], self.highest * 3 / 4)
        else:
            rises[0] *= 2
        rise = max(rises)
        # A loss that has been exactly 0 has yet to be switched on.
        if self.count < FEWEST or not rise:
            rise = math.inf
        far = max(rise, least_divergence(role, level, self.highest))
        self.limits = Limits(level, noise, level + rise, level + far)
