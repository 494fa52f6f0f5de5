"""An evaluation's progress: a line that rewrites itself on a terminal, else one now and then."""

from __future__ import annotations

import contextlib
import shutil
import sys
from time import monotonic

from steplog._base.escaping import printable

_ON_TERMINAL, _IN_FILE, _BAR = 0.2, 10.0, 20


class Progress:
    def __init__(self, name: str, total: int | None, shown: bool) -> None:
        self._name, self._total = printable(name, 30), total
        self._terminal = bool(sys.stderr and sys.stderr.isatty())
        self._every = (_ON_TERMINAL if self._terminal else _IN_FILE) if shown else float("inf")
        self._start = self._last = monotonic()

    def update(self, seen: int) -> None:
        now = monotonic()
        if now - self._last < self._every:
            return
        self._last, rate = now, seen / (now - self._start)
        line = f"{self._name}: {seen:,} examples, {rate:,.1f} a second"
        if self._total:
            bar = ("#" * (_BAR * seen // self._total)).ljust(_BAR, "-")
            left = (self._total - seen) / rate
            line = f"{self._name}: {bar} {seen:,}/{self._total:,}, {rate:,.1f} a second"
            line += f", {left:,.0f} s left"
        width = shutil.get_terminal_size().columns - 1
        self._write(f"\r{line[:width]}\x1b[K" if self._terminal else f"{line}\n")

    def end(self) -> None:
        if self._terminal and self._last > self._start:
            self._write("\r\x1b[K")

    @staticmethod
    def _write(text: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            sys.stderr.write(text)
            sys.stderr.flush()
