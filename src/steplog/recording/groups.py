"""`group`: diverting a thread's values into meters of their own, such as for validation."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from steplog import ranks
from steplog.merging.folder import Open
from steplog.merging.messages import GroupId, Left, Release
from steplog.recording import process, scope, values
from steplog.recording.books import Book
from steplog.recording.names import Claims, check_name, named
from steplog.recording.scope import Frame, thread
from steplog.recording.session import Session
from steplog.recording.stream import END
from steplog.recording.tracing import outside_graph
from steplog.recording.waiting import Waiter

_TIMEOUT = 600.0
#: Set while older weights are evaluated: the step at which groups are stored.
stored_at = ContextVar[int | None]("stored_at", default=None)
#: The sessions of groups that are entered with no run open: shared with other ranks, and local.
_without_run: dict[bool, Session] = {}


def _session_without_run(local: bool) -> Session:
    local = local or ranks.get_world_size() == 1
    with process.lock:
        session = _without_run.get(local)
        if session is not None and not session.closed and not local:
            link, now = session.bind().link, ranks.find_link()
            if now is not None and now is not link:  # The process group has been made anew.
                _close(session, None)
        if session is None or session.closed:
            session = Session(is_run=False, local=local, log_every=1, timeout=_TIMEOUT)
            _without_run[local] = session
            process.close_at_exit(session, lambda error: _close(session, error, exiting=True))
            session.bind()
        return session


def _close(session: Session, error: BaseException | None, *, exiting: bool = False) -> None:
    process.closed(session)
    if exiting:  # Nobody is left to read a result.
        for entry in list(session.entries):
            if isinstance(entry, _Entry) and not entry.is_open:
                session.entries.discard(entry)
    session.close(error)


class _Entry:
    """One time in a group. Rank 0 keeps the result for as long as this object may ask for it."""

    def __init__(self, name: str, local: bool, divert: bool) -> None:
        """Changes nothing that `leave` would have to undo."""
        frames = scope.frames()
        outer = frames[-1] if frames else None
        self._session = session = outer.session if outer else _session_without_run(local)
        local = local or bool(outer and outer.local)
        prefix = outer.book.prefix if outer else ""
        path = prefix + check_name(name, prefix)
        self._id = GroupId(path, 0, session.bind().rank if local else -1)
        claims = outer.book.claims if outer else Claims()
        self._book = Book(next(session.book_numbers), path, session.stream, claims)
        fed = scope.current() if divert else None
        self._stopped = [book for book in fed.books if book.runs_here()] if fed else []
        self._frame = Frame(session, self._book, divert, local)
        self._frames = thread.frames
        self.is_open = False
        self._failed = True  # until it has been left in good order
        self._request: tuple[str, Waiter] | None = None

    def enter(self) -> None:
        session, key = self._session, (self._id.path, self._frame.local)
        counts, entries = session.group_counts, session.stream.entries
        with session.lock:
            session.entries.add(self)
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
            answer = session.wait(call, *self._request, cure="group")
        except BaseException:
            if not self._request[1].done.is_set():
                self._request = None
            raise
        self._release()
        return values.computed(answer.values)


class Group:
    """What `group` returns. It may be entered again, and then stands for the newest time."""

    def __init__(self, name: str, local: bool, divert: bool) -> None:
        self._arguments = (name, local, divert)
        self._entry: _Entry | None = None

    @outside_graph
    def __enter__(self) -> Self:
        try:
            if self._entry is not None and self._entry.is_open:
                raise ValueError("this group object is already entered. Call group() again.")
            self._entry = _Entry(*self._arguments)
        except (TypeError, ValueError) as error:
            raise named(error, "group", self._arguments[0]) from None
        try:
            self._entry.enter()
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
        if self._entry is not None:
            self._entry.leave(failed)

    @outside_graph
    def compute(self) -> dict[str, Any]:
        """Wait until every rank has left the group, and return its values by their bare names."""
        if self._entry is None:
            raise RuntimeError("group(...).compute() needs the group to be entered: use `with`.")
        return self._entry.compute()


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
