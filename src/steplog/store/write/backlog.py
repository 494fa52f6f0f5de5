"""What waits for the writer's thread, and what had to be dropped. The writer's lock guards it.

Each kind has a bound of its own, so that a flood of one cannot push out another. Texts and
histograms travel in the lines of rows, but count against their own bounds.
"""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass, field

from steplog.store.write.columns import Columns
from steplog.values import Image

QUEUE_BYTES = {
    "rows": 64 * 2**20,
    "texts": 64 * 2**20,
    "histograms": 64 * 2**20,
    "messages": 16 * 2**20,
    "events": 64 * 2**20,
    "images": 256 * 2**20,
}
_CHUNK_BYTES = 2**18  # Lines that wait are joined up to this size, to save system calls.
_ITEM_BYTES = 256  # What an item takes beside its data.


@dataclass(slots=True)
class Item:
    kind: str
    data: bytes | bytearray | tuple[str, Image]
    count: int
    sizes: Counter[str]  # by kind
    columns: Columns | None = None  # of rows


@dataclass(slots=True)
class Barrier:
    fsync: bool
    reached: threading.Event = field(default_factory=threading.Event)


class Backlog:
    def __init__(self) -> None:
        self.inbox: list[Item | Barrier] = []
        self.waiting: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def has_room(self, kind: str, promised: int = 0) -> bool:
        return self._bytes[kind] + promised < QUEUE_BYTES[kind]

    def add(self, item: Item) -> bool:
        """False if it was dropped."""
        if not self.has_room(item.kind):
            self.dropped[item.kind] += item.count
            return False
        last = self.inbox[-1] if self.inbox else None
        if not (isinstance(last, Item) and _absorb(last, item)):
            item.sizes[item.kind] += _ITEM_BYTES
            self.inbox.append(item)
        self._bytes.update(item.sizes)
        self.waiting[item.kind] += item.count
        return True

    def add_barrier(self, fsync: bool) -> threading.Event:
        if not self.inbox or not isinstance(last := self.inbox[-1], Barrier):
            self.inbox.append(last := Barrier(fsync))
        last.fsync |= fsync
        return last.reached

    def written(self, item: Item) -> None:
        self._bytes.subtract(item.sizes)
        self.waiting[item.kind] -= item.count


def _absorb(last: Item, item: Item) -> bool:
    """Join an item's lines to those of the one queued before it, if they belong together."""
    if last.kind != item.kind or isinstance(last.data, tuple) or isinstance(item.data, tuple):
        return False
    if len(last.data) + len(item.data) > _CHUNK_BYTES:
        return False
    if isinstance(last.data, bytes):
        last.data = bytearray(last.data)
    last.data += item.data
    if last.columns is not None and item.columns is not None:
        last.columns.extend(item.columns)
    last.count += item.count
    last.sizes.update(item.sizes)
    return True
