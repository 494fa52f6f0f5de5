"""The ASGI application: the routes of `api`, and the files of the page and of BokehJS."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from steplog._base.escaping import encodable
from steplog.viewer import api
from steplog.viewer.catalog import RunIndex
from steplog.viewer.entries import explain
from steplog.viewer.guard import AccessGuard
from steplog.viewer.media.files import ServedFile, respond
from steplog.viewer.params import Params, Refusal

_STATIC = Path(__file__).with_name("static")
_BUNDLES = "bokeh.min.js", "bokeh-api.min.js", "bokeh-gl.min.js"
# Some systems' tables call a script plain text.
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


def build(catalog: RunIndex, token: str | None, allow_hosts: Iterable[str]) -> Starlette:
    if token == "":
        raise ValueError("The token is empty. Pass a secret, or None for no token.")
    scripts = _bokeh_scripts()
    # Only what is listed here is served: no path of a request ever reaches the file system.
    files = {f"static/{f.relative_to(_STATIC).as_posix()}": f for f in _STATIC.rglob("*")}
    files |= {"": _STATIC / "index.html"} | {f"bokeh/{name}": scripts / name for name in _BUNDLES}
    methods = api.methods(catalog)
    reading_ahead = threading.Lock()  # Never released: only the first page finds the caches empty.

    async def file(request: Request) -> Response:
        path = files.get(request.path_params["path"])
        if path is None or path.suffix not in _TYPES or not path.is_file():
            return _json({"error": "There is no such page."}, 404)
        is_page = path.suffix == ".html" and "text/html" in request.headers.get("accept", "")
        if is_page and reading_ahead.acquire(blocking=False):
            threading.Thread(target=api.read_ahead, args=(methods,), daemon=True).start()
        status = path.stat()
        headers = {"etag": f'"{status.st_mtime_ns:x}-{status.st_size:x}"'}
        headers["cache-control"] = "no-cache"  # Keep it, but ask: an upgrade keeps the URL.
        if headers["etag"] in request.headers.get("if-none-match", ""):
            return Response(None, 304, headers)
        return Response(path.read_bytes(), 200, headers, _TYPES[path.suffix])

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            catalog.close()

    routes = [Route(f"/api/{name}", _endpoint(one)) for name, one in methods.items()]
    return Starlette(
        routes=[*routes, Route("/{path:path}", file)],
        middleware=[Middleware(AccessGuard, token=token, allow_hosts=list(allow_hosts))],
        lifespan=lifespan,
    )


def _endpoint(method: Callable[[Params], Any]) -> Callable[[Request], Response]:
    def endpoint(request: Request) -> Response:  # Starlette runs it in a thread.
        try:
            answer = method(Params(request.query_params))
            if isinstance(answer, ServedFile):
                return respond(answer, request.headers.get("range", ""))
        except Refusal as refusal:
            return _json({"error": str(refusal)}, refusal.status)
        except Exception as error:
            return _json({"error": explain(error)}, 422)
        return _json(answer)

    return endpoint


def _json(value: Any, status: int = 200) -> Response:
    try:
        body = msgspec.json.encode(value)
    except UnicodeEncodeError:  # A path that is not UTF-8.
        body = msgspec.json.encode(_encodable(value))
    return Response(body, status, {"cache-control": "no-store"}, "application/json")


def _encodable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_encodable(key): _encodable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_encodable, value))
    return encodable(value) if isinstance(value, str) else value


def _bokeh_scripts() -> Path:
    """Found without importing bokeh, which takes longer than the rest of a launch."""
    spec = importlib.util.find_spec("bokeh")
    if spec is None or spec.origin is None:
        raise OSError("The viewer draws with BokehJS. Install it with: pip install bokeh")
    return Path(os.path.dirname(spec.origin), "server", "static", "js")
