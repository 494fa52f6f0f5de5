"""`capture_output`: what the script prints is stored as text lines, on every rank.

Only the `write` of Python's two streams is wrapped. The streams and their file descriptors stay
what they were, so the terminal, pdb and child processes notice nothing.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from functools import partial
from typing import Any, TextIO

from steplog._base import console
from steplog.merging.protocol.messages import Closed, Text
from steplog.runtime.session import Session
from steplog.runtime.worker.extensions import Extension
from steplog.text.transcript import Transcript


class Printed(Extension):
    """A writer only appends. Whoever finds the lock free reads on, so nobody waits for it."""

    topic = "printed"

    def __init__(self, session: Session) -> None:
        super().__init__(session.stream)
        self._session = session
        self._hooks: list[PrintHook] = []
        self._written: deque[tuple[Transcript, str, float, int]] = deque()
        self._reading = threading.Lock()

    def start(self) -> None:
        for name in ("stdout", "stderr") if sys.stderr is not sys.stdout else ("stdout",):
            if hasattr(stream := getattr(sys, name), "__dict__"):
                self._hooks.append(PrintHook(stream, self, Transcript(partial(self._store, name))))
            elif stream is not None:
                self._session.notices.tell(
                    f"sys.{name} is a {type(stream).__name__}, which cannot be captured. What is "
                    "printed to it is not stored."
                )

    def take(self, transcript: Transcript, text: str) -> None:
        if not self._session.closed:  # which it is in a forked child
            self._written.append((transcript, text, time.time(), self._session.step))
            self._read()

    def tick(self, now: float) -> None:
        self._read(settle=True)

    def closing(self, outcome: Closed) -> None:
        for hook in self._hooks:
            hook.remove()
        if self._reading.acquire(timeout=1.0):  # For good, since this is the end.
            self._catch_up()
            for hook in self._hooks:
                hook.transcript.close()
        self._hooks = []

    def _read(self, settle: bool = False) -> None:
        if not self._reading.acquire(blocking=False):
            return
        try:
            self._catch_up()
            for hook in self._hooks if settle else ():
                hook.transcript.settle(time.time())
        finally:
            self._reading.release()

    def _catch_up(self) -> None:
        for _ in range(len(self._written)):
            transcript, text, when, step = self._written.popleft()
            transcript.write(text, when, step)

    def _store(self, stream: str, when: float, step: int, text: str) -> None:
        self._session.store_text(Text(when, step, "INFO", stream, text))


class PrintHook(console.WriteHook):
    def __init__(self, stream: TextIO, printed: Printed, transcript: Transcript) -> None:
        self._printed, self.transcript = printed, transcript
        super().__init__(stream)

    def __call__(self, text: Any) -> int:
        count = self.write(text)
        if self.active and isinstance(text, str) and not console.is_own_output():
            self._printed.take(self.transcript, text)
        return count
