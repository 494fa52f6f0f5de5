"""The routes that charts are drawn from.

api/names ? run*
    {names: [{name, type, runs: [index into the `run` parameters]}], errors: {id: text}}
    In order of first step. `type` is scalar, or a type of value in docs/format.md.

api/labels ? run*, width=40
    {labels: [[name, text]]}, for those of the runs' names that are longer than `width`.

api/series ? run*, name*, points=1000, x=step, x_min, x_max, log_x, smooth, attempt, abandoned,
             cursor*
    {series: [Line]}, one for each run and name, by run and then name.
    `x` is `step`, `time`, `elapsed` (seconds since the curves began) or `series:NAME` (that
    series, interpolated at each step). `x_min` and `x_max` zoom, in the unit of `x`; one point
    beyond each end is included. `attempt` gives that attempt's own points, hidden ones too,
    and with `abandoned=1` only the hidden ones. Points before the first or after the last step of
    an `x` series are left out, and `unplaced` then gives those two steps.
    Line: {run, name, error} if it cannot be read, {run, name, absent: true} if the run has no such
    numbers (or lacks the `x` series), else {run, name, cursor, from?, count, width, exact,
    unplaced?} and these columns, with an entry for each bucket that has a point, in order of step:
        step, x, time       of the bucket's first point
        since               the first step that the row of that point covers
        last_step, n        of the bucket's last point; how many points it has
        value: num          the mean of its finite values; if it has none, its last value
        low?, high?         the finite extremes, stored low and high included: the band
        low_step, high_step, low_x, high_x      where those two are
        rank                the rank that logged `high`, or -1
    and these marks, as short lists:
        nonfinite: [{since, step, x, value: num, rank}]   a bucket's first NaN or infinity
        provisional: [{step, x, missing: [rank]}]         a bucket's first provisional point
    There are at most `points` + 2 buckets. Each spans `width` steps, a power of two, from a
    multiple of it, so runs line up. If `exact`, each is one stored point. `count` is the number
    of stored points in range. With `log_x=1` the width doubles wherever the step does, each such
    stretch has at least one bucket, and `width` is the last one's.
    `level` comes with new buckets, and is higher the wider they are.
    With `smooth`, from 0 to 1, a Line also has what to draw, unless that is as at its cursor:
        shape: {keep, y: [number?], as_logged,
                spikes: [{index, side: low or high, since, step, x, y, rank}]}
    `y` has a value for each bucket of the whole line, after the first `keep`, which stay as they
    were. It passes under the spikes, unless it is `as_logged`. A series of evaluations is never
    smoothed, and has a bucket for each point, whatever `points` is.
    Live: repeat the request with each Line's `cursor`, in order (empty for none). If `from` is
    null, replace the line. Otherwise drop the buckets and marks with `step >= from`, and append.
    That covers points that a commit or a resume replaced.

api/means ? name, run*, group* (one for each run), and points, x, x_min, x_max, log_x and smooth
    {means: [{group, members: {id: Member}, run, as_logged, spikes, and columns}]}, for each group.
    Member: {error}, {absent: true} or {nonfinite, provisional, unplaced?}, as in a Line.
    If no member has a point, there is nothing but `group` and `members`. The columns are:
        x                       the x of any member's buckets, which are equally wide
        n                       how many members have a finite value there, by interpolation
        value?, deviation       the mean of those values, and their sample standard deviation
        y?, spread              the same of the members' drawn lines
        since, step, last_step  of the nearest bucket of the longest member, which is `run`
    `spikes` are those of all members, each with its `run`, and an `index` into these columns.

api/marks ? run*, x=step
    {runs: {id: {attempts: [Attempt], events: [Event], fork?: {path, label, step, x?}} or {error}}}
    Attempt: {number, status, created, host?, git_commit?, world_size, trained, restart,
              start_step?, x?, last_step?, hidden, error?, attached?: {name?},
              inherited, dropped: {what: count}}
    `fork` names the run's parent, whose history is the `inherited` attempt.
    `restart`: it took up training after an earlier attempt, at `start_step` (null: afresh).
    `hidden`: a later attempt may hide some of its points.
    Event: {time, step, x?, kind, message, ranks: [int], name?, layer?, stacks: {rank: text}};
    the last 500 of those whose steps are not hidden.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import chain, repeat
from typing import NamedTuple

from steplog.store.read.snapshot import Snapshot
from steplog.viewer.curves.excerpt import Query
from steplog.viewer.curves.means import brief, combined
from steplog.viewer.lines import AskedLine
from steplog.viewer.params import Params, Refusal
from steplog.viewer.reading import Reader
from steplog.viewer.roster import shortened
from steplog.viewer.routes.base import Json, Routes

MOST_BUCKETS = 1_000_000  # In one answer: lines times points.
MOST_SMOOTHED = 5000  # In one line. The window grows with the points, so the work is their square.


class _Chart(NamedTuple):
    """What a request asks of each of its lines."""

    query: Query
    smooth: float | None
    attempt: int | None
    abandoned: bool

    @classmethod
    def asked(cls, params: Params) -> _Chart:
        points = params.whole("points", 2, 100_000) or 1000
        smooth, attempt = params.number("smooth"), params.whole("attempt")
        if len(params.all("run")) * len(params.all("name")) * points > MOST_BUCKETS:
            raise Refusal(400, f"Ask for at most {MOST_BUCKETS:,} points: runs x names x points.")
        if smooth is not None and not (0 <= smooth <= 1 and points <= MOST_SMOOTHED):
            raise Refusal(400, f"Pass a smooth from 0 to 1, for at most {MOST_SMOOTHED:,} points.")
        if (abandoned := params.flag("abandoned")) and attempt is None:
            raise Refusal(400, "Pass the attempt whose abandoned points you want.")
        low, high = params.number("x_min"), params.number("x_max")
        query = Query(points, params.axis(), low, high, params.flag("log_x"))
        return cls(query, smooth, attempt, abandoned)


class SeriesRoutes(Routes):
    NAMES = ("names", "labels", "series", "means", "marks")

    def names(self, params: Params) -> Json:
        listed: dict[tuple[str, str], list[int]] = {}
        errors = {}
        for i, id in enumerate(params.all("run")):
            found = self.looked(id, Reader.typed_names)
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
        names, cursors = params.all("name"), chain(params.all("cursor"), repeat(""))
        chart, answers = _Chart.asked(params), []
        for id in params.all("run"):
            found = self._lines(id, chart, [(name, next(cursors)) for name in names])
            answers += [{"run": id, "name": n} | one for n, one in zip(names, found, strict=True)]
        return {"series": answers}

    def means(self, params: Params) -> Json:
        ids, keys, name = params.all("run"), params.all("group"), params.required("name")
        if len(keys) != len(ids):
            raise Refusal(400, f"Pass one group for each run, not {len(keys)} for {len(ids)}.")
        chart, groups = _Chart.asked(params), defaultdict[str, list[str]](list)
        chart = chart._replace(smooth=chart.smooth or 0.0)
        for id, key in zip(ids, keys, strict=True):
            groups[key].append(id)
        return {"means": [{"group": key} | self._mean(groups[key], chart, name) for key in groups]}

    def _mean(self, ids: list[str], chart: _Chart, name: str) -> Json:
        found = {id: self._lines(id, chart, [(name, "")])[0] for id in ids}
        # A shorter run has narrower buckets. A mean must be over the same steps of each.
        level = max(line.get("level", 0) for line in found.values())
        for id in [id for id, line in found.items() if line.get("level", level) < level]:
            found[id] = self._lines(id, chart, [(name, "")], level)[0]
        drawn = {id: line for id, line in found.items() if line.get("step")}
        members = {"members": {id: brief(line) for id, line in found.items()}}
        return members | combined(drawn) if drawn else members

    def _lines(
        self, id: str, chart: _Chart, wanted: list[tuple[str, str]], level: int = 0
    ) -> list[Json]:
        """For each name and cursor."""

        def work(reader: Reader, run: Snapshot) -> Json:
            run, found = run.only(chart.attempt), []
            axis = reader.axis(run, chart.query.x)
            for name, cursor in wanted:
                track = reader.track(run, name, chart.abandoned)
                if axis is None or not len(track.buckets.table.step):
                    found.append({"absent": True})
                else:
                    line = AskedLine(track, run, axis, chart.query, chart.smooth)
                    found.append(line.answer(cursor, level))
            return {"lines": found}

        result = self.looked(id, work)
        return [{"error": result}] * len(wanted) if isinstance(result, str) else result["lines"]

    def marks(self, params: Params) -> Json:
        x = params.axis()
        found = {id: self.looked(id, lambda r, v: r.marks(v, x)) for id in params.all("run")}
        return {"runs": {k: {"error": v} if isinstance(v, str) else v for k, v in found.items()}}
