"""How a run ends: by `close`, at exit, or on a signal.

Any thread may close, and the first to do so decides the status. After an exception or a signal
every wait is short, so that closing takes under 5 s.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from steplog.loggers import Logger
from steplog.merging.messages import Closed
from steplog.recording import process, signals
from steplog.recording.leader import Leader
from steplog.recording.session import Session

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
        if (earlier := _by_folder.get(folder)) is not None:
            earlier.close(None)
        _by_folder[folder] = self
        process.close_at_exit(self, self.close)

    def close(self, error: BaseException | None) -> None:
        session = self._session
        if session.inherited:
            return
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(signals.stand_still)  # Last, with the lock released.
            cleanup.enter_context(self._closing)
            if session.closed:
                return
            began = time.monotonic()
            process.closed(self)
            cleanup.callback(signals.forget, self)
            _by_folder.pop(self._folder, None)
            cleanup.push(lambda _, stopped, __: self._finish(stopped, began))
            session.close(error)

    def note_signal(self) -> None:
        """Save the finished steps, since the user's handler, which runs next, may never return."""
        session, sink = self._session, self._session.sink
        session.signalled, session.handled_at = True, session.step
        if session.engine is None:
            return
        if sink is not None:
            sink.writer.note_interrupt()
            if sink.mirror is not None:
                sink.mirror.hurry()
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

    def _finish(self, stopped: BaseException | None, began: float) -> None:
        """Close the store and the loggers. `stopped` is what cut the wait for other ranks short."""
        session = self._session
        leader = session.engine
        while self.undo:
            self.undo.pop()()
        if not isinstance(leader, Leader) or leader.sink is None:
            return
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
        self._finalize(busy)
