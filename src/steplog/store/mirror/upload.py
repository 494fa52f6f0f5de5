"""Sends one attempt's files to the mirror. Any call may be cut short and made again.

At every moment the mirror holds a prefix of what the attempt wrote:

- a `start` or a new format version goes before the rows that follow it, and files in order of
  number;
- a value's file goes before its row, unless that would hold up the rows for long;
- pieces are removed only once the file that replaces them is there;
- the manifest says that the attempt has ended only once all else is there.
"""

from __future__ import annotations

import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import msgspec

from steplog.store.format import pieces
from steplog.store.format.files import LocalFolder
from steplog.store.format.pieces import HEARTBEAT, Piece
from steplog.store.format.schema import MANIFEST, Manifest, decode_manifest, read_manifest
from steplog.store.mirror.remote import Remote
from steplog.values import FOLDERS

_PIECE_BYTES = 16 * 2**20
_AHEAD_OF_ROWS = 16 * 2**20  # Of values' files, in one pass.


def unfinished(manifest: Manifest) -> Manifest:
    """The manifest as it may be shown while rows are still missing."""
    return msgspec.structs.replace(
        manifest, status="running", tentative=False, error=None, contents=None
    )


def as_listed(before: Manifest, after: Manifest) -> Manifest:
    """The manifest for files that were listed between these two, and so may lack the last rows."""
    has_all = after.contents is not None and before.contents is None
    return unfinished(after) if after.ended or has_all else after


def in_order(names: Iterable[str]) -> list[str]:
    """The data files among `names`, by number, and a finished one before a journal."""
    numbered = ((re.fullmatch(r"[a-z-]*([0-9]+)\.(\w+)", name), name) for name in names)
    return [name for *_, name in sorted((int(m[1]), m[2] == "jsonl", n) for m, n in numbered if m)]


class Upload:
    """Knows what the mirror has of the attempt. Discard it after any fault but a local one."""

    def __init__(self, remote: Remote, name: str, manifest: Manifest) -> None:
        self._remote, self._name = remote, name
        self.manifest = manifest  # as the mirror has it
        names = remote.names(name)
        self._whole = {*names, *(f"{f}/{n}" for f in FOLDERS for n in remote.names(f"{name}/{f}"))}
        self._pieces = pieces.by_file(names)

    def send(self, path: Path) -> Iterator[None]:
        """Send what is new in `path`, and yield between files.

        Large values take several passes, each of which also sends the newest rows. Those that are
        written meanwhile may be left for the next call, unless the attempt has ended.
        """
        due: set[str] | None = None
        while True:
            with suppress(_Sealed):
                left = yield from self._send(path)
                due = left if due is None or read_manifest(path).ended else due & left
                if not due:
                    return

    def send_heartbeat(self, path: Path) -> None:
        """Show that the attempt is alive while a long upload is under way."""
        heartbeat = read_manifest(path).heartbeat
        if heartbeat != self.manifest.heartbeat and not self.manifest.ended:
            self._put(HEARTBEAT, repr(heartbeat).encode())
            self.manifest = msgspec.structs.replace(self.manifest, heartbeat=heartbeat)

    def tidy(self, path: Path) -> Iterator[None]:
        """Make an ended attempt's files on the mirror the same as those in `path`."""
        if not self.manifest.ended:
            return
        for file in list(self._pieces):
            if file not in self._whole and (path / file).exists():
                self._put(file, (path / file).read_bytes())
                self._whole.add(file)
            yield from self._drop_pieces(file)
        self._remote.remove(f"{self._name}/{HEARTBEAT}")

    def _send(self, path: Path) -> Generator[None, None, set[str]]:
        """One pass. Return the values' files that it had no room for."""
        if self.manifest.ended:
            return set()
        folder = LocalFolder(str(path))
        text = (path / MANIFEST).read_bytes()
        before = decode_manifest(text, str(path / MANIFEST))
        # A listing is no snapshot, and may miss both a journal and the segment that replaces it.
        # Two listings in a row cannot.
        sizes = folder.files() | folder.files()
        after = read_manifest(path)
        shown = self.manifest
        if after.start != shown.start or after.format_version != shown.format_version:
            self._put_manifest(unfinished(after))
        ahead, behind = self._unsent_values(path)
        # One more goes after the rows, so that a pass gets on however large they are.
        last, left = behind[:1], set(behind[1:])
        for name in [*ahead, *in_order(sizes), *last]:
            if name in self._whole:
                continue
            try:
                if name.endswith(".jsonl"):
                    yield from self._send_tail(path, name, sizes[name])
                else:
                    self._put(name, (path / name).read_bytes())
                    self._whole.add(name)
                    yield
            except FileNotFoundError:
                if (path / name).exists():  # It is the mirror that lacks something.
                    raise
                raise _Sealed from None
        if before.ended and not left:
            self._put(MANIFEST, text)
            self.manifest = before
            return left
        after = unfinished(after) if left and after.contents else as_listed(before, after)
        if _essence(after) != _essence(self.manifest):
            self._put_manifest(after)
        self.send_heartbeat(path)
        for file in self._pieces.keys() - sizes.keys():
            yield from self._drop_pieces(file)
        return left

    def _unsent_values(self, path: Path) -> tuple[list[str], list[str]]:
        """The files that go ahead of the rows, and the others. Small ones come first."""
        sizes: dict[str, int] = {}
        for folder in (each for each in FOLDERS if (path / each).is_dir()):
            files = LocalFolder(str(path / folder)).files()
            sizes |= {f"{folder}/{name}": files[name] for name in in_order(files)}
        unsent = [name for name in sizes if name not in self._whole]
        unsent.sort(key=lambda name: sizes[name] > _AHEAD_OF_ROWS)
        fitting = sum(
            total <= _AHEAD_OF_ROWS for total in accumulate(map(sizes.__getitem__, unsent))
        )
        return unsent[:fitting], unsent[fitting:]

    def _send_tail(self, path: Path, name: str, size: int) -> Iterator[None]:
        chain = pieces.chain(self._pieces.get(name, []))
        while (start := pieces.length(chain)) < size:
            with open(path / name, "rb") as file:
                seed = file.read(min(chain[0].stop, pieces.SEED_BYTES) if chain else 0)
                file.seek(start)
                data = file.read(min(size - start, _PIECE_BYTES))
            # Whole lines, so that a damaged piece costs no other's rows.
            data = data[: data.rfind(b"\n") + 1] or (data if len(data) == _PIECE_BYTES else b"")
            if not data:
                return
            piece = Piece(name, start, start + len(data), len(seed))
            self._put(piece.name, pieces.pack(data, seed))
            self._pieces.setdefault(name, []).append(piece)
            chain.append(piece)
            yield

    def _drop_pieces(self, file: str) -> Iterator[None]:
        # From the front: what is left then has a hole at 0, and never reads as a shorter file.
        for piece in self._pieces[file]:
            self._remote.remove(f"{self._name}/{piece.name}")
            yield
        del self._pieces[file]

    def _put_manifest(self, manifest: Manifest) -> None:
        self._put(MANIFEST, msgspec.json.encode(manifest))
        self.manifest = manifest

    def _put(self, name: str, data: bytes) -> None:
        self._remote.put(f"{self._name}/{name}", data)


class _Sealed(Exception):
    """A file went away after it was listed. What replaces it must be sent before later ones."""


def _essence(manifest: Manifest) -> Manifest:
    return msgspec.structs.replace(manifest, heartbeat=0.0, last_step=None, trained_to=None)
