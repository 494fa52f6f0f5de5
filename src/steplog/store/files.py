"""Read-only access to a folder, local or behind an fsspec URL. Nothing is cached."""

from __future__ import annotations

import os
from typing import Any, Protocol


class Folder(Protocol):
    """`str()` says where it is. What does not exist raises FileNotFoundError."""

    def child(self, name: str) -> Folder: ...

    def folders(self) -> list[str]:
        """The names of the folders directly inside."""

    def files(self) -> dict[str, int]:
        """The sizes of the files directly inside, by name."""

    def read(self, name: str, start: int = 0) -> bytes: ...

    def identity(self) -> str:
        """The same for every path that leads to this folder."""


def open_folder(where: str | os.PathLike[str]) -> Folder:
    path = os.fspath(where)
    if "://" not in path:
        return LocalFolder(os.path.abspath(os.path.expanduser(path)))
    import fsspec

    filesystem, inner = fsspec.core.url_to_fs(path)
    return RemoteFolder(filesystem, inner.rstrip("/"), path.rstrip("/"))


class LocalFolder:
    def __init__(self, path: str) -> None:
        self._path = path

    def __str__(self) -> str:
        return self._path

    def child(self, name: str) -> Folder:
        return LocalFolder(os.path.join(self._path, name))

    def folders(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for entry in entries if os.path.isdir(entry)]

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

    def read(self, name: str, start: int = 0) -> bytes:
        with open(os.path.join(self._path, name), "rb") as file:
            file.seek(start)
            return file.read()

    def identity(self) -> str:
        return os.path.realpath(self._path)


class RemoteFolder:
    def __init__(self, filesystem: Any, path: str, url: str) -> None:
        self._filesystem, self._path, self._url = filesystem, path, url

    def __str__(self) -> str:
        return self._url

    def child(self, name: str) -> Folder:
        path = f"{self._path}/{name}" if self._path else name
        return RemoteFolder(self._filesystem, path, f"{self._url}/{name}")

    def folders(self) -> list[str]:
        return [name for name, entry in self._list().items() if entry["type"] == "directory"]

    def files(self) -> dict[str, int]:
        entries = self._list().items()
        return {name: entry["size"] for name, entry in entries if entry["type"] == "file"}

    def read(self, name: str, start: int = 0) -> bytes:
        path = f"{self._path}/{name}"
        self._filesystem.invalidate_cache(path)
        return bytes(self._filesystem.cat_file(path, start=start or None))

    def identity(self) -> str:
        return self._url

    def _list(self) -> dict[str, Any]:
        self._filesystem.invalidate_cache(self._path)
        entries = {e["name"].rstrip("/"): e for e in self._filesystem.ls(self._path, detail=True)}
        entries.pop(self._path, None)  # Object stores may list a folder's own marker.
        return {path.rpartition("/")[2]: entry for path, entry in entries.items()}
