"""What a sound and a video share: each is a file as it is, or an array that is encoded later."""

from __future__ import annotations

import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
import numpy as np

from steplog.values import arrays
from steplog.values.arrays import OnDevice
from steplog.values.base import MAX_BYTES, Read, Record, ValueFile, ValueType, check_size
from steplog.values.text import with_own_caption


class Clip(ABC):
    """Its public attributes are `format` and the fields of its record."""

    _SUFFIXES: ClassVar[Mapping[str, str]]

    #: The file's suffix without its dot, such as "wav".
    format: str
    caption: str | None
    _source: np.ndarray | OnDevice | bytes | Callable[[], bytes]

    def to_bytes(self) -> bytes:
        """The bytes of its file, whose kind is `format`."""
        source = self._source
        if isinstance(source, bytes):
            return source
        return source() if callable(source) else self._encoded()

    @abstractmethod
    def _encoded(self) -> bytes: ...

    def _array(self) -> np.ndarray | None:
        """What it was made of, unless that is a file."""
        source = self._source
        return np.asarray(source) if isinstance(source, np.ndarray | OnDevice) else None

    def _take_file(self, data: Any) -> bool:
        """Read a path or an open file now, as it may be gone later. False for anything else."""
        who, is_path = type(self).__name__, isinstance(data, str | os.PathLike)
        if not (is_path or hasattr(data, "read")):
            return False
        name = os.fspath(data) if is_path else str(getattr(data, "name", ""))
        suffix = os.path.splitext(name)[1].lower()
        if suffix not in self._SUFFIXES:
            raise ValueError(
                f"{who}: the name {name!r} does not tell the file's format. Pass a file whose name "
                f"ends in one of {', '.join(self._SUFFIXES)}, or an array."
            )
        if is_path:
            check_size(f"{who}: a file", os.path.getsize(name), "Shorten it")
        content = Path(name).read_bytes() if is_path else bytes(data.read(MAX_BYTES + 1))
        check_size(f"{who}: a file", len(content), "Shorten it")
        self._source, self.format = content, suffix[1:]
        return True

    def _described(self, about: str) -> str:
        caption = "" if self.caption is None else f", caption={self.caption!r}"
        return f"{type(self).__name__}({self.format}{about}{caption})"


C = TypeVar("C", bound=Clip)
R = TypeVar("R", bound=Record)


class ClipType(ValueType[C, R]):
    version, queue_bytes = 2, MAX_BYTES

    def capture(self, value: C) -> C:
        return with_own_caption(value)

    def on_device(self, value: C) -> list[OnDevice]:
        return arrays.on_device(value._source)

    def to_record(self, value: C, *paths: str) -> R:
        fields = {name: getattr(value, name) for name in self.record.__struct_fields__[1:]}
        return self.record(paths[0], **fields)

    def from_record(self, record: R, read: Read) -> C:
        fields = msgspec.structs.asdict(record)
        path = fields.pop("path")
        return self._made(functools.partial(read, path), fields | {"format": path.split(".")[-1]})

    def files(self, value: C) -> list[ValueFile]:
        return [ValueFile(f".{value.format}", value.to_bytes)]

    def size(self, value: C) -> int:
        source = value._source
        held = len(source) if isinstance(source, bytes) else getattr(source, "nbytes", 0)
        return held + len(value.caption or "")

    def pack(self, value: C) -> Any:
        array, names = value._array(), ("format", *self.record.__struct_fields__[1:])
        data = value.to_bytes() if array is None else arrays.pack_array(array)
        return data, {name: getattr(value, name) for name in names}

    def unpack(self, packed: Any) -> C:
        data, fields = packed
        return self._made(data if isinstance(data, bytes) else arrays.unpack_array(data), fields)

    def _made(self, source: Any, fields: dict[str, Any]) -> C:
        clip = self.value_class.__new__(self.value_class)
        vars(clip).update(fields, _source=source)
        return clip
