"""The run folder: its values, its writer and its reader. docs/format.md specifies the files."""

import importlib
from typing import TYPE_CHECKING

from steplog.store.histogram import Histogram
from steplog.store.image import Image
from steplog.store.paths import check_run_dir, new_run_dir
from steplog.store.rows import Rows, Value
from steplog.store.schema import Event

#: Loaded on first use: most ranks neither write nor read, and these are a third of the import.
_MODULES = {
    "Mirror": "mirror",
    "check_mirror_url": "mirror_remote",
    "RunReader": "reader",
    "list_runs": "reader",
    "open_run": "reader",
    "Series": "series",
    "Writer": "writer",
}

if TYPE_CHECKING:
    from steplog.store.mirror import Mirror
    from steplog.store.mirror_remote import check_mirror_url
    from steplog.store.reader import RunReader, list_runs, open_run
    from steplog.store.series import Series
    from steplog.store.writer import Writer
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


__all__ = [
    "Event",
    "Histogram",
    "Image",
    "Mirror",
    "Rows",
    "RunReader",
    "Series",
    "Value",
    "Writer",
    "check_mirror_url",
    "check_run_dir",
    "list_runs",
    "new_run_dir",
    "open_run",
]
