"""Local folders that cannot be left: a link that leads outside the roots is as good as absent."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable

from steplog.store.format.files import Folder, LocalFolder, is_folder
from steplog.values import FOLDERS


class Fence:
    def __init__(self, roots: Iterable[str], report: Callable[[str], None]) -> None:
        self._real = {root: os.path.realpath(root) for root in roots}
        self._inside = tuple(os.path.join(real, "") for real in self._real.values())
        self._report = report

    def resolved(self, path: str) -> str:
        """As `realpath`, which is half the cost of a listing, but it looks only below a root."""
        above, below = path, ""
        while above not in self._real:
            here, (above, _, name) = above, above.rpartition(os.sep)
            if name in ("", os.curdir, os.pardir) or os.path.islink(here):
                return os.path.realpath(path)
            below = os.sep + name + below
        return self._real[above] + below

    def holds(self, path: str | os.PathLike[str]) -> bool:
        return (self.resolved(os.fspath(path)) + os.sep).startswith(self._inside)

    def admits(self, path: str | os.PathLike[str]) -> bool:
        """As `holds`, and a refusal is reported."""
        if self.holds(path):
            return True
        self.report(path)
        return False

    def report(self, path: str | os.PathLike[str]) -> None:
        self._report(f"{path} is a link out of the viewed folders. To see it, pass it as a path.")


class FencedFolder(LocalFolder):
    """Listings leave out what is not admitted, and `read` checks the whole path again."""

    def __init__(self, path: str, fence: Fence) -> None:
        super().__init__(path)
        self._fence = fence

    def child(self, name: str) -> Folder:
        return FencedFolder(os.path.join(self._path, name), self._fence)

    def folders(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [e.name for e in entries if is_folder(e) and self._admits(e)]

    def files(self) -> dict[str, int]:
        sizes = {}
        with os.scandir(self._path) as entries:
            for entry in entries:
                try:
                    if entry.is_file() and self._admits(entry):
                        sizes[entry.name] = entry.stat().st_size
                except OSError:  # Renamed meanwhile, or a loop of links.
                    continue
        return sizes

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        self._check(name)
        return super().read(name, start, stop)

    def size(self, name: str) -> int:
        self._check(name)
        return super().size(name)

    def _check(self, name: str) -> None:
        path = os.path.join(self._path, name)
        # Opening a pipe would wait for ever.
        if not (stat.S_ISREG(os.stat(path).st_mode) and self._fence.admits(path)):
            raise FileNotFoundError(f"{path} is no file inside the viewed folders.")

    def identity(self) -> str:
        return self._fence.resolved(self._path)

    def _admits(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink() or self._fence.holds(entry):
            return True
        if entry.is_dir() or _is_read(entry.name):
            self._fence.report(entry.path)
        return False


def _is_read(name: str) -> bool:
    """A link to a checkpoint, or to W&B's own log, hides nothing that the viewer would show."""
    from steplog.importers.formats import FORMATS
    from steplog.importers.source import is_events

    suffixes = {".json", ".parquet", *(s for kind in FOLDERS.values() for s in kind.suffixes)}
    suffixes.update(*(each.suffixes for each in FORMATS.values()))
    return os.path.splitext(name)[1].lower() in suffixes or is_events(name)
