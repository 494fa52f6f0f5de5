"""How a run ends: by `close`, at exit, or on a signal.

Any thread may close, and the first to do so decides the status. After an exception or a signal
every wait is short, so that closing takes under 5 s.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from steplog.loggers import Logger
from steplog.merging.messages import Closed
from steplog.recording import process, signals
from steplog.recording.leader import Leader
from steplog.recording.session import Session
from steplog.recording.sink import Sink

#: Seconds that `close` waits for the loggers.
_LOGGER_PATIENCE = 30.0
#: Seconds that a signal handler of the user's is held up, for the other ranks and the disk.
_SIGNAL_PATIENCE = 2.0
#: Seconds into a close after a failure or a signal at which the mirror is given up.
_HURRIED_MIRROR = 3.5
#: Of the open runs, by the real path of their folder.
_by_folder: dict[str, Ending] = {}


class Ending:
    """Closes one run. Constructing it closes this process's earlier run in `folder`."""

    def __init__(
        self, session: Session, folder: str, finalize: Callable[[list[Logger]], None]
    ) -> None:
        """`finalize` is called last, on rank 0, with the loggers that are still busy."""
        #: Called once the session has closed, the last first.
        self.undo: list[Callable[[], None]] = []
        self._session, self._folder, self._finalize = session, folder, finalize
        self._closing = threading.RLock()
        self._is_closing = self._is_finalized = False
        #: What cut closing short.
        self._stopped: BaseException | None = None
        if (earlier := _by_folder.get(folder)) is not None:
            earlier.close(None)
        _by_folder[folder] = self
        process.close_at_exit(self, self.close)

    def close(self, error: BaseException | None) -> None:
        """Safe to repeat. After Ctrl-C or a timeout in here, the rest is done without waiting."""
        if self._session.inherited:
            return
        try:
            with self._closing:
                if self._is_closing:  # A signal handler has interrupted it, or it is over.
                    return
                began = time.monotonic()
                try:
                    self._is_closing = True
                    self._close(error, began)
                except BaseException as stopped:
                    self._stopped = self._stopped or stopped
                    try:
                        self._close(error, began)
                    except BaseException:
                        self._is_closing = False  # It is tried once more at exit.
                        raise
                    raise
        finally:
            signals.stand_still()

    def _close(self, error: BaseException | None, began: float) -> None:
        """Each part may be repeated."""
        self._session.close(error, wait=self._stopped is None)
        while self.undo:
            self.undo.pop()()
        self._close_sink(began)
        signals.forget(self)
        if _by_folder.get(self._folder) is self:
            del _by_folder[self._folder]
        process.closed(self)

    def note_signal(self) -> None:
        """Save the finished steps, since the user's handler, which runs next, may never return."""
        session, sink = self._session, self._session.sink
        session.signalled, session.handled_at = True, session.step
        if session.engine is None:
            return
        session.to_sink(_note_interrupt)
        if session.closed:  # The signal has interrupted `close`, whose work goes on meanwhile.
            session.engine.done.wait(_SIGNAL_PATIENCE / 2)
            if sink is not None:
                sink.writer.barrier(fsync=False).wait(_SIGNAL_PATIENCE / 2)
            return
        token, waiter = session.request("save")
        if not waiter.done.wait(_SIGNAL_PATIENCE):
            session.waiters.abandon(token)

    def outlive_signal(self) -> None:
        """The user's handler has returned, so the unfinished step goes on."""
        self._session.handled_at = None

    def call_attention(self) -> None:
        """Have the next `step()` see to its rarer duties."""
        self._session.attention = True

    def terminate(self) -> None:
        """Close at once, from any thread: the process is about to die."""
        session = self._session
        session.signalled = True
        if session.closed and session.engine is not None:  # Its own thread may be waiting in close.
            session.engine.done.wait(_SIGNAL_PATIENCE)
            session.engine.giving_up = True
        self.close(KeyboardInterrupt())

    def _close_sink(self, began: float) -> None:
        """Close the store and the loggers."""
        session, leader, stopped = self._session, self._session.engine, self._stopped
        if not isinstance(leader, Leader) or leader.sink is None or self._is_finalized:
            return
        leader.call_sink()
        own = session.outcome
        if own.status == "finished" and (
            session.signalled or isinstance(stopped, KeyboardInterrupt)
        ):
            own = Closed("interrupted")
        hurry = session.hurried or signals.terminating or isinstance(stopped, KeyboardInterrupt)
        # The first rank to fail is usually the cause of the others' errors.
        outcome = leader.ledger.failure() or own
        disk, loggers = (1.0, 1.0) if hurry else (max(session.timeout, 10.0), _LOGGER_PATIENCE)
        trace = outcome.error.message if outcome.error else None
        session.notices.keep = None  # A closed store would answer each warning with another.
        mirror_until = began + _HURRIED_MIRROR if hurry else None
        busy = leader.sink.close(outcome.status, trace, disk, loggers, mirror_until)
        self._is_finalized = True
        self._finalize(busy)


def _note_interrupt(sink: Sink) -> None:
    sink.writer.note_interrupt()
    if sink.mirror is not None:
        sink.mirror.hurry()
