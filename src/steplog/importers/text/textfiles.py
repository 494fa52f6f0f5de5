"""Bytes to text, for every text source."""

from __future__ import annotations

import codecs
import os
import re
from pathlib import Path

import charset_normalizer

from steplog.importers.points import SourcePoints
from steplog.importers.source import SourceError, reading

MAX_BYTES = 256 * 2**20
_START_BYTES = 2**16
#: Lowest first: a log has too few words for the library to choose by language. Latin-1 stands for
#: Windows-1252, which Python refuses for five unused bytes.
_RANKS = {"utf_8": 0, "latin_1": 1, "utf_16": 2, "utf_32": 2, "utf_16_le": 2, "utf_16_be": 2}
#: The library's measure of a wrong reading. Symbols stay below it, and UTF-16's zeros do not.
_MOST_MESS = 3.0
_LAST_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]{0,2}\Z")


def read_start(path: Path) -> str:
    """Enough of a file to tell what it is."""
    with reading(path), path.open("rb") as file:
        return _decode(file.read(_START_BYTES))[0]


def read_ends(path: Path) -> str | None:
    """The first and the last lines of a long file. None if it is short, or cannot be cut so."""
    with reading(path), path.open("rb") as file:
        start = file.read(_START_BYTES)
        if b"\0" in start or (size := file.seek(0, os.SEEK_END)) < 4 * _START_BYTES:
            return None
        file.seek(size - _START_BYTES)
        end = file.read(_START_BYTES)
    return _decode(start[: start.rfind(b"\n") + 1] + end.partition(b"\n")[2])[0]


def read_text(path: Path, points: SourcePoints, limit: int = MAX_BYTES) -> str:
    """The whole file, with "\\n" for every kind of line end."""
    with reading(path), path.open("rb") as file:
        excerpt = points.excerpt if path == points.source else None
        if (size := path.stat().st_size if excerpt is None else len(excerpt)) > limit:
            problem = f"it has {size:,} bytes, and the limit is {limit / 2**20:g} MiB."
            raise SourceError.at(path, None, f"{problem} Split it, or leave out what is large.")
        text, encoding = _decode(file.read(size) if excerpt is None else excerpt)
    if encoding == "cp1252":
        points.notes.append(f"{path.name} is not UTF-8: read as Windows-1252.")
    text = text.rstrip("\0\x1a")  # A crash may leave zeros, and DOS tools an end mark.
    if (place := text.find("\0")) >= 0:
        problem = "this is binary data, not text. Save it as UTF-8, or remove the line."
        raise SourceError.at(path, text.count("\n", 0, place) + 1, problem)
    return text


def _decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding. A log that is being written may end inside a character."""
    whole = data.rstrip(b"\0")
    whole = whole[:-3] + _LAST_CHARACTER.sub(b"", whole[-3:])
    whole += bytes(-len(whole) % 4)
    found = charset_normalizer.from_bytes(
        whole, steps=1, threshold=_MOST_MESS, cp_isolation=[*_RANKS], preemptive_behaviour=False
    )
    best = min((match.encoding for match in found), key=_RANKS.__getitem__, default="utf_8")
    del whole, found  # Each is as large as the file.
    encoding = best.replace("latin_1", "cp1252")
    return _tidy(codecs.getincrementaldecoder(encoding)("replace").decode(data)), encoding


def _tidy(text: str) -> str:
    # Joined files have a byte-order mark at the start of each; "\r\r\n" is csv.writer's on Windows.
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")
