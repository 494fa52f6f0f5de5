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
from contextlib import suppress
from typing import Any

from starlette.datastructures import QueryParams

from steplog.viewer.catalog import RunIndex
from steplog.viewer.params import Params
from steplog.viewer.routes.diff import DiffRoutes
from steplog.viewer.routes.families import FamilyRoutes
from steplog.viewer.routes.logs import LogRoutes
from steplog.viewer.routes.media import MediaRoutes
from steplog.viewer.routes.runs import RunRoutes
from steplog.viewer.routes.series import SeriesRoutes

SUBJECTS = RunRoutes, SeriesRoutes, FamilyRoutes, LogRoutes, MediaRoutes, DiffRoutes
_FIRST_CHARTS = 3

Methods = dict[str, Callable[[Params], Any]]


def methods(catalog: RunIndex) -> Methods:
    """What answers each route, by its name below `api/`."""
    subjects = [subject(catalog) for subject in SUBJECTS]
    return {name: getattr(each, name) for each in subjects for name in each.NAMES}


def read_ahead(routes: Methods) -> None:
    """Fill the caches with what a page asks first of the newest run, while its scripts load."""

    def ask(route: str, **query: str) -> Any:
        return routes[route](Params(QueryParams(query)))

    with suppress(Exception):  # The page meets the same fault, and reports it.
        run = ask("runs")["runs"][0]["id"]
        if ask("families", run=run)["families"]:
            ask("unusual", run=run)
        for entry in ask("names", run=run)["names"][:_FIRST_CHARTS]:
            ask("series", run=run, name=entry["name"], points="2")
