"""The files of the attempt being written. One thread uses this, and every call may block.

A call that raised OSError can be repeated with the same arguments: nothing is then written twice,
and no half line is left in front of another line.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steplog._base.files import replacing
from steplog._base.settings import DEFAULT
from steplog.store.format import schema
from steplog.store.format.schema import EVENTS, LOGS, ROWS, Contents, stream_name
from steplog.values import FOLDERS


class Gone(OSError):
    """The attempt's folder was deleted or renamed, or another has taken its place."""


class AttemptFiles:
    """Constructing it claims the next attempt of the run, with a number above `after`."""

    def __init__(self, run: Path, after: int = 0, file_bytes: int = DEFAULT.journal_bytes) -> None:
        run.mkdir(parents=True, exist_ok=True)
        self.number = max([after, *(n for n, _ in schema.attempts_in(os.listdir(run)))]) + 1
        while True:
            self._path = run / schema.attempt_name(self.number)
            try:
                self._path.mkdir()
                break
            except FileExistsError:
                self.number += 1
        self._synced = False
        self._files = dict.fromkeys(FOLDERS, 0)
        self.lost_journals = 0  # Removed while they were being written.
        self._unsynced = {self._path, run, run.parent}
        self._streams = {
            name: _Appender(self._path, name, file_bytes, self._unsynced)
            for name in (ROWS, LOGS, EVENTS)
        }

    def append(self, stream: str, lines: bytes) -> None:
        self._streams[stream].append(lines)

    def check(self, created: float | None = None) -> None:
        """Raise `Gone`: an open file takes writes wherever it has gone, and `fsync` succeeds.

        With `created`, also make sure that the manifest is this attempt's.
        """
        found = created
        try:
            self._path.stat()
            if created is not None:
                with suppress(FileNotFoundError, ValueError):  # The next one replaces it.
                    found = schema.read_manifest(self._path).created
            if found == created:
                return
        except (FileNotFoundError, NotADirectoryError):
            pass
        self.release()
        raise Gone(str(self._path))

    def lost_journal(self) -> bool:
        """Whether the open journal has been removed. If so, later rows go to the next."""
        rows = self._streams[ROWS]
        if lost := rows.is_open and not rows.path.exists():
            rows.next_file()
            self.lost_journals += 1
        return lost

    def contents(self) -> Contents:
        sizes = {name: [*s.full, s.size] if s.size else s.full for name, s in self._streams.items()}
        return Contents({name: each for name, each in sizes.items() if each}, **self._files)

    @property
    def journal(self) -> int:
        """The number of the journal that took the last rows."""
        return self._streams[ROWS].number

    def end_journal(self) -> None:
        self._streams[ROWS].next_file()

    def read_journal(self, number: int) -> bytes:
        """Another thread may call this, for an ended journal."""
        return (self._path / stream_name(ROWS, number)).read_bytes()

    def replace_journal(
        self, number: int, segment: memoryview, cancelled: Callable[[], bool]
    ) -> None:
        """Put a segment in the place of an ended journal. Another thread may call this."""
        with replacing(self._path / schema.segment_name(number), ".tmp") as draft:
            draft.write_bytes(segment)
            fsync(draft)
            if cancelled():
                raise InterruptedError("sealing was cancelled")
        fsync(self._path)
        (self._path / stream_name(ROWS, number)).unlink(missing_ok=True)

    def put(self, name: str, data: bytes) -> None:
        """Write or replace a whole file, so that neither a reader nor a crash sees half of it."""
        path = self._path / name
        if path.parent != self._path:
            path.parent.mkdir(exist_ok=True)
        with replacing(path, ".tmp") as draft:
            draft.write_bytes(data)
            if self._synced and path.exists():  # What a sync promised must outlive a power cut.
                fsync(draft)
        self._unsynced.update((path, path.parent, self._path))
        if len(self._unsynced) > 1024:
            self.sync()
        if path.parent != self._path:
            self._files[path.parent.name] += 1

    def sync(self) -> None:
        self._synced = True
        for path in list(self._unsynced):
            fsync(path)
            self._unsynced.remove(path)

    def release(self) -> None:
        """Close the open files. A later append opens them again."""
        for stream in self._streams.values():
            stream.release()


class _Appender:
    """One stream of numbered files. One of `limit` bytes is full, and never written again."""

    def __init__(self, folder: Path, name: str, limit: int, unsynced: set[Path]) -> None:
        self._folder, self._name, self._limit, self._unsynced = folder, name, limit, unsynced
        self.number = 1
        self.path = folder / stream_name(name, 1)
        self.size = 0  # after the last append that succeeded
        self.full: list[int] = []  # the sizes of the files before
        self._file: io.FileIO | None = None

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def append(self, lines: bytes) -> None:
        if self.size >= self._limit:
            self.next_file()
        written = 0
        try:
            while self._file is None:
                self._file = io.FileIO(self.path, "a")
                self._unsynced.add(self._folder)
                # Only the file knows how much of a failed append arrived.
                written = os.fstat(self._file.fileno()).st_size - self.size
                if not 0 <= written <= len(lines):
                    self.next_file()
            view = memoryview(lines)
            while written < len(lines):
                written += os.write(self._file.fileno(), view[written:])
        except OSError:
            self.release()
            raise
        self.size += len(lines)
        self._unsynced.add(self.path)

    def release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):
                file.close()

    def next_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()  # NFS reports failed writes here.
        self.full.append(self.size)
        self.number += 1
        self.path = self._folder / stream_name(self._name, self.number)
        self.size = 0


def fsync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    except FileNotFoundError:
        return
    except PermissionError:
        if path.is_dir():  # Not ours to list, or Windows.
            return
        raise
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # No fsync here.
            raise
    finally:
        os.close(descriptor)
