"""`steplog check`."""

from steplog.cli.checking.command import check_run

__all__ = ["check_run"]
