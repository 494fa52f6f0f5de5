"""The records of a TensorBoard event file.

A record is its length (8 bytes), a checksum of that, its data, and a checksum of that. Nothing that
fails a checksum is used. After a damaged length, reading takes up at the next sound one.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from google_crc32c import value as crc

from steplog.importers.bookmark import Bookmark
from steplog.importers.points import SourcePoints
from steplog.importers.source import SourceError

MAX_RECORD_BYTES = 2**30
_HEAD, _FOOT = 12, 4
# A length below 4 GiB, a checksum, and the key of the time, with which every event starts.
_MAYBE_HEAD = re.compile(rb"(?=.{4}\x00{4}.{4}\x09)", re.DOTALL)


class Frames(NamedTuple):
    data: bytes
    starts: np.ndarray  # Of the sound records' data.
    ends: np.ndarray
    offset: int  # Of `data` in the file.


class Records:
    """Reads a file's records, and later those that were added."""

    def __init__(self, path: Path) -> None:
        self.path, self.mark = path, Bookmark()
        self.is_torn = False  # Whether it ended inside a record.
        self._lost = False

    def read(self, file: BinaryIO, size: int, points: SourcePoints, chunk: int) -> Iterator[Frames]:
        """Those that end before byte `size`."""
        wanted = 0
        while (offset := self.mark.offset) < size:
            file.seek(offset)
            asked = min(max(wanted, chunk), size - offset)
            data = file.read(asked)
            spans, used, wanted, self._lost = _split(data, self._lost, self.path, offset, points)
            yield _checked(data, spans, self.path, offset, points)
            self.mark.advance(data[:used])
            if len(data) < asked or offset + len(data) == size or offset + used + wanted > size:
                break
        self.is_torn = self.mark.offset < size and not self._lost


def gather(data: bytes, places: np.ndarray, dtype: str) -> np.ndarray:
    """The value of `dtype` that starts at each of these bytes."""
    count = max(0, len(data) - np.dtype(dtype).itemsize + 1)
    values: np.ndarray = np.ndarray((count,), dtype, data, strides=(1,))[places]
    return values


def _split(
    data: bytes, lost: bool, path: Path, offset: int, points: SourcePoints
) -> tuple[list[int], int, int, bool]:
    """Where whole records start, the bytes used, those that the next needs, and if it is lost."""
    places: list[int] = []
    small, afters = _small_records(data)
    lasts = np.flatnonzero(afters != np.append(small[1:], -1))  # Of each unbroken chain.
    place, end = 0, len(data)
    while place + _HEAD <= end:
        if (first := int(small.searchsorted(place))) < len(small) and small[first] == place:
            last = lasts[lasts.searchsorted(first)]
            places += small[first : last + 1].tolist()
            place, lost = int(afters[last]), False
            continue
        head = data[place : place + _HEAD]
        length, check = struct.unpack("<QI", head)
        if _masked(crc(head[:8])) != check:
            if not lost:
                points.skip("A damaged stretch", at_byte(path, offset + place), damaged=True)
            match = _MAYBE_HEAD.search(data, place + 1)
            place, lost = match.start() if match else max(place + 1, end - _HEAD), True
            continue
        if length > MAX_RECORD_BYTES:
            raise SourceError.at(
                path,
                None,
                f"the record at byte {offset + place:,} has {length:,} bytes, and the limit "
                "is 1 GiB. Move this file out of the folder.",
            )
        size = _HEAD + length + _FOOT
        lost = False
        if place + size > end:
            return places, place, size, False
        places.append(place)
        place += size
    return places, place, 0, lost


def _small_records(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where whole records under 64 KiB with sound lengths seem to start and end, found in bulk.

    Another record's data may hold such bytes, so only those reached from a true start count.
    """
    places = np.flatnonzero(np.frombuffer(data, np.uint8)[_HEAD:] == 0x09)
    lengths = gather(data, places, "<i8")
    small = (lengths >> 16 == 0) & (places + _HEAD + lengths + _FOOT <= len(data))
    places, lengths = places[small], lengths[small]
    checks = np.bincount(lengths)
    for length in np.flatnonzero(checks).tolist():
        checks[length] = _masked(crc(struct.pack("<Q", length)))
    sound = checks[lengths] == gather(data, places + 8, "<u4")
    return places[sound], (places + _HEAD + lengths + _FOOT)[sound]


def _checked(
    data: bytes, places: list[int], path: Path, offset: int, points: SourcePoints
) -> Frames:
    starts = np.array(places, np.int64) + _HEAD
    ends = starts + gather(data, starts - _HEAD, "<i8")
    sums = [crc(data[a:b]) for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]
    sound = _masked(np.array(sums, np.int64)) == gather(data, ends, "<u4")
    if len(bad := starts[~sound]):
        where = at_byte(path, offset + int(bad[0]) - _HEAD)
        points.skip("A damaged record", where, len(bad), damaged=True)
    return Frames(data, starts[sound], ends[sound], offset)


def _masked(crc: int | np.ndarray) -> int | np.ndarray:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def at_byte(path: Path, byte: int) -> str:
    return f"{path.name}, byte {byte:,}"
