"""What a search has learnt of a file, kept until the file changes, since the viewer polls."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

_MOST_FILES = 200_000
Learn = TypeVar("Learn", bound=Callable[..., Any])


def version_of(path: Path) -> Hashable:
    """Changes when the file does. None if it cannot be seen."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def remembered(learn: Learn) -> Learn:
    """For a function of a file's path and further positional arguments, with a small result.

    Errors are not remembered.
    """
    known: dict[Hashable, tuple[Hashable, Any]] = {}

    @functools.wraps(learn)
    def recall(path: Path, *arguments: Hashable) -> Any:
        if (version := version_of(path)) is None:
            return learn(path, *arguments)
        key = os.fspath(path), arguments
        if (entry := known.get(key)) is None or entry[0] != version:
            if len(known) >= _MOST_FILES:
                known.clear()
            entry = known[key] = version, learn(path, *arguments)
        return entry[1]

    return cast(Learn, recall)
