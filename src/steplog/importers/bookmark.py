"""How far a file has been read, and whether it has done nothing since but grow."""

from __future__ import annotations

import os
from typing import BinaryIO

from google_crc32c import extend

_EDGE = 2**14
_BLOCK = 2**20


class Bookmark:
    def __init__(self) -> None:
        self.offset = 0
        self._head = self._tail = b""  # Of the bytes before `offset`.
        self._checksum = 0
        self._status = 0, 0, 0  # The inode, the size and the modification time.

    def look(self, file: BinaryIO) -> int | None:
        """The file's size, or None if the bytes that were read are no longer there.

        A long file that has grown in place is judged by their two ends, so as not to read it all.
        """
        found, (inode, size, _) = os.fstat(file.fileno()), self._status
        status = found.st_ino, found.st_size, found.st_mtime_ns
        if status != self._status:
            grew = found.st_ino == inode and found.st_size > size and self.offset > _BLOCK
            if not (self._same_ends(file) if grew else self._same_whole(file)):
                return None
        self._status = status
        return found.st_size

    def advance(self, data: bytes) -> None:
        """Pass over `data`, the next bytes of the file."""
        self._head += data[: _EDGE - len(self._head)]
        self._tail = (self._tail + data[-_EDGE:])[-_EDGE:]
        self._checksum = extend(self._checksum, data)
        self.offset += len(data)

    def _same_ends(self, file: BinaryIO) -> bool:
        file.seek(0)
        head = file.read(_EDGE)
        file.seek(self.offset - _EDGE)
        return (head, file.read(_EDGE)) == (self._head, self._tail)

    def _same_whole(self, file: BinaryIO) -> bool:
        file.seek(0)
        checksum, left = 0, self.offset
        while data := file.read(min(left, _BLOCK)):
            checksum, left = extend(checksum, data), left - len(data)
        return not left and checksum == self._checksum
