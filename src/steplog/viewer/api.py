"""The viewer's HTTP interface. Every route is a GET, and the page uses relative URLs only.

JSON is strict. A `num` is a number or one of the strings "NaN", "Infinity" and "-Infinity", which
JavaScript's `Number()` undoes. `x?` may be null. `p*` is a parameter that may be repeated. Times
are Unix seconds. A failure is `{"error": text}` with status 400 (a bad parameter), 401 (no token),
403 (a foreign Host), 404 (no such run, name or image) or 422 (the run cannot be read).

`./` is static/index.html, `static/FILE` a file of the page, `bokeh/bokeh.min.js` (also
`bokeh-api`, `bokeh-gl`) BokehJS. The Content-Security-Policy allows scripts from these URLs only
(none inline, no import map, no eval, so no CustomJS), inline styles, and data and blob images.
A token is given once as `./?token=...`, and then travels in a cookie.

api/runs ? since, and to get a `selection` with a whole table: find, group, width*
    The run table, and the poll for what changed: ask each second with the last `cursor` as `since`.
    {cursor, whole, roots: [text], problems: [text], removed: [id], runs: [Run], roster, selection}
    If `whole`, `runs` is all runs, newest first; otherwise only the new and changed ones.
    Run: {id, name, path, kind, status, health?, step?, created?, updated?, attempts: [int],
          world_size, config: {dotted key: JSON value}, error?, damage: [text], version}
    `id` is the path below the root: stable, and what `run` takes. `kind` is "steplog" or the kind
    of a foreign log, whose step and config are known once something of it was asked for. `status`
    is running, finished, failed, interrupted, lost, or unreadable (`error` says why). `version`
    is text that changes whenever anything in the run does: then ask again for what is on screen.
    `health` is stalled or nonfinite, if the newest steps are.

api/selection ? find, group, width*
    {roster, problems: [text], runs: [{id, label, short: [text], passed, group?}],
     groups: {group: [text]}}
    All runs, newest first, as api/runs last saw them: ask again when its `roster` changes.
    `passed`: the run passes the filter `find`. `problems` names the terms that are not understood.
    `group` is `seeds` or `key:KEY`. `short` and `groups` hold a label for each `width`, in letters.

api/summary ? name*, run* (default: all runs), best*
    {directions: {name: min, max or last}, runs: {id: {name: {last: num, min: num?, max: num?,
     best: num, step, min_step?, max_step?, best_step}}}}
    `min` and `max` are over finite values. What a run lacks is left out. `best` is the value in the
    name's direction, which a parameter such as `best=margin:max` overrides.

api/names ? run*
    {names: [{name, type, runs: [index into the `run` parameters]}], errors: {id: text}}
    In order of first step. `type` is scalar, histogram, image or text.

api/labels ? run*, width=40
    {labels: [[name, text]]}, for those of the runs' names that are longer than `width`.

api/series ? run*, name*, points=1000, x=step, x_min, x_max, attempt, cursor*
    {series: [Line]}, one for each run and name, by run and then name.
    `x` is `step`, `time`, `elapsed` (seconds since the run was created) or `series:NAME` (that
    series, interpolated at each step). `x_min` and `x_max` zoom, in the unit of `x`; one point
    beyond each end is included. `attempt` gives that attempt's own points, hidden ones too.
    Line: {run, name, error} if it cannot be read, {run, name, absent: true} if the run has no such
    numbers (or lacks the `x` series), else {run, name, cursor, from?, count, width, exact} and
    these columns, with one entry for each bucket that holds a point, in order of step:
        step, x, time       of the bucket's first point
        last_step, n        of its last point; how many points it has
        value: num          the mean of its finite values; if it has none, its last value
        low?, high?         the finite extremes, stored low and high included: the band
        low_step, high_step, low_x, high_x      where those two are
        rank                the rank that logged `high`, or -1
    and these marks, as short lists:
        nonfinite: [{step, x, value: num, rank}]   a bucket's first NaN or infinity (in `high` too)
        provisional: [{step, x, missing: [rank]}]  a bucket's first provisional point
    There are at most `points` + 2 buckets. Each spans `width` steps, a power of two, from a
    multiple of it, so runs line up. If `exact`, each is one stored point. `count` is the number
    of stored points in range.
    Live: repeat the request with each Line's `cursor`, in order (empty for none). If `from` is
    null, replace the line. Otherwise drop the buckets and marks with `step >= from`, and append.
    That covers points that a commit or a resume replaced.

api/marks ? run*, x=step
    {runs: {id: {attempts: [Attempt], events: [Event]} or {error}}}
    Attempt: {number, status, created, host?, git_commit?, world_size, trained, restart,
              start_step?, x?, last_step?, hidden, error?, dropped: {what: count}}
    `restart`: it took up training after an earlier attempt, at `start_step` (null: afresh).
    `hidden`: a later attempt may hide some of its points.
    Event: {time, step, x?, kind, message, ranks: [int], name?, stacks: {rank: text}}; the last 500
    of those whose steps are not hidden.

api/logs ? run, level, rank, search, limit=200, and at most one of before, after, step
    {lines: [{id, time, step, rank, ranks: [int], level, logger, message, attempt}],
     before?, after, more, focus?}
    Lines are oldest first; by default the last ones. `level` is a least level (a name), `search`
    plain text in any case. Pass `before` back for older lines (null: there are none), and `after`
    for newer ones or to follow (`more`: some may be there now). A search through a huge log may
    answer with few lines or none, and cursors to go on from. `step` gives the lines around the
    first one at or past that step, whose id is `focus`. Ids and cursors are opaque text.

api/histograms ? run, name, points=100, bins=64, start, stop, attempt
    {count, edges: [bins + 1], steps, times, counts: [[bins] for each step], total, nonfinite,
     min: [num], max: [num], mean: [num], quantiles: {"0.05", "0.25", "0.5", "0.75", "0.95": [num]}}
    At most `points` of the `count` histograms with `start <= step < stop`, on one grid.

api/media ? run, name, points=500, start, stop, attempt
    {count, items: [{step, time, type: "text", text} or
                    {step, time, type: "image", url, width, height, caption?}]}
    At most `points` items, evenly spread, with the first and the last. `url` is relative: a PNG.

api/config ? run
    {config: the nested config}
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

from steplog.analysis.best import direction_of, split_goal
from steplog.store.format.schema import spelled
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot
from steplog.viewer import lines, logs, media
from steplog.viewer.catalog import RunIndex
from steplog.viewer.entries import ListedRun, explain
from steplog.viewer.params import Params, Refusal
from steplog.viewer.reading import Reader
from steplog.viewer.roster import Roster, shortened

MOST_BUCKETS = 1_000_000  # In one answer: lines times points.

Json = dict[str, Any]


class Api:
    """A method for each route. In an answer about several runs, each fails by itself."""

    ROUTES = (
        *("runs", "selection", "summary", "names", "labels", "series", "marks"),
        *("logs", "histograms", "media", "config"),
    )

    def __init__(self, catalog: RunIndex) -> None:
        self._catalog, self._roster = catalog, Roster(catalog.table)

    def runs(self, params: Params) -> Json:
        table = self._roster.table(params.text("since"))
        if table["whole"] and params.widths():  # This saves the first chart a request.
            table["selection"] = self.selection(params)
        return table

    def selection(self, params: Params) -> Json:
        return self._roster.selection(params.text("find"), params.text("group"), params.widths())

    def summary(self, params: Params) -> Json:
        names, ids = params.all("name"), params.all("run") or self._catalog.ids()
        found = {id: self._tried(id, lambda entry: entry.summary(names)) for id in ids}
        asked = dict(map(split_goal, params.all("best")))
        directions = {name: asked.get(name) or direction_of(name) for name in names}
        runs = {
            id: {} if isinstance(one, str) else {n: _with_best(one[n], directions[n]) for n in one}
            for id, one in found.items()
        }
        return {"directions": directions, "runs": runs}

    def names(self, params: Params) -> Json:
        listed: dict[tuple[str, str], list[int]] = {}
        errors = {}
        for i, id in enumerate(params.all("run")):
            found = self._looked(id, Reader.typed_names)
            if isinstance(found, str):
                errors[id] = found
                continue
            for pair in found.items():
                listed.setdefault(pair, []).append(i)
        names = [{"name": name, "type": type, "runs": at} for (name, type), at in listed.items()]
        return {"names": names, "errors": errors}

    def labels(self, params: Params) -> Json:
        names = tuple(entry["name"] for entry in self.names(params)["names"])
        pairs = zip(names, shortened(names, (params.widths() or [40])[0]), strict=True)
        return {"labels": [[name, short] for name, short in pairs if short != name]}

    def series(self, params: Params) -> Json:
        ids, names, attempt = params.all("run"), params.all("name"), params.whole("attempt")
        points = params.whole("points", 2, 100_000) or 1000
        query = lines.Query(points, params.axis(), params.number("x_min"), params.number("x_max"))
        if len(ids) * len(names) * points > MOST_BUCKETS:
            raise Refusal(400, f"Ask for at most {MOST_BUCKETS:,} points: runs x names x points.")
        cursors = chain(params.all("cursor"), repeat(""))
        answers = []
        for id in ids:
            own = {i: next(cursors) for i in range(len(names))}

            def work(reader: Reader, run: Snapshot, own: dict[int, str] = own) -> Json:
                run = run.only(attempt)
                axis = reader.axis(run, query.x)
                found = []
                for i, name in enumerate(names):
                    track = reader.track(run, name)
                    if axis is None or not len(track.buckets.table.step):
                        found.append({"absent": True})
                    else:
                        found.append(lines.line(track, run, axis, query, own[i]))
                return {"lines": found}

            result = self._looked(id, work)
            each = [{"error": result}] * len(names) if isinstance(result, str) else result["lines"]
            answers += [{"run": id, "name": n} | one for n, one in zip(names, each, strict=True)]
        return {"series": answers}

    def marks(self, params: Params) -> Json:
        x = params.axis()
        found = {id: self._looked(id, lambda r, v: r.marks(v, x)) for id in params.all("run")}
        return {"runs": {k: {"error": v} if isinstance(v, str) else v for k, v in found.items()}}

    def logs(self, params: Params) -> Json:
        wanted = logs.Filter(params.level(), params.whole("rank"), params.text("search").lower())
        cursor = r"[0-9]{1,19}(\.[0-9]{1,19}){2}", "a cursor from an earlier answer"
        before, after = params.text("before", *cursor), params.text("after", *cursor)
        step, limit = params.whole("step"), params.whole("limit", 1, 10_000) or 200
        if bool(before) + bool(after) + (step is not None) > 1:
            raise Refusal(400, "Pass at most one of before, after and step.")
        return logs.Pages(self._reader(params), wanted).page(limit, before, after, step)

    def histograms(self, params: Params) -> Json:
        limit, bins = params.whole("points", 1, 2000) or 100, params.whole("bins", 1, 512) or 64
        return media.histograms(self._objects(params), limit, bins)

    def media(self, params: Params) -> Json:
        limit = params.whole("points", 1, 10_000) or 500
        return media.items(self._objects(params), limit, params.required("run"))

    def config(self, params: Params) -> Json:
        return {"config": spelled(self._reader(params).config)}

    def image(self, params: Params) -> bytes:
        params.required("file")
        file = params.text("file", media.FILE, "a stored image")
        try:
            return self._reader(params).read(*file.split("/", 1))
        except (FileNotFoundError, NotADirectoryError):
            raise Refusal(404, f"There is no image {file!r} in this run.") from None

    def _objects(self, params: Params) -> StoredPoints:
        name, attempt = params.required("name"), params.whole("attempt")
        start, stop = params.whole("start"), params.whole("stop")

        def work(run: Snapshot) -> StoredPoints:
            points = run.only(attempt).points(name, start, stop)
            if not len(points.steps) and not run.has(name):
                raise Refusal(404, f"There is no series {name!r} in this run.")
            return points

        return self._reader(params).look(work)

    def _entry(self, id: str) -> ListedRun:
        if (entry := self._catalog.find(id)) is None:
            raise Refusal(404, f"There is no run {id!r}.")
        return entry

    def _reader(self, params: Params) -> Reader:
        return self._entry(params.required("run")).reader()

    def _tried(self, id: str, work: Callable[[ListedRun], Json]) -> Json | str:
        try:
            return work(self._entry(id))
        except Refusal as refusal:
            return str(refusal)
        except Exception as error:
            return explain(error)

    def _looked(self, id: str, work: Callable[[Reader, Snapshot], Json]) -> Json | str:
        def look(entry: ListedRun) -> Json:
            reader = entry.reader()
            return reader.look(lambda run: work(reader, run))

        return self._tried(id, look)


def _with_best(summary: Json, direction: str) -> Json:
    extreme = summary.get(f"{direction}_step") is not None
    value, step = (direction, f"{direction}_step") if extreme else ("last", "step")
    return summary | {"best": summary[value], "best_step": summary[step]}
