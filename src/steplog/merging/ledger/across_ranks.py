"""Merging all ranks' values for each step, in rank order, counting replicas once."""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from steplog import meters
from steplog.merging.kernels import cells, objects
from steplog.merging.kernels.cells import ID, RANK, STEP, Cells, Floats, Indices
from steplog.merging.ledger.catalog import Catalog, classes_of
from steplog.merging.protocol.messages import State

#: A step, a meter index, and that meter over all ranks.
StepMeter: TypeAlias = tuple[int, int, meters.BaseMeter]


def _counted(
    bins: Indices, ranks: Floats, replica_sets: Indices, catalog: Catalog
) -> NDArray[np.bool_]:
    """Mark the values that count: within a bin and a class of replicas, the lowest rank's."""
    classes = replica_sets.copy()
    if masks := catalog.nested_sets():
        # A rank knows only the groups it is in. Their overlaps reveal the whole class.
        nested = np.flatnonzero(np.isin(replica_sets, list(masks)))
        nested = nested[bins[nested].argsort(kind="stable")]
        for members in np.split(nested, np.flatnonzero(np.diff(bins[nested])) + 1):
            sets = replica_sets[members]
            classes[members] = sets[classes_of(tuple(masks[number] for number in sets.tolist()))]
    into, size = cells.compact(bins * (classes.max() + 1) + classes)
    lowest = np.full(size, np.inf)
    np.minimum.at(lowest, into, ranks)
    counted: NDArray[np.bool_] = (replica_sets == 0) | (ranks == lowest[into])
    return counted


def merge_cells(packed: Cells, catalog: Catalog) -> Cells:
    """Return one cell per step and meter, by step and then in row order, with the meter in ID."""
    if not packed.size:
        return packed
    tables = catalog.tables
    if (packed[RANK, 1:] >= packed[RANK, :-1]).all():
        packed = packed.copy()
    else:
        packed = packed.take(packed[RANK].astype(np.int32).argsort(kind="stable"), axis=1)
    declared = tables.keys.searchsorted(packed[ID])
    indices = tables.meters[declared]
    packed[ID] = indices
    steps, _ = cells.compact(packed[STEP] - packed[STEP].min())
    bins = steps * len(tables.places) + tables.places[indices]

    keep = indices >= 0
    if tables.replica_sets.any():
        replica_sets = tables.replica_sets[declared] * keep
        keep &= _counted(bins, packed[RANK], replica_sets, catalog)
    if not keep.all():
        packed, bins = packed.compress(keep, axis=1), bins[keep]
    return cells.square_up(cells.combine(packed, bins, over_time=False))


def merge_states(states: list[State], catalog: Catalog) -> list[StepMeter]:
    """Return one meter per step and name, by step."""
    by_meter: dict[tuple[int, int], list[State]] = {}
    for state in sorted(states, key=lambda state: (state.step, state.rank)):
        index = catalog.meter_of(catalog.by_key[state.key])
        if index >= 0:
            by_meter.setdefault((state.step, index), []).append(state)

    merged = []
    for (step, index), parts in by_meter.items():
        replica_sets = [catalog.replica_set(catalog.by_key[part.key]) for part in parts]
        if any(replica_sets):
            ranks = np.array([part.rank for part in parts], np.float64)
            one_bin = np.zeros(len(parts), np.intp)
            counted = _counted(one_bin, ranks, np.array(replica_sets), catalog)
            parts = [part for part, counts in zip(parts, counted, strict=True) if counts]
        try:
            meter = objects.new_meter(catalog.specs[index])
            for part in parts:
                meters.merge_into(meter, meters.from_json(part.json), over_time=False)
        except Exception as error:
            catalog.report(index, error)
        else:
            merged.append((step, index, meter))
    return merged
