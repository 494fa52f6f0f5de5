"""What the rest of steplog needs to know of a type of value."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec

from steplog.values.arrays import OnDevice

Count = Annotated[int, msgspec.Meta(ge=0)]
#: Reads one of the attempt's files, given its path there.
Read = Callable[[str], bytes]
#: Of one table, sound, video or list of images, and of those of each type that may wait.
MAX_BYTES = 256 * 2**20


def check_size(what: str, size: int, cure: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{what} may have {MAX_BYTES // 2**20} MiB, and this has more. {cure}, or save it as "
            "a file in run.model_dir."
        )


class Record(msgspec.Struct, omit_defaults=True):
    """A value as strict JSON, in a journal or a segment. Its `tag` is the name of its type."""


class ValueFile(NamedTuple):
    """A file of a value that is yet to be written."""

    suffix: str
    encode: Callable[[], bytes]


V = TypeVar("V")
R = TypeVar("R", bound=Record)


class ValueType(ABC, Generic[V, R]):
    """One row of `TYPES`. Only `capture` and `on_device` run on the training thread."""

    value_class: type[V]
    record: type[R]
    #: As in 'is already logged as a histogram'.
    noun: str
    #: Names its folder, its bound, and its count in the manifest's `dropped`.
    plural: str
    #: The first version of the run folder that has it.
    version = 1
    #: Bytes of these values that may wait for the disk.
    queue_bytes = 64 * 2**20
    #: If there are any, values have files, such as "images/000001.png", and these are their
    #: suffixes and content types. The record's `path` then needs the pattern of `path_pattern`,
    #: and the type needs `files`, `size`, `pack` and `unpack`.
    suffixes: ClassVar[Mapping[str, str]] = {}

    @property
    def name(self) -> str:
        return str(self.record.__struct_config__.tag)

    @property
    def suffix(self) -> str:
        """The usual one."""
        return next(iter(self.suffixes), "")

    def counted(self, points: int) -> str:
        """As in '3 tables'."""
        return f"{points:,} {self.plural.removesuffix('s' * (points == 1))}"

    def holds(self, value: object) -> bool:
        return isinstance(value, (self.value_class, self.record))

    def capture(self, value: V) -> V:
        """Return a value that the caller can no longer change. Raise ValueError past a limit."""
        return value

    def on_device(self, value: V) -> Sequence[OnDevice]:
        """The arrays that must arrive on the host before the value goes any further."""
        return ()

    def arrived(self, value: V) -> V:
        """Check what could not be checked on the device. Raise ValueError if it is of no use."""
        return value

    @abstractmethod
    def to_record(self, value: V, *paths: str) -> R:
        """`paths` are those of its `files`."""

    @abstractmethod
    def from_record(self, record: R, read: Read) -> V:
        """Raise ValueError for a record that makes no sense. Read a file only when it is used."""

    def files(self, value: V) -> list[ValueFile]:
        return []

    def size(self, value: V) -> int:
        """About how many bytes it holds while it waits."""
        return len(msgspec.json.encode(self.to_record(value)))

    def brief(self, value: V) -> str:
        """A few characters for a terminal."""
        return f"<{self.name}>"

    def pack(self, value: V) -> Any:
        """As plain data, for the way to rank 0. The sender's steps wait, so encode no file here."""
        return self.to_record(value)

    def unpack(self, packed: Any) -> V:
        return self.from_record(msgspec.convert(packed, self.record), lambda _: b"")

    def path(self, number: int, suffix: str = "") -> str:
        return f"{self.plural}/{number:06d}{suffix or self.suffix}"


def path_pattern(folder: str, suffixes: Mapping[str, str]) -> msgspec.Meta:
    """For a record's `path`. It keeps a journal from pointing its reader outside the folder."""
    endings = "|".join(suffix.removeprefix(".") for suffix in suffixes)
    return msgspec.Meta(pattern=rf"\A{folder}/[0-9]+\.(?:{endings})\Z")
