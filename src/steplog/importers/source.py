"""What is imported, and what comes of it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from steplog._base.escaping import printable
from steplog._base.settings import Settings

Progress = Callable[[int, int], None]  # Bytes read, and bytes in all.


class SourceError(ValueError):
    """A source cannot be read. The message names the file, the line and the cure."""

    @classmethod
    def at(cls, path: Path, line: int | None, problem: str) -> SourceError:
        return cls(f"{path}, line {line}: {problem}" if line else f"{path}: {problem}")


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
    """One run's worth of another tool's logs: a file, or a folder of event files."""

    path: Path
    name: str  # Relative to the folder searched, with "/", and unique in one search.
    kind: str  # A key of `formats.FORMATS`.
    with_config: bool = True  # Whether `config_file` is read.

    def files(self) -> list[Path]:
        """The files that hold its points, oldest first."""
        if not self.path.is_dir():
            return [self.path]
        paths = [self.path / name for name in sorted(os.listdir(self.path)) if is_events(name)]
        return [path for path in paths if path.is_file()]

    def config_file(self) -> Path:
        """Where Lightning would have put the hyperparameters."""
        return (self.path if self.path.is_dir() else self.path.parent) / "hparams.yaml"

    def stamp(self) -> str:
        """Hex digits that change when its files do. Nothing is opened, and nothing raised."""
        seen = []
        with suppress(OSError):
            for path in (*self.files(), self.config_file()):
                status = path.stat()
                seen.append((str(path), status.st_size, status.st_mtime_ns, status.st_ino))
        return hashlib.sha256(ascii(seen).encode()).hexdigest()[:24]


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


def shown(value: object) -> str:
    """A user's value in a message: quoted, on one line, and short."""
    return printable(repr(value), 60)
