"""Saving the finished steps on SIGTERM and SIGINT, without changing what those signals do.

- A handler of the user's is wrapped: the steps are saved, and then it runs.
- With none, SIGTERM ends the process as ever, but only once the runs are closed (`sigterm`).
- With none, SIGINT raises KeyboardInterrupt, which closes a run as any exception does.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol

from steplog.recording.notices import general
from steplog.recording.sigterm import Watch


class Watched(Protocol):
    def _note_signal(self) -> None: ...
    def _terminate(self) -> None: ...


#: The process is dying of SIGTERM.
terminating = False
_CLOSER = "steplog-terminate"
_runs: list[Watched] = []
_watch: Watch | None = None
_lock = threading.RLock()
_fork_hooked = not hasattr(os, "register_at_fork")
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
                    run._note_signal()
            finally:
                self._saving = False
        return self.__wrapped__(number, frame)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def watch(run: Watched) -> None:
    """Look after `run`, under the handlers that are set now. Safe to repeat."""
    global _watch, _fork_hooked
    with _lock:
        if run not in _runs:
            _runs.append(run)
        if not _fork_hooked:
            _fork_hooked = True
            os.register_at_fork(
                before=_hold_back, after_in_parent=_let_through, after_in_child=_start_afresh
            )
        for number in (signal.SIGTERM, signal.SIGINT) if _on_main_thread() else ():
            handler = signal.getsignal(number)
            ours = isinstance(handler, _Wrapper) or handler is signal.default_int_handler
            # asyncio knows its own handlers by identity, and runs the user's from its loop.
            if callable(handler) and not ours and not _is_asyncios(handler):
                signal.signal(number, _Wrapper(handler))
        if _watch is not None and not _watch.in_place():
            _watch.stop()
            _watch = None
        if _watch is None:
            try:
                _watch = Watch.start(_close_all)
            except (OSError, RuntimeError) as error:
                general.say("sigterm", f"SIGTERM may lose the last steps, unwatched: {error}")


def _is_asyncios(handler: Any) -> bool:
    return str(getattr(getattr(handler, "func", handler), "__module__", "")).startswith("asyncio")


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
                signal.signal(number, handler.__wrapped__)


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
        run._terminate()


def stand_still() -> None:
    """If the process is dying, never return: without steplog this thread would be dead already."""
    while terminating and not threading.current_thread().name.startswith("steplog"):
        time.sleep(1)


def _hold_back() -> None:
    # A child that is terminated at birth would write to the parent's pipe, and so end the parent.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _let_through() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _start_afresh() -> None:
    global _watch, _lock, terminating
    _lock, terminating = threading.RLock(), False
    _runs.clear()
    if _watch is not None:
        _watch.stop()
        _watch = None
    _let_through()
