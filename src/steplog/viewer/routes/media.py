"""The routes for values that are not numbers.

api/histograms ? run, name, points=100, bins=64, start, stop, attempt
    {count, edges: [bins + 1], first_steps, steps, times, counts: [[bins] for each column], below,
     above, total, nonfinite, nonfinite_steps: [step?], min: [num], min_steps: [step?], max: [num],
     max_steps: [step?], mean: [num], quantiles: {"0.05", "0.25", "0.5", "0.75", "0.95": [num]}}
    All `count` histograms with `start <= step < stop`, in at most `points` columns, which reach
    from `first_steps` to `steps`. A column's quantile is the median of its histograms'. The grid
    leaves out outliers: the `below` and `above` values are counted in its first and last bin.

An `item` is {step, time, type} and the fields of its record in docs/format.md. In place of a `path`
it has the `file`, its relative `url` and its `content` type.

api/media ? run, name, points=500, start, stop, attempt
    {count, items: [item]}
    At most `points` items, evenly spread, with the first and the last.

api/steps ? run*, name, start, stop
    {steps, errors: {id: text}}
    Every step at which any of the runs has an item, in order.

api/samples ? run*, name, step, start
    {items: {id: item?}, errors: {id: text}}
    Each run's item at `step`, or else its last before that from `start` on.

api/file ? run, file                      (also as api/image)
api/cell ? run, file, time, column, row, item=0
    An item's file, or the file in a table's cell. Both heed a Range header.

api/table ? run*, file*, time*, search, sort, descending=0, side=0, pair=1, offset=0, rows=50
    {offset, pairable, shared: part?, tables: [part]}
    part: {total, found, rows: [number], columns: [{name, kind, cells}]}
    A page of the tables of some items. `kind` is number, short, text or media. A cell is null, a
    num, a text, or [{type, caption, url?, content?}]. If the tables are paired, `shared` has their
    common columns, and all are sorted by the one at the place `side`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from steplog.store.read.cache import Slot
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot
from steplog.viewer.catalog import RunIndex
from steplog.viewer.media import distributions, items
from steplog.viewer.media.files import FILE, ServedFile
from steplog.viewer.params import Params, Refusal
from steplog.viewer.routes.base import Json, Routes

if TYPE_CHECKING:
    from steplog.viewer.media.tables import OpenTable

_OPEN_TABLES, _SIDE_BY_SIDE = 64, 8


class MediaRoutes(Routes):
    NAMES = ("histograms", "media", "steps", "samples", "file", "image", "table", "cell")

    def __init__(self, catalog: RunIndex) -> None:
        super().__init__(catalog)
        self._slot = functools.lru_cache(_OPEN_TABLES)(self._new_slot)

    def histograms(self, params: Params) -> Json:
        limit, bins = params.whole("points", 1, 2000) or 100, params.whole("bins", 1, 512) or 64
        return distributions.histograms(self._points(params), limit, bins)

    def media(self, params: Params) -> Json:
        points = items.shown(self._points(params))
        picked = items.spread(points, params.whole("points", 1, 10_000) or 500)
        room = items.TEXT_CHARACTERS // max(1, len(picked.steps))
        return {
            "count": len(points.steps),
            "items": items.items(picked, params.required("run"), room),
        }

    def steps(self, params: Params) -> Json:
        found, errors = self._each_run(params, params.whole("stop"), lambda _, p: p.steps)
        steps = np.unique(np.concatenate([np.empty(0, np.int64), *found.values()]))
        return {"steps": steps.tolist(), "errors": errors}

    def samples(self, params: Params) -> Json:
        params.required("step")
        room = items.TEXT_CHARACTERS // max(1, len(params.all("run")))

        def last(id: str, points: StoredPoints) -> Json | None:
            return next(iter(items.items(points.take(slice(-1, None)), id, room)), None)

        found, errors = self._each_run(params, (params.whole("step") or 0) + 1, last)
        return {"items": found, "errors": errors}

    def file(self, params: Params) -> ServedFile:
        return self._file(params.required("run"), params.required("file"))

    image = file

    def table(self, params: Params) -> Json:
        from steplog.viewer.media import tables  # here, as pyarrow would slow down the launch

        named = [params.all(key) for key in ("run", "file", "time")]
        if len(set(map(len, named))) > 1 or not 0 < len(named[0]) <= _SIDE_BY_SIDE:
            raise Refusal(400, f"Pass a run, a file and a time for 1 to {_SIDE_BY_SIDE} tables.")
        query = tables.TableQuery(
            search=params.text("search", "(?s).{1,1000}", "at most 1,000 characters"),
            sort=params.text("sort"),
            descending=bool(params.whole("descending", 0, 1)),
            side=params.whole("side", 0, _SIDE_BY_SIDE) or 0,
            pair=params.whole("pair", 0, 1) != 0,
            offset=params.whole("offset", 0) or 0,
            rows=params.whole("rows", 1, 1000) or 50,
        )
        return tables.page(list(map(self._table, *named)), query)

    def cell(self, params: Params) -> ServedFile:
        table = self._table(*map(params.required, ("run", "file", "time")))
        row, place = params.whole("row", 0) or 0, params.whole("item", 0) or 0
        if (file := table.file(params.required("column"), row, place)) is None:
            raise Refusal(404, "There is no file in this cell.")
        return file

    def _file(self, id: str, file: str) -> ServedFile:
        if not re.fullmatch(FILE, file):
            raise Refusal(400, f"file: expected a stored file, got {file[:100]!r}.")
        attempt, name = file.split("/", 1)
        folder = self.entry(id).reader().run.folder.child(attempt)
        try:
            return ServedFile(file, folder.size(name), functools.partial(folder.read, name))
        except (FileNotFoundError, NotADirectoryError):
            raise Refusal(404, f"There is no file {file!r} in this run.") from None

    def _new_slot(self, id: str, file: str, time: str) -> Slot[OpenTable]:
        return Slot(self.entry(id).reader().run.settings)

    def _table(self, id: str, file: str, time: str) -> OpenTable:
        from steplog.viewer.media.tables import OpenTable

        slot = self._slot(id, file, time)
        if (table := slot.get()) is None:
            stored = self._file(id, file)
            table = OpenTable(stored.read(0, stored.size), {"run": id, "file": file, "time": time})
            slot.put(table, table.size)
        return table

    def _points(self, params: Params) -> StoredPoints:
        name, attempt = params.required("name"), params.whole("attempt")
        start, stop = params.whole("start"), params.whole("stop")

        def work(run: Snapshot) -> StoredPoints:
            points = run.only(attempt).points(name, start, stop)
            if not len(points.steps) and not run.has(name):
                raise Refusal(404, f"There is no series {name!r} in this run.")
            return points

        return self.reader(params).look(work)

    def _each_run(
        self, params: Params, stop: int | None, take: Callable[[str, StoredPoints], Any]
    ) -> tuple[Json, Json]:
        """By run, what `take` makes of its items, or else what went wrong."""
        name, start = params.required("name"), params.whole("start")
        found, errors = {}, {}
        for id in params.all("run"):
            answer = self.looked(id, lambda _, run: {"points": run.points(name, start, stop)})
            if isinstance(answer, str):
                errors[id] = answer
            else:
                found[id] = take(id, items.shown(answer["points"]))
        return found, errors
