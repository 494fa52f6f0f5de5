"""The routes about all series of a run at once. `floats` and `ints` are arrays in base64, of
little-endian float32 and int32, one row after the other.

api/families ? run*
    {families: [{pattern, names: [name]}]}, in the order in which the names were first logged.

api/unusual ? run*
    {runs: {id: {judged: how many series, found: [Anomaly], findings?: [Finding]} or {error}}},
    the most telling first.
    Anomaly: {name, kind, score, step, end, value?, times?, follows?, tied, stays, since?, told?}
    `kind` is spike, blowup, collapse or nonfinite. It begins at `step`, and is over near `end`.
    `value` is the furthest finite one, `times` its size over the level before. It `follows` the
    series that went wrong first at that time. That one has the worst `score` of them all, and is
    `tied` with so many that began at its very step. It `stays` if it is not finite to the end.
    `since` is the first step of the row at `step`. It is `told` if one of `findings` stands for it.
    Finding: {kind, step, name, ranks: [int], layer?, message, recovered, series, zoom: [step]}
    The spikes and divergences of `steplog check`, and its NaNs that name a layer. `series` shows
    it best, and `zoom` has a first and a last step around it.

api/family ? run, pattern, among*, only, open, mode=heat, rows=200, relative=1, labels=16,
             width=24, x=step, x_min, x_max
    One run's part of a family of the runs `among` (default: that run). `only` is a hexadecimal
    number whose lowest bit stands for the family's first name, and so on.
    {absent: true} if the run has none of them (or lacks the `x` series), else
    {names, step, last_step, x, unplaced, flags: [{row, column?}], labels: [[row, text]]}
    and `heat` or `lines`, by `mode`. A column spans the steps from `step` to `last_step`, and has
    its middle at `x`. `unplaced` counts columns that are left out for lack of an x. `flags` are
    the foremost unusual series, and where each begins. `labels` has at most that many texts of
    `width` letters, with those of the flags and of the series `open`.
    A value is the finite one furthest from zero, over a cell's steps and ranks, or NaN.
    heat: {each, scale: [low, high], rows: ints, values: floats, ratios: floats, heed: floats}
        At most `rows` bands, for `each` series. A cell is that of the series `rows`, and `ratios`
        its size over that series' median. Of two cells, show the one with more `heed`, which is
        Infinity if a value is not finite, and -Infinity if there is none.
    lines: {rows: [row], values: floats, low: floats, high: floats,
            nonfinite: [{column, row, count}]}
        At most `rows` of the series. `low` and `high` are over all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np

from steplog.analysis.families import families
from steplog.analysis.unusual import Anomaly
from steplog.store.read.bulk.blocks import FIRST_STEP, LAST_STEP
from steplog.store.read.bulk.grid import Grid
from steplog.store.read.snapshot import Snapshot
from steplog.values.layers import forward_sorted
from steplog.viewer.catalog import RunIndex
from steplog.viewer.entries import ListedRun
from steplog.viewer.layers import pictures
from steplog.viewer.layers.grids import RunGrids, in_turns
from steplog.viewer.layers.leads import beside_leads
from steplog.viewer.params import Params, Refusal
from steplog.viewer.reading import Reader
from steplog.viewer.routes.base import Json, Routes

_FLAGS = 5

_families = lru_cache(4)(families)  # Each card of a page asks for the same.


class FamilyRoutes(Routes):
    NAMES = ("families", "unusual", "family")

    def __init__(self, catalog: RunIndex) -> None:
        super().__init__(catalog)
        self._grids: WeakKeyDictionary[Reader, RunGrids] = WeakKeyDictionary()

    def families(self, params: Params) -> Json:
        found = self._families_of(params.all("run"))
        return {"families": [{"pattern": key, "names": names} for key, names in found.items()]}

    def unusual(self, params: Params) -> Json:
        def judge(entry: ListedRun) -> Json:
            reader = entry.reader()

            def work(run: Snapshot) -> Json:
                names = self._of(reader).scalars(reader, run)
                found = self._of(reader).anomalies(run, names)
                leads = self._of(reader).leads(run)
                listed = beside_leads(_with_windows(reader, run, found), leads)
                return {"judged": len(names), "found": listed} | (
                    {"findings": leads} if leads else {}
                )

            return in_turns(reader, work)

        found = {id: self.tried(id, judge) for id in params.all("run")}
        return {"runs": {k: {"error": v} if isinstance(v, str) else v for k, v in found.items()}}

    def family(self, params: Params) -> Json:
        reader, pattern = self.reader(params), params.required("pattern")
        names = self._families_of(params.all("among") or params.all("run")).get(pattern)
        if names is None:
            raise Refusal(404, f"There is no family {pattern!r} in these runs.")
        only = int(params.text("only", "[0-9a-f]+", "a hexadecimal number") or "-1", 16)
        wanted = {name for i, name in enumerate(names) if only & 1 << i}
        return in_turns(reader, lambda run: self._picture(reader, run, wanted, params))

    def _picture(self, reader: Reader, run: Snapshot, wanted: set[str], params: Params) -> Json:
        grids, scalars = self._of(reader), self._of(reader).scalars(reader, run)
        names = [name for name in forward_sorted(scalars) if name in wanted]
        if not names or reader.axis(run, params.axis()) is None:
            return {"absent": True}
        grid = whole = grids.whole(run, scalars, names)
        fullest = names[int((~np.isnan(whole.high) | whole.bad).sum(axis=1).argmax())]
        place, steps = _placing(reader, run, fullest, params)
        if steps:
            grid = grids.zoomed(run, names, *steps)
        columns = np.flatnonzero((~np.isnan(grid.high) | grid.bad).any(axis=0))
        spans = np.array([grid.cell_steps(0, i) for i in columns.tolist()], np.int64).reshape(-1, 2)
        xs = place(spans[:, 0] + (spans[:, 1] - spans[:, 0]) // 2)
        placed = np.isfinite(xs)
        columns, spans = columns[placed], spans[placed]
        flags = _flags(grids.anomalies(run, scalars), names, spans)
        opened = [names.index(name) for name in params.all("open") if name in names]
        foremost = opened + [flag["row"] for flag in flags]
        labels = params.whole("labels", 1, 200) or 16, (params.widths() or [24])[0]
        return {
            "names": names,
            "step": spans[:, 0].tolist(),
            "last_step": spans[:, 1].tolist(),
            "x": xs[placed].tolist(),
            "unplaced": int((~placed).sum()),
            "flags": flags,
            "labels": pictures.row_labels(names, params.required("pattern"), foremost, *labels),
            **_drawn(grid, whole, columns, foremost, flags, params),
        }

    def _families_of(self, ids: Sequence[str]) -> dict[str, list[str]]:
        def scalars(reader: Reader, run: Snapshot) -> Json:
            return dict.fromkeys(self._of(reader).scalars(reader, run))

        names: Json = {}
        for found in (self.looked(id, scalars) for id in ids):
            names |= {} if isinstance(found, str) else found
        return _families(tuple(names))

    def _of(self, reader: Reader) -> RunGrids:
        """Call it under the run's lock."""
        if reader not in self._grids:
            self._grids[reader] = RunGrids(reader.run.settings)
        return self._grids[reader]


