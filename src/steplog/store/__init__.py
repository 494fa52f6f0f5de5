"""The run folder: its values, its writer and its reader. docs/format.md specifies the files."""

from steplog.store.histogram import Histogram
from steplog.store.image import Image
from steplog.store.mirror import Mirror
from steplog.store.mirror_remote import check_mirror_url
from steplog.store.paths import check_run_dir, new_run_dir
from steplog.store.reader import RunReader, list_runs, open_run
from steplog.store.rows import Rows, Value
from steplog.store.schema import Event
from steplog.store.series import Series
from steplog.store.writer import Writer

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
