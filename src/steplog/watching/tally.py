"""From the scalars that the devices deliver to each layer's numbers. Only NumPy runs here.

A piece's square counts once for each shard of its tensor. The mean over the ranks, which merging
takes, is then the square of the whole tensor's norm, however it is sharded and replicated.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steplog.devices import Pending
from steplog.merging.kernels.cells import Floats

#: A scaler that has come below this scale skips steps for a fault that no scale would cure.
_LEAST_SCALE = 2.0**-10
#: In place of a rank's own figure of 0, which would pass for no weight.
_TINY = 1e-300


class Scalars(NamedTuple):
    """Scalars on their way to the host, with the layer of each and a count that goes with it."""

    numbers: Pending
    layers: list[int]
    counts: Sequence[int]


class Outputs(NamedTuple):
    """Calls of layers. `numbers` has each one's norm, then their lows, then their highs."""

    reading: Scalars


class Sums(NamedTuple):
    """What compiled code has added up: for each layer, its squares, their count, and the peak."""

    table: Pending
    layers: list[int]


class Backward(NamedTuple):
    """The gradients' norms after one backward pass, and those of this rank's share in them."""

    whole: Scalars | None
    own: Scalars | None


class Update(NamedTuple):
    """The backward passes that lead to one step of the optimizer, and that step."""

    passes: Sequence[Backward]
    weights: Scalars | None
    changes: Scalars | None
    #: With a scaler: its scale, and then numbers of which a positive one means a skipped step.
    scaling: Pending | None


Measure = Outputs | Sums | Update


def awaited(measure: object) -> Iterator[Pending]:
    """Yield all that must arrive before a measure can be added."""
    if isinstance(measure, Pending):
        yield measure
    elif isinstance(measure, Scalars | Sums):
        yield measure[0]
    elif isinstance(measure, tuple | list):
        for part in measure:
            yield from awaited(part)


class LayerTally:
    """One step of one rank. Of several updates in it, each layer keeps its worst."""

    def __init__(self, size: int) -> None:
        self._size = size
        #: By statistic: each layer's value, and its weight among the ranks, or 0 if it has none.
        self._found: dict[str, tuple[Floats, Floats]] = {}
        self._squares, self._count, self._peak = np.zeros((3, size))

    @np.errstate(all="ignore")
    def add(self, measure: Measure) -> None:
        if isinstance(measure, Update):
            self._add_update(measure)
            return
        if isinstance(measure, Outputs):
            numbers, layers, count = measure.reading
            norms, low, high = np.array(numbers.result()).reshape(3, -1)
            squares, peak = norms * norms, np.maximum(-low, high)
        else:
            layers = measure.layers
            squares, count, peak, _ = np.array(measure.table.result().tolist()).T
        self._squares += np.bincount(layers, squares, self._size)
        self._count += np.bincount(layers, count, self._size)
        np.maximum.at(self._peak, layers, peak)

    @np.errstate(all="ignore")
    def results(self) -> dict[str, tuple[Floats, Floats]]:
        """Return the values and weights of each statistic, as its kind of meter takes them."""
        if not self._count.any():
            return self._found
        # The squares of finite outputs may overflow.
        rms = np.minimum(np.sqrt(self._squares / self._count), self._peak)
        peaks = np.abs(self._peak), np.sign(self._count)
        return {"activation_max": peaks, "activation_rms": (rms, self._count), **self._found}

    def _norms(self, reading: Scalars) -> tuple[Floats, Floats]:
        """Return each layer's norm, and 1 for those that have one."""
        squares = np.square(reading.numbers.result()) * reading.counts
        present = np.zeros(self._size)
        present[reading.layers] = 1
        return np.sqrt(np.bincount(reading.layers, squares, self._size)), present

    def _add_update(self, update: Update) -> None:
        scale, *signs = update.scaling.result() if update.scaling else (1.0,)
        is_skipped = any(sign > 0 for sign in signs)
        if update.passes and (whole := update.passes[-1].whole) is not None:
            norms, present = self._norms(whole)
            is_skipped |= update.scaling is not None and not np.isfinite(norms).all()
            if not is_skipped or scale < _LEAST_SCALE:
                own = self._own(update.passes)
                self._keep_norms("grad_norm", norms / scale, present, own)
        if update.weights is not None:
            weights, present = self._norms(update.weights)
            self._keep_norms("weight_norm", weights, present, None)
            if update.changes is not None and not is_skipped:
                # Weighted by the shards' squares, the ratios merge into that of the whole.
                squares = np.where(np.isfinite(weights), weights * weights, 1)
                ratios = np.where(squares > 0, self._norms(update.changes)[0] / weights, 0)
                self._keep("update_ratio", ratios, squares)

    def _own(self, passes: Sequence[Backward]) -> Floats | None:
        """Return the largest norm of this rank's own gradient, before others could spoil it."""
        found = None
        for whole, own in passes:
            if own is not None:
                norms = self._norms(own)[0]
                found = norms if found is None else np.maximum(found, norms)
            if whole is not None and not np.isfinite(whole.numbers.result()).all():
                break
        return found

    def _keep_norms(self, stat: str, norms: Floats, present: Floats, own: Floats | None) -> None:
        self._keep(stat, norms, np.maximum(norms if own is None else own, _TINY) * present)

    def _keep(self, stat: str, values: Floats, weights: Floats) -> None:
        if stat in self._found:
            earlier, its_weights = self._found[stat]
            stays = (its_weights != 0) & ((earlier >= values) | np.isnan(earlier) | (weights == 0))
            values, weights = np.where(stays, (earlier, its_weights), (values, weights))
        self._found[stat] = values, weights


class Tallied(Pending):
    """A step's values and weights, as two arrays: by statistic, and then by layer in `order`."""

    def __init__(
        self, tally: LayerTally, measures: list[Measure], series: list[str], order: list[int]
    ) -> None:
        self._tally, self._measures, self._series, self._order = tally, measures, series, order
        self._arrays: tuple[Floats, Floats] | None = None

    def ready(self) -> bool:
        return all(each.ready() for each in awaited(self._measures))

    def result(self) -> tuple[Floats, Floats]:
        if self._arrays is None:
            while self._measures:
                self._tally.add(self._measures.pop(0))
            found, nothing = self._tally.results(), np.zeros((2, len(self._order)))
            table = np.array([found.get(stat, nothing) for stat in self._series])[:, :, self._order]
            self._arrays = table[:, 0].ravel(), table[:, 1].ravel()
        return self._arrays