def _placing(
    reader: Reader, run: Snapshot, name: str, params: Params
) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[int, int] | None]:
    """The x of steps, going by the times of the series `name`, and the steps of the zoom."""
    low, high = params.number("x_min"), params.number("x_max")
    zoomed = low is not None or high is not None
    low, high = FIRST_STEP if low is None else low, LAST_STEP if high is None else high
    if params.axis() == "step":
        first, last = (
            min(max(s, FIRST_STEP), LAST_STEP) for s in (math.floor(low), math.ceil(high))
        )
        return np.asarray, (first, last) if zoomed else None
    axis, table = reader.axis(run, params.axis()), reader.track(run, name).buckets.table
    assert axis is not None

    def place(steps: np.ndarray) -> np.ndarray:
        xs, (first, last) = axis.at(steps, np.interp(steps, table.step, table.time)), axis.span
        return np.where((first <= steps) & (steps <= last), xs, np.nan)

    if not zoomed:
        return place, None
    xs = place(table.step)
    before, after = np.append(xs[:1], xs[:-1]), np.append(xs[1:], xs[-1:])
    near = np.flatnonzero((np.fmax(before, after) >= low) & (np.fmin(before, after) <= high))
    return place, (int(table.step[near[0]]), int(table.last_step[near[-1]])) if len(near) else (
        1,
        0,
    )


def _with_windows(reader: Reader, run: Snapshot, found: Sequence[Anomaly]) -> list[Json]:
    """A row stands for several steps. Only the findings that the page may name are looked up."""
    listed = [dict(vars(one)) for one in found]
    if any((manifest.log_every or 1) > 1 for manifest in run.manifests):
        firsts = {(one["follows"] or one["name"], one["kind"]): one for one in reversed(listed)}
        named = {id(one) for one in (*listed[:_FLAGS], *firsts.values())}
        for one in [one for one in listed if id(one) in named][: 2 * _FLAGS]:
            starts = reader.track(run, one["name"]).window_starts(np.array([one["step"]]))
            one["since"] = int(starts[0])
    return listed


def _flags(found: Sequence[Anomaly], names: Sequence[str], spans: np.ndarray) -> list[Json]:
    """All findings in these series if they are few, else the first of each episode and kind."""
    rows, firsts = {name: row for row, name in enumerate(names)}, dict[object, Anomaly]()
    own = [anomaly for anomaly in found if anomaly.name in rows]
    for one in own:
        key = one.name if len(own) <= _FLAGS else (one.follows or one.name, one.kind)
        firsts.setdefault(key, one)
    flags = []
    for anomaly in list(firsts.values())[:_FLAGS]:
        at = np.flatnonzero((spans[:, 0] <= anomaly.step) & (anomaly.step <= spans[:, 1]))
        flags.append({"row": rows[anomaly.name], "column": int(at[0]) if len(at) else None})
    return flags


def _drawn(
    grid: Grid,
    whole: Grid,
    columns: np.ndarray,
    foremost: list[int],
    flags: list[Json],
    params: Params,
) -> Json:
    values, bad = pictures.peaks(grid)[:, columns], grid.bad[:, columns]
    rows = params.whole("rows", 1, 2000) or 200
    if params.text("mode", "heat|lines", "heat or lines") == "lines":
        return {"lines": pictures.lines(values, bad, foremost, rows)}
    relative = params.whole("relative", 0, 1) != 0
    onsets = [(flag["row"], flag["column"]) for flag in flags if flag["column"] is not None]
    usual = pictures.medians(whole)  # Or a zoom into a blow-up would make it look ordinary.
    return {"heat": pictures.heat_map(values, bad, usual, onsets, rows, relative)}
