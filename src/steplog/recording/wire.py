"""Messages as bytes. Only declared types are decoded: nothing is pickled."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from steplog.merging.messages import Answer, Message
from steplog.store import Histogram, Image

_HISTOGRAM, _IMAGE = 1, 2


def _pack(value: Any) -> msgspec.msgpack.Ext:
    if isinstance(value, Histogram):
        fields = (value.edges, value.counts, value.sum, value.nonfinite)
        return msgspec.msgpack.Ext(_HISTOGRAM, msgspec.msgpack.encode(fields))
    pixels = value.to_numpy()
    caption = value.caption and as_text(value.caption)
    return msgspec.msgpack.Ext(_IMAGE, msgspec.msgpack.encode((pixels.shape, pixels.data, caption)))


def _unpack(code: int, data: memoryview) -> Histogram | Image:
    fields = msgspec.msgpack.decode(data)
    if code == _HISTOGRAM:
        return Histogram(*fields)
    shape, pixels, caption = fields
    return Image(np.frombuffer(pixels, np.uint8).reshape(shape), caption)


def packed(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values of a `Write` in a form that `encode` takes."""
    return {
        name: _pack(value) if isinstance(value, Histogram | Image) else value
        for name, value in values.items()
    }


def as_text(text: str) -> str:
    """Spell out lone surrogates, which UTF-8 cannot carry."""
    return text.encode(errors="backslashreplace").decode()


encode = msgspec.msgpack.encode
decode_messages = msgspec.msgpack.Decoder(list[Message], ext_hook=_unpack).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
