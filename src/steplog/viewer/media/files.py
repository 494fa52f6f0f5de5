"""Users' files as answers. Their type comes from a fixed table, and never from their content."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from starlette.responses import Response, StreamingResponse

from steplog.values import FOLDERS

_FILES = "|".join(
    f"{name}/[0-9]+{re.escape(suffix)}"
    for name, each in FOLDERS.items()
    for suffix in each.suffixes
)
#: What a request's `file` may be.
FILE = rf"attempt-[0-9]{{4,}}/(?:{_FILES})"
_RANGE = re.compile(r"bytes=([0-9]{0,19})-([0-9]{0,19})")
_CHUNK = 2**22


class ServedFile(NamedTuple):
    #: Ends in its folder and suffix, as "sounds/000001.wav" does.
    name: str
    size: int
    #: From a start to a stop.
    read: Callable[[int, int], bytes]


def content_type(name: str) -> str:
    folder, file = name.split("/")[-2:]
    suffixes = FOLDERS[folder].suffixes if folder in FOLDERS else {}
    return suffixes.get(os.path.splitext(file)[1], "application/octet-stream")


def respond(file: ServedFile, wanted: str) -> Response:
    """`wanted` is the Range header, by which a player seeks. Only a single range is heeded."""
    kind, start, stop, status = content_type(file.name), 0, file.size, 200
    headers = {"cache-control": "private, max-age=86400", "accept-ranges": "bytes"}
    # The name to save it under. Only what a page can show is shown.
    shown = "attachment" if kind.startswith("application/") else "inline"
    name = re.sub(r"[^\w.-]", "-", file.name, flags=re.ASCII)
    headers["content-disposition"] = f'{shown}; filename="{name}"'
    if (match := _RANGE.fullmatch(wanted)) and any(match.groups()):
        first, last = match.groups()
        start = int(first) if first else max(0, file.size - int(last))
        stop = min(int(last) + 1, file.size) if first and last else file.size
        if start >= stop:
            return Response(None, 416, {"content-range": f"bytes */{file.size}"})
        status, headers["content-range"] = 206, f"bytes {start}-{stop - 1}/{file.size}"
    if stop - start <= _CHUNK:
        return Response(file.read(start, stop), status, headers, kind)

    def chunks() -> Iterator[bytes]:
        return (file.read(at, min(at + _CHUNK, stop)) for at in range(start, stop, _CHUNK))

    return StreamingResponse(
        chunks(), status, headers | {"content-length": str(stop - start)}, kind
    )
