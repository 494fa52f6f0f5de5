"""Pairs the attempts of a local folder with those of its mirror. One thread uses this.

- An attempt is known by who opened it and when, not by its number. The mirror's numbers count.
- An attempt that opened while the mirror was out of reach may have a number that is taken there.
  It gets the next free one, and its local folder is renamed once nothing writes to it.
- Attempts from other machines are copied only while all local numbers agree with the mirror's,
  since a wrong order would hide the wrong points. A copy is marked, and only a copy is written to.
- A fork's history has the number 0 everywhere, and is fetched only once it is whole.
"""

from __future__ import annotations

import os
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from steplog._base.escaping import encodable
from steplog._base.files import write_whole
from steplog.store.format import schema
from steplog.store.format.files import Folder
from steplog.store.format.schema import HISTORY, MANIFEST, Manifest, attempt_name, attempts_in
from steplog.store.mirror.remote import Remote
from steplog.store.mirror.upload import as_listed, in_order, unfinished
from steplog.values import FOLDERS

_COPY = "copied-from-mirror"
Identity = tuple[float, int | None, str | None]


def identity(manifest: Manifest) -> Identity:
    return manifest.created, manifest.pid, manifest.host


@dataclass(frozen=True)
class Local:
    number: int
    path: Path
    manifest: Manifest
    is_copy: bool

    @property
    def identity(self) -> Identity:
        return identity(self.manifest)

    @property
    def in_this_process(self) -> bool:
        return self.manifest.pid == os.getpid() and self._on_this_host

    @property
    def may_be_written(self) -> bool:
        manifest = self.manifest
        if manifest.ended or self.is_copy:
            return False
        if self._on_this_host and manifest.pid and os.name == "posix":
            try:
                os.kill(manifest.pid, 0)
            except ProcessLookupError:
                return False
            except (PermissionError, OverflowError):
                pass
        return time.time() - manifest.heartbeat <= manifest.heartbeat_timeout

    @property
    def _on_this_host(self) -> bool:
        return self.manifest.host == encodable(platform.node())


