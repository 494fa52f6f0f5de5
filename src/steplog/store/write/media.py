"""Queues the values that are no numbers, and encodes the files of those that take time.

- Such a value leaves its row and follows in a row of its own, so no number waits for it.
- Values that are encoded keep their order. So do small images, which stay in their rows while
  nothing is being encoded: the writer's thread takes only milliseconds for those.
- The manifest is given a type's format version before any of its values is queued.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from steplog._base import threads
from steplog._base.notices import Notices
from steplog.store.format.rows import Rows
from steplog.store.write.columns import Packer
from steplog.store.write.encoding import encode_rows
from steplog.store.write.manifest import LiveManifest
from steplog.store.write.queue import Item, Unencoded, WriteQueue
from steplog.values import FOLDERS, Image, Record, Value, ValueType, type_of

_QUICK_BYTES = 2**21  # Of images that may be waiting for the writer's thread to encode them.


class ValueKeeper:
    """Called by whoever adds rows. Its thread lives while there is something to encode."""

    def __init__(
        self, queue: WriteQueue, manifest: LiveManifest, packer: Packer, notices: Notices
    ) -> None:
        self._queue, self._manifest, self._packer = queue, manifest, packer
        self._say = notices.say
        self._file_numbers = {folder: itertools.count(1) for folder in FOLDERS}
        self._working = False

    def add_rows(self, rows: Rows) -> None:
        slow = self._slow_values(rows)
        if rest := (rows.without(slow) if slow else rows):
            self._queue.add(self._lines(rest, self._keep))
        for (row, name), kind in slow.items():
            step, time = int(rows.steps[row]), float(rows.times[row])
            self._hold(name, kind, Rows.single(step, time, {name: rows.values[row][name]}))

    def _slow_values(self, rows: Rows) -> dict[tuple[int, str], ValueType[Any, Any]]:
        """By row and name. Values with files come only from writes."""
        if rows.source != "write" or len(rows.numbers) == sum(map(len, rows.values)):
            return {}
        slow: dict[tuple[int, str], ValueType[Any, Any]] = {}
        sizes = self._queue.waiting_bytes()
        for row, values in enumerate(rows.values):
            is_busy = bool(self._queue.held or slow)
            for name, value in values.items():
                if (kind := type_of(value)) is not None and kind.suffixes:
                    sizes[kind.plural] += kind.size(value)
                    is_quick = isinstance(value, Image) and sizes[kind.plural] <= _QUICK_BYTES
                    if is_busy or not is_quick:
                        slow[row, name] = kind
        return slow

    def _lines(self, rows: Rows, keep: Callable[..., Record | None]) -> Item:
        sizes: Counter[str] = Counter()
        world_size = self._manifest.now.world_size
        lines, columns = encode_rows(rows, world_size, partial(keep, sizes), self._packer)
        sizes["rows"] = max(0, len(lines) - sizes.total())
        return Item("rows", lines, len(rows), sizes, columns)

    def _keep(self, inline: Counter[str], kind: ValueType[Any, Any], value: Value) -> Record | None:
        """A value's record, if there is room. `inline` has the sizes of those in this batch."""
        if kind.suffixes:
            files, record = self._files(kind, value)
            return record if self._queue.add(files) else None
        if not self._queue.admits(kind.plural, promised=inline[kind.plural]):
            return None
        inline[kind.plural] += kind.size(value)
        stored: Record = kind.to_record(value)
        return stored

    def _files(self, kind: ValueType[Any, Any], value: Value) -> tuple[Item, Record]:
        with self._queue.lock:
            if kind.version > self._manifest.now.format_version:
                self._manifest.change(format_version=kind.version)
        numbers = self._file_numbers[kind.plural]
        files = {kind.path(next(numbers), file.suffix): file.encode for file in kind.files(value)}
        item = Item(kind.plural, files, 1, {kind.plural: kind.size(value)})
        return item, kind.to_record(value, *files)

    def _hold(self, name: str, kind: ValueType[Any, Any], row: Rows) -> None:
        files, record = self._files(kind, row.values[0][name])
        if not self._queue.admits(kind.plural):
            return
        line = self._lines(row, lambda *_: record)
        # Its bytes are the value's, so that it cannot take the room of numbers.
        files.sizes[kind.plural] += line.sizes["rows"]
        line.count, line.sizes = 0, {"rows": 0}
        with self._queue.lock:
            self._queue.hold(Unencoded(name, files, line))
            was_working, self._working = self._working, True
        if not was_working:
            threads.start("encode", self._work)

    def _work(self) -> None:
        while True:
            with self._queue.lock:
                if (held := self._queue.next_held()) is None:
                    self._working = False
                    return
            self._queue.release(held, encoded=self._encode(held))

    def _encode(self, held: Unencoded) -> bool:
        files = held.files.data
        assert isinstance(files, dict)
        try:
            for path, encode in files.items():
                files[path] = partial(bytes, encode())
        except Exception as error:
            problem = f"A value of {held.name!r} cannot be encoded ({error!r}), and is not stored."
            self._say(("encode", held.name), problem)
            return False
        return True
