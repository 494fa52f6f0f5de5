"""Who may ask, and the headers that every answer carries.

Without a token, only a loopback name or an allowed one passes as Host: a web site that points its
own name at 127.0.0.1 could otherwise read the runs. With a token, the token decides alone.
"""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import quote, unquote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# BokehJS puts <style> elements into its shadow roots, and draws its icons from data: URLs.
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; media-src 'self'; font-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'"
)
_HEADERS = {
    "content-security-policy": POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")


class AccessGuard:
    def __init__(self, app: ASGIApp, token: str | None, allow_hosts: Iterable[str]) -> None:
        self._app, self._token = app, token
        self._hosts = {"localhost", *map(_name, allow_hosts)} - {""}
        # Cookies know no ports, so two viewers on one machine need two names.
        self._cookie = "steplog-" + hashlib.sha256((token or "").encode()).hexdigest()[:4]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            answer = self._intercept(Request(scope)) if scope["type"] == "http" else None
            await (answer or self._app)(scope, receive, with_headers)

    def _intercept(self, request: Request) -> Response | None:
        if self._token is None:
            host = _name(request.headers.get("host", ""))
            if host in self._hosts or _is_loopback(host):
                return None
            cure = f"Behind a proxy, start the viewer with STEPLOG_ALLOW_HOSTS={host}."
            return _refusal(request, 403, f"The host {host!r} is not allowed. {cure}")
        if self._is_token(request.query_params.get("token", "")):
            if not request.scope["path"].endswith("/"):
                return None
            # Out of the address bar, so that a copied link does not give it away.
            rest = urlencode([p for p in request.query_params.multi_items() if p[0] != "token"])
            response = RedirectResponse(f"./?{rest}" if rest else "./", 303)
            response.set_cookie(self._cookie, quote(self._token, ""), path=None, httponly=True)
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token(bearer) or self._is_token(unquote(request.cookies.get(self._cookie, ""))):
            return None
        message = "This viewer needs its token. Open the URL that it printed, with ?token=..."
        return _refusal(request, 401, message)

    def _is_token(self, text: str) -> bool:
        return hmac.compare_digest(ascii(text), ascii(self._token))


def _refusal(request: Request, status: int, message: str) -> Response:
    """Plain words for a person who opened the page, and JSON for the page itself."""
    if "text/html" in request.headers.get("accept", ""):
        return PlainTextResponse(message, status)
    return JSONResponse({"error": message}, status)


def _name(host: str) -> str:
    match = _HOST.fullmatch(host.strip().lower())
    return (match[1] or match[2]) if match else ""


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
