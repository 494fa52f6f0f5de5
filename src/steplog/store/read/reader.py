"""Former names, for the modules that still import them."""

from steplog.reading import RunReader, list_runs, open_run
from steplog.store.read.snapshot import Snapshot as Views

__all__ = ["RunReader", "Views", "_points", "list_runs", "open_run"]
_points = Views.points
