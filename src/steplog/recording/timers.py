"""The `log_*` functions that read a clock. Each finished interval is logged, in milliseconds."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from typing_extensions import Self

from steplog import devices
from steplog.meters import Kind
from steplog.recording.compile.tracing import in_graph, outside_graph
from steplog.recording.recorder import ONE, active, append, declare
from steplog.runtime.names import named


class NeverStartedError(AssertionError, ValueError):
    """An end without a start: the `StopwatchMeter`'s assertion, and a bad call like any other."""


@outside_graph
def log_event_start(
    name: str, round: int | None = None, reset: bool = True, priority: float = 100
) -> None:
    """Start an interval, which may end in a later step. Starting again forgets the first start."""
    if (scope := active("log_event_start")) is not None:
        declare(scope, Kind.STOPWATCH, name, round, reset, priority, "log_event_start")
        scope.books[-1].timers[name] = time.perf_counter_ns()


@outside_graph
def log_event_end(
    name: str, round: int | None = None, reset: bool = True, priority: float = 100
) -> None:
    """End an interval, and log the mean milliseconds per interval."""
    now = time.perf_counter_ns()
    if (scope := active("log_event_end")) is None:
        return
    timers = scope.books[-1].timers
    if isinstance(name, str) and name not in timers:
        error = NeverStartedError(
            "Stopwatch was never started. Call log_event_start first, in the same run or group."
        )
        raise named(error, "log_event_end", name)
    codes = declare(scope, Kind.STOPWATCH, name, round, reset, priority, "log_event_end")
    append(scope, name, codes, (now - timers.pop(name)) / 1e6, ONE)


@in_graph
def log_event_occurence(
    name: str, round: int | None = None, reset: bool = True, priority: float = 100
) -> None:
    """Log the mean milliseconds between calls. The first call only starts the clock."""
    if (scope := active("log_event_occurence")) is None:
        return
    codes = declare(scope, Kind.FREQUENCY, name, round, reset, priority)
    book = scope.books[-1]
    last, book.timers[name] = book.timers.get(name), (now := book.clock())
    if last is not None:
        append(scope, name, codes, (now - last) / 1e6, ONE)


log_event_occurrence = log_event_occurence


class _Timed(ContextDecorator):
    def __init__(self, name: str, device: Any) -> None:
        self._name = name
        self._device = device
        self._finish: list[Callable[[], None] | None] = []

    def _recreate_cm(self) -> Self:
        return type(self)(self._name, self._device)  # a decorated function may run on any thread

    @outside_graph
    def __enter__(self) -> None:
        name = self._name
        if (scope := active("timed")) is None:
            self._finish.append(None)
            return
        codes = declare(scope, Kind.STOPWATCH, name, None, True, 100)
        try:
            stop = devices.start_timer(self._device)
        except (TypeError, ValueError) as error:
            raise named(error, "timed", name) from None

        def finish() -> None:
            if not (scope.session.closed or any(book.retired for book in scope.books)):
                append(scope, name, codes, stop(), ONE)

        self._finish.append(finish)

    @outside_graph
    def __exit__(self, *error: object) -> None:
        if (finish := self._finish.pop()) is not None:
            finish()


def timed(name: str, device: Any = None) -> _Timed:
    """Return a context manager that logs the mean milliseconds that its block takes.

    Given a CUDA device, that is the time on its current stream, and nothing waits for it.
    """
    return _Timed(name, device)
