"""Meters over logged values, and at the end `Kind`, the one table of all built-in meters.

Sums are Python floats or integers, whatever dtype was logged. NaN and infinity propagate. A
rejected observation leaves its meter unchanged.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np
from typing_extensions import Self

from .base import BaseMeter
from .data import MAX_DEPTH, plain, plain_within
from .distribution import DistributionMeter
from .scalars import is_masked, safe_round, scalar
from .timers import FrequencyMeter, RateMeter, StopwatchMeter


def _weight(weight: Any) -> float:
    number = scalar(weight)
    if number != number and is_masked(weight):
        return 0
    if number < 0:
        raise ValueError(f"a weight cannot be negative, got {number}. Pass 0 to ignore a value.")
    return number


def _larger(a: float, b: float) -> float:
    """`max`, but NaN wins on either side."""
    return b if b > a or b != b else a


class AverageMeter(BaseMeter):
    """The weighted mean; 0 when empty. A value of weight 0 is ignored, even NaN."""

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.sum: float = 0
        self.count: float = 0

    def log(self, value: Any, weight: Any = 1) -> None:
        value, weight = scalar(value), _weight(weight)
        if weight:
            self.sum += value * weight
            self.count += weight

    def compute(self) -> Any:
        return safe_round(self.sum / self.count if self.count else 0, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.sum += other_state["sum"]
        self.count += other_state["count"]


class AveragedExponentMeter(BaseMeter):
    """The exponential of the weighted mean, as for perplexity; infinite on overflow."""

    _transient = frozenset({"_internal"})

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self._internal = AverageMeter()

    @property
    def internal(self) -> dict[str, Any]:
        """The state of the average."""
        return self._internal.state_dict()

    @internal.setter
    def internal(self, state: dict[str, Any]) -> None:
        self._internal = AverageMeter()
        self._internal.merge(state)  # not loaded: a `round` in it would round the exponent

    def log(self, value: Any, weight: Any = 1) -> None:
        self._internal.log(value, weight)

    def compute(self) -> Any:
        try:
            return safe_round(math.exp(self._internal.compute()), self.round)
        except OverflowError:
            return math.inf

    def merge(self, other_state: dict[str, Any]) -> None:
        self._internal.merge(other_state["internal"])

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "internal": self.internal}


class SummedMeter(BaseMeter):
    """The total. Integers stay exact."""

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.sum: float = 0

    def log(self, value: Any) -> None:
        self.sum += scalar(value)

    def compute(self) -> Any:
        return safe_round(self.sum, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.sum += other_state["sum"]


class MaxMeter(BaseMeter):
    """The largest value; -inf when empty."""

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.value: float = -math.inf

    def log(self, value: Any) -> None:
        self.value = _larger(self.value, scalar(value))

    def compute(self) -> Any:
        return safe_round(self.value, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.value = _larger(self.value, other_state["value"])


class LayerMeter(MaxMeter):
    """The largest of a watched layer's steps. Their kernel merges the ranks of each."""


class MinMeter(MaxMeter):
    """The smallest value; inf when empty. `value` holds its negation."""

    def log(self, value: Any) -> None:
        super().log(-scalar(value))

    def compute(self) -> Any:
        return safe_round(-self.value, self.round)


