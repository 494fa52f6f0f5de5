"""Learning that `sys.exit("diverged")` is what ends the process.

Python keeps an uncaught exception for exit hooks to see, in `sys.last_value`, but not a
`SystemExit`. So while a drop-in's run is open, `sys.exit` and `exit` raise a subclass that puts
itself there when the interpreter asks for its code. One that is caught leaves no trace.
"""

from __future__ import annotations

import builtins
import sys
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

_PLACES = ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))


class _NoticedExit(SystemExit):
    #: Where it was raised. The interpreter has dropped `__traceback__` by the time that it asks.
    stack: TracebackType | None = None

    def __getattribute__(self, name: str) -> Any:
        # With no Python code below, it is the interpreter that asks, to exit with the answer.
        if name == "code" and sys._getframe().f_back is None:
            sys.last_value = plain(self)
        return super().__getattribute__(name)


def plain(error: BaseException | None) -> BaseException | None:
    """The exception as it would be without this module, for the run's error."""
    if not isinstance(error, _NoticedExit):
        return error
    ordinary = SystemExit(error.code).with_traceback(error.stack)
    ordinary.__context__ = error.__context__
    return ordinary


class _ExitWrapper:
    def __init__(self, function: Callable[..., NoReturn]) -> None:
        self.__wrapped__ = function

    def __call__(self, *arguments: Any, **named: Any) -> NoReturn:
        try:
            self.__wrapped__(*arguments, **named)
        except SystemExit as stopping:
            if not stopping.code or threading.current_thread() is not threading.main_thread():
                raise
            code = stopping.code
        noticed = _NoticedExit(code)
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            noticed.stack = TracebackType(noticed.stack, frame, frame.f_lasti, line)
        raise noticed

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def watch_exits() -> None:
    """Safe to repeat."""
    for module, name in _PLACES:
        function = getattr(module, name, None)
        if callable(function) and not isinstance(function, _ExitWrapper):
            setattr(module, name, _ExitWrapper(function))


def stop_watching_exits() -> None:
    for module, name in _PLACES:
        if isinstance(wrapper := getattr(module, name, None), _ExitWrapper):
            setattr(module, name, wrapper.__wrapped__)
