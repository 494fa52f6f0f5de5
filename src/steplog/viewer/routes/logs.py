"""The route that pages through a run's text lines.

api/logs ? run, level, rank, search, limit=200, and at most one of before, after, step
    {lines: [{id, time, step, rank, ranks: [int], level, logger, message, attempt}],
     before?, after, more, focus?}
    Lines are oldest first; by default the last ones. `level` is a least level (a name), `search`
    plain text in any case. Pass `before` back for older lines (null: there are none), and `after`
    for newer ones or to follow (`more`: some may be there now). A search through a huge log may
    answer with few lines or none, and cursors to go on from. `step` gives the lines around the
    first one at or past that step, whose id is `focus`. Ids and cursors are opaque text.
"""

from __future__ import annotations

from steplog.viewer import logs
from steplog.viewer.params import Params, Refusal
from steplog.viewer.routes.base import Json, Routes


class LogRoutes(Routes):
    NAMES = ("logs",)

    def logs(self, params: Params) -> Json:
        wanted = logs.Filter(params.level(), params.whole("rank"), params.text("search").lower())
        cursor = r"[0-9]{1,19}(\.[0-9]{1,19}){2}", "a cursor from an earlier answer"
        before, after = params.text("before", *cursor), params.text("after", *cursor)
        step, limit = params.whole("step"), params.whole("limit", 1, 10_000) or 200
        if bool(before) + bool(after) + (step is not None) > 1:
            raise Refusal(400, "Pass at most one of before, after and step.")
        return logs.Pages(self.reader(params), wanted).page(limit, before, after, step)