class LastMeter(BaseMeter):
    """The newest value over time, and the mean over the ranks that logged it; 0 when empty."""

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.sum: float = 0
        self.count = 0

    def log(self, value: Any) -> None:
        self.sum, self.count = scalar(value), 1

    def compute(self) -> Any:
        return safe_round(self.sum / self.count if self.count > 1 else self.sum, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.sum += other_state["sum"]
        self.count += other_state["count"]

    def _extend(self, later_state: dict[str, Any]) -> None:
        if later_state["count"]:
            self.sum, self.count = later_state["sum"], later_state["count"]


class StdMeter(BaseMeter):
    """The weighted population standard deviation; 0 when empty.

    Chan's pairwise update keeps the digits that a sum of squares loses under a large mean.
    """

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.count: float = 0
        self.mean = 0.0
        self.m2 = 0.0

    def log(self, value: Any, weight: Any = 1) -> None:
        number = float(scalar(value))
        self._add(_weight(weight), number, 0.0 if math.isfinite(number) else math.nan)

    def compute(self) -> Any:
        return safe_round(math.sqrt(self.m2 / self.count) if self.count else 0.0, self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self._add(other_state["count"], other_state["mean"], other_state["m2"])

    def _add(self, count: float, mean: float, m2: float) -> None:
        if not count:
            return
        if not self.count:
            self.count, self.mean, self.m2 = count, mean, m2
            return
        share = count / (self.count + count)
        delta = mean - self.mean
        self.m2 += m2 + delta * delta * self.count * share
        self.mean += delta * share
        self.count += count


class ShardedNormMeter(BaseMeter):
    """The L2 norm over the shards of a step, and its maximum over steps; 0 when empty.

    `squares` is the current step's sum of squares, `peak` the largest of the finished steps'.
    """

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.squares = 0.0
        self.peak = 0.0

    def log(self, value: Any) -> None:
        """Add the norm of one shard."""
        norm = float(scalar(value))
        self.squares += norm * norm

    def compute(self) -> Any:
        return safe_round(math.sqrt(_larger(self.peak, self.squares)), self.round)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.squares += other_state["squares"]
        self.peak = _larger(self.peak, other_state["peak"])

    def _extend(self, later_state: dict[str, Any]) -> None:
        self.peak = _larger(_larger(self.peak, self.squares), later_state["peak"])
        self.squares = later_state["squares"]


class GatherMeter(BaseMeter):
    """A list of everything logged, one item a call, in rank order."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def log(self, value: Any) -> None:
        # The margin is for the state around the item, which has to be plain too.
        self.values.append(plain_within(value, MAX_DEPTH - 10))

    def compute(self) -> Any:
        return plain(self.values)

    def merge(self, other_state: dict[str, Any]) -> None:
        self.values.extend(plain(other_state["values"]))


class Kernel(IntEnum):
    """How `merging.kernels.cells` merges many meters at once, without making their objects.

    A meter has the state of the class that is named beside its kernel.
    """

    MEAN = 0  # AverageMeter
    LAST = 1  # LastMeter
    SPREAD = 2  # StdMeter; gives the variance
    SUM = 3  # SummedMeter
    RATE = 4  # RateMeter
    PEAK = 5  # MaxMeter
    PEAK_OF_SUMS = 6  # ShardedNormMeter
    PEAK_OF_MEANS = 7  # MaxMeter, of each step's root mean square over the ranks
    OBJECT = 8  # Any state: the meter's own methods merge it, which is slower.


class Kind(IntEnum):
    """A row has the meter, its `log_*` function, its kernel, and perhaps two NumPy functions.

    The kernel applies `before` to each logged value and `after` to the result, as the meter's
    `log` and `compute` do. Sums and rates take neither, since their integers stay exact.
    Checkpoints hold a row's name; only live ranks see its number.
    """

    AVERAGE = AverageMeter, "log_averaged", Kernel.MEAN
    EXPONENT = AveragedExponentMeter, "log_averaged_exponent", Kernel.MEAN, None, np.exp
    FREQUENCY = FrequencyMeter, "log_event_occurence", Kernel.MEAN
    STOPWATCH = StopwatchMeter, "timed", Kernel.MEAN
    LAST = LastMeter, "log_last", Kernel.LAST
    STD = StdMeter, "log_std", Kernel.SPREAD, None, np.sqrt
    SUM = SummedMeter, "log_summed", Kernel.SUM
    RATE = RateMeter, "log_rate", Kernel.RATE
    MAX = MaxMeter, "log_max", Kernel.PEAK
    MIN = MinMeter, "log_min", Kernel.PEAK, np.negative, np.negative
    NORM = ShardedNormMeter, "log_sharded_norm", Kernel.PEAK_OF_SUMS, np.square, np.sqrt
    GATHER = GatherMeter, "log_gathered", Kernel.OBJECT
    DISTRIBUTION = DistributionMeter, "log_distribution", Kernel.OBJECT
    CUSTOM = BaseMeter, "log_meter", Kernel.OBJECT
    PEAK_RMS = LayerMeter, "watch", Kernel.PEAK_OF_MEANS
    #: Its values weigh the same. In a weight's place is the figure by which a rank is named.
    PEAK_NORM = LayerMeter, "watch", Kernel.PEAK_OF_MEANS

    def __new__(cls, *row: Any) -> Self:
        kind = int.__new__(cls, len(cls.__members__))
        kind._value_ = int(kind)
        return kind

    def __init__(
        self,
        meter: type[BaseMeter],
        function: str,
        kernel: Kernel,
        before: np.ufunc | None = None,
        after: np.ufunc | None = None,
    ) -> None:
        self.meter, self.function, self.kernel = meter, function, kernel
        self.before, self.after = before, after
        #: Its values have no weight, and integers stay exact.
        self.summed = kernel in (Kernel.SUM, Kernel.RATE)
        #: It stays true when lazy values are only sampled.
        self.sampled = kernel <= Kernel.SPREAD
