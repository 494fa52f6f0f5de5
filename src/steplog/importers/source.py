"""What is imported, and what comes of it."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from steplog._base.escaping import encodable, printable
from steplog._base.settings import Settings

Progress = Callable[[int, int], None]  # Bytes read, and bytes in all.
#: What tools call the settings that they save beside a log. Of two with one key, the first counts.
SETTINGS_FILES = (
    *("hparams.yaml", "hparams.json", "args.yaml", "args.json", "params.yaml", "params.json"),
    *("opt.yaml", "config.yaml", "config.yml", "config.json"),
)
LFS_CURE = "is a Git LFS pointer, not the file itself. Fetch that with: git lfs pull"


class SourceError(ValueError):
    """A source cannot be read. The message names the file, the line and the cure."""

    @classmethod
    def at(cls, path: Path, line: int | None, problem: str) -> SourceError:
        return cls(f"{path}, line {line}: {problem}" if line else f"{path}: {problem}")


class EmptySourceError(SourceError):
    """A source is sound, and holds no values. Among others, it does not fail an import."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """An OSError inside is the source's fault, unlike one from writing the run."""
    try:
        yield
    except OSError as error:
        cause = f"cannot read it ({error.strerror or error})"
        raise SourceError.at(path, None, f"{cause}. Check the path and its permissions.") from None


@dataclass(frozen=True)
class Source:
    """One run's worth of another tool's logs. `kind`, `path` and `part` tell it from any other."""

    path: Path  # A file, or a folder.
    name: str  # Relative to the folder searched, with "/", and unique in one search.
    kind: str  # A key of `formats.FORMATS`.
    with_config: bool = True  # Whether `config_files` are read.
    part: str | None = None  # Which run, where `path` holds several.
    members: tuple[Path, ...] = ()  # What holds the run, where that is not just `path`.
    settings: tuple[str, ...] = SETTINGS_FILES  # The names that `config_files` looks for.
    version: str | None = None  # Changes when the run does, where its files also hold others.

    def files(self) -> list[Path]:
        """The files that hold its points. A folder stands for the event files in it."""
        paths: list[Path] = []
        for member in self.members or (self.path,):
            if self.kind == "tensorboard" and member.is_dir():
                paths += event_files(member)
            else:
                paths.append(member)
        return paths

    def config_files(self) -> list[Path]:
        """The settings that lie beside it."""
        folder = self.path if self.path.is_dir() else self.path.parent
        return [folder / name for name in self.settings if os.path.isfile(folder / name)]

    def check(self) -> None:
        """Raise if a file only stands for the real one, which any reader would call damaged."""
        with reading(self.path):
            for path in self.files():
                is_small = path.is_file() and path.stat().st_size < 1024
                if is_small and is_lfs_pointer(path.read_text("latin-1")):
                    raise SourceError.at(path, None, f"it {LFS_CURE}")

    def stamp(self) -> str:
        """A text that changes when the run does. Nothing is opened, and nothing raised."""
        if self.version is not None:
            return self.version
        seen = []
        with suppress(OSError):
            for path in (*self.files(), *self.config_files()):
                status = path.stat()
                seen.append((str(path), status.st_size, status.st_mtime_ns, status.st_ino))
        return hashlib.sha256(ascii(seen).encode()).hexdigest()[:24]


class Sighting(NamedTuple):
    """A `Source` during the search, before it has its name."""

    path: Path
    home: Path  # What the run is named for: a path below the folder searched, which need not exist.
    part: str | None = None
    members: tuple[Path, ...] = ()
    version: str | None = None


class PassedOver(NamedTuple):
    path: Path
    reason: str  # In full sentences.
    missed: bool = False  # It seems to be a log, so an import without it is incomplete.


@dataclass(frozen=True)
class SearchScope:
    top: Path  # The folder searched, or the file that was named.
    step: str | None
    passed_over: list[PassedOver] = field(default_factory=list)


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `convert` that concern a reader."""

    progress: Progress
    step: str | None
    decimal: str | None
    settings: Settings


@dataclass(frozen=True)
class Imported:
    """The result of `convert`. The counts include points that a restart hides."""

    dest: Path
    series: int
    scalars: int
    histograms: int
    images: int
    texts: int
    attempts: int
    skipped: tuple[str, ...]  # What is not in the run, and why: one sentence for each cause.
    notes: tuple[str, ...]  # How anything open to doubt was read.


def is_events(name: str) -> bool:
    return "tfevents" in name and not name.startswith("._") and not name.endswith(".profile-empty")


def event_files(folder: Path) -> list[Path]:
    paths = (folder / name for name in sorted(os.listdir(folder)) if is_events(name))
    return list(filter(Path.is_file, paths))


def is_lfs_pointer(start: str) -> bool:
    return start.startswith("version https://git-lfs.github.com/spec/")


def as_folder_name(text: str) -> str:
    """A run's own name, such as a cell of a table, as one part of a path on any system."""
    name = re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|]', "_", encodable(text))
    return name.encode()[:200].decode(errors="ignore").strip(". ") or "_"


def shown(value: object) -> str:
    """A user's value in a message: quoted, on one line, and short."""
    return printable(repr(value), 60)


def listed(names: list[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(shown, names[:most])) + more
