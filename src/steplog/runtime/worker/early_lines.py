"""Holds the text lines that come ahead of the rollback that they were logged after.

Lines are stored as they come, but a rollback opens its attempt only once every rank has got there.
In the old attempt, such a line would show as abandoned.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from steplog.merging.protocol.messages import Text
from steplog.store.format.schema import LogRecord

_MOST_HELD = 100_000


class EarlyLines:
    """Each method returns the lines to store now. Any thread may call them."""

    def __init__(self, patience: float) -> None:
        """After `patience` seconds a line is stored anyway, since a rank may never go back."""
        self._patience, self._room = patience, _MOST_HELD
        #: How many restarts the store has followed.
        self.era = 0
        self._held: deque[tuple[int, float, LogRecord]] = deque()  # Era, deadline and line.

    def admit(
        self, texts: Iterable[Text], rank: int, ranks: tuple[int, ...] = ()
    ) -> list[LogRecord]:
        records = []
        for text in texts:
            line = LogRecord(
                text.time, text.step, rank, text.level, text.logger, text.message, ranks
            )
            if text.era > self.era and len(self._held) < self._room:
                self._held.append((text.era, time.monotonic() + self._patience, line))
            else:
                records.append(line)
        return records

    def due(self) -> list[LogRecord]:
        records, now = [], time.monotonic()
        with suppress(IndexError):  # Another thread is at it too.
            for _ in range(len(self._held)):
                era, deadline, line = held = self._held.popleft()
                if era > self.era and now < deadline and self._room:
                    self._held.append(held)
                else:
                    records.append(line)
        return records

    def close(self) -> list[LogRecord]:
        """Hold nothing any more."""
        self._room = 0
        return self.due()
