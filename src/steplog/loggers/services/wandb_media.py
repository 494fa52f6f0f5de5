"""Values with files as W&B's own classes. They are made from files, so W&B encodes nothing."""

import hashlib
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from steplog.values import Audio, Image, Table, Value, Video, cells, files_of

#: The key under which a row lists the `digest`s of its tables, sounds, videos and lists, as JSON.
#: What W&B stores of those does not tell a sync which value it was.
DIGESTS = "_steplog_digests"
DIGESTED = (Table, Audio, Video, list)
_MAX_ROWS = 200_000
_VIDEO_FORMATS = ("gif", "mp4", "webm", "ogg")


def refusal(value: Value) -> str:
    """What it is that W&B does not take, or ""."""
    if isinstance(value, Video) and value.format not in _VIDEO_FORMATS:
        return f"{value.format} videos"
    if isinstance(value, Table) and len(value) > _MAX_ROWS:
        return f"tables of over {_MAX_ROWS:,} rows"
    return ""


def digest(value: Value) -> str:
    return _digest([file.encode() for file in files_of(value)])


def _digest(contents: list[bytes]) -> str:
    return hashlib.sha256(b"".join(contents)).hexdigest()[:16]


def with_digests(row: dict[str, Any]) -> dict[str, Any]:
    """A row of W&B's history, with each digest in the place of its value."""
    digests: dict[str, str] = json.loads(row.get(DIGESTS) or "{}")
    return row | digests


class WandbMedia:
    """Converts the values of one row. Their files last until `close`."""

    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb
        self._scratch: TemporaryDirectory[str] | None = None
        self._count = 0
        self._digests: dict[str, str] = {}

    def convert(self, key: str, value: Value) -> Any:
        files = files_of(value)
        contents = [file.encode() for file in files]
        if isinstance(value, DIGESTED):
            self._digests[key] = _digest(contents)
        if isinstance(value, Table):
            return self._table(value)
        if isinstance(value, list):
            pairs = zip(contents, value, strict=True)
            return [self._media("image", "png", png, image.caption) for png, image in pairs]
        kind = {Image: "image", Audio: "audio", Video: "video"}
        name = next(name for each, name in kind.items() if isinstance(value, each))
        return self._media(name, files[0].suffix[1:], contents[0], value.caption)

    def digests(self) -> dict[str, str]:
        """To be added to the row."""
        return {DIGESTS: json.dumps(self._digests)} if self._digests else {}

    def close(self) -> None:
        if self._scratch is not None:
            self._scratch.cleanup()

    def _media(self, type: str, format: str, bytes: bytes, caption: str | None) -> Any:
        """The arguments are the fields of a table's cell."""
        if type == "text" or (type == "video" and format not in _VIDEO_FORMATS):
            return caption
        self._scratch = self._scratch or TemporaryDirectory(prefix="steplog-")
        self._count += 1
        path = Path(self._scratch.name, f"{self._count}.{format}")
        path.write_bytes(bytes)
        options = {"format": format} if type == "video" else {}
        return getattr(self._wandb, type.title())(str(path), caption=caption, **options)

    def _table(self, table: Table) -> Any:
        columns = [self._cells(column) for column in table.to_arrow().columns]
        given = {
            "columns": list(table.columns),
            "data": list(map(list, zip(*columns, strict=True))),
        }
        try:
            return self._wandb.Table(**given)
        except TypeError:  # Not at once, as W&B shows the cells of a mixed column as plain data.
            return self._wandb.Table(**given, allow_mixed_types=True)

    def _cells(self, column: Any) -> list[Any]:
        if not cells.holds_media(column.type):
            return list(map(cells.as_json, column.to_pylist()))

        def convert(cell: Any) -> Any:
            return (
                list(map(convert, cell)) if isinstance(cell, list) else cell and self._media(**cell)
            )

        return list(map(convert, column.to_pylist()))
