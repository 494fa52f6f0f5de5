"""The viewer's HTTP interface. Every route is a GET, and the page uses relative URLs only.

JSON is strict. A `num` is a number or one of the strings "NaN", "Infinity" and "-Infinity", which
JavaScript's `Number()` undoes. `x?` may be null. `p*` is a parameter that may be repeated. Times
are Unix seconds. A failure is `{"error": text}` with status 400 (a bad parameter), 401 (no token),
403 (a foreign Host), 404 (no such run, name or file) or 422 (the run cannot be read).

`./` is static/index.html, `static/FILE` a file of the page, `bokeh/bokeh.min.js` (also
`bokeh-api`, `bokeh-gl`) BokehJS. The Content-Security-Policy allows scripts from these URLs only
(none inline, no import map, no eval, so no CustomJS), inline styles, and data and blob images.
A token is given once as `./?token=...`, and then travels in a cookie.

The files in `routes/` specify the routes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from steplog.viewer.catalog import RunIndex
from steplog.viewer.params import Params
from steplog.viewer.routes.families import FamilyRoutes
from steplog.viewer.routes.logs import LogRoutes
from steplog.viewer.routes.media import MediaRoutes
from steplog.viewer.routes.runs import RunRoutes
from steplog.viewer.routes.series import SeriesRoutes

SUBJECTS = RunRoutes, SeriesRoutes, FamilyRoutes, LogRoutes, MediaRoutes


def methods(catalog: RunIndex) -> dict[str, Callable[[Params], Any]]:
    """What answers each route, by its name below `api/`."""
    subjects = [subject(catalog) for subject in SUBJECTS]
    return {name: getattr(each, name) for each in subjects for name in each.NAMES}
