"""What waits for the writer's thread, and what had to be dropped.

Each kind has a bound of its own, so that a flood of one cannot push out another. Past it, the
newest is dropped. A value that travels in its row's line still counts against its type's bound.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from steplog._base.notices import Notices
from steplog._base.threads import Bell
from steplog._base.turns import Turn
from steplog.store.write.columns import Columns

_CHUNK_BYTES = 2**18  # Lines that wait are joined up to this size, to save system calls.
_ITEM_BYTES = 256  # What an item takes beside its data.


@dataclass(slots=True)
class Item:
    kind: str
    data: bytes | bytearray | dict[str, Callable[[], bytes]]  # lines, or a value's files by path
    count: int
    sizes: dict[str, int]  # by kind
    columns: Columns | None = None  # of rows


@dataclass(slots=True)
class Barrier:
    fsync: bool
    reached: threading.Event = field(default_factory=threading.Event)


class Unencoded(NamedTuple):
    """A value that joins the `inbox`, with its row, once its files are encoded."""

    name: str
    files: Item
    row: Item


class WriteQueue:
    """Any thread adds to the `inbox`. Only the writer's thread uses what is `taken`."""

    def __init__(self, dir: Path, bounds: dict[str, int], notices: Notices) -> None:
        self.dir, self._bounds, self._say = dir, bounds, notices.say
        #: Never held during I/O or a warning. Reentrant, since a signal handler may log.
        self.lock = threading.RLock()
        #: Rung when there is something for the writer's thread to do.
        self.bell = Bell()
        self._turn = Turn()
        self.closed = False
        self.inbox: list[Item | Barrier] = []
        self.taken: deque[Item | Barrier] = deque()
        #: What waits for the encoder, which is at work on the first.
        self.held: deque[Unencoded | Barrier] = deque()
        self._waiting: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()

    def admits(self, kind: str, count: int = 1, promised: int = 0) -> bool:
        """Whether there is room beside the `promised` bytes. If not, `count` are dropped."""
        with self.lock:
            if self._bytes[kind] + promised < self._bounds[kind]:
                return True
            self._dropped[kind] += count
        self._say(
            ("full", kind),
            f"{self._bounds[kind] / 2**20:.0f} MiB of {kind} are waiting for the disk under "
            f"{self.dir}. New {kind} are dropped until it catches up.",
        )
        return False

    def add(self, item: Item) -> bool:
        """False if it was dropped."""
        if not self.closed and not self.admits(item.kind, item.count):
            return False
        with self.lock:
            if not self.closed:
                last = self.inbox[-1] if self.inbox else None
                if not (isinstance(last, Item) and _absorb(last, item)):
                    item.sizes[item.kind] += _ITEM_BYTES
                    self.inbox.append(item)
                self._count(item)
                self._wake()
                return True
        self._say("closed", f"The run in {self.dir} is closed: later {item.kind} are not stored.")
        return False

    def _count(self, item: Item) -> None:
        for kind, size in item.sizes.items():
            self._bytes[kind] += size
        self._waiting[item.kind] += item.count

    def _wake(self) -> None:
        self._turn.expect(time.monotonic())
        self.bell.ring()

    def waiting_bytes(self) -> Counter[str]:
        with self.lock:
            return self._bytes.copy()

    def hold(self, value: Unencoded) -> None:
        with self.lock:
            if not self.closed:
                value.files.sizes[value.files.kind] += 2 * _ITEM_BYTES
                self._count(value.files)
                self.held.append(value)

    def next_held(self) -> Unencoded | None:
        with self.lock:
            while self.held:
                if isinstance(first := self.held[0], Unencoded):
                    return first
                self.inbox.append(first)
                self.held.popleft()
                self.bell.ring()
            return None

    def release(self, value: Unencoded, encoded: bool) -> None:
        """Pass on what `next_held` gave, unless it has been given up meanwhile."""
        with self.lock:
            if self.held and self.held[0] is value:
                self.held.popleft()
                if encoded:
                    self.inbox += value.files, value.row
                else:
                    self.done(value.files, written=False)
                self._wake()

    def give_up_held(self) -> None:
        """The values go on counting as waiting, and so as lost."""
        with self.lock:
            self.inbox += [each for each in self.held if isinstance(each, Barrier)]
            self.held.clear()
            self.bell.ring()

    def add_barrier(self, fsync: bool) -> threading.Event:
        """Only one with `fsync` also waits for what is being encoded."""
        with self.lock:
            line: Any = self.held if fsync and self.held else self.inbox
            if not line or not isinstance(last := line[-1], Barrier):
                line.append(last := Barrier(fsync))
            last.fsync |= fsync
            self.bell.ring()
            return last.reached

    def take(self) -> None:
        with self.lock:
            self.taken.extend(self.inbox)
            self.inbox.clear()
            self._turn.take()

    def done(self, item: Item, written: bool) -> None:
        with self.lock:
            for kind, size in item.sizes.items():
                self._bytes[kind] -= size
            self._waiting[item.kind] -= item.count
            if not written:
                self._dropped[item.kind] += item.count

    def give_up_barriers(self) -> None:
        self.take()
        left, self.taken = self.taken, deque(i for i in self.taken if isinstance(i, Item))
        for item in left:
            if isinstance(item, Barrier):
                item.reached.set()

    def losses(self, waiting_too: bool) -> Counter[str]:
        with self.lock:
            return self._dropped + self._waiting if waiting_too else +self._dropped

    def describe_unsaved(self) -> str:
        counts = self.losses(waiting_too=True).items()
        parts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in counts]
        return ", ".join(parts) or "The final status"


def _absorb(last: Item, item: Item) -> bool:
    """Join an item's lines to those of the one queued before it, if they belong together."""
    if last.kind != item.kind or isinstance(last.data, dict) or isinstance(item.data, dict):
        return False
    if len(last.data) + len(item.data) > _CHUNK_BYTES:
        return False
    if isinstance(last.data, bytes):
        last.data = bytearray(last.data)
    last.data += item.data
    if last.columns is not None and item.columns is not None:
        last.columns.extend(item.columns)
    last.count += item.count
    for kind, size in item.sizes.items():
        last.sizes[kind] = last.sizes.get(kind, 0) + size
    return True
