"""Catching a SIGTERM that has no handler, whatever the main thread is doing.

A Python handler would not run while the main thread is in native code, and other libraries would
take it for the user's and call it from theirs. So `faulthandler` catches the signal in C, unseen by
`signal.getsignal`, and writes to a socket. A later `signal.signal` simply replaces it. Two parties
watch the socket's other end:

- a thread, which closes the runs and then lets the signal take its default course;
- a shell, which kills the process a little later, in case native code never lets go of the GIL.
  It is this process's own child, and is reaped when the watch ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from steplog._base.process import inheritable

_CLOSE_SECONDS = 3.7
_KILL_SECONDS = 4
_UNSET = object()
#: `read` and `echo` fail once this process has ended. SIGALRM to the shell's group calls it off.
_WATCHDOG = """trap '' TERM INT HUP; trap exit ALRM
read -r line && sleep "$1" && echo && kill -KILL "$2"
"""


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None)  # Keeps the GIL, which the worker would have to win back.


def _action() -> ctypes.Array[ctypes.c_void_p]:
    """Return SIGTERM's `struct sigaction`. It begins with the handler, which is None by default."""
    action = (ctypes.c_void_p * 64)()
    _libc().sigaction(signal.SIGTERM, None, action)
    return action


def has_default_action() -> bool:
    """Say whether SIGTERM would end this process: it has no handler, not even a native one."""
    # Process 1 ignores a SIGTERM that has no handler.
    return os.name == "posix" and os.getpid() != 1 and _action()[0] is None


class Watch:
    """Stands where SIGTERM's default action was. `stop` undoes as much as `start` has done."""

    def __init__(self, close: Callable[[float], None]) -> None:
        self._pid = os.getpid()
        self._signal, self._signalled = socket.socketpair()
        self._signal.setblocking(False)  # A long stack must not stall the handler.
        self._signalled.setblocking(True)
        self._watchdog: int | None = None
        self._handler: object = _UNSET
        self._thread = threading.Thread(
            target=self._wait, args=(close,), name="steplog-sigterm", daemon=True
        )

    def start(self) -> None:
        with contextlib.suppress(OSError):  # With no shell, the launcher's SIGKILL has to do.
            self._watchdog = self._start_watchdog()
        self._thread.start()
        faulthandler.unregister(signal.SIGTERM)  # It would not install its handler a second time.
        self._register(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []))
        self._handler = _action()[0]

    def _register(self, any_thread: bool) -> None:
        # Walking the stack of a thread that runs or ends meanwhile can crash. But with only its own
        # stack to show, a thread without Python would write nothing. The main thread gets the
        # signal unless it blocks it.
        faulthandler.register(signal.SIGTERM, self._signal.fileno(), all_threads=any_thread)

    def expect_on_any_thread(self, expected: bool) -> None:
        """Say whether the main thread is blocking the signal."""
        if self.in_place():
            self._register(expected)

    def _start_watchdog(self) -> int:
        return os.posix_spawn(
            "/bin/sh",
            ["sh", "-c", _WATCHDOG, "steplog-watchdog", str(_KILL_SECONDS), str(self._pid)],
            {"PATH": os.environ.get("PATH", os.defpath)},
            file_actions=[
                *[(os.POSIX_SPAWN_DUP2, self._signalled.fileno(), fd) for fd in (0, 1)],
                (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                *[(os.POSIX_SPAWN_CLOSE, fd) for fd in inheritable()],
            ],
            setpgroup=0,
            setsigmask=(),
            setsigdef=[signal.SIGALRM],
        )

    def _end_watchdog(self) -> None:
        shell, self._watchdog = self._watchdog, None
        # The program may have reaped it, and then its number may be another's.
        with contextlib.suppress(OSError):
            if shell is not None and not os.waitpid(shell, os.WNOHANG)[0]:
                os.killpg(shell, signal.SIGALRM)
                os.killpg(shell, signal.SIGCONT)
                os.waitpid(shell, 0)

    def in_place(self) -> bool:
        return bool(_action()[0] == self._handler)

    def _wait(self, close: Callable[[float], None]) -> None:
        # Nothing is taken, so the shell sees its line too. It takes one line of several.
        if not self._signalled.recv(1, socket.MSG_PEEK):
            return
        try:
            close(_CLOSE_SECONDS)
            self._end_watchdog()
        finally:
            _libc().signal(signal.SIGTERM, None)
            os.kill(self._pid, signal.SIGTERM)
            time.sleep(_KILL_SECONDS)

    def stop(self) -> None:
        """Put the default action back, unless a handler has been set since. Also after a fork.

        Safe to repeat.
        """
        replaced = None if self.in_place() or self._handler is _UNSET else _action()
        faulthandler.unregister(signal.SIGTERM)
        if replaced is not None:
            _libc().sigaction(signal.SIGTERM, replaced, None)
        if self._pid == os.getpid():
            with contextlib.suppress(OSError):
                self._signal.shutdown(socket.SHUT_WR)
            if self._thread.is_alive():
                self._thread.join()  # If the signal has just come, the process ends here.
            self._end_watchdog()
        self._signal.close()
        self._signalled.close()
