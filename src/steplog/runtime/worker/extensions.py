"""Work that rides along with a run on every rank, such as health checks and text logs.

An extension sends notes to its twin on rank 0, in order with the rank's steps, and rank 0's can
call on the others. One that raises is switched off, with a warning; the run goes on.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from steplog.merging.protocol.messages import Closed, Message, Note
from steplog.merging.protocol.outputs import PlainRows, Stepped, Warn
from steplog.merging.reducer import Finished
from steplog.runtime.stream import Stream
from steplog.store.format.rows import Rows

#: Begins the token of an answer that is rank 0's call on an extension.
CALL = "call "


class Extension:
    """Every hook does nothing. All but `closing`, `closed` and `ended` run on the worker."""

    topic: ClassVar[str]

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def send(self, payload: bytes) -> None:
        """Queue a note for rank 0. Any thread may call this."""
        if not self._stream.abandoned:
            self._stream.push(Note(self.topic, payload))

    def tick(self, now: float) -> None:
        """Called about once a second or more often, with the monotonic time."""

    def observe(self, finished: Finished) -> bytes | None:
        """See this rank's finished values. A payload returned reaches rank 0 before they do."""

    def called(self) -> None:
        """Rank 0's twin has used `Leader.call_all`."""

    def receive(self, rank: int, payload: bytes, now: float) -> None:
        """On rank 0: take a rank's note."""

    def stored(self, rows: Rows) -> None:
        """On rank 0: see rows on their way to the store, but for those of `merging.direct`."""

    def stored_plain(self, batches: list[PlainRows]) -> None:
        """On rank 0: see the rows of `merging.direct`."""

    def stepped(self, steps: Stepped) -> None:
        """On rank 0: see the single steps of wide windows, before their rows."""

    def grown(self) -> None:
        """On rank 0: this lone process has started other ranks, so the world size has changed."""

    def restarting(self, now: float) -> None:
        """On rank 0: all ranks have gone back to a checkpoint, and the attempt is about to end."""

    def finish(self, now: float) -> None:
        """On rank 0: no more notes will come, and the store is about to close."""

    def closing(self, outcome: Closed) -> None:
        """On the closing thread: the last moment at which a note is sure to be sent."""

    def closed(self, answered: bool) -> None:
        """On the closing thread: this rank's part has ended, with rank 0's last answer or not."""

    def ended(self, patience: float) -> None:
        """On rank 0's closing thread: the store has closed, and this may take so many seconds."""


E = TypeVar("E", bound=Extension)


class Extensions:
    """The extensions of one session."""

    def __init__(self, warn: Warn) -> None:
        self._warn = warn
        self._by_topic: dict[str, Extension] = {}

    def __bool__(self) -> bool:
        return bool(self._by_topic)

    def add(self, extension: Extension) -> None:
        self._by_topic = {**self._by_topic, extension.topic: extension}

    def find(self, kind: type[E]) -> E | None:
        found = self._by_topic.get(kind.topic)
        return found if isinstance(found, kind) else None

    def call(self, hook: str, *arguments: Any, topic: str | None = None) -> list[tuple[str, Any]]:
        """Call a hook of all extensions, or of one; return each topic and result."""
        results = []
        for name, extension in self._by_topic.items():
            if topic in (None, name):
                try:
                    results.append((name, getattr(extension, hook)(*arguments)))
                except Exception as error:
                    self._switch_off(extension, error)
        return results

    def _switch_off(self, extension: Extension, error: Exception) -> None:
        self._by_topic = {n: each for n, each in self._by_topic.items() if each is not extension}
        self._warn(
            f"extension {extension.topic}",
            f"The run's {extension.topic} handling failed with {error!r} and is switched off. "
            "Metrics are not affected.",
        )
        try:
            extension.closed(False)
        except Exception:
            return

    def observe(self, finished: Finished) -> Iterable[Message]:
        return [Note(topic, data) for topic, data in self.call("observe", finished) if data]
