"""Rows as TensorBoard's event files, without TensorFlow or PyTorch."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from steplog.loggers.files import FileLogger
from steplog.values import Audio, Histogram, Image, Table, Value, Video

if TYPE_CHECKING:
    from steplog.loggers.tensorboard_events import EventFolder

_MODES = ("train", "eval")
_MODE_OF_PREFIX = {"train": "train", "eval": "eval", "val": "eval"}


def is_shown(value: Value) -> bool:
    """TensorBoard has no player for video, but shows a GIF as a picture."""
    return not isinstance(value, Video) or value.format == "gif"


class _Mode(threading.local):
    # By thread: a run's rows arrive later and on another one, so only their names can place them.
    name: str | None = None


class TensorBoardLogger(FileLogger, protocol=2):
    """Writes an event for each row: scalars, text, histograms, pictures, tables, sounds and GIFs.

    Args:
        summary_dir: The folder for the events. None means the trainer's `model_dir`.
        legacy_event_dirs: Write to `train/` and `eval/` below that folder, with bare tags.
    """

    value_types = (str, Histogram, Image, list, Table, Audio, Video)
    _CURE = "`steplog sync` can write what it missed."

    def __init__(
        self, summary_dir: str | os.PathLike[str] | None = None, legacy_event_dirs: bool = False
    ) -> None:
        super().__init__("summary_dir", summary_dir, "")
        try:
            from steplog.loggers.tensorboard_events import EventFolder
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"TensorBoardLogger needs the tensorboard extra ({error}). Install it with: "
                "pip install 'steplog[tensorboard]'",
                name=error.name,
            ) from error
        self._new_folder = EventFolder
        self._legacy = bool(legacy_event_dirs)
        self._mode = _Mode()
        self._folders: dict[str, EventFolder] = {}
        #: In legacy mode, the name that each folder's tag stands for.
        self._owners: dict[tuple[str, str], str] = {}
        #: The first step of a restart that has yet to reach each folder.
        self._restarts: dict[str, int] = {}

    @contextlib.contextmanager
    def setup_writer(self, trainer: Any, mode: str | None = None) -> Iterator[Self]:
        """Log without a run, and flush on exit. In legacy mode, `mode` picks the folder."""
        if mode is not None and mode not in _MODES:
            raise ValueError(f'setup_writer: mode must be "train", "eval" or None, got {mode!r}.')
        self.setup(trainer)
        outer, self._mode.name = self._mode.name, mode
        try:
            yield self
        finally:
            self._mode.name = outer
            self.flush()

    def on_validate_start(self, trainer: Any) -> None:
        self._mode.name = "eval"

    def on_validate_end(self, trainer: Any) -> None:
        self._mode.name = None

    def finalize(self, trainer: Any = None) -> None:
        """Say which values were left out. A later row starts a new file."""
        with self._lock:
            missed = sum((Counter(each.missed) for each in self._folders.values()), Counter[str]())
            # The health checks sample before a resumed run knows its step.
            if tags := [tag for tag in missed if not tag.startswith("system/")]:
                self._say(
                    "back",
                    f"left out {sum(missed[tag] for tag in tags):,} of the values, first of "
                    f"{tags[0]!r}: their series had reached a later step, and TensorBoard would "
                    "have dropped its points from there on. A run's store has them.",
                )
            if not self._waiting:
                self._forget()

    def _keep(self, place: Path, row: dict[str, Value], step: int, wall_time: float) -> None:
        for name in [name for name, value in row.items() if not is_shown(value)]:
            self._say("video", f"leaves out videos that are no GIF, such as {name!r}.")
            del row[name]
        parts = self._split(row) if self._legacy else {"": row}
        is_direct = self._delivery.time is None
        for mode, values in parts.items():  # First all that may meet a fault of the disk.
            is_new = mode not in self._folders
            folder = self._folder(place, mode)
            if is_new and is_direct and folder.goes_back(values, step):
                folder.restart(step)  # No run is there to announce a resume.
        for mode, values in parts.items():
            self._folders[mode].add(values, step, wall_time)

    def _folder(self, place: Path, mode: str) -> EventFolder:
        if mode not in self._folders:
            self._folders[mode] = self._new_folder(place / mode)
        if mode in self._restarts:
            self._folders[mode].restart(self._restarts.pop(mode))
        return self._folders[mode]

    def _split(self, row: dict[str, Value]) -> dict[str, dict[str, Value]]:
        parts: dict[str, dict[str, Value]] = {}
        for name, value in row.items():
            prefix, _, tag = name.partition("/")
            if not tag or (mode := _MODE_OF_PREFIX.get(prefix)) is None:
                mode, tag = self._mode.name or "train", name
            while self._owners.setdefault((mode, tag), name) != name:
                tag += "_"
            parts.setdefault(mode, {})[tag] = value
        return parts

    def restart_after(self, step: int | None) -> None:
        first = 0 if step is None else step + 1
        modes = _MODES if self._legacy else ("",)
        with self._lock:
            # Noted first, so that a folder which cannot be opened now still hears of it.
            for mode in modes:
                self._restarts[mode] = min(first, self._restarts.get(mode, first))
            for mode in modes:
                if self._place and (mode in self._folders or (self._place / mode).is_dir()):
                    self._folder(self._place, mode)

    def _write(self) -> None:
        for folder in self._folders.values():
            folder.write()

    def _forget(self) -> None:
        self._folders, self._owners, self._restarts = {}, {}, {}
