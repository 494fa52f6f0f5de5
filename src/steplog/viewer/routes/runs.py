"""The routes that list and compare runs.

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

api/config ? run
    {config: the nested config}
"""

from __future__ import annotations

from steplog.analysis.best import direction_of, split_goal
from steplog.store.format.schema import spelled
from steplog.viewer.catalog import RunIndex
from steplog.viewer.params import Params
from steplog.viewer.roster import Roster
from steplog.viewer.routes.base import Json, Routes


class RunRoutes(Routes):
    NAMES = ("runs", "selection", "summary", "config")

    def __init__(self, catalog: RunIndex) -> None:
        super().__init__(catalog)
        self._roster = Roster(catalog.table)

    def runs(self, params: Params) -> Json:
        table = self._roster.table(params.text("since"))
        if table["whole"] and params.widths():  # This saves the first chart a request.
            table["selection"] = self.selection(params)
        return table

    def selection(self, params: Params) -> Json:
        return self._roster.selection(params.text("find"), params.text("group"), params.widths())

    def summary(self, params: Params) -> Json:
        names, ids = params.all("name"), params.all("run") or self.catalog.ids()
        found = {id: self.tried(id, lambda entry: entry.summary(names)) for id in ids}
        asked = dict(map(split_goal, params.all("best")))
        directions = {name: asked.get(name) or direction_of(name) for name in names}
        runs = {
            id: {} if isinstance(one, str) else {n: _with_best(one[n], directions[n]) for n in one}
            for id, one in found.items()
        }
        return {"directions": directions, "runs": runs}

    def config(self, params: Params) -> Json:
        return {"config": spelled(self.reader(params).config)}


def _with_best(summary: Json, direction: str) -> Json:
    extreme = summary.get(f"{direction}_step") is not None
    value, step = (direction, f"{direction}_step") if extreme else ("last", "step")
    return summary | {"best": summary[value], "best_step": summary[step]}
