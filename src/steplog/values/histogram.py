"""The value of a distribution at one step."""

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from steplog._base.escaping import Spelled, spell
from steplog._base.formatting import format_number
from steplog.values import arrays
from steplog.values.arrays import OnDevice
from steplog.values.base import Count, Read, Record, ValueType

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_BINS = 100_000  # `log_distribution` gives at most 65,536.


@dataclass(frozen=True, init=False, repr=False)
class Histogram:
    """Counts of values in bins: bin `i` runs from `edges[i]` to `edges[i + 1]`.

    A bin may have no width (all its values are equal) or no values. `sum` is the total of the
    binned values, if known. `nonfinite` counts NaNs and infinities, which are in no bin.
    The statistics of an empty histogram are NaN.

    Arguments may be tensors on a device, which is not waited for until a field is read.
    """

    edges: tuple[float, ...]
    counts: tuple[int, ...]
    sum: float | None
    nonfinite: int

    def __init__(
        self, edges: ArrayLike, counts: ArrayLike, sum: float | None = None, nonfinite: int = 0
    ) -> None:
        given = edges, counts, sum, nonfinite
        if any(map(arrays.is_on_device, given)):
            parts = [OnDevice(x) if arrays.is_on_device(x) else copy.copy(x) for x in given]
            object.__setattr__(self, "_parts", parts)
            return
        bounds, sizes = _vector("edges", edges), _vector("counts", counts)
        if len(bounds) != len(sizes) + 1 and (len(bounds) or len(sizes)):
            raise ValueError(
                f"Histogram: got {len(bounds)} edges for {len(sizes)} counts. Pass one more edge "
                "than counts, edges first (numpy.histogram returns counts first)."
            )
        if not np.isfinite(bounds).all() or (bounds[1:] < bounds[:-1]).any():
            raise ValueError(f"Histogram: edges must be finite and ascending, got {bounds}.")
        if not (np.isfinite(sizes) & (sizes >= 0) & (sizes == np.floor(sizes))).all():
            raise ValueError(f"Histogram: counts must be whole numbers, 0 or more, got {sizes}.")
        if not (nonfinite >= 0 and float(nonfinite).is_integer()):
            raise ValueError(f"Histogram: nonfinite must be a count, got {nonfinite!r}.")
        object.__setattr__(self, "edges", tuple(bounds.tolist()))
        object.__setattr__(self, "counts", tuple(map(int, sizes.tolist())))
        object.__setattr__(self, "sum", None if sum is None else float(sum))
        object.__setattr__(self, "nonfinite", int(nonfinite))

    if not TYPE_CHECKING:  # Or any name would pass for an attribute.

        def __getattr__(self, name):
            if name not in self.__dataclass_fields__ or "_parts" not in vars(self):
                raise AttributeError(f"'Histogram' object has no attribute {name!r}")
            vars(self).update(vars(_on_host(self)))
            return vars(self)[name]

    @property
    def count(self) -> int:
        """How many values are in the bins."""
        return sum(self.counts)

    @property
    def min(self) -> float:
        """The lower edge of the first bin that holds a value."""
        return next((self.edges[i] for i, n in enumerate(self.counts) if n), math.nan)

    @property
    def max(self) -> float:
        """The upper edge of the last bin that holds a value."""
        bins = reversed(range(len(self.counts)))
        return next((self.edges[i + 1] for i in bins if self.counts[i]), math.nan)

    @property
    def mean(self) -> float:
        """Exact if `sum` is known, else estimated from the middles of the bins."""
        count = self.count
        if not count:
            return math.nan
        if self.sum is not None:
            return self.sum / count
        bins = zip(self.edges, self.edges[1:], self.counts, strict=False)
        return math.fsum((low / 2 + high / 2) * (n / count) for low, high, n in bins)

    def quantile(self, q: float) -> float:
        """Estimate `numpy.quantile(values, q)`, taking values as evenly spread in their bins."""
        if not 0 <= q <= 1:
            raise ValueError(f"Histogram.quantile: q must be from 0 to 1, got {q!r}.")
        if not self.count:
            return math.nan
        if q in (0, 1):
            return self.max if q else self.min
        totals = list(accumulate(self.counts))

        def order_statistic(k: int) -> float:
            i = bisect_right(totals, k)
            within = k - (totals[i] - self.counts[i])
            return _between(self.edges[i], self.edges[i + 1], (within + 0.5) / self.counts[i])

        position = q * (totals[-1] - 1)
        below, above = math.floor(position), math.ceil(position)
        return _between(order_statistic(below), order_statistic(above), position - below)

    def __repr__(self) -> str:
        nonfinite = f", nonfinite={self.nonfinite}" if self.nonfinite else ""
        if not self.count:
            return f"Histogram(count=0{nonfinite})"
        return (
            f"Histogram(count={self.count}, min={self.min:.4g}, mean={self.mean:.4g}, "
            f"max={self.max:.4g}{nonfinite})"
        )


def _on_host(histogram: Histogram) -> Histogram:
    parts = vars(histogram)["_parts"]
    given: list[Any] = [np.asarray(x)[()] if isinstance(x, OnDevice) else x for x in parts]
    return Histogram(*given)


class HistogramRecord(Record, tag="histogram"):
    edges: tuple[float, ...]
    counts: tuple[Count, ...]
    sum: Spelled | None = None
    nonfinite: Count = 0


class HistogramType(ValueType[Histogram, HistogramRecord]):
    value_class, record, noun, plural = Histogram, HistogramRecord, "a histogram", "histograms"

    def capture(self, value: Histogram) -> Histogram:
        parts = vars(value).get("_parts")
        bins = math.prod(np.shape(parts[1])) if parts else len(value.counts)
        if bins > MAX_BINS:
            raise ValueError(
                f"a histogram may have {MAX_BINS:,} bins, and this has {bins:,}. Use fewer, or "
                "pass the values to log_distribution."
            )
        if not parts and max((value.nonfinite, *value.counts)) >= 2**63:
            raise ValueError("a histogram's counts must be below 2**63. Scale them down.")
        return value

    def on_device(self, value: Histogram) -> list[OnDevice]:
        return arrays.on_device(*vars(value).get("_parts", ()))

    def arrived(self, value: Histogram) -> Histogram:
        return self.capture(_on_host(value))

    def to_record(self, value: Histogram, *paths: str) -> HistogramRecord:
        total = None if value.sum is None else spell(value.sum)
        return HistogramRecord(value.edges, value.counts, total, value.nonfinite)

    def from_record(self, record: HistogramRecord, read: Read) -> Histogram:
        total = None if record.sum is None else float(record.sum)
        try:
            return Histogram(record.edges, record.counts, total, record.nonfinite)
        except OverflowError as error:
            raise ValueError(str(error)) from None

    def brief(self, value: Histogram) -> str:
        return f"<mean {format_number(value.mean)}>"


def _between(low: float, high: float, fraction: float) -> float:
    # Not low + (high - low) * fraction, whose difference can overflow.
    return min(max(low * (1 - fraction) + high * fraction, low), high)


def _vector(what: str, data: ArrayLike) -> np.ndarray:
    if isinstance(data, np.ndarray) and type(data) is not np.ndarray and np.ma.is_masked(data):
        raise ValueError(f"Histogram: some {what} are masked. Pass {what}.filled(...).")
    try:
        array = np.asarray(data, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Histogram: {what} must be a list of numbers ({error}).") from None
    if array.ndim != 1:
        raise ValueError(f"Histogram: {what} must be one-dimensional, got shape {array.shape}.")
    return array
