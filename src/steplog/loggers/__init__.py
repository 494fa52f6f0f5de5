"""`Logger`, and one file per back end."""

from steplog.loggers.base import Callback, Logger
from steplog.loggers.feed import Feed
from steplog.loggers.progress import ProgressLogger
from steplog.loggers.terminal import share_terminal

__all__ = ["Callback", "Feed", "Logger", "ProgressLogger", "share_terminal"]
