"""The routes that list and compare runs.

api/runs ? since, and to get a `selection` with a whole table: find, group*, width*
    The run table, and the poll for what changed: ask each second with the last `cursor` as `since`.
    {cursor, whole, roots: [text], problems: [text], removed: [id], runs: [Run], unread: int,
     roster, selection}
    If `whole`, `runs` is all runs, newest first; otherwise only the new and changed ones.
    Run: {id, name, path, kind, status, health?, step?, created?, updated?, attempts: [int],
          world_size, config: {dotted key: JSON value}, tags: [text], notes?, error?,
          damage: [text], version, failure?: {rank?, ranks: [int], step?, attempt, where, summary}}
    `id` is the path below the root: stable, and what `run` takes. `kind` is "steplog" or the kind
    of a foreign log, whose step, config and damage follow when it leaves the `unread`. `status`
    is running, finished, failed, interrupted, lost, or unreadable (`error` says why). `version`
    is text that changes whenever anything in the run does: then ask again for what is on screen.
    `health` is stalled, nonfinite or diverged, if the newest steps are. Of many runs that must be
    judged from their series, some get theirs only at a later poll.

api/selection ? find, group*, width*
    {roster, problems: [text], runs: [{id, label, short: [text], order, passed, group?}],
     groups: {group: [text]}, by: [text], keys: [text]}
    All runs, newest first, as api/runs last saw them: ask again when its `roster` changes.
    `passed`: the run passes the filter `find`. `problems` names the terms that are not understood.
    `group` is `seeds`, or one or more of `key:KEY`; `keys` are those worth grouping by. `groups`
    are in order of their values of the keys `by`, and `order` is a run's place by its label.
    `short` and `groups` hold a label for each `width`, in letters.

api/columns ? find, pattern, pin*
    {runs: [id], metrics: [{name, label, direction, main}], settings: [Setting], notes: [text]}
    The columns of the Runs tab, for the `runs` that pass the filter. `metrics` are the series that
    match `pattern`, else the `pin`ned ones and the results. The `main` one is what `steplog ls`
    would compare by. `notes` say what is left out.
    Setting: {key, label, texts, short, brief: [text], of: [index?], scale, places: [number]}
    A key in which the runs differ. `texts` are its values, spelled and in order, `short` and
    `brief` shorter forms, and `of` has each run's. `places` puts them on an axis, whose `scale`
    is linear, log or ordinal.

api/summary ? name*, run* (default: all runs), best*
    {directions: {name: min, max or last}, runs: {id: {name: {last: num, min: num?, max: num?,
     best: num, step, min_step?, max_step?, best_step}}}}
    `min` and `max` are over finite values. What a run lacks is left out. `best` is the value in the
    name's direction, which a parameter such as `best=margin:max` overrides.

api/config ? run
    {config: the nested config}

api/settings ? run*, key, differing
    {total, count, empty: [bool], rows: [{key, differs, values: [text?]}]}
    The runs' configs side by side, differences first. Of `total` keys, `count` hold the regular
    expression `key` and, with `differing=1`, differ. `rows` are the first 1,000, or fewer for many
    runs. A value is spelled so that different ones look different, or is null if the run lacks the
    key. `empty` tells for each run whether no config of it is known.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from steplog.analysis.best import Goal, direction_of, goals, results, searched, split_goal
from steplog.analysis.configs import compare_configs, levels, side_by_side
from steplog.analysis.filter import Candidate, hint, matching, searching
from steplog.analysis.labels import shorten
from steplog.analysis.seeds import swept
from steplog.store.format.schema import spelled
from steplog.viewer.catalog import RunIndex
from steplog.viewer.params import Params
from steplog.viewer.roster import Roster
from steplog.viewer.routes.base import Json, Routes

_RESULTS = 6
_MOST_METRICS = 12
_MOST_SETTINGS = 40
_MOST_ROWS = 1000
_MOST_CELLS = 60_000
_NAMING_RUNS = 200  # The newest, whose series are looked through for columns.
_HEADING = 30  # In letters, as are the widths of a setting in a hint, a cell and on an axis.
_WIDTHS = {"texts": 500, "short": 60, "brief": 24}


class RunRoutes(Routes):
    NAMES = ("runs", "selection", "columns", "summary", "config", "settings")

    def __init__(self, catalog: RunIndex) -> None:
        super().__init__(catalog)
        self._roster = Roster(catalog)

    def runs(self, params: Params) -> Json:
        table = self._roster.table(params.text("since"))
        if table["whole"] and params.widths():  # This saves the first chart a request.
            table["selection"] = self.selection(params)
        return table

    def selection(self, params: Params) -> Json:
        listed = self._roster.listed(with_configs=bool(params.text("find") or params.all("group")))
        return listed.selection(params.text("find"), params.all("group"), params.widths())

    def columns(self, params: Params) -> Json:
        runs = self._roster.listed(with_configs=True).runs
        runs = list(compress(runs, matching(params.text("find"), runs).passed))
        names = Counter[str]()
        for run in runs[:_NAMING_RUNS]:
            with suppress(Exception):  # Its row says why it cannot be read.
                names.update(self.entry(run.folder).scalars())
        metrics, notes = _metrics(names, params.text("pattern"), params.all("pin"))
        settings, more = _settings(runs)
        ids = [run.folder for run in runs]
        return {"runs": ids, "metrics": metrics, "settings": settings, "notes": notes + more}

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

    def settings(self, params: Params) -> Json:
        known = {run.folder: run.config for run in self._roster.listed(with_configs=True).runs}
        configs = [known.get(id, {}) for id in params.all("run")]
        every = compare_configs(configs)
        found = compress(every, searching(params.text("key"), [row.key for row in every])[0])
        rows = [row for row in found if row.differs] if params.whole("differing") else list(found)
        first = rows[: min(_MOST_ROWS, _MOST_CELLS // max(len(configs), 1))]
        return {
            "total": len(every),
            "count": len(rows),
            "empty": [not config for config in configs],
            "rows": [row._asdict() | {"values": side_by_side(configs, row.key)} for row in first],
        }


def _metrics(names: Counter[str], pattern: str, pins: list[str]) -> tuple[list[Json], list[str]]:
    notes = []
    if pattern:
        try:
            found = searched(pattern, list(names))
        except ValueError as error:
            return [], [f"{pattern}: {error}"]
        if names and not found:
            notes.append(f"No series matches {pattern!r}. {hint(pattern, list(names))}")
    else:
        chosen = dict.fromkeys([*filter(names.__contains__, pins), *results(names, _RESULTS)])
        found = [Goal(name, direction_of(name)) for name in chosen]
    if len(found) > _MOST_METRICS:
        notes.append(f"The first {_MOST_METRICS} of {len(found):,} metrics are shown.")
    found = found[:_MOST_METRICS]
    labels = shorten([goal.name for goal in found], _HEADING)
    main = [goal.name for goal in goals([], Counter({g.name: names[g.name] for g in found}))]
    pairs = zip(found, labels, strict=True)
    return [g._asdict() | {"label": text, "main": g.name in main} for g, text in pairs], notes


def _settings(runs: Sequence[Candidate]) -> tuple[list[Json], list[str]]:
    configs = [run.config for run in runs]
    keys, columns = swept(configs), []
    for key, text in zip(keys, shorten(keys[:_MOST_SETTINGS], _HEADING), strict=False):
        found = levels(configs, key)
        fitted = {place: shorten(found.texts, width) for place, width in _WIDTHS.items()}
        columns.append({"key": key, "label": text} | found._asdict() | fitted)
    cut = f"The first {_MOST_SETTINGS} of {len(keys):,} differing settings are shown."
    return columns, [cut] if len(keys) > _MOST_SETTINGS else []


def _with_best(summary: Json, direction: str) -> Json:
    extreme = summary.get(f"{direction}_step") is not None
    value, step = (direction, f"{direction}_step") if extreme else ("last", "step")
    return summary | {"best": summary[value], "best_step": summary[step]}
