"""Listening, and starting up in the order that brings the first chart soonest."""

from __future__ import annotations

import errno
import os
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING
from urllib.parse import urlencode

if TYPE_CHECKING:
    from starlette.applications import Starlette

    from steplog.viewer.catalog import RunIndex

DEFAULT_PORT = 7837
_PRIVATE_HOSTS = "127.0.0.1", "localhost", "::1"
_NEXT_PORTS = 10

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def make_app(
    paths: Paths, *, token: str | None = None, allow_hosts: Iterable[str] = ()
) -> Starlette:
    """The viewer of the runs at or below `paths`, as an ASGI application.

    With a `token`, every request needs it. Without one, a request's Host must be a loopback name
    or one of `allow_hosts`.
    """
    from steplog.viewer.app import build

    return build(
        _catalog(paths), token, [allow_hosts] if isinstance(allow_hosts, str) else allow_hosts
    )


def serve(
    paths: Paths,
    host: str = "127.0.0.1",
    port: int | None = None,
    announce: Callable[[str], object] | None = None,
) -> None:
    """Serve until Ctrl-C. `announce` gets one line with the URL, once that can be opened.

    `port=None` takes the default port or else a free one. Any `host` but this machine's own gets a
    token: `$STEPLOG_TOKEN`, which also applies to the default host, or a random one.
    `$STEPLOG_ALLOW_HOSTS` lists, with commas, the Host names of proxies.
    """
    token = os.environ.get("STEPLOG_TOKEN") or None
    if token is None and host not in _PRIVATE_HOSTS:
        token = secrets.token_urlsafe(24)
    with (
        suppress(KeyboardInterrupt),
        closing(_catalog(paths)) as catalog,
        _listen(host, port) as listener,
    ):
        import uvicorn

        from steplog.viewer.app import build

        app = build(catalog, token, os.environ.get("STEPLOG_ALLOW_HOSTS", "").split(","))
        line = f"Viewing at {_url(host, listener.getsockname()[1], token)} (Ctrl-C to stop)"
        announce(line) if announce else print(line, flush=True)
        threading.Thread(target=_warm_up, name="steplog-warm-up").start()
        config = uvicorn.Config(
            app,
            loop="asyncio",
            http="h11",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            h11_max_incomplete_event_size=2**20,  # A URL may name a thousand runs.
        )
        uvicorn.Server(config).run([listener])


def _catalog(paths: Paths) -> RunIndex:
    from steplog.viewer.catalog import RunIndex

    return RunIndex([paths] if isinstance(paths, str | os.PathLike) else paths)


def _warm_up() -> None:
    """While the browser loads the page."""
    from steplog.store.write.sealing import import_pyarrow

    import_pyarrow()


def _listen(host: str, port: int | None) -> socket.socket:
    if port is not None and not 0 <= port <= 65535:
        raise ValueError(f"The port must be from 0 to 65535, got {port}.")
    host = "127.0.0.1" if host == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    *others, last = (
        [*range(DEFAULT_PORT, DEFAULT_PORT + _NEXT_PORTS), 0] if port is None else [port]
    )
    for candidate in others:
        with suppress(OSError):
            return _without_delay(socket.create_server((host, candidate), family=family))
    try:
        return _without_delay(socket.create_server((host, last), family=family))
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {last} is in use. Pass another, or none to take a free one."
        else:
            message = f"Cannot listen on {host!r}, port {last}: {error.strerror or error}."
        raise OSError(message) from None


def _without_delay(listener: socket.socket) -> socket.socket:
    """Connections inherit this. Without it, a small answer waits 40 ms for an acknowledgement."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url(host: str, port: int, token: str | None) -> str:
    if host in ("", "0.0.0.0", "::"):
        host = socket.gethostname()
    query = "" if token is None else "?" + urlencode({"token": token})
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/{query}"
