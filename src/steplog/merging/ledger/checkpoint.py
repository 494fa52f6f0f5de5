"""Windows and computed values as JSON: for checkpoints, and for answers to other ranks.

The checkpoint's layout is a released format (see docs/format.md): later versions must read it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from steplog import meters
from steplog.merging.kernels import cells, objects
from steplog.merging.ledger.catalog import CHECKPOINT, Catalog
from steplog.merging.ledger.windows import Moment, Windows
from steplog.merging.protocol.outputs import Binned
from steplog.merging.protocol.specs import Spec
from steplog.meters import Kind

VERSION = 1

_CELL = {
    "a": cells.A,
    "b": cells.B,
    "c": cells.C,
    "low": cells.LOW,
    "high": cells.HIGH,
    "high_rank": cells.RANK,
}


def dump_values(values: dict[str, Any]) -> str:
    """Encode what `Windows.compute` returned."""
    binned = [name for name, value in values.items() if isinstance(value, Binned)]
    return meters.to_json([values | {name: dict(values[name]) for name in binned}, binned])


def load_values(text: str) -> dict[str, Any]:
    values, binned = meters.from_json(text)
    return {**values, **{name: Binned(values[name]) for name in binned}}


def dump(windows: Windows) -> str:
    """Encode all that a run needs to go on from `windows.now` as if it had never stopped."""
    windows.purge()
    catalog = windows.catalog
    open_cells = {int(cell[cells.ID]): cell for cell in windows.open_cells.T.tolist()}
    entries = []
    for index in catalog.tables.places.argsort().tolist():
        spec = catalog.specs[index]
        held: dict[str, Any] = {}
        if index in open_cells:
            held["cell"] = {name: open_cells[index][field] for name, field in _CELL.items()}
        try:
            for key, by_index in (("window", windows.open_meters), ("total", windows.totals)):
                if index in by_index:
                    held[key] = by_index[index].state_dict()
        except Exception as error:
            catalog.report(index, error)
        if index in windows.total_clocks:
            held["total_clock"] = windows.total_clocks[index]
        # Lists and histograms of an ended window would only bloat the checkpoint.
        if isinstance(latest := windows.latest.get(spec.name), int | float):
            held["latest"] = latest
        if held and catalog.is_meter(spec.name):
            entries.append(_describe(spec) | held)
    return meters.to_json(
        {
            "version": VERSION,
            "clock": windows.now.clock,
            "window_step": windows.start.step,
            "window_clock": windows.start.clock,
            "meters": entries,
        }
    )


def _describe(spec: Spec) -> dict[str, Any]:
    described = {
        "name": spec.name,
        "kind": spec.kind.name.lower(),
        "round": spec.round,
        "reset": spec.reset,
        "priority": spec.priority,
    }
    if spec.kind is Kind.CUSTOM:
        described |= {"class": spec.meter_class, "blueprint": spec.blueprint}
    return described


def check(text: str, step: int) -> None:
    """Raise ValueError unless `load` would take `text`."""
    try:
        version = meters.from_json(text)["version"]
        if version <= VERSION:
            load(text, step, Catalog(lambda cause, message: None))
            return
    except Exception as error:
        raise ValueError(f"its meters are damaged ({error!r})") from error
    raise ValueError(
        f"its meters have format version {version}, and this steplog reads up to {VERSION}; "
        "upgrade steplog"
    )


def load(text: str, step: int, catalog: Catalog) -> Windows:
    """Rebuild the windows, declaring their meters in `catalog`."""
    state = meters.from_json(text)
    windows = Windows(
        catalog,
        now=Moment(step, clock=float(state["clock"])),
        start=Moment(int(state["window_step"]), clock=float(state["window_clock"])),
    )
    open_cells = []
    for entry in state["meters"]:
        spec = Spec(
            str(entry["name"]),
            Kind[entry["kind"].upper()],
            None if entry["round"] is None else int(entry["round"]),
            bool(entry["reset"]),
            float(entry["priority"]),
            entry.get("class", ""),
            entry.get("blueprint", ""),
        )
        if (index := catalog.declare(spec, CHECKPOINT)) is None:
            continue
        if "cell" in entry:
            cell = np.zeros(cells.FIELDS)
            cell[[cells.ID, cells.KIND, cells.STEP]] = index, spec.kind, -1
            cell[list(_CELL.values())] = [entry["cell"][name] for name in _CELL]
            open_cells.append(cell)
        for key, by_index in (("window", windows.open_meters), ("total", windows.totals)):
            if key in entry:
                by_index[index] = objects.new_meter(catalog.specs[index])
                meters.merge_into(by_index[index], entry[key], over_time=True)
        if "total_clock" in entry:
            windows.total_clocks[index] = float(entry["total_clock"])
        if "latest" in entry:
            windows.latest[spec.name] = entry["latest"]
        elif spec.kind is Kind.GATHER and index in windows.totals:
            windows.latest[spec.name] = windows.totals[index]
    windows.open_cells = np.array(open_cells).reshape(-1, cells.FIELDS).T
    return windows
