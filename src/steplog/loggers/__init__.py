"""`Logger`, and one file per back end."""

from steplog.loggers.base import Callback, Logger
from steplog.loggers.feed import Feed

__all__ = ["Callback", "Feed", "Logger"]
