"""Reads Protocol Buffers by field number, and tells where in the bytes a field lies.

The generated classes would need TensorBoard installed, and do not tell places, which reading in
bulk depends on. Anything malformed raises ValueError.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator


class Proto:
    """Of a field that is given twice the last counts; an absent one is empty or 0."""

    __slots__ = ("data", "spans")

    def __init__(self, data: bytes, place: int = 0, end: int | None = None) -> None:
        self.data = data
        self.spans: dict[int, list[tuple[int, int]]] = {}
        end = len(data) if end is None else end
        while place < end:
            key, place = _varint(data, place)
            start, wire = place, key & 7
            if wire == 0:
                place = _varint(data, place)[1]
            elif wire == 2:
                size, start = _varint(data, place)
                place = start + size
            elif wire in (1, 5):
                place += 8 if wire == 1 else 4
            else:
                raise ValueError(f"unknown wire type {wire}")
            self.spans.setdefault(key >> 3, []).append((start, place))
        if place > end:
            raise ValueError("a field runs past its message")

    def __contains__(self, field: int) -> bool:
        return field in self.spans

    def span(self, field: int) -> tuple[int, int]:
        return self.spans[field][-1] if field in self.spans else (0, 0)

    def child(self, field: int) -> Proto:
        return Proto(self.data, *self.span(field))

    def children(self, field: int) -> list[Proto]:
        return [Proto(self.data, *span) for span in self.spans.get(field, ())]

    def blobs(self, field: int) -> list[bytes]:
        return [self.data[start:end] for start, end in self.spans.get(field, ())]

    def text(self, field: int) -> str:
        return self.data[slice(*self.span(field))].decode("utf-8", "backslashreplace")

    def double(self, field: int) -> float:
        raw = self.data[slice(*self.span(field))] or bytes(8)
        if len(raw) != 8:
            raise ValueError("a double has not 8 bytes")
        return float(struct.unpack("<d", raw)[0])

    def integer(self, field: int) -> int:
        return next(self.integers(field), 0)

    def integers(self, field: int) -> Iterator[int]:
        for place, end in self.spans.get(field, ()):
            while place < end:
                value, place = _varint(self.data, place)
                yield (value + 2**63) % 2**64 - 2**63


def _varint(data: bytes, place: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(data[place : place + 10]):
        value |= (byte & 127) << 7 * i
        if byte < 128:
            return value, place + i + 1
    raise ValueError("a number does not end")
