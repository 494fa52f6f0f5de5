"""What all readers of a process keep between calls. The least recently used goes first."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from typing import Any, Generic, TypeVar

from steplog._base.process import at_fork
from steplog._base.settings import Settings

T = TypeVar("T")


class _Cache:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.entries: OrderedDict[object, tuple[Any, int]] = OrderedDict()
        self.size = 0
        # Slots that were collected. A finalizer may run while its thread holds the lock.
        self.dead: list[object] = []

    def remove(self, key: object) -> None:
        self.size -= self.entries.pop(key, (None, 0))[1]

    def forget(self, key: object) -> None:
        self.dead.append(key)
        if self.lock.acquire(blocking=False):
            try:
                while self.dead:
                    self.remove(self.dead.pop())
            finally:
                self.lock.release()


_cache = _Cache()
at_fork(after_in_child=_cache.reset)


class Slot(Generic[T]):
    """A place for one value, which may be gone at the next look."""

    def __init__(self, settings: Settings) -> None:
        self._key, self._limit = object(), settings.cache_bytes
        weakref.finalize(self, _cache.forget, self._key).atexit = False

    def get(self) -> T | None:
        with _cache.lock:
            if self._key not in _cache.entries:
                return None
            _cache.entries.move_to_end(self._key)
            value: T = _cache.entries[self._key][0]
            return value

    def clear(self) -> None:
        with _cache.lock:
            _cache.remove(self._key)

    def put(self, value: T, size: int) -> None:
        """`size` estimates its bytes in memory."""
        with _cache.lock:
            _cache.remove(self._key)
            if size > self._limit:
                return
            _cache.entries[self._key] = value, size
            _cache.size += size
            while _cache.size > self._limit:
                _cache.remove(next(iter(_cache.entries)))
