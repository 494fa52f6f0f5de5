"""Plain data as strict JSON, and back without loss.

What JSON lacks is written as a tag: an object whose only key starts with `$`. A user's dict of
that shape is itself written as a `$dict` tag, so no data is ever mistaken for one.
"""

import base64
import binascii
import math
from typing import Any

from .data import MAX_DEPTH, NotPlain, plain

_LEVELS = MAX_DEPTH + 28  # room for the messages that wrap a state
_INT_LIMIT = 2**63
_NUMBERS = frozenset({bool, int, float})
_CONTAINERS = frozenset({list, dict})


def to_json(data: Any) -> str:
    """Return `plain(data)` as JSON that any strict parser accepts."""
    import msgspec

    return msgspec.json.encode(_encode(data, _LEVELS)).decode()


def from_json(text: str | bytes) -> Any:
    """Return the data that `to_json` was given, or raise `ValueError`."""
    import msgspec

    try:
        return _decode(msgspec.json.decode(text))
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"not the JSON of a meter's state: {error}") from None


def _encode(value: Any, levels: int) -> Any:
    kind = type(value)
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is int:
        return value if abs(value) < _INT_LIMIT else {"$int": hex(value)}
    if kind is str:
        if _is_unicode(value):
            return value
        return {"$str": _base64(value.encode("utf-8", "surrogatepass"))}
    if value is None or kind is bool:
        return value
    if kind is bytes:
        return {"$bytes": _base64(value)}
    if levels <= 0:
        raise NotPlain("the data contains itself or is nested too deeply. Flatten it.")
    if kind is list or kind is tuple:
        items = value if _are_json_numbers(value) else [_encode(v, levels - 1) for v in value]
        return items if kind is list else {"$tuple": items}
    if kind is dict:
        if all(type(key) is str and _is_unicode(key) for key in value) and not _is_tag(value):
            return {key: _encode(item, levels - 1) for key, item in value.items()}
        keys = plain(dict.fromkeys(value))
        pairs = zip(keys, value.values(), strict=True)
        return {"$dict": [[_encode(k, levels - 1), _encode(v, levels - 1)] for k, v in pairs]}
    return _encode(plain(value), levels)


def _decode(value: Any) -> Any:
    if type(value) is list:
        if _CONTAINERS.isdisjoint(map(type, value)):
            return value
        return [_decode(item) for item in value]
    if type(value) is not dict:
        return value
    if not _is_tag(value):
        return {key: _decode(item) for key, item in value.items()}
    ((tag, body),) = value.items()
    match tag, body:
        case "$float", "nan" | "inf" | "-inf":
            return float(body)
        case "$int", str():
            return int(body, 16)
        case "$bytes", str():
            return base64.b64decode(body, validate=True)
        case "$str", str():
            return base64.b64decode(body, validate=True).decode("utf-8", "surrogatepass")
        case "$tuple", list():
            return tuple(_decode(body))
        case "$dict", list() if all(type(pair) is list for pair in body):
            return dict(_decode(body))
    raise ValueError(f"bad tag {tag!r:.40}")


def _are_json_numbers(items: Any) -> bool:
    """Whether a list needs no tags, decided without a Python-level loop."""
    kinds = set(map(type, items))
    if not kinds <= _NUMBERS:
        return False
    if float not in kinds:
        return bool(max(map(abs, items), default=0) < _INT_LIMIT)
    try:
        return bool(sum(map(abs, items)) < (_INT_LIMIT if int in kinds else math.inf))
    except OverflowError:
        return False


def _is_tag(mapping: dict[str, Any]) -> bool:
    return len(mapping) == 1 and next(iter(mapping)).startswith("$")


def _is_unicode(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return True


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()
