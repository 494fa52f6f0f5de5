"""What can be checked: a run's folder, or another tool's log."""

from __future__ import annotations

import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from steplog._base.settings import Settings
from steplog.cli.arguments import place
from steplog.cli.errors import say
from steplog.store.format.files import open_folder
from steplog.store.read.snapshot import Snapshot, StoredRun

if TYPE_CHECKING:
    from steplog.importers import Source


class Subject(Protocol):
    path: str

    def look(self) -> Snapshot:
        """As it is now. Raises FileNotFoundError if it is gone."""

    def gaps(self, run: Snapshot) -> list[str]:
        """What could not be judged, besides the damaged files of which readers warn."""


class OwnFolder:
    def __init__(self, run: Snapshot) -> None:
        self.path, self._run = run.path, run

    def look(self) -> Snapshot:
        self._run = self._run.again()
        return self._run

    def gaps(self, run: Snapshot) -> list[str]:
        is_whole = not any(manifest.dropped for manifest in run.manifests)
        return [] if is_whole else ["not all that it logged was stored; `steplog show` says what"]


class OtherLog:
    """Followed in a temporary folder, as the viewer does it. `stack` removes that."""

    def __init__(
        self, path: str, source: Source, settings: Settings, stack: ExitStack, is_awaited: bool
    ) -> None:
        from steplog.importers.following.live_copy import LiveCopy
        from steplog.importers.source import ReadOptions

        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="steplog-check-"))
        options = ReadOptions(lambda done, total: None, None, None, settings)
        self.path, self._source = os.path.abspath(os.path.expanduser(path)), source
        self._copy = LiveCopy(Path(scratch, "copy"), options, presumes_life=is_awaited)
        self._settings = settings
        self._read: tuple[object, StoredRun] | None = None

    def look(self) -> Snapshot:
        run = self._look()
        # One look cannot tell a log that has just ended from one that is growing.
        while self._copy.pulse.silence() < self._settings.check_settles:
            time.sleep(self._settings.check_every)
            run = self._look()
        if self._copy.damage and run.speaker.manifest.last_step is None:
            damage = " ".join(self._copy.damage)
            raise ValueError(f"{self.path} is damaged, and no value in it can be read. {damage}")
        if (silence := self._copy.pulse.silence()) < self._settings.lost_after:
            say(
                f"it records no end and was written {silence:.0f} s ago, so it may still be running"
            )
        return run

    def _look(self) -> Snapshot:
        os.stat(self.path)
        if self._read is not None:  # A Trainer's log moves on to each new checkpoint.
            self._source = find_log(self.path, in_folder=True) or self._source
        stamp = self._source.stamp()
        if self._read is None or self._read[0] != (stamp, self._copy.pulse.status()):
            stored = StoredRun(open_folder(self._copy.update(self._source)))
            self._read = (stamp, self._copy.pulse.status()), stored
        return self._read[1].snapshot()

    def gaps(self, run: Snapshot) -> list[str]:
        return self._copy.damage


def find_log(path: str, *, in_folder: bool) -> Source | None:
    """The log that `path` is or, if `in_folder`, holds."""
    local = os.path.expanduser(path)
    if not (os.path.isfile(local) or (in_folder and os.path.isdir(local))):
        return None
    from steplog.importers import find_sources

    if len(sources := find_sources(local)) > 1:
        one = next((each.path for each in sources if each.part is None), None)
        cure = f"Name one, such as {place(str(one))}, or convert" if one else "Convert"
        raise ValueError(
            f"{path} holds {len(sources):,} runs of other tools. {cure} them with `steplog import`."
        )
    return next(iter(sources), None)
