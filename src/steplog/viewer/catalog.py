"""The runs below the roots, and which of them changed.

Running runs are looked at on every poll. The search for new runs, and the look at those that
ended, take at most a fifth of the time. A run that cannot be read is a row that says why.
"""

from __future__ import annotations

import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from steplog._base.escaping import encodable
from steplog._base.settings import DEFAULT, Settings
from steplog.store.format.files import Folder, open_folder, without_password
from steplog.store.format.schema import attempts_in
from steplog.store.read.search import walk
from steplog.viewer.entries import ListedRun, OwnRun, explain
from steplog.viewer.fence import Fence, FencedFolder
from steplog.viewer.foreign.chores import Chores
from steplog.viewer.foreign.run import Foreign, Scratch, sources_below
from steplog.viewer.judging import judge_some

_PROBLEMS = 20
_REQUESTS = 16  # Runs behind URLs that are looked at side by side.
_GLANCE, _FOR_A_FILTER = 0.15, 3.0  # Seconds that an answer may wait for other tools' logs.
_REST = 4  # Times as long as the last search took.


class RunIndex:
    def __init__(
        self, paths: Iterable[str | os.PathLike[str]], settings: Settings = DEFAULT
    ) -> None:
        self._settings = settings
        roots = {str(folder): folder for folder in map(open_folder, paths)}
        if not roots:
            raise ValueError("Nothing to view: pass a folder of runs, or an fsspec URL.")
        self._problems: dict[str, None] = {}
        self._fence = Fence((root for root in roots if "://" not in root), self._note)
        self._roots = [f if "://" in r else FencedFolder(r, self._fence) for r, f in roots.items()]
        for root in self._roots:
            _check(root)
        self._labels = _labels([without_password(root) for root in roots])
        self._scratch, self._chores = Scratch(), Chores()
        self._lock = threading.Lock()
        self._entries: dict[str, ListedRun] = {}
        self._rows: dict[str, tuple[int, dict[str, Any]]] = {}  # With the tick of its last change.
        self._epoch, self._tick, self._next_search = os.urandom(4).hex(), 0, 0.0
        self._removed_at = 0
        self._shown: list[str] = []

    def close(self) -> None:
        self._chores.close()
        self._scratch.close()

    def find(self, id: str) -> ListedRun | None:
        if id not in self._entries:
            with self._lock:
                self._search()
        return self._entries.get(id)

    def config(self, id: str) -> dict[str, Any]:
        """Under dotted keys, as of the last look at the run."""
        return entry.config if (entry := self._entries.get(id)) else {}

    def await_configs(self) -> bool:
        """Give other tools' logs a moment, the same for all who ask. True if all are now read."""
        self._chores.wait(_FOR_A_FILTER)
        return not self._unread()

    def _unread(self) -> int:
        return sum(entry.is_unread for entry in self._entries.values())

    def ids(self) -> list[str]:
        with self._lock:
            self._search()
            return list(self._entries)

    def table(self, since: str) -> dict[str, Any]:
        with self._lock:
            if not self._search():
                for entry in self._entries.values():
                    if entry.live:
                        entry.look()
            judged = (entry.series_health for entry in self._entries.values())
            judge_some(filter(None, judged), self._settings.judging)
            self._chores.start()
            self._chores.wait(_GLANCE)
            self._tick += 1
            unread = self._unread()  # Before the rows, so that it never promises too much.
            for id, entry in self._entries.items():
                known = self._rows.get(id)
                row = entry.row()
                if known is None or known[1] != row:
                    self._rows[id] = self._tick, row
            epoch, _, tick = since.partition("-")
            seen = int(tick) if tick.isdecimal() and len(tick) < 20 else -1
            whole = epoch != self._epoch or not self._removed_at <= seen < self._tick
            rows = [row for changed, row in self._rows.values() if whole or changed > seen]
            return {
                "cursor": f"{self._epoch}-{self._tick}",
                "whole": whole,
                "roots": [without_password(str(root)) for root in self._roots],
                "problems": self._shown,
                "unread": unread,
                "removed": [],  # A removal, which is rare, sends the whole table.
                "runs": sorted(rows, key=lambda row: (-(row["created"] or 0), row["id"])),
            }

    def _search(self) -> bool:
        if (start := time.monotonic()) < self._next_search:
            return False
        self._problems, entries, seen = {}, {}, set[str]()
        remote = []
        old = {entry.place: entry for entry in self._entries.values()}
        for root, label in zip(self._roots, self._labels, strict=True):
            for found in self._below(root, seen):
                below = found.where.removeprefix(str(root)).strip("/" + os.sep).replace(os.sep, "/")
                parts = (label, below) if len(self._roots) > 1 or not below else (below,)
                id = encodable("/".join(filter(None, (*parts, found.part))))
                if id in entries:
                    id += f" ({zlib.crc32(ascii(found.place).encode()):08x})"
                entry = entries[id] = old.get(found.place, found)
                entry.id, entry.prefix = id, encodable(f"{label}/") * (len(self._roots) > 1)
                if "://" in entry.where:
                    remote.append(entry)
                else:
                    entry.found_again(found)
        with ThreadPoolExecutor(_REQUESTS, "steplog-look") as pool:
            list(pool.map(lambda entry: entry.look(), remote))
        entries = {id: entry for id, entry in entries.items() if not entry.absent}
        if gone := self._rows.keys() - entries.keys():
            self._removed_at = self._tick + 1
            self._rows = {id: row for id, row in self._rows.items() if id not in gone}
        self._entries, self._shown = entries, list(self._problems)
        now = time.monotonic()
        self._next_search = now + _REST * (now - start)
        return True

    def _below(self, root: Folder, seen: set[str]) -> Iterator[ListedRun]:
        def failed(folder: Folder, error: Exception) -> None:
            if not isinstance(error, NotADirectoryError):  # A root may be another tool's log.
                self._note(f"Cannot list {folder}: {explain(error)}")

        plain = False
        for folder, is_run in walk(root, seen, failed):
            plain = plain or not is_run
            if is_run:
                yield OwnRun(folder, self._settings)
        if "://" not in str(root) and (plain or os.path.isfile(str(root))):
            for source in sources_below(str(root), self._note):
                found = Foreign(source, self._fence, self._scratch, self._chores, self._settings)
                if found.place not in seen and self._fence.admits(found.where):
                    seen.add(found.place)
                    yield found

    def _note(self, problem: str) -> None:
        if len(self._problems) < _PROBLEMS:
            self._problems[without_password(problem)] = None


def _check(root: Folder) -> None:
    where = without_password(str(root))
    above, _, name = where.replace(os.sep, "/").rpartition("/")
    if attempts_in([name]):
        raise ValueError(f"{where} is one attempt of a run. Pass the run's folder, {above}.")
    try:
        root.folders()
    except NotADirectoryError:
        if not os.path.isfile(str(root)):
            raise
        from steplog.importers import find_sources

        find_sources(str(root))  # Raises if the file is no log.
    except FileNotFoundError:
        raise FileNotFoundError(
            f"There is nothing at {where}. Pass a run's folder, or a folder that holds runs."
        ) from None
    except Exception as error:
        raise OSError(f"Cannot list {where}: {explain(error)}") from None


def _labels(roots: list[str]) -> list[str]:
    """The shortest endings that tell the roots apart."""
    split = [[part for part in root.replace(os.sep, "/").split("/") if part] for root in roots]
    for length in range(1, max(map(len, split)) + 1):
        labels = ["/".join(parts[-length:]) or "/" for parts in split]
        if len(set(labels)) == len(labels):
            return labels
    return roots
