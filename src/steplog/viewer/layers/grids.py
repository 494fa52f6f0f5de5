"""What the viewer keeps of a run's grids. All of it is in the cache, and is made again if gone."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from steplog._base.settings import Settings
from steplog.analysis.unusual import Anomaly, anomalies
from steplog.store.read.bulk.following import GridReader, state_of
from steplog.store.read.bulk.grid import Grid
from steplog.store.read.cache import Slot
from steplog.store.read.snapshot import Snapshot
from steplog.viewer.layers.leads import Json, leads, led_by
from steplog.viewer.reading import Reader

_TURN = 0.1  # Seconds of reading, after which the charts get their turn at the run.
_ZOOMS = 8

T = TypeVar("T")


class Unfinished(Exception):
    """The run is not all read yet."""


def _with_events(run: Snapshot) -> object:
    """The state on which findings depend."""
    return state_of(run), [sum(1 for _ in attempt.events()) for attempt in run.attempts]


def in_turns(reader: Reader, work: Callable[[Snapshot], T]) -> T:
    """As `reader.look`, for work that may raise `Unfinished`."""
    while True:
        try:
            return reader.look(work)
        except Unfinished:
            time.sleep(0.001)  # Python's locks are not fair to those who wait.


class RunGrids:
    """Use it inside `in_turns`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._whole: Slot[GridReader] = Slot(settings)
        self._zooms: dict[tuple[int, int, int], Slot[GridReader]] = {}
        self._scalars: Slot[tuple[object, list[str]]] = Slot(settings)
        self._found: Slot[tuple[object, list[Anomaly]]] = Slot(settings)
        self._leads: Slot[tuple[object, list[Json]]] = Slot(settings)
        # Between two turns, the cache must not take what a request is still reading.
        self._unfinished: dict[Slot[GridReader], GridReader] = {}

    def scalars(self, reader: Reader, run: Snapshot) -> list[str]:
        """Remembered, since listing thousands of names would take a good part of each turn."""
        state, known = state_of(run), self._scalars.get()
        if known is None or known[0] != state:
            known = state, [n for n, type in reader.typed_names(run).items() if type == "scalar"]
            self._scalars.put(known, 500 + 8 * len(known[1]))
        return known[1]

    def anomalies(self, run: Snapshot, scalars: Sequence[str]) -> list[Anomaly]:
        state, known = _with_events(run), self._found.get()
        if known is None or known[0] != state:
            rows, grid = self._read(self._whole, GridReader(), run, scalars)
            known = state, led_by(self.leads(run), anomalies(run, grid, list(rows)))
            self._found.put(known, 500 + 300 * len(known[1]))
        return known[1]

    def leads(self, run: Snapshot) -> list[Json]:
        state = _with_events(run)
        if (known := self._leads.get()) is None or known[0] != state:
            known = state, leads(run)
            self._leads.put(known, 500 + 1000 * len(known[1]))
        return known[1]

    def whole(self, run: Snapshot, scalars: Sequence[str], members: Sequence[str]) -> Grid:
        """A copy of the members' rows, all with the same columns."""
        return _aligned(*self._read(self._whole, GridReader(), run, scalars), members)

    def zoomed(self, run: Snapshot, members: Sequence[str], first: int, last: int) -> Grid:
        """As `whole`, for those steps."""
        key = hash(tuple(members)), first, last
        known = self._zooms.pop(key, None)
        slot = self._zooms[key] = known or Slot(self._settings)
        if len(self._zooms) > _ZOOMS:
            oldest = self._zooms.pop(next(iter(self._zooms)))
            self._unfinished.pop(oldest, None)
        return _aligned(*self._read(slot, GridReader(first, last), run, members), members)

    def _read(
        self, slot: Slot[GridReader], new: GridReader, run: Snapshot, names: Sequence[str]
    ) -> tuple[dict[str, int], Grid]:
        reader = self._unfinished.pop(slot, None) or slot.get() or new
        if (grid := reader.read(run, names, _TURN)) is None:
            self._unfinished[slot] = reader
            raise Unfinished
        slot.put(reader, reader.size())
        return reader.rows, grid


def _aligned(rows: dict[str, int], whole: Grid, members: Sequence[str]) -> Grid:
    grid = whole.take(np.array([rows[name] for name in members], np.intp))
    grid.align()
    return grid
