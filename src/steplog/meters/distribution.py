"""A histogram of bounded size that merges without loss.

A value's bucket is the top 15 bits of its float32 form: sign, exponent and 6 mantissa bits. A
device can bin with one shift, and since a bucket is at most 1/64 of its values wide, its middle
is within 0.8% of each. Both zeros share bucket 0, as do magnitudes below 2**-132.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplog._base.process import is_instance

from .base import BaseMeter
from .data import ATOMS, plain
from .scalars import is_masked, safe_round, scalar

_SHIFT = 17
_BUCKETS = 1 << (32 - _SHIFT)
_SIGN = _BUCKETS // 2
_INFINITY = 0xFF << (23 - _SHIFT)  # the first bucket with a non-finite exponent
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_CHUNK = 1 << 18  # bounds the float64 copies of a large tensor


class DistributionMeter(BaseMeter):
    """Whole tensors as a histogram, with quantiles within 1%.

    `count`, `min`, `max` and `sum` cover the finite values and do not depend on the binning;
    `nonfinite` counts the rest. `buckets` lists the occupied buckets and `counts` their sizes.
    """

    def __init__(self, round: int | None = None) -> None:
        super().__init__(round)
        self.buckets: list[int] = []
        self.counts: list[int] = []
        self.count = 0
        self.min = math.inf
        self.max = -math.inf
        self.sum = 0.0
        self.nonfinite = 0

    def log(self, values: Any) -> None:
        """Add every element of an array, a list or a scalar. Masked elements are left out."""
        flat = _flatten(values)
        for start in range(0, flat.size, _CHUNK):
            with np.errstate(all="ignore"):
                chunk = flat[start : start + _CHUNK].astype(np.float64)
                finite = chunk[np.isfinite(chunk)]
                bits = finite.clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32).view(np.uint32)
                total = finite.sum()
            self._log_binned(
                np.bincount(bits >> _SHIFT, minlength=_BUCKETS),
                finite.min(initial=math.inf),
                finite.max(initial=-math.inf),
                total,
                chunk.size - finite.size,
            )

    def _log_binned(
        self, counts: NDArray[Any], minimum: float, maximum: float, total: float, nonfinite: int
    ) -> None:
        """Add what was binned elsewhere. Counts in the buckets of NaN and infinity are ignored."""
        buckets = np.flatnonzero(counts)
        buckets = buckets[buckets % _SIGN < _INFINITY]
        self._add(np.where(buckets == _SIGN, 0, buckets), counts[buckets], minimum, maximum, total)
        self.nonfinite += int(nonfinite)

    def _log_bins(self, edges: Any, counts: Any, total: float, nonfinite: int) -> None:
        """Add a histogram, each bin at its middle. One made by `compute` keeps its buckets."""
        self.nonfinite += nonfinite
        filled = np.flatnonzero(counts)
        if filled.size:
            lows, highs = np.asarray(edges)[filled], np.asarray(edges)[filled + 1]
            middles = (lows / 2 + highs / 2).clip(-_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
            buckets = middles.view(np.uint32) >> _SHIFT
            buckets[buckets == _SIGN] = 0
            self._add(buckets, np.asarray(counts)[filled], lows[0], highs[-1], total)

    def merge(self, other_state: dict[str, Any]) -> None:
        self._add(*(other_state[key] for key in ("buckets", "counts", "min", "max", "sum")))
        self.nonfinite += other_state["nonfinite"]

    def _add(self, buckets: Any, counts: Any, minimum: float, maximum: float, total: float) -> None:
        if not len(buckets):
            return
        both = np.concatenate([np.asarray(b, np.int64) for b in (self.buckets, buckets)])
        sizes = np.concatenate([np.asarray(c, np.int64) for c in (self.counts, counts)])
        merged, places = np.unique(both, return_inverse=True)
        summed = np.zeros(merged.size, np.int64)
        np.add.at(summed, places, sizes)
        self.buckets, self.counts, self.count = merged.tolist(), summed.tolist(), int(summed.sum())
        self.min, self.max = min(self.min, float(minimum)), max(self.max, float(maximum))
        self.sum += float(total)

    @property
    def mean(self) -> float:
        """The mean of the finite values; NaN if there are none."""
        return self.sum / self.count if self.count else math.nan

    def quantile(self, q: float) -> float:
        """The smallest finite value with a share `q` at or below it; NaN if there are none."""
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, got {q!r}. The median is 0.5.")
        if not self.count:
            return math.nan
        place = math.ceil(q * self.count)
        if place <= 1 or place >= self.count:
            return self.min if place <= 1 else self.max
        lows, highs, counts = self._bins()
        index = np.searchsorted(counts.cumsum(), place)
        return float(lows[index] / 2 + highs[index] / 2)

    def compute(self) -> Any:
        """`edges`, `counts` (one fewer), `sum` (the only one rounded) and `nonfinite`."""
        rest = {"sum": safe_round(self.sum, self.round), "nonfinite": self.nonfinite}
        if not self.count:
            return {"edges": [], "counts": [], **rest}
        lows, highs, counts = self._bins()
        gaps = np.flatnonzero(lows[1:] > highs[:-1]) + 1
        edges = np.insert(lows, gaps, highs[gaps - 1]).tolist()
        return {
            "edges": [self.min, *edges[1:], self.max],
            "counts": np.insert(counts, gaps, 0).tolist(),
            **rest,
        }

    def _bins(self) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """Lower edges, upper edges and counts of the occupied buckets, by ascending value."""
        buckets = np.asarray(self.buckets, np.int64)
        negative, size = buckets >= _SIGN, buckets % _SIGN
        inner, outer = _magnitude(size), np.where(size == 0, 0.0, _magnitude(size + 1))
        order = np.argsort(np.where(negative, -size, size))
        lows = np.where(negative, -outer, inner)[order].clip(self.min, self.max)
        highs = np.where(negative, -inner, outer)[order].clip(self.min, self.max)
        return lows, highs, np.asarray(self.counts, np.int64)[order]


def _magnitude(buckets: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.asarray((buckets << _SHIFT).astype(np.uint32).view(np.float32), np.float64)


def _holds_masked(items: Any) -> bool:
    return not ATOMS.issuperset(map(type, items)) and any(map(is_masked, items))


def _flatten(values: Any) -> NDArray[Any]:
    if is_masked(values):
        values = values.compressed()
    elif isinstance(values, list | tuple) and _holds_masked(values):
        return np.concatenate([_flatten(item) for item in values])
    elif is_instance(values, "torch", "Tensor"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16 or float8
        values = values.numpy(force=True)
    elif not hasattr(values, "shape"):
        values = plain(values) if hasattr(values, "__iter__") else scalar(values)
    try:
        array: NDArray[Any] = np.asarray(values).reshape(-1)
    except ValueError:
        raise TypeError("expected an array, got ragged lists. Log each part by itself.") from None
    if array.dtype == object:
        return np.array([float(scalar(item)) for item in array])
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"expected real numbers, got an array of {array.dtype}. Convert it first.")
    return array
