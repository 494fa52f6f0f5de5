"""Catching a SIGTERM that has no handler, whatever the main thread is doing.

A Python handler would not run while the main thread is in native code, and other libraries would
take it for the user's and call it from theirs. So `faulthandler` catches the signal in C, unseen by
`signal.getsignal`, and writes to a pipe. A later `signal.signal` simply replaces it. Two parties
watch the pipe:

- a thread, which closes the runs and then lets the signal take its default course;
- a shell, which kills the process a little later, in case native code never lets go of the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import os
import select
import signal
import threading
import time
from collections.abc import Callable

_CLOSE_SECONDS = 3.7
_KILL_SECONDS = 4
#: Descriptor 3 is the pipe. Descriptor 4 reaches its end when this process has ended or stopped
#: watching. The shell leaves its parent at once, so that nobody's `wait` finds it.
_WATCHDOG = """trap '' TERM INT HUP
(
  { read -r line <&3 && sleep "$1" && kill -KILL "$2"; } &
  read -r line <&4
  kill -KILL $!
) &"""


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.PyDLL(None)  # Keeps the GIL, which the worker would have to win back.


def _action() -> ctypes.Array[ctypes.c_void_p]:
    """Return SIGTERM's `struct sigaction`. It begins with the handler, which is None by default."""
    action = (ctypes.c_void_p * 64)()
    _libc().sigaction(signal.SIGTERM, None, action)
    return action


class Watch:
    """Stands where SIGTERM's default action was."""

    @classmethod
    def start(cls, close: Callable[[float], None]) -> Watch | None:
        """Return None if SIGTERM has a handler, in Python or in native code, or is ignored."""
        # Process 1 ignores a SIGTERM that has no handler.
        if os.name != "posix" or os.getpid() == 1 or _action()[0] is not None:
            return None
        return cls(close)

    def __init__(self, close: Callable[[float], None]) -> None:
        self._pid = os.getpid()
        self._signalled, self._signal = os.pipe()
        self._ended, self._alive = os.pipe()
        os.set_blocking(self._signal, False)  # A long stack must not stall the handler.
        with contextlib.suppress(OSError):  # With no shell, the launcher's SIGKILL has to do.
            self._start_watchdog()
        self._thread = threading.Thread(
            target=self._wait, args=(close,), name="steplog-sigterm", daemon=True
        )
        self._thread.start()
        faulthandler.unregister(signal.SIGTERM)  # It would not install its handler a second time.
        self._register(signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []))
        self._handler = _action()[0]

    def _register(self, any_thread: bool) -> None:
        # Walking the stack of a thread that runs or ends meanwhile can crash. But with only its own
        # stack to show, a thread without Python would write nothing. The main thread gets the
        # signal unless it blocks it.
        faulthandler.register(signal.SIGTERM, self._signal, all_threads=any_thread)

    def expect_on_any_thread(self, expected: bool) -> None:
        """Say whether the main thread is blocking the signal."""
        if self.in_place():
            self._register(expected)

    def _start_watchdog(self) -> None:
        import fcntl

        # Out of the way first, since one of the pipes may itself be descriptor 3 or 4.
        copies = [
            fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 10) for fd in (self._signalled, self._ended)
        ]
        try:
            shell = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", _WATCHDOG, "steplog-watchdog", str(_KILL_SECONDS), str(self._pid)],
                {"PATH": os.environ.get("PATH", os.defpath)},
                file_actions=[
                    *[(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)],
                    *[(os.POSIX_SPAWN_CLOSE, fd) for fd in _inheritable()],
                    *[(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate(copies, 3)],
                ],
            )
        finally:
            for fd in copies:
                os.close(fd)
        os.waitpid(shell, 0)

    def in_place(self) -> bool:
        return bool(_action()[0] == self._handler)

    def _wait(self, close: Callable[[float], None]) -> None:
        # Nothing is read, so the shell sees its line too. It takes one line of several.
        poll = select.poll()
        for fd in (self._signalled, self._ended):
            poll.register(fd, select.POLLIN)
        if not dict(poll.poll()).get(self._signalled, 0) & select.POLLIN:
            return
        try:
            close(_CLOSE_SECONDS)
        finally:
            _libc().signal(signal.SIGTERM, None)
            os.kill(self._pid, signal.SIGTERM)
            time.sleep(_KILL_SECONDS)

    def stop(self) -> None:
        """Put the default action back, unless a handler has been set since. Also after a fork."""
        replaced = None if self.in_place() else _action()
        faulthandler.unregister(signal.SIGTERM)
        if replaced is not None:
            _libc().sigaction(signal.SIGTERM, replaced, None)
        os.close(self._signal)
        if self._pid == os.getpid():
            self._thread.join()  # If the signal has just come, this is where the process ends.
        for fd in (self._alive, self._signalled, self._ended):
            os.close(fd)


def _inheritable() -> list[int]:
    """Return the descriptors that the shell would keep open, such as sockets of native code."""
    found = []
    for name in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if int(name) > 2 and os.get_inheritable(int(name)):
                found.append(int(name))
    return found