class Attempts:
    def __init__(self, dir: Path) -> None:
        self._dir = dir
        self.highest = 0  # the mirror's highest number; any thread may read it
        self.mirrored: dict[int, Manifest | None] = {}  # None if it has no sound manifest
        self.numbers: dict[Identity, int] = {}  # on the mirror

    def local(self) -> list[Local]:
        """Those that have a sound manifest, oldest first."""
        found = []
        for number, name in attempts_in(os.listdir(self._dir) if self._dir.is_dir() else []):
            path = self._dir / name
            with suppress(FileNotFoundError, NotADirectoryError, ValueError):
                manifest = schema.read_manifest(path)
                found.append(Local(number, path, manifest, (path / _COPY).exists()))
        return found

    def survey(self, remote: Remote) -> None:
        """Learn what the mirror has now."""
        try:
            listed = attempts_in(remote.folder.folders())
        except FileNotFoundError:
            listed = []
        self.highest = max([self.highest, *(number for number, _ in listed)])
        for number, _ in listed:
            known = self.mirrored.get(number)
            if known is None or not known.ended:
                self.look_up(remote, number)

    def forget(self) -> None:
        self.mirrored.clear()
        self.numbers.clear()

    def look_up(self, remote: Remote, number: int) -> Manifest | None:
        folder = remote.folder.child(attempt_name(number))
        manifest = None
        try:
            manifest = schema.decode_manifest(folder.read(MANIFEST), f"{folder}/{MANIFEST}")
            self.numbers[identity(manifest)] = number
        except schema.NewerFormatError:
            raise
        except (FileNotFoundError, ValueError):
            pass
        self.mirrored[number] = manifest
        self.highest = max(self.highest, number)
        return manifest

    def place(
        self, remote: Remote, attempts: list[Local], chosen: Callable[[Local], bool] | None = None
    ) -> None:
        """Give each attempt, or each chosen one, a number on the mirror, in their order."""
        number, local = 0, {attempt.identity for attempt in attempts}
        # Local ones keep their order: those that open together may get numbers out of turn.
        foreign = [
            (n, m.created) for n, m in self.mirrored.items() if m and identity(m) not in local
        ]
        for attempt in filter(chosen, attempts):
            if attempt.manifest.inherited:
                if self.mirrored.get(HISTORY) is None:
                    self._claim(remote, HISTORY, attempt)
                continue
            if attempt.identity not in self.numbers:
                created = attempt.manifest.created
                older = (n for n, since in foreign if since < created)
                number = max(number, attempt.number - 1, *older)
            while attempt.identity not in self.numbers:
                number += 1
                if number not in self.mirrored:
                    self._claim(remote, number, attempt)
            number = max(number, self.numbers[attempt.identity])

    def _claim(self, remote: Remote, number: int, attempt: Local) -> None:
        first = msgspec.json.encode(unfinished(attempt.manifest))
        (attempt.path / _COPY).unlink(missing_ok=True)  # It came from another mirror.
        remote.claim(attempt_name(number), MANIFEST, first)
        self.look_up(remote, number)

    def renumber(self, busy: list[Local]) -> bool:
        """Give local folders the mirror's numbers, all or none. Say whether they agree now."""
        wrong = [a for a in self.local() if self.numbers.get(a.identity) != a.number]
        held = {attempt.identity for attempt in busy}
        if any(a.identity in held or a.identity not in self.numbers for a in wrong):
            return False
        for attempt in reversed(wrong):
            target = self._dir / attempt_name(self.numbers[attempt.identity])
            if target.exists():
                return False
            attempt.path.rename(target)
        return True

    def to_copy(self, refresh: bool) -> list[int]:
        """The mirror's attempts that the local folder lacks; with `refresh`, perhaps in part."""
        local = {attempt.number: attempt for attempt in self.local()}
        wanted = []
        for number, manifest in sorted(self.mirrored.items(), reverse=True):
            have = local.get(number)
            if have is None:
                needed = not (self._dir / attempt_name(number)).exists()
            else:
                needed = refresh and have.is_copy and not have.manifest.ended
            if manifest is not None and needed and (manifest.ended or number != HISTORY):
                wanted.append(number)
        return wanted  # Newest first: an attempt never shows without those that hide its points.

    def copy(self, remote: Remote, number: int) -> Iterator[None]:
        """Fetch an attempt, and yield between files. A new one appears whole, by rename."""
        name = attempt_name(number)
        source, final = remote.folder.child(name), self._dir / name
        path = final if final.exists() else self._dir / f"{name}.{os.getpid()}.tmp"
        path.mkdir(parents=True, exist_ok=True)
        (path / _COPY).touch()
        while True:
            manifest = source.read(MANIFEST)
            sizes = source.files()
            before = schema.decode_manifest(manifest, name)
            if not before.ended:  # It may have a `start` now.
                again = schema.decode_manifest(source.read(MANIFEST), name)
                manifest = msgspec.json.encode(as_listed(before, again))
            try:
                for folder in FOLDERS.keys() & source.folders():
                    inner = source.child(folder)
                    yield from _fetch(inner, inner.files(), path / folder)
                yield from _fetch(source, sizes, path)
            except FileNotFoundError:
                if source.files().keys() >= sizes.keys():
                    raise
                continue  # A journal was sealed meanwhile.
            break
        for sealed in set(in_order(os.listdir(path))) - sizes.keys():
            (path / sealed).unlink(missing_ok=True)
        write_whole(path / MANIFEST, manifest)
        if path != final:
            if not final.exists():
                path.rename(final)
            for leftover in self._dir.glob(f"{name}.*.tmp"):  # Also those of killed jobs.
                shutil.rmtree(leftover, ignore_errors=True)


def _fetch(source: Folder, sizes: dict[str, int], path: Path) -> Iterator[None]:
    path.mkdir(exist_ok=True)
    for name in in_order(sizes):
        if not (path / name).exists() or (path / name).stat().st_size < sizes[name]:
            write_whole(path / name, source.read(name))
            yield
