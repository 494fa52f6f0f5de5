"""`check --wait`: looks at a run until it has ended or gone bad, and has stayed so for a moment.

The moment matters. One NaN may be gone at the next step, and a run that goes back to a checkpoint
ends an attempt just before it opens the next.
"""

from __future__ import annotations

import math
import time

from steplog._base.settings import Settings
from steplog.analysis.health.verdicts import status_of, verdict
from steplog.cli.checking.subjects import Subject
from steplog.cli.errors import say
from steplog.store.format.processes import is_gone
from steplog.store.format.schema import NewerFormatError
from steplog.store.read.snapshot import Snapshot

_REST = 4  # Times as long as a look took, so that waiting takes little from the training.
_LONGEST_REST = 5.0


class Vigil:
    def __init__(self, settings: Settings, timeout: float | None) -> None:
        self._settings, self.timeout = settings, timeout
        self.waits = timeout != 0
        self._woke = time.monotonic()
        self._deadline = self._woke + (math.inf if timeout is None else timeout)

    def pause(self, path: str) -> bool:
        """Sleep until the next look. False if the time is up."""
        if (now := time.monotonic()) >= self._deadline:
            return False
        usual = self._settings.check_url_every if "://" in path else self._settings.check_every
        rest = max(usual, min(_REST * (now - self._woke), _LONGEST_REST))
        time.sleep(min(rest, self._deadline - now))
        self._woke = time.monotonic()
        return True

    def until_news(self, subject: Subject) -> Snapshot:
        """The run as it is then, or when the time is up. It raises if it cannot be read by then."""
        state, since = "well", time.monotonic()
        run = subject.look()
        while True:
            fault = None
            try:
                run = subject.look()
                now = self._state(run)
            except NewerFormatError:
                raise
            except Exception as error:  # File systems behind URLs raise types of their own.
                fault, now = error, "gone" if isinstance(error, FileNotFoundError) else "unread"
                if now == "unread" != state:
                    say(f"cannot read the run, and will keep trying: {error}")
            if now != state:
                state, since = now, time.monotonic()
            has_settled = time.monotonic() - since >= self._settings.check_settles
            if state == "gone" and has_settled:
                raise ValueError(f"The run in {subject.path} was removed while it was awaited.")
            if state == "over" or (state == "news" and has_settled):
                return run
            if not self.pause(subject.path):
                if fault is not None:
                    raise fault
                if state == "well":
                    say(f"it has not ended within {self.timeout:g} s")
                return run

    def _state(self, run: Snapshot) -> str:
        """Whether it is "over" for good, has "news" that may yet pass, or is "well" so far."""
        status, manifest = status_of(run), run.speaker.manifest
        silence = time.time() - manifest.heartbeat
        if status == "running":
            return "news" if verdict(run) else "well"
        if status == "lost" or (
            is_gone(manifest) and run.run.snapshot().manifests == run.manifests
        ):
            return "over"
        if (
            manifest.tentative and manifest.pid is not None
        ):  # A script with a handler may outlive the signal.
            return "over" if silence > manifest.heartbeat_timeout else "well"
        return "over" if silence > self._settings.check_settles else "news"
