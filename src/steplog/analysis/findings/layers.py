"""The first watched layer that went wrong in a step, in the order of computation.

A fault in the forward pass spoils the outputs of all later layers, and then all gradients. One in
the backward pass spoils only the gradients of earlier layers. So it began in the first layer with a
wrong weight or output, and if there is none, in the last with a wrong gradient.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steplog._base.formatting import name_ranks
from steplog.values.layers import STATS, LayerSeries, forward_sorted, layer_series

#: Earlier steps with which one is compared, the fewest that will do, and all that are kept.
COMPARED, _FEWEST, _KEPT = 24, 4, 56
#: A layer's figure is wrong at this many times its median, and this many of its typical deviations
#: from it, on a logarithmic scale.
_FACTOR = {"weight_norm": 1.1, "activation_rms": 1.5, "activation_max": 2.0, "grad_norm": 1.5}
_DEVIATIONS = 8.0
#: A gradient that is only raised exceeds these.
_RAISED = 1.1, 2.0
#: A norm may overflow while all its numbers are finite, so a message says what was measured.
_MEASURES = {
    "weight_norm": "weight norm",
    "activation_max": "largest output",
    "activation_rms": "output RMS",
    "grad_norm": "gradient norm",
    "update_ratio": "update ratio",
}


class Culprit(NamedTuple):
    """Where a fault began. `name` is the layer's series that shows it."""

    name: str
    layer: str
    #: Those on which it was worst, if that is known.
    ranks: tuple[int, ...]
    #: Such as "NaN", or "3 times the usual size".
    size: str
    #: The step that shows it, if that is not the finding's own.
    seen_at: int | None = None
    #: Whether a loss was wrong, and so before the backward pass began.
    in_loss: bool = False

    @property
    def sentence(self) -> str:
        series = layer_series(self.name)
        assert series is not None
        way = "backward" if series.stat == "grad_norm" else "forward"
        where = f" on {name_ranks(self.ranks)}" if self.ranks else ""
        what = f"{_subject(series)} was {self.size}{where}."
        if way == "backward" and self.in_loss and self.seen_at is None:
            return f"No measured output was wrong before the loss. It reached {what}"
        how = "It began" if self.seen_at is None else f"At step {self.seen_at:,} it showed first"
        return f"{how} in the {way} pass, in {what}"


def _subject(series: LayerSeries) -> str:
    model = "" if series.prefix == "layers" else f' of "{series.prefix}"'
    return f'layer "{series.layer}"{model}, whose {_MEASURES[series.stat]}'


def speaks_of(message: str, series: LayerSeries) -> bool:
    """Whether a finding has this series as its culprit."""
    return _subject(series) in message


def first_wrong(names: Iterable[str], wrong: Container[str]) -> str | None:
    """Of the layers' series in `wrong`, the first to be computed.

    Within each statistic, `names` are in forward order.
    """
    series = {name: parts for name in forward_sorted(names) if (parts := layer_series(name))}
    by_stat: dict[str, list[str]] = {stat: [] for stat in STATS}
    for name, parts in series.items():
        by_stat[parts.stat].append(name)
    # Not every layer has every statistic, so each goes where its neighbour is.
    places: dict[tuple[str, ...], tuple[int, int]] = {}
    for turn, its in enumerate(sorted(by_stat.values(), key=len, reverse=True)):
        place = -1, 0
        for index, name in enumerate(its):
            place = places.setdefault(series[name][::2], (place[0] if turn else index, len(places)))
    forward = (*by_stat["weight_norm"], *by_stat["activation_max"], *by_stat["activation_rms"])
    if spoilt := [name for name in forward if name in wrong]:
        return min(spoilt, key=lambda name: places[series[name][::2]])
    gradients = by_stat["grad_norm"]
    # A head that is tied to the embedding has that one's gradient, which is the last to be made.
    if len(gradients) > 2 and gradients[0] in wrong and gradients[-2] not in wrong:
        del gradients[-1]
    return next((n for n in (*gradients[::-1], *by_stat["update_ratio"]) if n in wrong), None)


def culprit(name: str, ranks: tuple[int, ...], size: str) -> Culprit:
    series = layer_series(name)
    assert series is not None
    return Culprit(name, series.layer, ranks, size)


def ranks_behind(name: str, high_rank: int) -> tuple[int, ...]:
    """What a point's rank tells. Replicas have equal weights, and then rank 0 is named."""
    is_shared = "/weight_norm/" in name or "/update_ratio/" in name
    return (high_rank,) if high_rank >= is_shared else ()


def spelled(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value}"


class LayerPoints(NamedTuple):
    """Points of layers' series. `columns` are what `LayerHistory.column` gave for their names."""

    steps: NDArray[np.int64]
    columns: NDArray[np.intp]
    values: NDArray[np.float64]
    ranks: NDArray[np.int32]


