"""What the routes share: finding a run, and letting each run fail by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from steplog.store.read.snapshot import Snapshot
from steplog.viewer.catalog import RunIndex
from steplog.viewer.entries import ListedRun, explain
from steplog.viewer.params import Params, Refusal
from steplog.viewer.reading import Reader

Json = dict[str, Any]


class Routes:
    """A method for each route. In an answer about several runs, each fails by itself."""

    NAMES: ClassVar[tuple[str, ...]]

    def __init__(self, catalog: RunIndex) -> None:
        self.catalog = catalog

    def entry(self, id: str) -> ListedRun:
        if (entry := self.catalog.find(id)) is None:
            raise Refusal(404, f"There is no run {id!r}.")
        return entry

    def reader(self, params: Params) -> Reader:
        return self.entry(params.required("run")).reader()

    def tried(self, id: str, work: Callable[[ListedRun], Json]) -> Json | str:
        try:
            return work(self.entry(id))
        except Refusal as refusal:
            return str(refusal)
        except Exception as error:
            return explain(error)

    def looked(self, id: str, work: Callable[[Reader, Snapshot], Json]) -> Json | str:
        def look(entry: ListedRun) -> Json:
            reader = entry.reader()
            return reader.look(lambda run: work(reader, run))

        return self.tried(id, look)
