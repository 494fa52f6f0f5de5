"""Writing a whole file, so that neither a reader nor a crash sees half of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, suffix: str = "") -> Iterator[Path]:
    """Give a draft beside `path`, which takes its place unless the block raises.

    A file with one writer may name a `suffix`, so that a draft left by a kill is used again.
    """
    draft = path.with_name(path.name + (suffix or f".{os.urandom(4).hex()}.tmp"))
    try:
        yield draft
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_whole(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(data)
