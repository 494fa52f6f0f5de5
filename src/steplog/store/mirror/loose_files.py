"""Copies crash files and edits of tags to the mirror and back.

None ever changes, so its name says if it is there.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from steplog._base.files import write_whole
from steplog.store.format import tags
from steplog.store.format.crashes import crashes_in
from steplog.store.mirror.remote import Remote


class LooseCopies:
    """For one connection."""

    def __init__(self, remote: Remote, dir: Path) -> None:
        self._remote, self._dir = remote, dir
        self._mirrored: set[str] = set()
        with suppress(FileNotFoundError):
            self._mirrored.update(_loose(remote.folder.files()))

    def send(self) -> None:
        for name in sorted(self._local() - self._mirrored):
            self._remote.put(name, (self._dir / name).read_bytes())
            self._mirrored.add(name)

    def fetch(self) -> Iterator[None]:
        """Yields between files."""
        for name in sorted(self._mirrored - self._local()) if self._dir.is_dir() else []:
            write_whole(self._dir / name, self._remote.folder.read(name))
            yield

    def _local(self) -> set[str]:
        return _loose(os.listdir(self._dir) if self._dir.is_dir() else [])


def _loose(names: Collection[str]) -> set[str]:
    return {*crashes_in(names), *filter(tags.EDIT_NAME.fullmatch, names)}
