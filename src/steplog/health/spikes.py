"""Feeds the detector of spikes and divergences on rank 0, from each way in which values arrive.

With `log_every=1` it sees the rows. With wider windows it sees the steps before they become rows,
and of the rows only what the steps lack: groups, writes and the user's own meters. Python runs for
each point of the few series that are judged; those of layers are kept as arrays.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplog.analysis.findings.detector import Detector
from steplog.analysis.findings.layers import LayerHistory, LayerPoints
from steplog.analysis.findings.names import is_loss_scale
from steplog.merging.kernels import cells
from steplog.merging.protocol.outputs import PlainRows, Stepped
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Event
from steplog.values.layers import layer_series

#: Tables of names that are remembered. Each write and each shape of a plain step has its own.
_TABLES = 16


class _Uses:
    """What is done with each name of a table, which may grow."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.size = 0
        self.judged: list[str] = []
        self.has_layers = False
        #: By place: whether the name is judged, and its column among the layers or -1.
        self.is_judged, self.columns = np.empty(0, np.bool_), np.empty(0, np.intp)


class Spikes:
    """Each `see_*` method returns the new findings, without their time."""

    def __init__(self, world_size: int) -> None:
        self.layers = LayerHistory()
        self.detector = Detector(world_size, self.layers.culprit)
        #: Whether some series is named like the scale of a gradient scaler.
        self.has_loss_scale = False
        self._uses: deque[_Uses] = deque(maxlen=_TABLES)
        #: By place in the ledger's table, whether a name has been seen step by step.
        self._is_stepped = np.zeros(0, np.bool_)

    def see_plain(self, rows: PlainRows) -> list[Event]:
        uses = self._uses_of(rows.names)
        if uses.has_layers:
            size, count = len(rows.names), len(rows.steps)
            values = np.concatenate(
                [np.fromiter(r.values(), np.float64, size) for r in rows.values]
            )
            steps, ids = np.repeat(rows.steps, size), np.tile(np.arange(size), count)
            self._keep_layers(uses, steps, ids, values, np.zeros(len(ids), np.int32))
        for name in uses.judged:
            own = list(map(itemgetter(name), rows.values))
            self.detector.add(name, zip(rows.steps, own, own, repeat(0)))
        return self.detector.take()

    def see_steps(self, stepped: Stepped) -> list[Event]:
        uses, done = self._uses_of(stepped.names), stepped.cells
        if not (uses.judged or uses.has_layers):
            return []
        ids = done[cells.ID].astype(np.intp)
        self._stepped(uses)[ids] = True
        if not uses.has_layers:
            at = np.flatnonzero(uses.is_judged[ids])
            ids, done = ids[at], done[:, at]
        with np.errstate(all="ignore"):
            columns = cells.evaluate(done, np.ones(len(ids)))
        return self._see(uses, done[cells.STEP].astype(np.int64), ids, *columns)

    def see_rows(self, rows: Rows) -> list[Event]:
        uses = self._uses_of(rows.names)
        if rows.provisional or not (uses.judged or uses.has_layers):
            return []
        steps = np.repeat(rows.steps, np.diff(rows.offsets))
        columns: list[Any] = [steps, rows.ids, rows.numbers, rows.low, rows.high, rows.high_rank]
        if rows.source == "window" and len(self._is_stepped):
            is_new = ~self._stepped(uses)[rows.ids]
            columns = [column[is_new] for column in columns]
        return self._see(uses, *columns)

    def _stepped(self, uses: _Uses) -> NDArray[np.bool_]:
        if (more := uses.size - len(self._is_stepped)) > 0:
            self._is_stepped = np.append(self._is_stepped, np.zeros(more, np.bool_))
        return self._is_stepped

    def _see(
        self,
        uses: _Uses,
        steps: NDArray[np.int64],
        ids: NDArray[np.intp],
        values: cells.Floats,
        low: cells.Floats,
        high: cells.Floats,
        ranks: NDArray[np.int32],
    ) -> list[Event]:
        if uses.has_layers:
            self._keep_layers(uses, steps, ids, values, ranks)
        at = np.flatnonzero(uses.is_judged[ids])
        readings = zip(*(column[at].tolist() for column in (steps, high, low, ranks)), strict=True)
        by_place: dict[int, list[Any]] = {}
        for place, reading in zip(ids[at].tolist(), readings, strict=True):
            by_place.setdefault(place, []).append(reading)
        for place, its in by_place.items():
            self.detector.add(uses.names[place], its)
        return self.detector.take()

    def _keep_layers(
        self,
        uses: _Uses,
        steps: NDArray[np.int64],
        ids: NDArray[np.intp],
        values: cells.Floats,
        ranks: NDArray[np.int32],
    ) -> None:
        columns = uses.columns[ids]
        if len(at := np.flatnonzero(columns >= 0)):
            points = LayerPoints(steps[at], columns[at], values[at], ranks[at])
            self.detector.add_layers(self.layers.add(points))

    def _uses_of(self, names: Sequence[str]) -> _Uses:
        for uses in self._uses:
            if uses.names is names or uses.names == names:
                self._uses.remove(uses)
                break
        else:
            uses = _Uses(names)
        self._uses.appendleft(uses)
        if uses.size < len(names):
            self._learn(uses, names[uses.size :])
        return uses

    def _learn(self, uses: _Uses, names: Sequence[str]) -> None:
        judged = self.detector.choose(names)
        columns = [
            self.layers.column(name, series) if series and name not in judged else -1
            for name, series in zip(names, map(layer_series, names), strict=True)
        ]
        uses.judged += judged
        uses.is_judged = np.append(uses.is_judged, list(map(set(judged).__contains__, names)))
        uses.columns, uses.size = np.append(uses.columns, columns), uses.size + len(names)
        uses.has_layers |= max(columns) >= 0
        self.has_loss_scale |= any(map(is_loss_scale, names))
