"""Follows a stream of numbered JSON Lines files, parsing each line once.

A line counts only when its newline has arrived: a torn tail is left for the next look.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import msgspec

from steplog.store.files import Folder
from steplog.store.schema import stream_in

T = TypeVar("T")


class Tail(Generic[T]):
    def __init__(
        self, folder: Folder, stream: str, record: type[T], report: Callable[[str, str], None]
    ) -> None:
        self._folder, self._stream, self._report = folder, stream, report
        self._decode = msgspec.json.Decoder(record).decode
        self._seen: dict[str, tuple[int, int]] = {}  # file -> bytes and lines consumed

    def consume(self, sizes: dict[str, int], accept: Callable[[T], None]) -> None:
        """Hand over the new records. `accept` raises ValueError for one that makes no sense."""
        for _, name in stream_in(self._stream, sizes):
            for number, line in self._new_lines(name, sizes[name]):
                try:
                    accept(self._decode(line))
                except (msgspec.DecodeError, ValueError, RecursionError) as error:
                    self._report(f"{self._folder}/{name}", f"line {number} is damaged ({error})")

    def _new_lines(self, name: str, size: int) -> Iterator[tuple[int, bytes]]:
        offset, number = self._seen.get(name, (0, 0))
        if size <= offset:
            return
        lines = self._folder.read(name, offset).split(b"\n")
        try:
            for line in lines[:-1]:
                number += 1
                offset += len(line) + 1
                if line:
                    yield number, line
        finally:  # Also after Ctrl-C in a notebook, which must not read lines twice.
            self._seen[name] = offset, number
