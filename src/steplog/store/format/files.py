"""Read-only access to a folder, local or behind an fsspec URL.

Every listing is fresh. Behind a URL, a mirror's pieces of a journal read as that journal.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from steplog.store.format import pieces
from steplog.store.format.schema import MANIFEST, decode_manifest


class Folder(Protocol):
    """`str()` says where it is. What does not exist raises FileNotFoundError."""

    def child(self, name: str) -> Folder: ...

    def folders(self) -> list[str]:
        """The names of the folders directly inside."""

    def files(self) -> dict[str, int]:
        """The sizes of the files directly inside, by name."""

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes: ...

    def size(self, name: str) -> int:
        """The bytes of a file that is written whole."""

    def identity(self) -> str:
        """The same for every path that leads to this folder."""


def open_folder(where: str | os.PathLike[str]) -> Folder:
    path = os.fspath(where)
    if "://" not in path:
        return LocalFolder(os.path.abspath(os.path.expanduser(path)))
    import fsspec

    @functools.cache
    def connect(pid: int) -> Any:  # A connection does not work in a forked child.
        return fsspec.core.url_to_fs(path, skip_instance_cache=True)

    try:
        inner = connect(os.getpid())[1].rstrip("/")
    except ValueError as error:
        raise ValueError(
            f"Cannot open {without_password(path)}: {error}. Pass a folder, or an fsspec URL such "
            "as s3://bucket/runs."
        ) from None
    return RemoteFolder(lambda: connect(os.getpid())[0], inner, path.rstrip("/"))


def without_password(text: str) -> str:
    """For showing a URL, or a message that may hold one."""
    return re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", text)


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Without a system call, but for a link: `is_dir` would raise on a loop of them."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def __str__(self) -> str:
        return self._path

    def child(self, name: str) -> Folder:
        return LocalFolder(os.path.join(self._path, name))

    def folders(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in entries if is_folder(entry)]

    def files(self) -> dict[str, int]:
        sizes = {}
        with os.scandir(self._path) as entries:
            for entry in entries:
                try:
                    if entry.is_file():
                        sizes[entry.name] = entry.stat().st_size
                except FileNotFoundError:  # A writer renamed its temporary file meanwhile.
                    continue
        return sizes

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with open(os.path.join(self._path, name), "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else max(0, stop - start))

    def size(self, name: str) -> int:
        return os.path.getsize(os.path.join(self._path, name))

    def identity(self) -> str:
        return os.path.realpath(self._path)


class RemoteFolder:
    def __init__(self, filesystem: Callable[[], Any], path: str, url: str) -> None:
        self._filesystem, self._path, self._url = filesystem, path, url
        # As last listed. A later listing could catch them half removed, and end a journal early.
        self._pieces: dict[str, list[pieces.Piece]] | None = None

    def __str__(self) -> str:
        return self._url

    def child(self, name: str) -> Folder:
        return RemoteFolder(self._filesystem, self._inner(name), f"{self._url}/{name}")

    def folders(self) -> list[str]:
        return [name for name, entry in self._list().items() if entry["type"] == "directory"]

    def files(self) -> dict[str, int]:
        entries = self._list().items()
        sizes = {name: entry["size"] for name, entry in entries if entry["type"] == "file"}
        chains = {file: pieces.chain(found) for file, found in pieces.by_file(sizes).items()}
        self._pieces = {f: chain for f, chain in chains.items() if chain and f not in sizes}
        whole = {n: s for n, s in sizes.items() if n != pieces.HEARTBEAT and not pieces.parse(n)}
        return whole | {file: pieces.length(chain) for file, chain in self._pieces.items()}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if name == MANIFEST and not start and stop is None:
            return self._manifest()
        if self._pieces is None and name.endswith(".jsonl"):
            self.files()
        if chain := (self._pieces or {}).get(name):
            stop_at = pieces.length(chain) if stop is None else stop
            with suppress(FileNotFoundError):  # Replaced meanwhile, perhaps by the whole file.
                return pieces.assemble(chain, start, stop_at, self._get_all)
        return self._get(name, start, stop)

    def size(self, name: str) -> int:
        filesystem, path = self._filesystem(), self._inner(name)
        filesystem.invalidate_cache(path)
        return int(filesystem.size(path))

    def identity(self) -> str:
        return self._url

    def _manifest(self) -> bytes:
        """With the heartbeat that a mirror sends apart."""
        text = self._get(MANIFEST)
        with suppress(FileNotFoundError, ValueError):  # The caller reports a damaged manifest.
            manifest = decode_manifest(text, MANIFEST)
            if not manifest.ended:
                manifest.heartbeat = max(manifest.heartbeat, float(self._get(pieces.HEARTBEAT)))
                return msgspec.json.encode(manifest)
        return text

    def _get(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        filesystem, path = self._filesystem(), self._inner(name)
        filesystem.invalidate_cache(path)
        return bytes(filesystem.cat_file(path, start=start or None, end=stop))

    def _get_all(self, names: list[str]) -> list[bytes]:
        filesystem = self._filesystem()
        if not filesystem.async_impl:
            return [self._get(name) for name in names]
        nothing = [None] * len(names)
        results = filesystem.cat_ranges(list(map(self._inner, names)), nothing, nothing)
        for result in results:  # Fetched side by side; a failure is returned, not raised.
            if isinstance(result, Exception):
                raise result
        return list(map(bytes, results))

    def _inner(self, name: str) -> str:
        return f"{self._path}/{name}" if self._path else name

    def _list(self) -> dict[str, Any]:
        filesystem = self._filesystem()
        filesystem.invalidate_cache(self._path)
        entries = {e["name"].rstrip("/"): e for e in filesystem.ls(self._path, detail=True)}
        entries.pop(self._path, None)  # Object stores may list a folder's own marker.
        return {path.rpartition("/")[2]: entry for path, entry in entries.items()}
