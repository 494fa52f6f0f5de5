"""A growing file as immutable pieces, for stores that cannot append.

`journal-000001.jsonl.START-STOP-SEED.z` holds bytes START to STOP of that file, compressed by zlib
with the file's first SEED bytes as its dictionary. A slow job sends one row a piece, and without
the dictionary each piece would spell out every name again. SEED is never above START.

Before compression, a long number that is exactly a float32 becomes the byte 1 and its 8 hex digits.
Most training values are such, and their 17 digits would take twice the room of the final Parquet.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

HEARTBEAT = "heartbeat"  # Sent instead of the manifest, whose config may be large.
SEED_BYTES = 2**15  # zlib's window
_NAME = re.compile(r"(.+\.jsonl)\.(0|[1-9][0-9]*)-([1-9][0-9]*)-(0|[1-9][0-9]*)\.z")
_LONG_NUMBER = re.compile(rb"(?<=[:,\[])-?[0-9][0-9.]{12,}(?:e-[0-9]+)?")
_SHORTENED = re.compile(rb"\x01([0-9a-f]{8}|-)")


class Piece(NamedTuple):
    file: str
    start: int
    stop: int
    seed: int

    @property
    def name(self) -> str:
        return f"{self.file}.{self.start}-{self.stop}-{self.seed}.z"


def parse(name: str) -> Piece | None:
    match = _NAME.fullmatch(name)
    return Piece(match[1], *map(int, match.groups()[1:])) if match else None


def by_file(names: Iterable[str]) -> dict[str, list[Piece]]:
    """The pieces in a listing, in order, for each file."""
    files: dict[str, list[Piece]] = {}
    for piece in sorted(filter(None, map(parse, names))):
        files.setdefault(piece.file, []).append(piece)
    return files


def chain(pieces: list[Piece]) -> list[Piece]:
    """Those that make up the file, as far as it has no hole. They may overlap."""
    kept: list[Piece] = []
    for piece in pieces:
        if piece.seed <= piece.start <= length(kept) < piece.stop:
            kept.append(piece)
    return kept


def length(chained: list[Piece]) -> int:
    return chained[-1].stop if chained else 0


def _shorten(match: re.Match[bytes]) -> bytes:
    try:
        bits = struct.pack(">f", float(match[0]))
    except (ValueError, OverflowError):
        return match[0]
    return b"\x01" + bits.hex().encode() if _spell(bits) == match[0] else match[0]


def _lengthen(match: re.Match[bytes]) -> bytes:
    return b"\x01" if match[1] == b"-" else _spell(bytes.fromhex(match[1].decode()))


def _spell(bits: bytes) -> bytes:
    return repr(struct.unpack(">f", bits)[0]).encode()


def pack(data: bytes, seed: bytes) -> bytes:
    data = _LONG_NUMBER.sub(_shorten, data.replace(b"\x01", b"\x01-"))
    # Z_FILTERED skips the short matches that random digits offer, which cost more than they save.
    packer = zlib.compressobj(6, strategy=zlib.Z_FILTERED, zdict=seed)
    return packer.compress(data) + packer.flush()


def assemble(
    chained: list[Piece], start: int, stop: int, fetch: Callable[[list[str]], list[bytes]]
) -> bytes:
    """Bytes `start` to `stop` of the file. A damaged piece reads as one damaged line."""
    wanted = [piece for piece in chained if piece.start < stop and piece.stop > start]
    if not wanted:
        return b""
    first = wanted[0].start
    seeded = max(piece.seed for piece in wanted)
    head = assemble(chained, 0, min(seeded, first), fetch) if first else b""
    text = bytearray()
    for piece, packed in zip(wanted, fetch([piece.name for piece in wanted]), strict=True):
        seed = (head + text[: piece.seed])[: piece.seed]
        text[piece.start - first :] = _unpack(packed, seed, piece.stop - piece.start)
    return bytes(text[start - first : stop - first])


def _unpack(packed: bytes, seed: bytes, size: int) -> bytes:
    unpacker = zlib.decompressobj(zdict=seed)
    try:
        data = unpacker.decompress(packed, 2 * size + 1)
    except zlib.error:
        data = b""
    data = _SHORTENED.sub(_lengthen, data)
    return data if unpacker.eof and len(data) == size else b"?" * (size - 1) + b"\n"
