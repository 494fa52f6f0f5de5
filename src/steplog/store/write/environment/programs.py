"""Asking another program, from a thread, in a process that may fork at any moment.

`subprocess` waits until its pipes are closed, and a child that the training thread forks meanwhile
keeps them open. So this waits for the program's exit instead.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from steplog._base.process import inheritable

_UNKNOWN_CODE = 256
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
_CHUNK = 2**16


class Printout(NamedTuple):
    output: bytes
    errors: bytes
    code: int | None  # None if the program was stopped, as it had printed too much.

    @property
    def failed(self) -> bool:
        return bool(self.errors if self.code == _UNKNOWN_CODE else self.code)


def ask_program(
    command: Sequence[str], env: Mapping[str, str], limit: int, is_late: Callable[[], bool]
) -> Printout:
    """Raises TimeoutError once `is_late()`, and another OSError if the program cannot start."""
    if is_late():
        raise TimeoutError
    if not hasattr(os, "posix_spawn"):
        raise OSError("steplog starts no programs on this system")
    if (program := shutil.which(command[0])) is None:
        raise FileNotFoundError("it is not on the PATH")
    with ExitStack() as reading:
        with ExitStack() as writing:
            (output, its_output), (errors, its_errors) = (_pipe(reading, writing) for _ in range(2))
            actions = [
                (os.POSIX_SPAWN_DUP2, its_output, 1),
                (os.POSIX_SPAWN_DUP2, its_errors, 2),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                *[(os.POSIX_SPAWN_CLOSE, fd) for fd in inheritable()],
            ]
            pid = os.posix_spawn(
                program,
                [*command],
                env,
                file_actions=actions,
                setpgroup=0,
                setsigdef=[signal.SIGPIPE],
            )
        printed = {output: bytearray(), errors: bytearray()}
        try:
            code = _follow(pid, printed, limit, is_late)
        finally:
            _stop(pid)
        return Printout(bytes(printed[output]), bytes(printed[errors]), code)


def _pipe(reading: ExitStack, writing: ExitStack) -> tuple[int, int]:
    ours, its = os.pipe()
    reading.callback(os.close, ours)
    writing.callback(os.close, its)
    return ours, its


def _follow(
    pid: int, printed: dict[int, bytearray], limit: int, is_late: Callable[[], bool]
) -> int | None:
    pipes, code, pause = select.poll(), None, _SHORTEST_PAUSE
    for pipe in printed:
        pipes.register(pipe, select.POLLIN)
    while sum(map(len, printed.values())) <= limit:
        ready = pipes.poll(0 if code is not None else 1000 * pause)
        for pipe, _ in ready:
            printed[pipe] += (data := os.read(pipe, _CHUNK))
            if not data:
                pipes.unregister(pipe)
        if code is None:
            code = _exit_code(pid)
            if code is None and is_late():
                raise TimeoutError
        elif not ready:
            return code
        pause = _SHORTEST_PAUSE if ready else min(2 * pause, _LONGEST_PAUSE)
    return None


def _exit_code(pid: int) -> int | None:
    try:
        ended, status = os.waitpid(pid, os.WNOHANG)
    except ChildProcessError:  # The script ignores SIGCHLD, or has reaped it.
        return _UNKNOWN_CODE
    return os.waitstatus_to_exitcode(status) if ended else None


def _stop(pid: int) -> None:
    with suppress(OSError):
        if _exit_code(pid) is None:
            os.killpg(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
