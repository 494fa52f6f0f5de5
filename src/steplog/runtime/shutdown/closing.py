"""The one order in which a session ends. Any thread may close, and the first decides the status.

1. Stop logging: leave open groups, let the extensions send their last notes.
2. Tell rank 0, by a `Closed` at the end of the stream.
3. Wait for the other ranks, and let go of the worker and the process group.
4. Finalize a trainer's callbacks. On rank 0, close the store, the mirror and the loggers, and
   wait a little for `on_event`.
5. Put the signal handlers back.

docs/architecture.md has the waits for each way of ending.
Each step may be repeated, so it does not matter where Ctrl-C stops one.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback

from msgspec.structs import replace

from steplog._base.escaping import encodable
from steplog.loggers.base import Callback, call_hook
from steplog.merging.protocol.messages import Answer, Closed, Text, Topic
from steplog.runtime import process, scope
from steplog.runtime.session import Session
from steplog.runtime.shutdown import signals
from steplog.runtime.shutdown.exit import close_at_exit
from steplog.runtime.stream import END
from steplog.runtime.waiting import Waiter
from steplog.runtime.worker.engine import Engine
from steplog.runtime.worker.leader import Leader
from steplog.runtime.worker.outlet import Outlet
from steplog.runtime.worker.thread import worker

#: Of the 5 s that `close` may take after an exception, those spent waiting for other ranks.
_FAILING_PATIENCE = 2.5
#: Seconds that a signal handler of the user's is held up, for the other ranks and the disk.
_SIGNAL_PATIENCE = 2.0
#: Seconds into a close after a failure or a signal at which the mirror is given up.
_HURRIED_MIRROR = 3.5
#: Seconds that closing waits at most for the calls of `on_event` that are still due.
_LAST_CALLS = 3.0


class Closer:
    """Closes one session. Making it closes this process's earlier run in the same folder.

    An attach neither closes another run, nor is closed by one.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        target = session.plan.target
        owns_folder = target and not (target.shares_folder or target.attached)
        self._folder = os.path.realpath(target.dir) if target and owns_folder else None
        self._lock = threading.RLock()
        self._is_closing = self._has_told = self._is_finalized = False
        #: How this rank closed, whether after an exception, and what cut closing short.
        self._outcome = Closed("finished")
        self._hurried = False
        self._stopped: BaseException | None = None
        self._final: Waiter | None = None
        self._signalled = False
        #: A trainer's own callbacks, each with its trainer.
        self._guests: list[tuple[Callback, object]] = []
        #: The last finished step when a signal handler began that has not returned.
        self._handled_at: int | None = None
        for other in list(process.closers) if self._folder else ():
            if isinstance(other, Closer) and other._folder == self._folder:
                other.close(None)
        close_at_exit(self, self._close_at_exit)

    def last_answer(self, call: str, topic: Topic) -> Answer | None:
        """Answer a call on a closed run. Return None if rank 0 has yet to hear that it is."""
        engine = self._session.engine
        if engine is None or not self._has_told:
            return None
        if not engine.done.is_set():  # A signal handler, or another thread, has come in between.
            self._await_engine(engine)
        if isinstance(engine, Leader) and engine.done.is_set():
            return engine.ledger.timeline.answer(topic)
        if (final := self._final.answer if self._final else None) is None or final.error:
            raise RuntimeError(f"{call}: the run did not close cleanly. Read it with open_run().")
        return final

    def finalize_later(self, callback: Callback, trainer: object) -> None:
        self._guests.append((callback, trainer))

    def _close_at_exit(self, error: BaseException | None) -> None:
        if self._session.plan.target is None:  # Nobody is left to read a result.
            visits = self._session.visits.alive
            visits -= {visit for visit in visits if not visit.is_open}
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        if self._session.inherited:
            return
        try:
            with self._lock:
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
        engine = self._session.bind()
        self._stop_logging(engine, error)
        self._tell_rank_0(engine)
        self._wait_for_ranks(engine)
        while self._guests:
            callback, trainer = self._guests.pop(0)
            call_hook([callback], "finalize", self._session.notices, trainer)
        if isinstance(engine, Leader):
            self._close_outlet(engine, began)
        signals.forget(self)
        process.closers.pop(self, None)

    def _stop_logging(self, engine: Engine, error: BaseException | None) -> None:
        session = self._session
        if session.closed:
            return
        outcome = _outcome(error, session.step)
        target = session.plan.target
        if outcome.error and target and target.attached and (name := target.attached.name):
            outcome.error = replace(outcome.error, message=f"In {name}:\n{outcome.error.message}")
        failed = self._hurried = outcome.status != "finished"
        if self._signalled and (not failed or isinstance(error, SystemExit)):
            outcome = Closed("interrupted")
        outcome.elapsed, outcome.time = session.book.clock(), time.time()
        in_handler = self._handled_at == session.step
        outcome.cut_short = failed or in_handler or (self._signalled and error is not None)
        self._outcome = outcome
        if outcome.status == "failed":  # If it raised for a NaN, `watch` can tell where that began.
            process.tell_listeners(session, session.step + 1)
        for visit in list(session.visits.alive):
            visit.settle(failed)
        engine.extensions.call("closing", outcome)
        session.stop_logging()

    def _tell_rank_0(self, engine: Engine) -> None:
        session = self._session
        if not self._has_told:
            scope.close(session)
            session.ship()
            # Asked first, so that rank 0 cannot have gone by the time the request arrives.
            if engine.rank and not self._hurried and self._final is None:
                self._final = session.request("final")[1]
            self._has_told, session.stream.entries[END] = True, session.stream.entry(self._outcome)
        engine.closing = True
        worker.wake()

    def _wait_for_ranks(self, engine: Engine) -> None:
        self._await_engine(engine)
        worker.join(0.2 if self._hurried else 2.0)
        engine.let_go()
        engine.extensions.call("closed", bool(self._final and self._final.answer))

    def _await_engine(self, engine: Engine) -> None:
        plan, final = self._session.plan, self._final

        def awaited() -> tuple[int, ...]:
            return (final and final.awaited) or engine.awaited()

        if self._stopped is None and self._hurried:
            engine.done.wait(_FAILING_PATIENCE)
        elif self._stopped is None:
            call, cure = ("run.close()", "Run") if plan.target else ("Exiting", "group")
            self._session.wait(call, engine.done, awaited, cure)
        engine.giving_up = True
        worker.wake()
        engine.done.wait(1.0 if self._hurried else plan.settings.patience)

    def _close_outlet(self, leader: Leader, began: float) -> None:
        plan, own = self._session.plan, self._outcome
        if leader.outlet is None or plan.target is None or self._is_finalized:
            return
        leader.call_outlet()
        by_ctrl_c = isinstance(self._stopped, KeyboardInterrupt)
        if own.status == "finished" and (self._signalled or by_ctrl_c):
            own = Closed("interrupted")
        # The first rank to fail is usually the cause of the others' errors.
        outcome = leader.ledger.failure() or own
        trace = outcome.error.message if outcome.error else None
        if hurries := self._hurried or signals.terminating or by_ctrl_c:
            busy = leader.outlet.close(outcome.status, trace, 1.0, 1.0, began + _HURRIED_MIRROR)
        else:
            disk, loggers = max(plan.timeout, 10.0), plan.settings.logger_patience
            busy = leader.outlet.close(outcome.status, trace, disk, loggers)
        self._is_finalized = True
        idle = [each for each in plan.target.callbacks if each not in busy]
        call_hook(idle, "finalize", self._session.notices, plan.target.run)
        left = began + _HURRIED_MIRROR - time.monotonic() if hurries else _LAST_CALLS
        leader.extensions.call("ended", min(max(left, 0.5), _LAST_CALLS))

    # What `signals` calls.

    def note_signal(self) -> None:
        """Save the finished steps, since the user's handler, which runs next, may never return."""
        session = self._session
        self._signalled, self._handled_at = True, session.step
        if session.engine is None:
            return
        session.to_outlet(Outlet.note_interrupt)
        if session.closed:  # The signal has interrupted `close`, whose work goes on meanwhile.
            session.engine.done.wait(_SIGNAL_PATIENCE / 2)
            if session.outlet is not None:
                session.outlet.writer.barrier(fsync=False).wait(_SIGNAL_PATIENCE / 2)
            return
        token, waiter = session.request("save")
        if not waiter.done.wait(_SIGNAL_PATIENCE):
            session.waiters.abandon(token)

    def outlive_signal(self) -> None:
        """The user's handler has returned, so the unfinished step goes on."""
        self._handled_at = None

    def call_attention(self) -> None:
        """Have the next `step()` see to its rarer duties."""
        self._session.attention = True

    def terminate(self) -> None:
        """Close at once, from any thread: the process is about to die."""
        session = self._session
        self._signalled = True
        if session.closed and session.engine is not None:  # Its own thread may be waiting in close.
            session.engine.done.wait(_SIGNAL_PATIENCE)
            session.engine.giving_up = True
        self.close(KeyboardInterrupt())


def _outcome(error: BaseException | None, step: int) -> Closed:
    if error is None or isinstance(error, GeneratorExit):
        return Closed("finished")
    if isinstance(error, SystemExit):
        if not error.code:
            return Closed("finished")
        error = error.__context__ or error
    # Under `asyncio.run`, Ctrl-C arrives as the main task's cancellation.
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
    if isinstance(error, (KeyboardInterrupt, cancelled)):
        return Closed("interrupted")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return Closed("failed", Text(time.time(), step, "ERROR", "steplog", encodable(trace)))
