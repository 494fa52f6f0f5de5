"""The route that compares two runs.

api/diff ? a, b
    {remarks: [text], sections: [{title, rows: [Row], files: [File], notes: [text]}]}
    What `steplog diff` prints, but for the config, which api/settings has.
    Row: {key, a?, b?, step?, more}. A value is spelled, or null if the run lacks the key. A series
    has the `step` at which it first differs, and `more` counts the others that it stands for.
    File: {path, lines: [text], note?}. The lines are those of a unified diff.
"""

from __future__ import annotations

from steplog.analysis.diff.comparison import compare
from steplog.analysis.diff.wording import remarks, sections
from steplog.viewer.params import Params
from steplog.viewer.routes.base import Json, Routes


class DiffRoutes(Routes):
    NAMES = ("diff",)

    def diff(self, params: Params) -> Json:
        # Not inside `look`: two requests would each hold one run's lock and wait for the other's.
        found = compare(*(self.entry(params.required(key)).reader().run.snapshot() for key in "ab"))
        listed = [
            section._asdict()
            | {
                "rows": [row._asdict() for row in section.rows],
                "files": [change._asdict() for change in section.files],
            }
            for section in sections(found)
            if section.title != "Config"
        ]
        return {"remarks": remarks(found), "sections": listed}
