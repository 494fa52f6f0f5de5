"""What the rest of steplog needs to know of a type of value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, Generic, TypeVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
#: Reads one of the attempt's files, given its path there.
Read = Callable[[str], bytes]


class Record(msgspec.Struct, omit_defaults=True):
    """A value as strict JSON, in a journal or a segment. Its `tag` is the name of its type."""


V = TypeVar("V")
R = TypeVar("R", bound=Record)


class ValueType(ABC, Generic[V, R]):
    """One row of `TYPES`. Only `capture` runs on the training thread."""

    value_class: type[V]
    record: type[R]
    #: As in 'is already logged as a histogram'.
    noun: str
    #: Bytes of these values that may wait for the disk.
    queue_bytes = 64 * 2**20
    #: If set, each value has a file of its own, such as "images/000001.png". The record
    #: then needs a `path` with a pattern, as `ImageRecord` has, and the type `to_file` and `size`.
    suffix = ""

    @property
    def name(self) -> str:
        return str(self.record.__struct_config__.tag)

    @property
    def plural(self) -> str:
        """Names its folder, its bound, and its count in the manifest's `dropped`."""
        return f"{self.name}s"

    def capture(self, value: V) -> V:
        """Return a value that the caller can no longer change. Raise ValueError past a limit."""
        return value

    @abstractmethod
    def to_record(self, value: V, path: str) -> R:
        """`path` is that of its file, if the type has a `suffix`."""

    @abstractmethod
    def from_record(self, record: R, read: Read) -> V:
        """Raise ValueError for a record that makes no sense. Read a file only when it is used."""

    def to_file(self, value: V) -> bytes:
        raise NotImplementedError(f"{self.name} has a suffix, and so needs to_file")

    def size(self, value: V) -> int:
        """About how many bytes it holds while it waits."""
        return len(msgspec.json.encode(self.to_record(value, "")))

    def brief(self, value: V) -> str:
        """A few characters for a terminal."""
        return f"<{self.name}>"

    def pack(self, value: V) -> Any:
        """As plain data, for the way to rank 0."""
        return self.to_record(value, self.path(0)), self.to_file(value) if self.suffix else b""

    def unpack(self, packed: Any) -> V:
        record, file = packed
        return self.from_record(msgspec.convert(record, self.record), lambda _: file)

    def path(self, number: int) -> str:
        return f"{self.plural}/{number:06d}{self.suffix}"
