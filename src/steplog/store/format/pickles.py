"""Lets pickles of steplog 0.1.0 load, which name modules that have since moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

#: By the module that a pickle names, and the name in it: the module that has the name today.
MOVED = {
    "steplog.store.files": {"LocalFolder": "steplog.store.format.files"},  # In a stored Image.
    "steplog.store.histogram": {"Histogram": "steplog"},
    "steplog.store.image": {"Image": "steplog"},
    "steplog.store.reader": dict.fromkeys(["list_runs", "open_run"], "steplog"),
    "steplog.store.schema": dict.fromkeys(
        ["Event", "LogRecord", "NewerFormatError"], "steplog.store.format.schema"
    ),
    "steplog.store.series": {"Series": "steplog.store.read.series"},
}


class _MovedModule(ModuleType):
    """Imports nothing until a pickle asks it for a name."""

    def __getattr__(self, name: str) -> object:
        if name not in MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(MOVED[self.__name__][name]), name)


sys.modules.update({name: _MovedModule(name) for name in MOVED})
