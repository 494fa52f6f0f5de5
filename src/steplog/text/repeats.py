"""Flood control. Every line is either let through or counted in a later line."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from steplog.text.lines import Line

WINDOW = 60.0
#: Lines let through in a window: of one text, and of one statement's warnings whatever their text.
SAME_TEXT, SAME_PLACE = 5, 50
MAX_TRACKED = 2048
_QUOTED = 200


@dataclass(slots=True)
class _Tally:
    since: float
    allowed: int
    seen: int = 0
    #: The newest line that was held back, shortened.
    last: Line | None = None


class Repeats:
    """Not thread-safe, but a signal handler may enter it again."""

    def __init__(self) -> None:
        self._tallies: OrderedDict[Hashable, _Tally] = OrderedDict()  # oldest first
        self._ends = 0.0  # No window ends before this.

    def admit(self, line: Line, place: Hashable, now: float) -> tuple[list[Line], bool]:
        """Return the counts that are due, and whether `line` is let through."""
        due = self.expire(now)
        if line.level >= logging.CRITICAL:
            return due, True
        text = hash((line.logger, line.level, line.message))
        passes = self._count(text, SAME_TEXT, line, now)
        if passes and logging.WARNING <= line.level < logging.ERROR:
            passes = self._count(place, SAME_PLACE, line, now)
        return due, passes

    def expire(self, now: float) -> list[Line]:
        """End the windows that are over at `now`, or in excess, and return their counts."""
        due = []
        while self._tallies and (now >= self._ends or len(self._tallies) >= MAX_TRACKED):
            key, tally = self._tallies.popitem(last=False)
            if now - tally.since < WINDOW and len(self._tallies) < MAX_TRACKED:
                self._tallies[key] = tally
                self._tallies.move_to_end(key, last=False)
                self._ends = tally.since + WINDOW
                break
            if tally.last is not None:
                kind = "of" if tally.allowed == SAME_TEXT else "like"
                count = f"Held back {tally.seen - tally.allowed:,} more {kind}"
                due.append(tally.last._replace(message=f"{count}: {tally.last.message}"))
        return due

    def _count(self, key: Hashable, allowed: int, line: Line, now: float) -> bool:
        tally = self._tallies.setdefault(key, _Tally(now, allowed))
        tally.seen += 1
        if tally.seen <= allowed:
            return True
        start = line.message[:_QUOTED].partition("\n")[0]
        tally.last = line._replace(message=start if start == line.message else f"{start} ...")
        return False
