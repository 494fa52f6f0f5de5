"""Saving the finished steps on SIGTERM and SIGINT, without changing what those signals do.

- A handler of the user's is wrapped: the steps are saved, and then it runs.
- With none, SIGTERM ends the process as ever, but only once the runs are closed (`sigterm`).
- With none, SIGINT raises KeyboardInterrupt, which closes a run as any exception does.

Only the main thread can wrap a handler, so the worker looks for new ones and `step()` wraps them.
"""

from __future__ import annotations

import contextlib
import operator
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from steplog._base.notices import general
from steplog._base.process import at_fork
from steplog.runtime.shutdown.sigterm import Watch, has_default_action


class Watched(Protocol):
    def note_signal(self) -> None: ...
    def outlive_signal(self) -> None: ...
    def call_attention(self) -> None: ...
    def terminate(self) -> None: ...


#: The process is dying of SIGTERM.
terminating = False
#: A handler has been set or removed since the last `watch`.
stale = False
_CLOSER = "steplog-terminate"
_seen: tuple[object, ...] = ()
_runs: list[Watched] = []
_watch: Watch | None = None
_lock = threading.RLock()
_fork_hooked = False
_forking = threading.local()


class _Wrapper:
    """Stands before a handler of the user's."""

    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.__wrapped__ = handler
        self._saving = False

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        if not self._saving:  # A second signal must not have to wait for the first.
            self._saving = True
            try:
                for run in list(_runs):
                    run.note_signal()
            finally:
                self._saving = False
        result = self.__wrapped__(number, frame)
        for run in list(_runs):
            run.outlive_signal()
        return result


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def watch(run: Watched) -> None:
    """Look after `run`, under the handlers that are set now. Safe to repeat."""
    global _watch, _fork_hooked, _seen, stale
    with _lock:
        if run not in _runs:
            _runs.append(run)
        if not _fork_hooked:
            _fork_hooked = True
            at_fork(before=_hold_back, after_in_parent=_let_through, after_in_child=_start_afresh)
        for number in (signal.SIGTERM, signal.SIGINT) if _on_main_thread() else ():
            handler = signal.getsignal(number)
            ours = isinstance(handler, _Wrapper) or handler is signal.default_int_handler
            # `asyncio.run` knows its handler by identity. What it does is to cancel the main task.
            if callable(handler) and not ours and _module(handler) != "asyncio.runners":
                _set(number, _Wrapper(handler), like=handler)
        if _watch is not None and not _watch.in_place():
            _watch.stop()
            _watch = None
        if _watch is None and has_default_action():
            try:
                _watch = Watch(_close_all)
                _watch.start()
            except (OSError, RuntimeError) as error:
                general.say("sigterm", f"SIGTERM may lose the last steps, unwatched: {error}")
        _seen, stale = _handlers(), False


def _module(handler: Any) -> object:
    return getattr(getattr(handler, "func", handler), "__module__", None)


def _set(number: int, handler: Callable[[int, FrameType | None], Any], like: object) -> None:
    signal.signal(number, handler)
    if _module(like) == "asyncio.unix_events":  # It has asked that system calls be restarted.
        signal.siginterrupt(number, False)


def _handlers() -> tuple[object, ...]:
    watch = _watch
    displaced = watch is not None and not watch.in_place()
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), displaced


def look_for_changes() -> None:
    """Have the next `step()` call `watch` if a handler has changed. Any thread may call this."""
    global stale
    if _runs and any(map(operator.is_not, _handlers(), _seen)):
        stale = True
        for run in list(_runs):
            run.call_attention()


def forget(run: Watched) -> None:
    """Stop looking after `run`; after the last one, put everything back."""
    global _watch
    with _lock:
        if run in _runs:
            _runs.remove(run)
        if _runs or terminating:
            return
        if _watch is not None:
            _watch.stop()
            _watch = None
        for number in (signal.SIGTERM, signal.SIGINT) if _on_main_thread() else ():
            if isinstance(handler := signal.getsignal(number), _Wrapper):
                _set(number, handler.__wrapped__, like=handler.__wrapped__)


def _close_all(seconds: float) -> None:
    global terminating
    terminating = True
    deadline = time.monotonic() + seconds
    closers = [
        threading.Thread(target=_close, args=(run,), name=_CLOSER, daemon=True) for run in _runs
    ]
    for closer in closers:
        closer.start()
    for closer in closers:
        closer.join(max(0.0, deadline - time.monotonic()))


def _close(run: Watched) -> None:
    with contextlib.suppress(Exception):
        run.terminate()


def stand_still() -> None:
    """If the process is dying, never return: without steplog this thread would be dead already."""
    while terminating and not threading.current_thread().name.startswith("steplog"):
        time.sleep(1)


def _hold_back() -> None:
    # A child that is terminated at birth would write to the parent's socket, and so end the parent.
    if _on_main_thread() and _watch is not None:
        _watch.expect_on_any_thread(True)
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)
    if _on_main_thread() and _watch is not None:
        _watch.expect_on_any_thread(signal.SIGTERM in _forking.mask)


def _start_afresh() -> None:
    global _watch, _lock, terminating
    _lock, terminating = threading.RLock(), False
    _runs.clear()
    if _watch is not None:
        _watch.stop()
        _watch = None
    _let_through()
