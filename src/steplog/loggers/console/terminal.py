"""A live display that shares its terminal with everything else that prints.

Invariants:
- The display is drawn *below* the cursor, and the cursor is put back. Nothing before the cursor
  is ever erased, so no one's output can be, whichever process wrote it.
- A frame is one write and sets no terminal mode, so a kill leaves nothing to undo.
- Text on a guarded stream first erases what is below the cursor. That needs no lock and no
  knowledge of the display, so it works in a forked child and in another rank's process.
- Unguarded writers (C code, other programs) have `FREE_LINES` blank lines per frame. Further lines
  land on the display: they stay whole, but a short one keeps the display's tail to its right.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from steplog._base.console import WriteHook
from steplog._base.process import at_fork

FREE_LINES = 2

_ERASE_BELOW = "\x1b[J"
_ERASE_RIGHT = "\x1b[K"
_DOWN_OR_SCROLL = "\x1bD"  # Unlike a newline, this keeps the column of an unfinished line.
_NEXT_LINE = "\x1b[B\r"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"
_PLAIN_STYLE = "\x1b[0m"


def is_terminal(stream: TextIO | None) -> bool:
    """Whether `stream` is a terminal that understands cursor movement."""
    if stream is None or os.name != "posix" or os.environ.get("TERM") in ("dumb", "unknown"):
        return False
    try:
        return stream.isatty() and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return False


class _GuardedWrite(WriteHook):
    def __call__(self, text: Any) -> int:
        if not (self.active and isinstance(text, str) and text):
            return self.write(text)
        # Mid-line, erasing would take the last cell of a full line, or the text after a "\r".
        prefix = "" if screen.mid_line else _ERASE_BELOW
        screen.mid_line = not text.endswith("\n")
        self.write(prefix + text.replace("\n", "\n" + _ERASE_BELOW, 1))
        return len(text)


class Panels:
    """The process's one display: a panel of lines for each owner, stacked."""

    def __init__(self) -> None:
        self.mid_line = False
        self._guards: list[_GuardedWrite] = []
        self._sharers: set[object] = set()
        self.forget_panels()

    def forget_panels(self) -> None:
        """Start with no panel and a free lock, as a forked child must."""
        self._lock = threading.RLock()
        self._panels: dict[object, list[str]] = {}

    def share(self, owner: object) -> None:
        """Guard the standard streams that are terminals, until each owner has called `unshare`."""
        with self._lock:
            if not self._sharers:
                self.mid_line = False
                streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
                for stream in {id(stream): stream for stream in streams}.values():
                    if stream is not None and is_terminal(stream) and hasattr(stream, "__dict__"):
                        self._guards.append(_GuardedWrite(stream))
            self._sharers.add(owner)

    def unshare(self, owner: object) -> None:
        with self._lock:
            self._sharers.discard(owner)
            while self._guards and not self._sharers:
                self._guards.pop().remove()

    def room(self, owner: object, stream: TextIO) -> tuple[int, int]:
        """The width and height that `owner`'s panel may take."""
        columns, rows = _size(stream)
        panels = len({owner, *list(self._panels)})
        # The last column stays empty: terminals disagree on when a full line wraps.
        return max(columns - 1, 1), max(rows // 2 // panels, 1)

    def show(self, owner: object, stream: TextIO, lines: list[str]) -> None:
        """Replace `owner`'s panel, and redraw."""
        with self._lock:
            self.share(owner)
            self._panels[owner] = lines
            below = [""] * (FREE_LINES - 1)
            for panel in self._panels.values():
                below += panel
            below = below[-max(_size(stream)[1] - 1, 1) :]
            _send(
                stream,
                ("" if self.mid_line else _ERASE_RIGHT)
                + f"{_DOWN_OR_SCROLL * len(below)}\x1b[{len(below)}A{_SAVE_CURSOR}{_PLAIN_STYLE}"
                + "".join(_NEXT_LINE + line + _ERASE_RIGHT for line in below)
                + _ERASE_BELOW
                + _RESTORE_CURSOR,
            )

    def leave(self, owner: object, stream: TextIO, lines: list[str]) -> None:
        """Remove `owner`'s panel, and print `lines` as ordinary text."""
        with self._lock:
            self._panels.pop(owner, None)
            try:
                with contextlib.suppress(RuntimeError):  # Reentrant, from a signal handler.
                    stream.flush()
                start = "\r\n" if self.mid_line else ""
                self.mid_line = False
                _send(stream, start + _ERASE_BELOW + "".join(line + "\r\n" for line in lines))
            finally:
                self.unshare(owner)


def _size(stream: TextIO) -> tuple[int, int]:
    columns, rows = os.get_terminal_size(stream.fileno())
    return columns or 80, rows or 24


def _send(stream: TextIO, text: str) -> None:
    # Past the stream's buffer, which is not thread-safe and could cut a frame in two.
    data = text.encode(stream.encoding or "ascii", "replace")
    while data:
        data = data[os.write(stream.fileno(), data) :]


screen = Panels()
at_fork(after_in_child=screen.forget_panels)


def share_terminal() -> Callable[[], None]:
    """Make this process's output clear a display that another process draws; return the undo.

    For the ranks that draw nothing. It does nothing unless the output is a terminal.
    """
    owner = object()
    screen.share(owner)
    return lambda: screen.unshare(owner)