class LayerHistory:
    """The layers' latest figures. They are compared only when some series has spiked."""

    def __init__(self) -> None:
        self._columns: dict[str, int] = {}
        self._series: list[LayerSeries] = []
        #: Each batch, and how many steps it has.
        self._batches: deque[tuple[LayerPoints, int]] = deque()
        self._steps = 0
        #: By column: whether it is an output's RMS or a gradient norm, and its newest value.
        self._is_output = self._is_gradient = np.zeros(0, np.bool_)
        self._newest = np.zeros(0)

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def column(self, name: str, series: LayerSeries) -> int:
        """Number a series. Within each statistic, the layers must come in forward order."""
        if name not in self._columns:
            self._columns[name] = len(self._series)
            self._series.append(series)
        return self._columns[name]

    @np.errstate(all="ignore")
    def add(self, points: LayerPoints) -> list[tuple[int, float, float]]:
        """Keep a batch, and of the older ones enough to judge all its steps.

        Return each step with its whole gradient's norm, and the most by which a layer's output has
        grown since the step before. What was not measured is 0.
        """
        if more := len(self._series) - len(self._newest):
            stats = np.array([each.stat for each in self._series])
            self._is_output, self._is_gradient = stats == "activation_rms", stats == "grad_norm"
            self._newest = np.append(self._newest, np.full(more, np.nan))
        steps, rows = np.unique(points.steps, return_inverse=True)
        while self._batches and self._steps - self._batches[0][1] >= _KEPT:
            self._steps -= self._batches.popleft()[1]
        self._batches.append((points, len(steps)))
        self._steps += len(steps)

        squares = np.where(self._is_gradient[points.columns], points.values**2, 0)
        norms = np.sqrt(np.bincount(rows, squares))
        order = np.flatnonzero(self._is_output[points.columns] & (points.values > 0))
        order = order[points.columns[order].argsort(kind="stable")]
        columns, values = points.columns[order], points.values[order]
        is_first = np.diff(columns, prepend=-1) != 0
        before = np.where(is_first, self._newest[columns], np.roll(values, 1))
        is_last = np.roll(is_first, -1)
        self._newest[columns[is_last]] = values[is_last]
        growth = np.zeros(len(steps))
        np.fmax.at(growth, rows[order], values / before)
        return list(zip(steps.tolist(), norms.tolist(), growth.tolist(), strict=True))

    def culprit(self, step: int, until: int, in_loss: bool) -> Culprit | None:
        """Judge the first step from `step` to `until` that was measured.

        `in_loss` says that the loss was wrong, and so before the backward pass began.
        """
        if not self._batches:
            return None
        steps, columns, values, ranks = self._points()
        measured = np.unique(steps)
        at = int(measured.searchsorted(step))
        if not at or at == len(measured) or measured[at] > until:
            return None
        measured = measured[max(0, at - COMPARED) : at + 1]
        kept = (measured[0] <= steps) & (steps <= measured[-1])
        table = np.full((len(measured), len(self._series)), np.nan)
        table[measured.searchsorted(steps[kept]), columns[kept]] = values[kept]
        ratios, deviations = _against_usual(table)
        factors = [_FACTOR.get(each.stat, np.inf) for each in self._series]
        is_wrong = (ratios > factors) & (deviations > _DEVIATIONS)
        if in_loss and is_wrong.any():  # It has reached every gradient, though some show it less.
            is_wrong |= self._is_gradient & (ratios > _RAISED[0]) & (deviations > _RAISED[1])
        if (name := first_wrong(self._columns, set(compress(self._columns, is_wrong)))) is None:
            return None
        column = self._columns[name]
        rank = int(ranks[(steps == measured[-1]) & (columns == column)][0])
        size = f"{ratios[column]:,.{int(ratios[column] < 10)}f}"
        size = size if len(size) < 8 else f"{ratios[column]:.0e}"
        found = culprit(name, ranks_behind(name, rank), f"{size} times the usual size")
        seen_at = None if measured[-1] == step else int(measured[-1])
        return found._replace(seen_at=seen_at, in_loss=in_loss)

    def first_nonfinite(self, step: int) -> Culprit | None:
        """Where the NaNs of `step` began, which may be in the backward pass of the one before."""
        if not self._batches:
            return None
        steps, columns, values, ranks = self._points()
        is_bad, names = ~np.isfinite(values), self.names
        for at in (step - 1, step):
            wrong = {names[columns[i]]: i for i in np.flatnonzero(is_bad & (steps == at))}
            if (name := first_wrong(names, wrong)) is not None:
                rank, value = int(ranks[wrong[name]]), float(values[wrong[name]])
                found = culprit(name, ranks_behind(name, rank), spelled(value))
                return found._replace(seen_at=None if at == step else at)
        return None

    def _points(self) -> LayerPoints:
        parts = zip(*(points for points, _ in self._batches), strict=True)
        return LayerPoints(*map(np.concatenate, parts))


@np.errstate(all="ignore")
def _against_usual(table: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each column's last row over its median before, as a ratio and in deviations; or NaN."""
    logs = np.log(table)
    before, now = np.where(np.isfinite(logs[:-1]), logs[:-1], np.nan), logs[-1]
    known = np.isfinite(before).sum(axis=0) >= min(_FEWEST, len(before))
    before[:, ~known] = 0
    usual = np.nanmedian(before, axis=0)
    rise = np.where(known, now - usual, np.nan)
    return np.exp(rise), rise / np.nanmedian(abs(before - usual), axis=0)
