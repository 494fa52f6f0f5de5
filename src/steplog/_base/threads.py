"""Waiting and waking that a signal cannot break.

A signal handler runs on the main thread between any two calls, and may raise or wait there.
`threading.Event` then stays locked, so that whoever sets it hangs. `queue.SimpleQueue.get` can
miss its deadline on CPython 3.11, and then never returns. So these are built on bare locks, and
none is ever held while Python code runs.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable


class Flag:
    """Set once, by any thread."""

    def __init__(self) -> None:
        self._is_set = False
        self._bells: list[Bell] = []

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        self._is_set = True
        for bell in list(self._bells):
            bell.ring()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it is set, or for `timeout` seconds; say whether it is."""
        self._bells.append(bell := Bell())
        try:
            return self._is_set or bell.wait(timeout) or self._is_set
        finally:
            self._bells.remove(bell)


class Bell:
    """Wakes the one thread that waits for it. A ring is kept until then."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105 (`suppress` would cost each step more than all the rest of this)
            self._silent.release()
        except RuntimeError:  # It is ringing already.
            pass

    def wait(self, timeout: float | None = None) -> bool:
        return self._silent.acquire(timeout=-1 if timeout is None else max(timeout, 0))


def is_ours() -> bool:
    """Say whether steplog started this thread."""
    return threading.current_thread().name.startswith("steplog")


def start(name: str, function: Callable[[], object]) -> threading.Thread | None:
    """Run `function` on a daemon thread. At exit, where Python 3.12 starts none, run it here."""
    thread = threading.Thread(target=function, name=f"steplog-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        function()
        return None
    return thread


def uninterrupted(name: str, function: Callable[[], object]) -> None:
    """Run `function` where no signal handler does, and wait: Ctrl-C ends only the wait."""
    done, errors = Flag(), []

    def run() -> None:
        try:
            function()
        except Exception as error:
            errors.append(error)
        finally:
            done.set()

    start(name, run)
    done.wait()
    if errors:
        raise errors.pop()


class Errands:
    """Makes calls that may block, in order, on a thread that lives while there are any."""

    def __init__(self, name: str, patience: float, limit: int) -> None:
        """Beyond `limit` waiting calls, the oldest is forgotten."""
        self._name, self._patience = name, patience
        self._calls: deque[tuple[Callable[[], object], Flag]] = deque(maxlen=limit)
        self._turn = threading.Lock()
        self._stuck = False

    def run(self, call: Callable[[], object]) -> None:
        """Make the call, and wait for it a little, unless an earlier one is still blocked."""
        if threading.current_thread().name == f"steplog-{self._name}":
            call()
            return
        self._calls.append((call, done := Flag()))
        if not self._turn.locked():
            start(self._name, self._serve)
        if not self._stuck:
            self._stuck = not done.wait(self._patience)

    def _serve(self) -> None:
        while self._calls and self._turn.acquire(blocking=False):
            with contextlib.suppress(Exception):
                call, done = self._calls.popleft()
                try:
                    call()
                finally:
                    done.set()
            self._stuck &= bool(self._calls)
            self._turn.release()
