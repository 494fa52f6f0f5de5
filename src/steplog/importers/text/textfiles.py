"""Bytes to text, for every text source."""

from __future__ import annotations

import codecs
import os
from pathlib import Path

from steplog.importers.points import Points
from steplog.importers.source import SourceError

MAX_BYTES = 256 * 2**20
_START_BYTES = 2**16


def read_start(path: Path) -> str:
    """Enough of a file to tell what it is."""
    data = _read(path, _START_BYTES, whole=False)
    return _tidy(data.decode(_encoding(data), "replace"))


def read_text(path: Path, points: Points, limit: int | None = None) -> str:
    """The whole file, with "\\n" for every kind of line end."""
    data = _read(path, limit or MAX_BYTES, whole=True)
    encoding = _encoding(data)
    try:
        # Not final: a file that is being written may end inside a character.
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=False)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        if encoding != "utf-8" or not data.decode(encoding, "ignore").isascii():
            problem = f"this is not valid {encoding.upper()}. Save the file as UTF-8."
            raise SourceError.at(path, line, problem) from None
        text = data.decode("cp1252", "replace")
        points.notes.append(f"Line {line} of {path.name} is not UTF-8: read as Windows-1252.")
    text = _tidy(text).rstrip("\0\x1a")  # A crash may leave zeros, and DOS tools an end mark.
    if (place := text.find("\0")) >= 0:
        problem = "this is binary data, not text. Save it as CSV or JSON Lines, or remove the line."
        raise SourceError.at(path, text.count("\n", 0, place) + 1, problem)
    return text


def unreadable(path: Path, error: OSError) -> SourceError:
    problem = f"cannot read it ({error.strerror or error}). Check the path and its permissions."
    return SourceError.at(path, None, problem)


def _read(path: Path, limit: int, whole: bool) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if whole and size > limit:
                problem = f"it has {size:,} bytes, and the limit is {limit / 2**20:g} MiB."
                raise SourceError.at(path, None, f"{problem} Split it, or leave out what is large.")
            return file.read(min(size, limit))
    except OSError as error:
        raise unreadable(path, error) from None


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if len(data) >= 4 and data[1:4:2] == b"\0\0" and data[0]:
        return "utf-16-le"
    if len(data) >= 4 and data[0:4:2] == b"\0\0" and data[1]:
        return "utf-16-be"
    return "utf-8"


def _tidy(text: str) -> str:
    # Joined files have a byte-order mark at the start of each; "\r\r\n" is csv.writer's on Windows.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")
