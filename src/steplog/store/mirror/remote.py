"""The place that a run is mirrored to. Only `check_mirror_url` does not block."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from typing import Any

from steplog.store.format.files import Folder, RemoteFolder, without_password

# Here an object appears whole or not at all, and needs no folder.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "oci", "oss", "memory"}
_EXTRAS = {"s3": "'steplog[s3]'", "s3a": "'steplog[s3]'", "gs": "gcsfs", "gcs": "gcsfs"}


def check_mirror_url(url: object, dir: str | os.PathLike[str]) -> str:
    """Raise unless a run in `dir` can be mirrored to `url`. Touches no network."""
    if not isinstance(url, str):
        raise TypeError(f"Run: mirror must be a URL as a str, or None, got {url!r:.60}.")
    shown = repr(without_password(url))
    match = re.fullmatch(r"((?:[\w+-]+::)*[\w+-]+)://(.*[^/].*)", url)
    if match is None:
        raise ValueError(
            f"Run: mirror must be the URL of this run's folder, got {shown}. Pass, for example, "
            "'s3://bucket/runs/baseline' or 'file:///mnt/shared/baseline'."
        )
    import fsspec

    for protocol in match[1].split("::"):
        try:
            # Importing the driver here keeps a fork from meeting a half-done import.
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            cure = f"Run pip install {_EXTRAS[protocol]}" if protocol in _EXTRAS else str(error)
            raise ImportError(f"Run: mirror={shown} needs a driver. {cure}.") from error
        except ValueError:
            raise ValueError(
                f"Run: mirror={shown} has the unknown protocol {protocol!r}. Pass one of "
                "fsspec.available_protocols(), such as 's3', 'gs' or 'file'."
            ) from None
    if protocol in ("http", "https"):
        raise ValueError(
            f"Run: cannot write to mirror={shown}. Pass the store's own URL, such as "
            "'s3://bucket/runs/baseline', and its address in AWS_ENDPOINT_URL."
        )
    if protocol in ("file", "local"):
        paths = [os.path.realpath(os.path.expanduser(path)) for path in (match[2], dir)]
        if os.path.commonpath(paths) in paths:
            raise ValueError(f"Run: mirror={shown} overlaps the run's folder. Pass another place.")
    return url.rstrip("/")


class Remote:
    """One connection. Names are relative to the run's folder."""

    def __init__(self, url: str) -> None:
        import fsspec

        from steplog.store.mirror.event_loop import loop_of

        options: dict[str, Any] = {"skip_instance_cache": True}
        if "::" not in url and fsspec.get_filesystem_class(url.partition("://")[0]).async_impl:
            options["loop"] = loop_of(os.getpid())
        self._filesystem, path = fsspec.core.url_to_fs(url, **options)
        self._path = path.rstrip("/")
        protocol = self._filesystem.protocol
        protocols = {protocol} if isinstance(protocol, str) else set(protocol)
        self._objects = bool(protocols & _OBJECT_STORES)
        if "s3" in protocols:
            # botocore retries already. Retrying that too would hide an outage for minutes.
            self._filesystem.retries = 1
        self.folder: Folder = RemoteFolder(lambda: self._filesystem, self._path, url)

    def names(self, folder: str) -> list[str]:
        """What is directly inside, as stored: pieces too."""
        path = f"{self._path}/{folder}"
        self._filesystem.invalidate_cache()
        try:
            found = self._filesystem.ls(path, detail=False)
        except FileNotFoundError:
            return []
        return [name.rstrip("/").rpartition("/")[2] for name in found]

    def put(self, name: str, data: bytes) -> None:
        """Write or replace a file, so that no reader sees half of it."""
        path = f"{self._path}/{name}"
        if self._objects:
            self._filesystem.pipe_file(path, data)
            return
        self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        temporary = f"{path}.{os.urandom(4).hex()}.tmp"
        self._filesystem.pipe_file(temporary, data)
        self._filesystem.mv(temporary, path)

    def claim(self, folder: str, name: str, data: bytes) -> None:
        """Make `folder` with its first file, unless another writer has. Read it to learn which."""
        path = f"{self._path}/{folder}"
        if self.names(folder):
            return
        with suppress(FileExistsError):
            if not self._objects:
                self._filesystem.makedirs(self._path, exist_ok=True)
                self._filesystem.mkdir(path, create_parents=False)
            elif self._create(f"{path}/{name}", data):
                return
            self.put(f"{folder}/{name}", data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):  # Not `rm`, which takes brackets in a path for a pattern.
            self._filesystem.rm_file(f"{self._path}/{name}")

    def _create(self, path: str, data: bytes) -> bool:
        """Write if absent, in one request. False if the driver or the store cannot."""
        try:
            self._filesystem.pipe_file(path, data, mode="create")
        except (TypeError, NotImplementedError):
            return False
        except OSError as error:
            if not re.search("not ?implemented", f"{error} {error.__cause__}", re.IGNORECASE):
                raise
            return False
        return True
