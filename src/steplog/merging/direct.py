"""A lone rank's plain steps, made into rows without the reducer and the ledger.

Those two take some 300 calls of NumPy, however few steps there are, and after a training step has
emptied the caches that is milliseconds. But with one rank and windows of one step there is little
to merge, and most steps log the same names in the same order as one before.

This only saves time: it takes the leading steps that are plain, and gives the very rows that the
ledger would have. It stops at an event, a NaN, a step of a new shape, or anything else unusual, and
it starts only where the reducer and the ledger hold nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from steplog.merging.kernels import cells, single
from steplog.merging.ledger.ledger import Ledger
from steplog.merging.ledger.windows import Moment, Windows
from steplog.merging.protocol.outputs import PlainRows
from steplog.merging.reducer import Reducer
from steplog.meters import Kernel, Kind

#: The work in Python that one call may do, in values. NumPy is faster for more.
_BUDGET = 512
_COST_OF_A_BATCH = 16
#: Of all the shapes that are remembered.
_MAX_CODES = 2**18

#: Of a single value with a weight of 1, these give that value. The last takes only magnitudes.
_KEEP_ONE_VALUE = (Kernel.MEAN, Kernel.LAST, Kernel.PEAK, Kernel.PEAK_OF_MEANS)

_Pick = Callable[[list[Any]], Sequence[Any]]


class _Meter(NamedTuple):
    name: str
    number: int
    kind: Kind
    #: Takes its entries' values, or weights, from a step's.
    pick: _Pick
    is_special: bool


class _Shape(NamedTuple):
    """How the entries of a step with certain codes become a row."""

    codes: list[float]
    #: In row order, as is each meter's first entry.
    names: tuple[str, ...]
    firsts: _Pick
    meters: list[_Meter]
    #: The entries that are their meter's value if their weight is 1, and the other meters.
    simple: _Pick
    others: list[_Meter]


class DirectRows:
    """For a run with `log_every=1`. Moves the reducer and the ledger past the steps it takes."""

    def __init__(self, reducer: Reducer, ledger: Ledger) -> None:
        self._reducer, self._ledger = reducer, ledger
        #: None for codes that have been seen once: making a shape only pays if it comes again.
        self._shapes: dict[tuple[float, ...], _Shape | None] = {}
        self._remembered = 0
        self._last: _Shape | None = None
        self._tables: object = None
        self._budget = 0

    def take(self, entries: list[Any]) -> tuple[list[PlainRows], int]:
        """Return the rows of the leading plain steps, and how many of `entries` those are."""
        reducer, batches = self._reducer, list[PlainRows]()
        if not (entries and reducer.is_clear and self._ledger.is_clear):
            return batches, 0
        timeline = self._ledger.timeline
        windows, codes = timeline.windows, entries[::3]
        if windows.catalog.tables is not self._tables:
            windows.purge()
            self._forget(windows.catalog.tables)
        start, self._budget = 0, _BUDGET
        step, time, nanoseconds, clock = 0, 0.0, reducer.clock, windows.now.clock
        while self._budget > 0 and (shape := self._shape(codes, start, windows)) is not None:
            first, end = 3 * start, 3 * (start + len(shape.codes))
            later = clock + (entries[end + 2] - nanoseconds) / 1e9
            values, weights = entries[first + 1 : end : 3], entries[first + 2 : end : 3]
            if (row := self._row(shape, values, weights, windows, clock, later)) is None:
                break
            step, time, nanoseconds = int(-entries[end]), entries[end + 1], float(entries[end + 2])
            start, clock = end // 3 + 1, later
            if not row:
                continue
            if not batches or batches[-1].names is not shape.names:
                batches.append(PlainRows(shape.names, [], [], []))
                self._budget -= _COST_OF_A_BATCH
            _, steps, times, rows = batches[-1]
            steps.append(step)
            times.append(time)
            rows.append(row)
        if start:
            reducer.pass_over(step, nanoseconds)
            timeline.pass_over(Moment(step, time, clock))
        for batch in batches:
            windows.latest.update(batch.values[-1])
        return batches, 3 * start

    def _row(
        self,
        shape: _Shape,
        values: list[Any],
        weights: list[Any],
        windows: Windows,
        start: float,
        end: float,
    ) -> dict[str, Any] | None:
        """Return a step's row; or None, with nothing changed. `start` and `end` are its clocks."""
        simple = shape.simple(weights)
        worked = shape.others if simple.count(1.0) == len(simple) else shape.meters
        if worked:
            self._budget -= len(values) - (len(simple) if worked is shape.others else 0)
        values = list(map(float, values))
        if self._budget < 0 or not math.isfinite(sum(values)):
            return None
        row: dict[str, Any] = dict(zip(shape.names, shape.firsts(values)))  # noqa: B905 (slower)
        if not worked:
            return row
        special = []
        for name, number, kind, pick, is_special in worked:
            entries = zip(pick(values), pick(weights), strict=True)
            if (folded := single.fold(kind, entries, end - start)) is None:
                return None
            cell, row[name] = folded
            if is_special:
                total = windows.totals.get(number)
                if total is not None and not math.isfinite(total.compute()):
                    return None
                cell[cells.ID] = number
                special.append((name, cell))
        for name, cell in special:  # Last, since it adds to the totals.
            row[name] = windows.special_value(cell, row[name], start, end)
        return row

    def _shape(self, codes: list[float], start: int, windows: Windows) -> _Shape | None:
        """Return the shape of the step whose entries begin at `start`, if it is whole and known."""
        if (last := self._last) is not None:
            end = start + len(last.codes)
            if end < len(codes) and codes[end] < 0 and codes[start:end] == last.codes:
                return last
        end = start
        while end < len(codes) and codes[end] > 0:
            end += 1
        if end == len(codes) or not codes[end]:
            return None
        key = tuple(codes[start:end])
        if key not in self._shapes:
            if self._remembered > _MAX_CODES:
                self._forget(self._tables)
            self._shapes[key] = None
            self._remembered += len(key) + 1
            return None
        self._last = self._shapes[key] = self._shapes[key] or self._new_shape(list(key), windows)
        return self._last

    def _forget(self, tables: object) -> None:
        self._shapes, self._remembered, self._last, self._tables = {}, 0, None, tables

    def _new_shape(self, codes: list[float], windows: Windows) -> _Shape | None:
        catalog = windows.catalog
        positions: dict[int, list[int]] = {}
        for position, code in enumerate(codes):
            spec = self._reducer.spec_of(code)
            if spec.replicas or (number := catalog.meter_of(spec)) < 0:
                return None
            positions.setdefault(number, []).append(position)
        places, special = catalog.tables.places, catalog.tables.special
        meters, firsts, simple, others = [], [], [], []
        for number in sorted(positions, key=places.item):
            at, kind = positions[number], catalog.specs[number].kind
            meter = _Meter(catalog.names[number], number, kind, _pick(at), special.item(number))
            meters.append(meter)
            firsts.append(at[0])
            is_itself = kind.kernel in _KEEP_ONE_VALUE and not (kind.before or kind.after)
            if is_itself and len(at) == 1 and not meter.is_special:
                simple.append(at[0])
            else:
                others.append(meter)
        names = tuple(meter.name for meter in meters)
        return _Shape(codes, names, _pick(firsts), meters, _pick(simple), others)


def _pick(positions: list[int]) -> _Pick:
    start = positions[0] if positions else 0
    if positions == list(range(start, start + len(positions))):
        return itemgetter(slice(start, start + len(positions)))
    return itemgetter(*positions)
