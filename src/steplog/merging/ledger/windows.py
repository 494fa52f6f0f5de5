"""Merging over time: steps into windows, and windows into totals and rows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from steplog import meters
from steplog.merging.kernels import cells, marks, objects
from steplog.merging.kernels.backlog import Batch
from steplog.merging.kernels.cells import ID, STEP, Cells, Floats
from steplog.merging.kernels.marks import Marks
from steplog.merging.ledger import across_ranks
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.ledger.rows import Extra, assemble
from steplog.merging.protocol.outputs import Binned, Merged, Stepped
from steplog.meters import Kernel, Kind

_See = Callable[[Stepped], None]


class Moment(msgspec.Struct):
    """The end of a step: its number, the wall time, and the training time so far in seconds."""

    step: int = 0
    time: float = 0.0
    clock: float = 0.0


class Windows(msgspec.Struct):
    """The open window and the totals of a run or a group. All are keyed by meter index."""

    catalog: Catalog
    #: The newest step added, and the one after which the open window began.
    now: Moment = msgspec.field(default_factory=Moment)
    start: Moment = msgspec.field(default_factory=Moment)
    open_cells: Cells = msgspec.field(default_factory=cells.NO_CELLS.copy)
    open_meters: dict[int, meters.BaseMeter] = {}
    #: Meters with reset=False, up to the last row; for rates, the clock they have counted to.
    totals: dict[int, meters.BaseMeter] = {}
    total_clocks: dict[int, float] = {}
    #: By stored name, the value in the newest row that had one. A gather's meter stands for it.
    latest: dict[str, Any] = {}
    _purged: int = 0

    def __post_init__(self) -> None:
        self._purged = len(self.catalog.replaced)

    def fork(self) -> Windows:
        """Return a copy that can go on without changing this one."""
        self.purge()
        other = copy.copy(self)
        other.open_meters = {index: _clone(meter) for index, meter in self.open_meters.items()}
        other.totals = {index: _clone(meter) for index, meter in self.totals.items()}
        other.total_clocks, other.latest = dict(self.total_clocks), dict(self.latest)
        return other

    def purge(self) -> None:
        """Forget what was accumulated under a kind that has lost a conflict."""
        void = self.catalog.replaced[self._purged :]
        if not void:
            return
        self._purged += len(void)
        self.open_cells = self.open_cells.compress(~np.isin(self.open_cells[ID], void), axis=1)
        for index in void:
            self.open_meters.pop(index, None)
            self.totals.pop(index, None)
            self.latest.pop(self.catalog.names[index], None)

    def add_steps(
        self, batch: Batch, steps: Marks, log_every: int, see: _See | None = None
    ) -> Merged | None:
        """Add complete steps, one for each mark; return the rows of the windows that they end.

        `see` is shown the steps before they are merged over time.
        """
        numbers = steps[marks.STEP]
        clocks = np.append(self.now.clock, steps[marks.SECONDS]).cumsum()[1:]
        windows = np.append(self.now.step, numbers) // log_every
        last = np.flatnonzero(windows[1:] > windows[:-1])
        self.now = Moment(int(numbers[-1]), float(steps[marks.TIME, -1]), float(clocks[-1]))
        return self._add(batch, numbers[last], steps[marks.TIME, last], clocks[last], see)

    def add_to_open(self, batch: Batch) -> None:
        """Add values without ending a window."""
        nothing = np.empty(0)
        self._add(batch, nothing, nothing, nothing)

    def end_window(self) -> Merged | None:
        """End the open window at `now`, and return its row if it has any values."""
        now = self.now
        step, time, clock = (np.array([x], np.float64) for x in (now.step, now.time, now.clock))
        return self._add(Batch(), step, time, clock)

    def compute(self) -> dict[str, Any]:
        """Return each meter's newest value, counting the open window, in row order."""
        ended = self
        self.purge()
        if self.open_cells.size or self.open_meters:
            ended = self.fork()
            ended.end_window()
        names, latest = self.catalog.names, ended.latest
        shown = (names[index] for index in self.catalog.tables.places.argsort().tolist())
        found = ((name, latest[name]) for name in shown if name in latest)
        bare = len(self.catalog.prefix)
        return {
            name[bare:]: value.compute() if isinstance(value, objects.RankedGather) else value
            for name, value in found
            if self.catalog.is_meter(name[bare:])
        }

    def _add(
        self, batch: Batch, ends: Floats, times: Floats, clocks: Floats, see: _See | None = None
    ) -> Merged | None:
        """Add a batch, and end a window at each of `ends`."""
        self.purge()
        places = self.catalog.tables.places
        new = across_ranks.merge_cells(batch.cells, self.catalog)
        if see is not None and new.size:
            see(Stepped(self.catalog.names, new.copy()))
        if self.open_cells.size:
            new = np.concatenate([self.open_cells, new], axis=1)
        # From here on, STEP holds the number of a cell's window, counted from the open one.
        new[STEP] = ends.searchsorted(new[STEP])
        bins = new[STEP] * len(places) + places[new[ID].astype(np.intp)]
        new = cells.combine(new, bins, over_time=True)
        cut = new[STEP].searchsorted(len(ends))
        done, self.open_cells = new[:, :cut], new[:, cut:].copy()
        self.open_cells[STEP] = -1

        extras = self._add_meters(across_ranks.merge_states(batch.states, self.catalog), ends)
        if not len(ends):
            return None
        edges = np.append(self.start.clock, clocks)
        self.start = Moment(int(ends[-1]), float(times[-1]), float(clocks[-1]))
        return self._rows(done, extras, ends, times, edges)

    def _add_meters(self, merged: list[across_ranks.StepMeter], ends: Floats) -> list[Extra]:
        extras: list[Extra] = []
        window = 0
        for step, index, meter in merged:
            if (its_window := int(ends.searchsorted(step))) > window:
                extras += self._end_meters(window)
                window = its_window
            self._extend(self.open_meters, index, meter)
        if window < len(ends):
            extras += self._end_meters(window)
        return extras

    def _extend(self, held: dict[int, Any], index: int, meter: meters.BaseMeter) -> None:
        if held.setdefault(index, meter) is not meter:
            try:
                meters.merge_into(held[index], meter.state_dict(), over_time=True)
            except Exception as error:
                self.catalog.report(index, error)

    def _end_meters(self, window: int) -> list[Extra]:
        extras = []
        ended, self.open_meters = self.open_meters, {}
        for index, meter in ended.items():
            spec = self.catalog.specs[index]
            if not spec.reset:
                self._extend(self.totals, index, meter)
                meter = self.totals[index]
            if spec.kind is Kind.GATHER:
                self.latest[self.catalog.names[index]] = meter
                continue
            try:
                value = meter.compute()
                value = Binned(value) if spec.kind is Kind.DISTRIBUTION else meters.plain(value)
            except Exception as error:
                self.catalog.report(index, error)
            else:
                self.latest[self.catalog.names[index]] = value
                extras.append(Extra(window, index, value))
        return extras

    def _rows(
        self, done: Cells, extras: list[Extra], ends: Floats, times: Floats, edges: Floats
    ) -> Merged | None:
        windows, indices = done[STEP].astype(np.intp), done[ID].astype(np.intp)
        seconds = np.diff(edges)[windows]
        values, low, high, ranks = cells.evaluate(done, seconds)
        shown, kernel = values.tolist(), cells.kernels(done[cells.KIND])
        special = np.flatnonzero(self.catalog.tables.special[indices])
        if len(special):
            clocks = edges.tolist()
            for at, cell in zip(special.tolist(), done[:, special].T.tolist(), strict=True):
                window = int(cell[STEP])
                shown[at] = self.special_value(cell, shown[at], clocks[window], clocks[window + 1])
                if (digits := self.catalog.specs[int(cell[ID])].round) is not None:
                    low[at] = meters.safe_round(float(low[at]), digits)
                    high[at] = meters.safe_round(float(high[at]), digits)
            values[special] = [shown[at] for at in special.tolist()]
            no_extremes = (ranks < 0) | (kernel == Kernel.PEAK)
            np.copyto(low, values, where=no_extremes)
            np.copyto(high, values, where=no_extremes)
        # No time has passed, so there is no rate to report.
        timeless = (kernel == Kernel.RATE) & (seconds <= 0)
        columns = (windows, indices, values, low, high, ranks)
        rows = assemble(self.catalog, ends, times, columns, shown, ~timeless, extras)
        if rows is not None:
            # Usually the last row has every name that the others have.
            covered = len(rows.values[-1]) == np.count_nonzero(np.bincount(rows.ids))
            for row in rows.values[-1:] if covered and not extras else rows.values:
                self.latest.update(row)
        return rows

    def special_value(self, cell: list[float], value: float, start: float, end: float) -> Any:
        """Return the value of a cell that is a total, an integer or rounded."""
        index = int(cell[ID])
        spec = self.catalog.specs[index]
        if spec.reset:
            exact = cells.exact_sum(cell) if spec.kind.kernel is Kernel.SUM else value
            return exact if spec.round is None else meters.safe_round(exact, spec.round)
        if index not in self.totals:
            self.totals[index] = objects.new_meter(spec)
        if spec.kind.kernel is Kernel.RATE:
            start, self.total_clocks[index] = self.total_clocks.get(index, start), end
        self.totals[index]._extend(cells.as_state(spec.kind, cell, end - start))
        return self.totals[index].compute()


def _clone(meter: meters.BaseMeter) -> meters.BaseMeter:
    if not isinstance(meter, objects.RankedGather):
        return copy.deepcopy(meter)
    clone = objects.RankedGather()
    clone.merge(meter.state_dict())
    return clone
