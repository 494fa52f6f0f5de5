"""What the worker does for one session on any rank: fold its stream, then lead or follow."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod

from steplog.merging.folder import Folder
from steplog.ranks import Link, find_link
from steplog.recording.notices import Notices
from steplog.recording.stream import Stream
from steplog.recording.waiting import Waiters

#: Entries folded at a time. It keeps the arrays in cache and the worker's bursts short.
_SLICE = 1 << 14


class Engine(ABC):
    """Only the worker calls `tick`; other threads set the plain flags and read the rest."""

    def __init__(
        self,
        rank: int,
        world_size: int,
        channel: str,
        log_every: int,
        stream: Stream,
        waiters: Waiters,
        notices: Notices,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.link: Link | None = None
        #: Set when the session has ended on this rank, and the worker has let go of it.
        self.done = threading.Event()
        self.closing = False
        #: Stop waiting for other ranks and for devices.
        self.giving_up = False
        self._channel = channel
        self._stream = stream
        self._waiters = waiters
        self._notices = notices
        self._folder = Folder(rank, log_every, notices.say)

    @property
    def urgent(self) -> bool:
        """Whether some call is waiting for this engine."""
        return self.closing or bool(self._waiters)

    def tick(self) -> bool:
        """Do a round of work; say whether more is waiting."""
        try:
            if self.link is None and self.world_size > 1 and not self.closing:
                self.link = find_link()
            more = self._tick(time.monotonic())
        except Exception as error:
            self._notices.tell(
                f"The worker failed with {error!r}, which is a bug in steplog. Training goes on, "
                "but nothing more of this run is stored."
            )
            self._waiters.fail(f"steplog's worker failed with {error!r}")
            self._stream.discard()
            self.done.set()
            return False
        return more

    def let_go(self) -> None:
        """Stop keeping the process group's store alive, since a new group may want its port."""
        self.link = None

    def _fold(self) -> bool:
        """Fold a slice of the stream; say whether it was a full one."""
        if not self._stream.entries:
            return False
        entries, events = self._stream.drain(_SLICE, impatient=self.giving_up)
        self._folder.feed(entries, events)
        return len(entries) == _SLICE

    @abstractmethod
    def _tick(self, now: float) -> bool: ...

    @abstractmethod
    def awaited(self) -> tuple[int, ...]:
        """Return the ranks that closing is waiting for."""
