"""Former names, for the modules that still import them."""

from steplog.reading import RunReader
from steplog.store.read.snapshot import Snapshot


def overview(run: RunReader) -> Snapshot:
    return run._run.snapshot()
