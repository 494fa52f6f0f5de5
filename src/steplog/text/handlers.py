"""Getting each record exactly once, whatever handlers libraries have installed.

No handler of anyone's is removed. One that prints to the console gets a filter that hands its
records to ours. That also reaches loggers that do not propagate, such as torch's. Since torch
replaces its handlers at import and in `set_logs`, this is done as each record is made.
"""

from __future__ import annotations

import logging
import sys
import weakref
from collections.abc import Callable
from typing import Any

from steplog.text.router import Router

_TAKEN = "_steplog_taken"


def is_torch(name: str) -> bool:
    return name.partition(".")[0] in ("torch", "functorch")


def asked_of_torch(record: logging.LogRecord) -> bool:
    """Whether this is detail that `TORCH_LOGS` or `set_logs` has switched on."""
    if record.levelno >= logging.WARNING or not is_torch(record.name):
        return False
    state: Any = getattr(sys.modules.get("torch._logging._internal"), "log_state", None)
    if record.name.rpartition(".__")[2] in getattr(state, "artifact_names", ()):
        return True
    return any(
        f"{record.name}.".startswith(f"{name}.") and record.levelno >= level
        for name, level in list(getattr(state, "log_qname_to_level", {}).items())
    )


def _prints(handler: logging.Handler) -> bool:
    if isinstance(handler, logging.StreamHandler):
        stream = handler.stream
    else:  # rich's handler
        stream = getattr(getattr(handler, "console", None), "file", None)
    standard = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return stream is not None and any(stream is each for each in standard)


class Handler(logging.Handler):
    """Sits on the root logger. It takes no lock, so a signal handler or any thread may log."""

    def __init__(self, router: Router, threshold: Callable[[str], int]) -> None:
        super().__init__()
        self._router, self._threshold = router, threshold
        self._diverted: weakref.WeakSet[logging.Handler] = weakref.WeakSet()
        self._factory = logging.getLogRecordFactory()
        self._active = False

    def install(self) -> None:
        self._active = True
        logging.root.addHandler(self)
        logging.setLogRecordFactory(self._make_record)
        if logging.lastResort is not None:
            self._divert(logging.lastResort)

    def uninstall(self) -> None:
        self._active = False  # Someone may have chained their factory to ours.
        if logging.getLogRecordFactory() == self._make_record:
            logging.setLogRecordFactory(self._factory)
        logging.root.removeHandler(self)
        for handler in list(self._diverted):
            handler.removeFilter(self._take_over)

    def handle(self, record: logging.LogRecord) -> bool:
        if self._active and not getattr(record, _TAKEN, False):
            setattr(record, _TAKEN, True)
            try:
                self.emit(record)
            except Exception:
                self.handleError(record)
        return True

    def emit(self, record: logging.LogRecord) -> None:
        if asked_of_torch(record):
            self._router.take(record, shown=True)
        elif record.levelno >= self._threshold(record.name):
            self._router.take(record)

    def _take_over(self, record: logging.LogRecord) -> bool:
        self.handle(record)
        return not self._active or asked_of_torch(record)

    def _divert(self, handler: logging.Handler) -> None:
        handler.addFilter(self._take_over)
        self._diverted.add(handler)

    def _make_record(self, *arguments: Any, **options: Any) -> logging.LogRecord:
        record = self._factory(*arguments, **options)
        if self._active:
            root = logging.root
            if self not in root.handlers:  # `basicConfig(force=True)` and `dictConfig` remove it.
                root.addHandler(self)
            # Not `getLogger`, which takes a lock and would make a logger of any name.
            logger: Any = root.manager.loggerDict.get(record.name, root)
            while isinstance(logger, logging.Logger):
                for handler in logger.handlers:
                    if handler is not self and handler not in self._diverted and _prints(handler):
                        self._divert(handler)
                logger = logger.parent if logger.propagate else None
        return record
