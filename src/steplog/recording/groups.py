"""`group`: diverting a thread's values into meters of their own, such as for validation."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import Any

from typing_extensions import Self

from steplog import ranks
from steplog.merging.protocol.messages import GroupId, Left, Release
from steplog.merging.reducer import Open
from steplog.recording import capture
from steplog.recording.compile.registry import shield
from steplog.recording.compile.tracing import outside_graph
from steplog.runtime import process, scope
from steplog.runtime.books import Book
from steplog.runtime.names import Claims, check_name, named
from steplog.runtime.plan import Plan
from steplog.runtime.scope import Frame, thread
from steplog.runtime.session import Session
from steplog.runtime.shutdown.closing import Closer
from steplog.runtime.stream import END
from steplog.runtime.waiting import Waiter
from steplog.runtime.worker.thread import worker

#: Set while older weights are evaluated: the step at which groups are stored.
stored_at = ContextVar[int | None]("stored_at", default=None)
#: The sessions of groups that are entered with no run open: shared with other ranks, and local.
_without_run: dict[bool, tuple[Session, Closer]] = {}


def _session_without_run(local: bool) -> Session:
    local = local or ranks.get_world_size() == 1
    with process.lock:
        if (found := _without_run.get(local)) is not None and not found[0].closed:
            session, closer = found
            link, now = session.bind().link, None if local else ranks.find_link()
            if now is None or now is link:
                return session
            closer.close(None)  # The process group has been made anew.
        session = Session(Plan(None, local))
        _without_run[local] = session, Closer(session)
        session.bind()
        return session


class _GroupVisit:
    """One time in a group. Rank 0 keeps the result for as long as this object may ask for it."""

    def __init__(self, name: str, local: bool, divert: bool) -> None:
        """Changes nothing that `leave` would have to undo."""
        shield()
        frames = scope.frames()
        outer = frames[-1] if frames else None
        self._session = session = outer.session if outer else _session_without_run(local)
        local = local or bool(outer and outer.local)
        prefix = outer.book.prefix if outer else ""
        path = prefix + check_name(name, prefix)
        self._id = GroupId(path, 0, session.bind().rank if local else -1)
        claims = outer.book.claims if outer else Claims()
        self._book = Book(next(session.visits.book_numbers), path, session.stream, claims)
        fed = scope.current() if divert else None
        self._stopped = [book for book in fed.books if book.runs_here()] if fed else []
        self._frame = Frame(session, self._book, divert, local)
        self._frames = thread.frames
        self.is_open = False
        self._failed = True  # until it has been left in good order
        self._request: tuple[str, Waiter] | None = None

    def enter(self) -> None:
        session, key = self._session, (self._id.path, self._frame.local)
        counts, entries = session.visits.counts, session.stream.entries
        with session.lock:
            session.visits.alive.add(self)
            self._id = self._id._replace(entry=counts[key] + 1)
            entry = session.stream.entry(Open(self._book.number, self._id))
            counts[key], self.is_open, entries[END] = self._id.entry, True, entry
        for book in self._stopped:
            book.stop_clock()
        scope.enter_block(self._book)
        self._frames.append(self._frame)
        scope.forget()
        scope.current()  # Autograd's threads use the main thread's scope, and cannot look it up.

    def leave(self, failed: bool) -> None:
        """Safe to repeat, and wherever Ctrl-C has stopped `enter` or an earlier `leave`."""
        session, stream = self._session, self._session.stream
        with session.lock:
            if not self.is_open:
                return
            self._failed = failed
            if self._frame in self._frames:
                self._frames.remove(self._frame)
            scope.retire(self._book)
            scope.leave_block(self._book)
            for book in self._stopped:
                book.start_clock()
            if session.closed:
                self.is_open = False
                return
            session.bind()
            session.ship()
            self._release = weakref.finalize(self, stream.push, Release(self._id))
            self._release.atexit = False
            step = session.step if (older := stored_at.get()) is None else older
            left = Left(self._id, step, time.time(), self._book.clock() / 1e9, failed)
            self.is_open, stream.entries[END] = False, stream.entry(left)
        worker.nudge()

    def settle(self, failed: bool) -> None:
        self.leave(failed)
        if not failed and not self._failed and self._request is None:
            self._request = self._session.request("group", self._id)

    def compute(self) -> dict[str, Any]:
        call = f'group("{self._id.path}").compute()'
        if self.is_open:
            raise RuntimeError(f"{call} was called inside the group. Call it after the with block.")
        if self._failed:
            raise RuntimeError(f"{call} has no result: the group was left by an exception.")
        session = self._session
        if self._request is None:
            if session.closed:
                raise RuntimeError(f"{call} has no result: its run has ended. Call it earlier.")
            self._request = session.request("group", self._id)
        try:
            answer = session.answer(call, *self._request, cure="group")
        except BaseException:
            if not self._request[1].done.is_set():
                self._request = None
            raise
        self._release()
        return capture.computed(answer.values)


class Group:
    """What `group` returns. It may be entered again, and then stands for the newest time."""

    def __init__(self, name: str, local: bool, divert: bool) -> None:
        self._arguments = (name, local, divert)
        self._visit: _GroupVisit | None = None

    @outside_graph
    def __enter__(self) -> Self:
        try:
            if self._visit is not None and self._visit.is_open:
                raise ValueError("this group object is already entered. Call group() again.")
            self._visit = _GroupVisit(*self._arguments)
        except (TypeError, ValueError) as error:
            raise named(error, "group", self._arguments[0]) from None
        try:
            self._visit.enter()
            return self
        except BaseException:
            self._leave(failed=True)
            raise

    @outside_graph
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._leave(failed=kind is not None)
        except BaseException:  # Ctrl-C must not leave this thread in the group.
            self._leave(failed=kind is not None)
            raise

    def _leave(self, failed: bool) -> None:
        if self._visit is not None:
            self._visit.leave(failed)

    @outside_graph
    def compute(self) -> dict[str, Any]:
        """Wait until every rank has left the group, and return its values by their bare names."""
        if self._visit is None:
            raise RuntimeError("group(...).compute() needs the group to be entered: use `with`.")
        return self._visit.compute()


@contextlib.contextmanager
def discarding(name: str) -> Iterator[None]:
    """Divert this thread's `log_*` calls into a local group that stores nothing."""
    entered = Group(name, local=True, divert=True).__enter__()
    try:
        yield
    finally:
        entered.__exit__(Exception, None, None)


def group(name: str, *, local: bool = False, divert: bool = True) -> Group:
    """Return a context manager that diverts this thread's `log_*` calls into separate meters.

    When every rank has left it, the result is stored as `<name>/<metric>`. Leaving never waits.
    With `divert=False` the enclosing run or group gets the values too. `local=True` is for a group
    that only this rank enters.
    """
    return Group(name, local, divert)
