"""Messages as bytes. Only declared types are decoded: nothing is pickled."""

from __future__ import annotations

from typing import Any

import msgspec

from steplog.merging.protocol.messages import Answer, Message
from steplog.values import TYPES, Value, type_of

_TYPES = list(TYPES.values())  # An extension's code is the place here.


def _pack(value: Value) -> Any:
    if (kind := type_of(value)) is None:
        return value
    return msgspec.msgpack.Ext(_TYPES.index(kind), encode(kind.pack(value)))


def _unpack(code: int, data: memoryview) -> Value:
    return _TYPES[code].unpack(msgspec.msgpack.decode(data))


def packed(values: dict[str, Value]) -> dict[str, Any]:
    """Return the values of a `Write` in a form that `encode` takes."""
    return {name: _pack(value) for name, value in values.items()}


encode = msgspec.msgpack.encode
decode_messages = msgspec.msgpack.Decoder(list[Message], ext_hook=_unpack).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
