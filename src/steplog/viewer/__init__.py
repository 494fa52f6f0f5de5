"""The web viewer: a read-only server for runs, and its page. `api` specifies what it answers."""

from steplog.viewer.server import make_app, serve

__all__ = ["make_app", "serve"]
