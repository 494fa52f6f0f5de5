"""Keeps a copy of a run at a URL, on a thread of its own.

- The local folder is the queue: nothing waits in memory, and an outage of any length loses nothing.
- Only `last_number` and `close` wait, each up to a limit.
- This run's new rows come first. Older attempts are sent and fetched in the time between.
- After a fault nothing is assumed: a new connection asks the mirror what it has.
- The trainer also sends the live attaches in its folder. One that was given a mirror itself sends
  only what has its name, and fetches nothing, since a folder may have many of them.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from steplog._base.backoff import backoff
from steplog._base.notices import Notices
from steplog._base.settings import Settings
from steplog.store.format.files import without_password
from steplog.store.format.schema import Attachment, attempt_name
from steplog.store.mirror.attempts import Attempts, Identity, Local, identity
from steplog.store.mirror.loose_files import LooseCopies
from steplog.store.mirror.remote import Remote
from steplog.store.mirror.upload import Upload


class Mirror:
    """Mirrors the attempts that this process opens in `dir` from now on, and completes the rest."""

    def __init__(
        self,
        url: str,
        dir: Path,
        warn: Callable[[str], None],
        settings: Settings,
        attached: Attachment | None = None,
    ) -> None:
        self._url, self._dir, self._notices, self._settings = url, dir, Notices(warn), settings
        self._shown, self._attached = without_password(url), attached
        self._pid, self._opened = os.getpid(), time.time()
        self._hold_until = time.monotonic() + settings.mirror_start
        self._surveyed, self._closing = threading.Event(), threading.Event()
        self._woken = threading.Event()
        self._hurried_until = 0.0
        self._abandoned = False

        # Changed by the thread alone.
        self._attempts = Attempts(dir)
        self._uploads: dict[Identity, Upload] = {}
        self._complete: set[Identity] = set()
        self._chore = ""  # What `close` names if it must give up.
        self._sent_own = self._transferred = False
        self._fault, self._failures = "", 0
        self._beat = time.monotonic()

        self._thread = threading.Thread(target=self._run, name="steplog-mirror", daemon=True)
        self._thread.start()

    def last_number(self) -> int:
        """The highest attempt number known to be taken on the mirror. For a writer's thread."""
        self._surveyed.wait(max(0.0, self._hold_until - time.monotonic()))
        return self._attempts.highest

    def hurry(self) -> None:
        """Stop holding up the local store, and send soon: the process may be about to end."""
        self._surveyed.set()
        self._hurried_until = time.monotonic() + self._settings.mirror_every
        self._woken.set()

    def close(self, limit: float | None) -> None:
        """Send the rest, once the writers have ended. Says what is missing if time runs out.

        `limit` is the seconds that are left, if the process is failing or being terminated.
        """
        if os.getpid() != self._pid or self._abandoned:
            return
        patience = self._settings.mirror_close if limit is None else max(0.1, limit)
        self._closing.set()
        self._woken.set()
        try:
            self._thread.join(patience)
        finally:
            self._abandoned = True
        if not self._thread.is_alive() or self._transferred:
            return
        own = "" if self._sent_own else "the status and the newest rows of this attempt"
        missing = (
            ", and ".join(filter(None, (own, self._chore))) or "any new attempts of other jobs"
        )
        why = f" ({self._fault})" if self._fault else ""
        self._notices.say(
            "left",
            f"Stopped mirroring {self._dir} to {self._shown} after {patience:.2g} s{why}. Not "
            f"transferred: {missing}. Nothing local is lost, and the next Run on this "
            "folder with this mirror transfers the rest.",
        )

    def _run(self) -> None:
        retry = self._settings.mirror_retry
        while not self._abandoned:
            try:
                self._work(Remote(self._url))
            except _Abandoned:
                return
            except Exception as error:
                self._uploads.clear()
                if self._transferred:  # Only tidying is left, which a later attempt can do.
                    return
                self._fault = without_password(f"{type(error).__name__}: {error}")
                self._failures += 1
            else:
                return
            if self._failures > 1:  # One failure may be no more than a stale connection.
                self._surveyed.set()
                self._say(
                    "outage",
                    f"Cannot mirror to {self._shown} ({self._fault}). Training goes on, and the "
                    f"mirror catches up when it can. Until then, new rows are only in {self._dir}.",
                )
            pause = backoff(self._failures, retry, self._settings.mirror_every)
            if self._closing.is_set():
                time.sleep(min(pause, 4 * retry))
            else:
                self._closing.wait(pause)

    def _work(self, remote: Remote) -> None:
        retry, every = self._settings.mirror_retry, self._settings.mirror_every
        self._attempts.survey(remote)
        self._attempts.place(remote, self._attempts.local(), self._cares)
        self._surveyed.set()
        loose = LooseCopies(remote, self._dir)
        chores: Iterator[None] | None = None
        while not self._closing.is_set():
            now = time.monotonic()
            due = now + (retry if now < self._hurried_until else every)
            if not self._send_own(remote):  # The writer is about to make its folder.
                self._closing.wait(min(retry, every))
                continue
            loose.send()
            chores = chores or self._chores(remote, loose, closing=False)
            for _ in chores:
                if time.monotonic() >= due or self._woken.is_set():
                    break
            else:
                chores = None
            self._fault, self._failures = "", 0
            self._woken.wait(max(0.0, due - time.monotonic()))
            self._woken.clear()
        self._send_own(remote)
        self._sent_own = True
        self._attempts.survey(remote)
        for _ in self._chores(remote, loose, closing=True):
            self._check()

    def _send_own(self, remote: Remote) -> bool:
        """Send this run's attempts. False if there is none yet."""
        attempts = self._attempts.local()
        self._attempts.place(remote, attempts, self._cares)
        own = [attempt for attempt in attempts if self._is_own(attempt)]
        guests = [] if self._attached else list(filter(_is_guest, attempts))
        # The newest one's `start` hides what the others abandoned.
        for attempt in [*reversed(own), *guests]:
            if attempt.identity in self._complete:
                continue
            upload = self._upload(remote, attempt)
            for _ in upload.send(attempt.path):
                self._check()
                if time.monotonic() - self._beat > 1.5 * self._settings.mirror_every:
                    self._beat = time.monotonic()
                    upload.send_heartbeat(attempt.path)
        self._beat = time.monotonic()
        return bool(own)

    def _chores(self, remote: Remote, loose: LooseCopies, closing: bool) -> Iterator[None]:
        """Send what other attempts left, agree on numbers, and fetch what is only on the mirror."""
        self._chore = "the crash files and tags"
        loose.send()
        yield from loose.fetch()
        attempts = self._attempts.local()
        self._attempts.place(remote, attempts, self._cares)
        # A writer of this process may still be syncing after its last manifest.
        busy = [a for a in attempts if a.may_be_written or (self._is_own(a) and not closing)]
        finished = [a for a in attempts if a not in busy and not a.is_copy]
        placed = self._attempts.numbers.keys() - self._complete
        finished = [a for a in finished if a.identity in placed and self._cares(a)]
        for attempt in finished:
            self._chore = f"what the earlier {attempt.path.name} left unsent"
            yield from self._upload(remote, attempt).send(attempt.path)
        if not self._attached and self._attempts.renumber(busy):
            for number in self._attempts.to_copy(refresh=closing):
                self._chore = f"the local copy of the mirror's {attempt_name(number)}"
                yield from self._attempts.copy(remote, number)
        loose.send()  # Again: other ranks write theirs while this one closes.
        self._chore, self._transferred = "", closing
        for attempt in self._attempts.local():  # Again, since their folders may have moved.
            if attempt.identity in {each.identity for each in finished}:
                yield from self._upload(remote, attempt).tidy(attempt.path)
                self._complete.add(attempt.identity)
                del self._uploads[attempt.identity]

    def _upload(self, remote: Remote, attempt: Local) -> Upload:
        if attempt.identity not in self._uploads:
            number = self._attempts.numbers[attempt.identity]
            manifest = self._attempts.look_up(remote, number)
            if manifest is None or identity(manifest) != attempt.identity:
                self._attempts.forget()
                raise FileNotFoundError(f"its {attempt_name(number)} was removed or replaced")
            self._uploads[attempt.identity] = Upload(remote, attempt_name(number), manifest)
            if number != attempt.number and self._is_own(attempt) and not self._attached:
                self._say(
                    "renumbered",
                    f"{self._shown} has earlier attempts that were not known when this one opened. "
                    f"{attempt.path.name} is {attempt_name(number)} there. When the run closes, "
                    f"{self._dir} gets that number and the earlier attempts.",
                )
        return self._uploads[attempt.identity]

    def _is_own(self, attempt: Local) -> bool:
        is_new = attempt.in_this_process and attempt.manifest.created >= self._opened
        return is_new and attempt.manifest.attached == self._attached

    def _cares(self, attempt: Local) -> bool:
        """Two processes that gave one attempt a number at once could give it two."""
        own, other = self._attached, attempt.manifest.attached
        if other is None or not other.mirrors:
            return own is None
        is_left = not attempt.may_be_written and (own is None or other.name == own.name)
        return is_left or self._is_own(attempt)

    def _check(self) -> None:
        if self._abandoned:
            raise _Abandoned

    def _say(self, cause: str, message: str) -> None:
        if not self._abandoned:
            self._notices.say(cause, message)


def _is_guest(attempt: Local) -> bool:
    """Whether it is a live attach that relies on the trainer's mirror."""
    attached = attempt.manifest.attached
    return attached is not None and not attached.mirrors and attempt.may_be_written


class _Abandoned(Exception):
    """`close` has given up, and the folder may belong to another run by now."""
