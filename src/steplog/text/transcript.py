"""What is written to a stream, as the lines that a terminal would be left with.

Progress bars go back with a carriage return, a backspace or "cursor up", and draw again. A line
that was drawn so is held until it has come to rest. Any other is given out at its newline.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from steplog.text.lines import MAX_CHARACTERS, fit

#: Seconds after which a redrawn line above the cursor counts as finished.
REST = 2.0
_MOST_HELD = 200  # More lines than a terminal has.
_CODES = re.compile(
    r"(\r?\n|\r|\x08+|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\a\x1b]*(?:\a|\x1b\\)|\x1b[78D])"
)


@dataclass
class _HeldLine:
    text: str = ""
    time: float = 0.0  # Of its last change, as is `step`.
    step: int = 0
    redrawn: bool = False


class Transcript:
    """Has no thread, lock or clock. `give` takes a finished line's time, step and text."""

    def __init__(self, give: Callable[[float, int, str], None]) -> None:
        self._give = give
        self._lines = [_HeldLine()]
        self._row = self._column = 0

    def write(self, text: str, time: float, step: int) -> None:
        for i, piece in enumerate(_CODES.split(text)):
            if i % 2:
                self._obey(piece)
            elif piece:
                self._draw(piece, time, step)

    def settle(self, now: float) -> None:
        """Give out the lines that have come to rest."""
        above = self._lines[: self._row]
        self._release(next((i for i, x in enumerate(above) if now - x.time < REST), len(above)))

    def close(self) -> None:
        self._release(len(self._lines))

    def _draw(self, text: str, time: float, step: int) -> None:
        line, start = self._lines[self._row], self._column
        self._column += len(text)
        line.text = line.text[:start].ljust(start) + text + line.text[self._column :]
        line.time, line.step = time, step
        if len(line.text) > MAX_CHARACTERS:
            self._release(self._row + 1)
            self._column = 0

    def _obey(self, code: str) -> None:
        line, kind, digits = self._lines[self._row], code[-1], code[2:-1]
        count = min(int(digits), _MOST_HELD) if digits.isdigit() and len(digits) < 9 else None
        if kind == "\n":
            self._next_line()
        elif kind in "\r\b":
            self._column = 0 if kind == "\r" else max(self._column - len(code), 0)
            line.redrawn = True
        elif not code.startswith("\x1b["):
            return
        elif kind in "AF":
            self._up(count or 1)
            self._column *= kind == "A"
        elif kind == "G":
            self._column, line.redrawn = (count or 1) - 1, True
        elif kind == "K":
            line.text = "" if count else line.text[: self._column]

    def _next_line(self) -> None:
        line, self._column = self._lines[self._row], 0
        self._row += 1
        if self._row == len(self._lines):
            self._lines.append(_HeldLine())
        if line.text and not line.redrawn:  # Ordinary text, so what is above it is finished too.
            self._release(self._row)
        elif len(self._lines) > _MOST_HELD:
            self._release(1)

    def _up(self, count: int) -> None:
        lacking = max(count - self._row, 0)  # These have been given out.
        self._lines[:0] = [_HeldLine() for _ in range(lacking)]
        del self._lines[_MOST_HELD + count :]
        self._row += lacking - count
        for line in self._lines[self._row :]:
            line.redrawn = True

    def _release(self, count: int) -> None:
        done, self._lines = self._lines[:count], self._lines[count:] or [_HeldLine()]
        self._row = max(self._row - count, 0)
        for line in done:
            if text := line.text.rstrip():
                self._give(line.time, line.step, fit(text))
