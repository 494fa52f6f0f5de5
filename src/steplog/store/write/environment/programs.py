"""Running other programs from a thread, in a process that may fork at any moment.

- `subprocess` waits until its pipes are closed, and a child that the training thread forks
  meanwhile keeps them open. Here a program's end is told by a line with its exit code.
- A script's `os.wait()` returns whichever child ends first. So the programs are children of one
  shell, which ends only when it is closed.
"""

from __future__ import annotations

import os
import select
import shlex
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from steplog._base.process import inheritable

_LOOK_EVERY = 0.05
_GRACE = 0.1  # Seconds in which a program must obey SIGTERM.
_CHUNK = 2**16


class Printout(NamedTuple):
    output: bytes
    errors: bytes
    code: int | None  # None if the program was stopped, as it had printed too much.


class Shell:
    """Starts when first asked. One thread uses it."""

    def __init__(self, env: Mapping[str, str], is_late: Callable[[], bool]) -> None:
        self._env, self._is_late = env, is_late
        self._pid: int | None = None
        #: Our ends of its input, its output, its errors and its exit codes.
        self._pipes: list[int] = []
        self._open = ExitStack()

    @property
    def is_open(self) -> bool:
        return self._pid is not None

    def ask(self, command: Sequence[str], limit: int) -> Printout:
        """Raises TimeoutError once it is late, and another OSError if the program cannot run."""
        if self._is_late():
            raise TimeoutError
        if not hasattr(os, "posix_spawn"):
            raise OSError("steplog starts no programs on this system")
        if (program := shutil.which(command[0], path=self._env.get("PATH"))) is None:
            raise FileNotFoundError("it is not on the PATH")
        line = f"trap : TERM; {shlex.join([program, *command[1:]])} </dev/null 3>&-; echo $? >&3\n"
        if self._pid is None:
            self._start()
        os.write(self._pipes[0], os.fsencode(line))
        output, errors, code = printed = bytearray(), bytearray(), bytearray()
        if self._read(printed, lambda: len(output) + len(errors) > limit or self._is_late()):
            return Printout(bytes(output), bytes(errors), int(code))
        self._interrupt()
        if len(output) + len(errors) <= limit:
            raise TimeoutError
        return Printout(bytes(output), bytes(errors), None)

    def close(self) -> None:
        pid, self._pid = self._pid, None
        with self._open, suppress(OSError):
            # The script may have reaped it, and then its number may be another's.
            if pid is not None and not os.waitpid(pid, os.WNOHANG)[0]:
                os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _start(self) -> None:
        with ExitStack() as passing:
            its_input, ours = os.pipe()
            self._pipes, its = [ours], [its_input]
            for end in (ours, its_input):  # While that one is open, a write brings no SIGPIPE.
                self._open.callback(os.close, end)
            for _ in range(3):
                ours, end = os.pipe()
                self._open.callback(os.close, ours)
                passing.callback(os.close, end)
                self._pipes.append(ours)
                its.append(end)
            self._pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-s", "steplog-environment"],
                self._env,
                file_actions=[
                    *[(os.POSIX_SPAWN_CLOSE, fd) for fd in inheritable()],
                    *[(os.POSIX_SPAWN_DUP2, end, fd) for fd, end in enumerate(its)],
                ],
                setpgroup=0,
                setsigmask=(),
                setsigdef=[signal.SIGTERM, signal.SIGPIPE, signal.SIGCHLD],
            )

    def _read(self, printed: Sequence[bytearray], gives_up: Callable[[], bool]) -> bool:
        """Say whether the program has ended. Its code comes after all that it printed."""
        into, pipes = dict(zip(self._pipes[1:], printed, strict=True)), select.poll()
        for pipe in into:
            pipes.register(pipe, select.POLLIN)
        while (ready := pipes.poll(0 if printed[2] else 1000 * _LOOK_EVERY)) or not printed[2]:
            for pipe, _ in ready:
                if not (data := os.read(pipe, _CHUNK)):
                    self.close()
                    raise OSError("its shell was killed")
                into[pipe] += data
            if not printed[2] and gives_up():
                return False
        return True

    def _interrupt(self) -> None:
        """The shell outlives SIGTERM, and so leaves no program to an init that does not reap."""
        assert self._pid is not None
        until = time.monotonic() + _GRACE
        with suppress(OSError):
            os.killpg(self._pid, signal.SIGTERM)
            if self._read([bytearray() for _ in range(3)], lambda: time.monotonic() > until):
                return
        self.close()
