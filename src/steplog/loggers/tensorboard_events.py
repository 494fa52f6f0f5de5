"""One folder of event files, written so that both of TensorBoard's readers agree.

The Python reader drops all points from the step of a `SessionLog.START` on, but ignores a folder's
first START. The Rust reader ignores them all, and drops a tag's later points when its step goes
back. Both lose what follows a torn record, and read files in the order of their names.

Invariants:
- Each attempt has a new file that sorts last and begins with a START.
- A tag's step goes back only to replace what a restart voided. To know how far each tag has got,
  the folder's earlier files are read once.
"""

from __future__ import annotations

import os
import re
import struct
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from steplog.loggers.files import Tail
from steplog.loggers.tensorboard_values import add_value
from steplog.values import Value, file_bytes

_MAX_HELD, _MAX_HELD_BYTES = 1000, 256 * 2**20
_NUMBERED = re.compile(r"events\.out\.tfevents\.([0-9]{10})\.")


class _Revocable(NamedTuple):
    """Values that a restart may have to write, or write again."""

    values: dict[str, Value]
    step: int
    wall_time: float
    written: bool


class EventFolder:
    """Only the constructor and `write` touch the disk."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        #: The highest step of each tag that still counts.
        self._reached: dict[str, int] = {}
        self._has_start = False
        names = sorted(name for name in os.listdir(folder) if "tfevents" in name)
        self._last_name = names[-1] if names else ""
        for name in names:
            if (folder / name).is_file():
                self._recall(folder / name)
        #: The highest step of earlier attempts.
        self._top = max(self._reached.values(), default=-1)
        self._tails: deque[Tail] = deque()
        self._held: deque[_Revocable] = deque(maxlen=_MAX_HELD)
        self._held_bytes = 0
        self._has_restarted = False
        #: How many values were left out as their tag had got further, by tag.
        self.missed: dict[str, int] = {}

    def reached(self, tag: str) -> int | None:
        return self._reached.get(tag)

    def goes_back(self, values: dict[str, Value], step: int) -> bool:
        return any(step <= self._reached.get(tag, step - 1) for tag in values)

    def add(self, values: dict[str, Value], step: int, wall_time: float) -> None:
        """Keep one event, without the tags that have got further."""
        reached = self._reached
        if late := {tag: v for tag, v in values.items() if step < reached.get(tag, step)}:
            values = {tag: value for tag, value in values.items() if tag not in late}
            self._hold(_Revocable(late, step, wall_time, False))
            for tag in late:
                self.missed[tag] = self.missed.get(tag, 0) + 1
        if not values:
            return
        event = Event(wall_time=wall_time, step=step)
        for tag, value in values.items():
            add_value(event.summary.value, tag, value)
        if not self._tails:
            self._open(self._top + 1, wall_time)
        self._tails[-1].waiting += _framed(event)
        reached.update(dict.fromkeys(values, step))
        if not self._has_restarted:
            self._hold(_Revocable(values, step, wall_time, True))

    def _hold(self, row: _Revocable) -> None:
        """Values with files are held only up to a bound. A sync can write the others."""
        sizes = {tag: file_bytes(value) for tag, value in row.values.items()}
        self._held_bytes += sum(sizes.values())
        if self._held_bytes > _MAX_HELD_BYTES:
            row = row._replace(values={tag: x for tag, x in row.values.items() if not sizes[tag]})
        self._held.append(row)

    def restart(self, first: int) -> None:
        """Void earlier attempts' points from step `first` on."""
        held, self._held, self._held_bytes = self._held, deque(maxlen=_MAX_HELD), 0
        is_rewind, self._has_restarted = self._has_restarted, True
        if is_rewind or not self._tails:
            self._open(first, time.time())
        elif first <= self._top:
            self._start(first, time.time())
        else:
            return
        self._void(first)
        # What the attempt wrote before its first step stands.
        for values, step, wall_time, written in held:
            if (written and step < first) or (is_rewind and step >= max(first, 1)):
                continue
            for tag in () if written else values:
                self.missed[tag] -= 1
            self.add(values, step, wall_time)

    def write(self) -> None:
        while len(self._tails) > 1:
            self._tails[0].write()
            self._tails.popleft()
        for tail in self._tails:
            tail.write()

    def _void(self, first: int) -> None:
        self._reached = {tag: min(step, first - 1) for tag, step in self._reached.items()}

    def _recall(self, path: Path) -> None:
        for event in _events(path):
            if event.HasField("summary"):
                tags = [value.tag for value in event.summary.value]
                self._reached.update(dict.fromkeys(tags, event.step))
            elif event.session_log.status == SessionLog.START:
                self._has_start = True
                self._void(event.step)

    def _open(self, first: int, wall_time: float) -> None:
        # The clock may be behind that of the machine which wrote the last file.
        last = _NUMBERED.match(self._last_name)
        stamp = max(int(time.time()), int(last[1]) + 1 if last else 0)
        name = f"events.out.tfevents.{stamp:010d}.steplog.{os.urandom(4).hex()}"
        self._last_name = name if name > self._last_name else f"{self._last_name}.{stamp}"
        self._tails.append(Tail(self._folder / self._last_name))
        self._tails[-1].waiting += _framed(Event(wall_time=wall_time, file_version="brain.Event:2"))
        if self._reached and not self._has_start:  # Another tool's files: this one is ignored.
            self._start(first, wall_time)
        self._start(first, wall_time)

    def _start(self, first: int, wall_time: float) -> None:
        start = SessionLog(status=SessionLog.START)
        self._tails[-1].waiting += _framed(
            Event(wall_time=wall_time, step=first, session_log=start)
        )
        self._has_start = True


def _check(data: bytes) -> bytes:
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _framed(event: Any) -> bytes:
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return b"".join((length, _check(length), data, _check(data)))


def _events(path: Path) -> Iterator[Any]:
    """The events before the first damaged record, which are those that TensorBoard reads."""
    with open(path, "rb", buffering=2**20) as file:
        while len(head := file.read(12)) == 12 and _check(head[:8]) == head[8:]:
            data = file.read(int.from_bytes(head[:8], "little"))
            if file.read(4) != _check(data):
                return
            try:
                yield Event.FromString(data)
            except DecodeError:
                return
