"""The routes that charts are drawn from.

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
"""

from __future__ import annotations

from itertools import chain, repeat

from steplog.store.read.snapshot import Snapshot
from steplog.viewer import lines
from steplog.viewer.params import Params, Refusal
from steplog.viewer.reading import Reader
from steplog.viewer.roster import shortened
from steplog.viewer.routes.base import Json, Routes

MOST_BUCKETS = 1_000_000  # In one answer: lines times points.


class SeriesRoutes(Routes):
    NAMES = ("names", "labels", "series", "marks")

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

            result = self.looked(id, work)
            each = [{"error": result}] * len(names) if isinstance(result, str) else result["lines"]
            answers += [{"run": id, "name": n} | one for n, one in zip(names, each, strict=True)]
        return {"series": answers}

    def marks(self, params: Params) -> Json:
        x = params.axis()
        found = {id: self.looked(id, lambda r, v: r.marks(v, x)) for id in params.all("run")}
        return {"runs": {k: {"error": v} if isinstance(v, str) else v for k, v in found.items()}}
