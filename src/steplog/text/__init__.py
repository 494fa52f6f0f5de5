"""Python `logging`, set up for training. It is handed its sink, and knows nothing of runs."""

from steplog.text.config import configure_logging, get_logger

__all__ = ["configure_logging", "get_logger"]
