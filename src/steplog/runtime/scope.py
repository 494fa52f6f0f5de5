"""Where this thread's `log_*` calls go right now.

Each thread caches a `Scope`. Whatever could change the answer (a run opening or closing, a fork)
marks every scope stale and empties its tables, so the fast path needs no check of its own.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import threading
import weakref
from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, NamedTuple

from steplog._base.process import at_fork
from steplog.merging.protocol.specs import Spec
from steplog.meters import Kind
from steplog.runtime.books import Book
from steplog.runtime.names import check_name
from steplog.runtime.session import Session


class Frame(NamedTuple):
    """A run that this thread opened (`book` is the run's), or a group that it is in."""

    session: Session
    book: Book
    divert: bool = True
    local: bool = False


class Declared(NamedTuple):
    """A declared name: its codes, one for each book that it feeds."""

    kind: Kind
    reset: bool
    meter_class: str
    codes: tuple[float, ...]


class Replicas(NamedTuple):
    """The ranks that hold the same data as this one, as `Spec` has them."""

    mask: int = 0
    nested: bool = False


class Scope:
    """The books that a thread's calls feed, innermost first."""

    __slots__ = (
        "__weakref__",
        "averages",
        "books",
        "declared",
        "extend",
        "in_group",
        "last_dict",
        "quick",
        "replicas",
        "session",
        "stale",
        "variants",
    )

    def __init__(self, session: Session, books: tuple[Book, ...], replicas: Replicas) -> None:
        self.session = session
        self.books = books
        self.replicas = replicas
        self.in_group = books[0].number > 0
        self.extend = session.stream.entries.extend
        self.declared: dict[str, Declared] = {}
        #: For the fast paths, of the names that feed a single book: each one's kind, `reset` and
        #: code; and the code of each plain average.
        self.quick: dict[str, tuple[Kind, bool, float]] = {}
        self.averages: dict[str, float] = {}
        #: The names that `log_dict` last found in `averages`, and their codes.
        self.last_dict: tuple[list[str], list[float]] = ([], [])
        #: This scope under each `replicated` block, kept since those are entered every step.
        self.variants: dict[Replicas, Scope] = {}
        self.stale = False
        with _lock:
            _scopes.add(self)

    def replicated(self, replicas: Replicas) -> Scope:
        if replicas not in self.variants:
            self.variants[replicas] = Scope(self.session, self.books, replicas)
        return self.variants[replicas]

    def codes(
        self,
        name: str,
        kind: Kind,
        round: int | None,
        reset: bool,
        priority: float,
        meter_class: str = "",
        blueprint: str = "",
    ) -> tuple[float, ...]:
        """Return a name's codes, declaring it on first use. Raises if it means something else."""
        known = self.declared.get(name) if type(name) is str else None
        if known is not None and known[:3] == (kind, reset, meter_class):
            return known.codes
        mask = self.replicas.mask
        spec = Spec(
            check_name(name),
            kind,
            *_check_options(round, reset, priority),
            meter_class,
            blueprint,
            mask.to_bytes((mask.bit_length() + 7) // 8, "little"),
            self.replicas.nested,
        )
        with self.session.lock:
            for book in self.books:
                book.check(spec)
            codes = tuple(book.declare(spec) for book in self.books)
        self.declared[spec.name] = Declared(kind, spec.reset, meter_class, codes)
        if len(codes) == 1:
            self.quick[spec.name] = (kind, spec.reset, codes[0])
            if kind is Kind.AVERAGE and spec.reset:
                self.averages[spec.name] = codes[0]
            if self.stale:  # since another thread has just closed the run
                self.expire()
        return codes

    def expire(self) -> None:
        self.stale = True
        self.quick.clear()
        self.averages.clear()


def _check_options(round: Any, reset: Any, priority: Any) -> tuple[int | None, bool, float]:
    if round is not None and not (isinstance(round, numbers.Integral) and abs(int(round)) < 400):
        raise TypeError(f"round must be a number of decimal places or None, got {round!r}.")
    if reset not in (True, False):
        raise TypeError(f"reset must be True or False, got {reset!r}.")
    if not isinstance(priority, numbers.Real) or math.isnan(priority):
        raise TypeError(f"priority must be a number, got {priority!r}.")
    return None if round is None else int(round), bool(reset), float(priority)


class _Nowhere:
    """Stands in for the scope of a thread that has yet to look for one."""

    stale = True
    quick = averages = MappingProxyType[str, Any]({})


class _Thread(threading.local):
    scope: Any = _Nowhere
    replicas = Replicas()

    def __init__(self) -> None:
        self.frames: list[Frame] = []


thread = _Thread()
#: The scope of every thread while they cannot differ: one run, and no group or `replicated` block.
#: Reading `thread` takes a quarter of the time of logging a float.
common: Any = None
_plain: Scope | None = None
_blocks: set[object] = set()
#: The main thread's scope again, for autograd's threads.
main: Any = _Nowhere
main_id = threading.main_thread().ident
_lock = threading.RLock()
_scopes: weakref.WeakSet[Scope] = weakref.WeakSet()
#: The open runs' frames: attaches first, then oldest first. Threads without a frame use the last.
_runs: list[Frame] = []
#: For each `shared_with_new_threads` block: its thread's frames, and the threads older than it.
_shared: dict[object, tuple[list[Frame], list[threading.Thread]]] = {}


@contextlib.contextmanager
def shared_with_new_threads() -> Iterator[None]:
    """Have the threads that start during the block log into this thread's groups."""
    key = object()
    _shared[key] = thread.frames, threading.enumerate()
    try:
        yield
    finally:
        del _shared[key]


def frames() -> list[Frame]:
    """Return this thread's current run, if any, and the groups that it has entered since."""
    own = thread.frames
    own[:] = [frame for frame in own if not frame.session.closed]
    for theirs, older in list(_shared.values()):
        if threading.current_thread() not in older and all(f.book.number for f in own):
            own = [frame for frame in (*theirs, *own) if not frame.session.closed]
            break
    start = len(own)
    while start and own[start - 1].book.number:
        start -= 1
    if groups := own[start:]:
        session = groups[0].session
        return [Frame(session, session.book), *groups] if session.plan.target else groups
    return own[-1:] or _runs[-1:]


def current() -> Scope | None:
    """Return this thread's scope, or None if no run and no group is open."""
    global _plain
    scope: Scope = thread.scope
    if not scope.stale:
        return scope
    with _lock:
        found = frames()
        if not found:
            return None
        books = []
        for frame in reversed(found):
            books.append(frame.book)
            if frame.divert:
                break
        scope = Scope(found[-1].session, tuple(books), thread.replicas)
        use(scope)
        if not scope.in_group and not scope.replicas.mask:
            _plain = scope
            _share()
    return scope


def enter_block(block: object) -> None:
    """Note that some thread enters a group or a `replicated` block."""
    with _lock:
        _blocks.add(block)
        _share()


def leave_block(block: object) -> None:
    """Safe to repeat."""
    with _lock:
        _blocks.discard(block)
        _share()


def _share() -> None:
    global common
    common = _plain if not _blocks and len(_runs) == 1 else None


def use(scope: Any) -> None:
    """Make `scope` this thread's."""
    global main
    thread.scope = scope
    if threading.get_ident() == main_id:
        main = scope


def forget() -> None:
    """Make this thread look for its scope again."""
    use(_Nowhere)


def _invalidate(book: Book | None = None) -> None:
    global _plain
    for scope in list(_scopes):
        if book is None or book in scope.books:
            scope.expire()
            _scopes.discard(scope)
    if _plain is not None and _plain.stale:
        _plain = None


def retire(book: Book) -> None:
    """Stop feeding the book of a group that has been left."""
    book.retired = True
    with _lock:
        _invalidate(book)


def open_run(session: Session) -> None:
    frame = Frame(session, session.book)
    with _lock:
        thread.frames.append(frame)
        _runs.append(frame)
        _invalidate()
        _share()


def open_attach(session: Session) -> bool:
    """Make an attach current, but for no thread that has opened a `Run`. Say if it is for this one.

    Threads that have opened neither still prefer a `Run`.
    """
    frame = Frame(session, session.book)
    with _lock:
        trainers = [each.session for each in _runs if not each.session.is_attach]
        if is_free := not any(own.session in trainers for own in thread.frames):
            thread.frames.append(frame)
        _runs.insert(len(_runs) - len(trainers), frame)
        _invalidate()
        _share()
    return is_free


def close(session: Session) -> None:
    with _lock:
        _runs[:] = [frame for frame in _runs if frame.session is not session]
        _invalidate()
        _share()


def _start_afresh() -> None:
    global _lock, main_id
    _lock, main_id = threading.RLock(), threading.get_ident()
    _runs.clear()
    _invalidate()
    forget()


at_fork(after_in_child=_start_afresh)


def current_run() -> Session | None:
    """Return this thread's run, or else the newest."""
    if len(runs := _runs[:]) == 1 and not _blocks:
        return runs[0].session
    found = [*frames()[:1], *_runs[-1:]]
    return next((frame.session for frame in found if frame.session.plan.target), None)
