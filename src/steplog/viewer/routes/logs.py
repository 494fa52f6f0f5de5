"""The route that pages through a run's text lines.

api/logs ? run, level, rank, search, limit=200, attempt, at most one of before, after, step and at
    {lines: [{id, time, step, rank, ranks: [int], level, logger, message, attempt, shown_step?,
              abandoned, side_job?, kind}],
     before?, after, more, focus?, beginnings: {attempt: text}, basis}
    Lines are oldest first; by default the last ones. `level` is a least level (a name), `search`
    plain text in any case. Pass `before` back for older lines (null: there are none), and `after`
    for newer ones or to follow (`more`: some may be there now). A search through a huge log may
    answer with few lines or none, and cursors to go on from. Ids and cursors are opaque text.

    A line's `step` is the last that had ended, and `shown_step` the one that was under way. The
    parameter `step` gives the lines around the first one at or past that `step`, whose id is
    `focus`. `at` does so for a `shown_step`; if that has no line, `focus` is the one before it.
    Both look in the newest attempt that trained the step, unless `attempt` names another.

    `abandoned`: a later attempt hides the line's step. `side_job` says which one said it, and
    `kind` is stdout or stderr for a printed line, else the level. These may change for the lines
    of earlier answers whenever the text `basis` does. `beginnings` says how trainers began.
"""

from __future__ import annotations

from steplog.viewer import logs
from steplog.viewer.params import Params, Refusal
from steplog.viewer.routes.base import Json, Routes


class LogRoutes(Routes):
    NAMES = ("logs",)

    def logs(self, params: Params) -> Json:
        wanted = logs.Filter(params.level(), params.whole("rank"), params.text("search").lower())
        cursor = logs.CURSOR, "a cursor from an earlier answer"
        before, after = params.text("before", *cursor), params.text("after", *cursor)
        steps = {key: step for key in ("step", "at") if (step := params.whole(key)) is not None}
        limit, attempt = params.whole("limit", 1, 10_000) or 200, params.whole("attempt")
        if bool(before) + bool(after) + len(steps) > 1:
            raise Refusal(400, "Pass at most one of before, after, step and at.")
        pages = self.reader(params).look(lambda run: logs.Pages(run, wanted))
        if steps:
            return pages.around(min(steps.values()), limit, "at" in steps, attempt)
        return pages.after(after, limit) if after else pages.before(before, limit)
