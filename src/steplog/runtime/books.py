"""The training thread's record of where values go: a run's windows, or one entry into a group."""

from __future__ import annotations

import threading
import time

import msgspec
from msgspec.structs import replace

from steplog.merging.protocol.specs import Spec
from steplog.merging.reducer import SLOTS, Declare
from steplog.meters import BaseMeter
from steplog.runtime.names import Claims, check_name
from steplog.runtime.stream import END, Stream


class Live(msgspec.Struct):
    """The meter object that `log_meter` feeds during one step."""

    meter: BaseMeter
    serial: int
    #: The worker has calls to make on it, so later calls must queue behind those.
    handed_over: bool = False


class Book:
    """Declared meters, running timers, and a clock that stops while values are diverted."""

    def __init__(self, number: int, path: str, stream: Stream, claims: Claims) -> None:
        self.number = number
        self.prefix = f"{path}/" if path else ""
        self.claims = claims
        self.live: dict[float, Live] = {}
        #: By name: when a stopwatch started (real time), or an event last occurred (own clock).
        self.timers: dict[str, int] = {}
        #: The thread whose diverting groups stop the clock.
        self.owner = threading.get_ident()
        self.zero = time.perf_counter_ns()
        self.stopped_at: int | None = None
        #: Its group has been left.
        self.retired = False
        self._source = f'the group "{path}"' if path else "a log_* call"
        self._stream = stream
        self._codes: dict[tuple[str, bytes, bool], float] = {}
        self._last_code = float(number * SLOTS)

    def clock(self) -> int:
        """Return the nanoseconds that have counted for this book."""
        stopped_at = self.stopped_at
        return (time.perf_counter_ns() if stopped_at is None else stopped_at) - self.zero

    def runs_here(self) -> bool:
        """Say whether the clock runs, and is this thread's to stop."""
        return self.owner == threading.get_ident() and self.stopped_at is None

    def stop_clock(self) -> None:
        self.stopped_at = time.perf_counter_ns()

    def start_clock(self) -> None:
        if (stopped_at := self.stopped_at) is not None:
            self.zero, self.stopped_at = self.zero + time.perf_counter_ns() - stopped_at, None

    def _own(self, spec: Spec) -> Spec:
        # A group's meters end with the group, whatever `reset` says.
        return replace(spec, reset=True) if self.number and not spec.reset else spec

    def check(self, spec: Spec) -> None:
        """Raise if `declare` may not be called."""
        check_name(spec.name, self.prefix)
        self.claims.check(self.prefix + spec.name, self._source, self._own(spec).describe())

    def declare(self, spec: Spec) -> float:
        """Return the code that a meter's entries start with. Hold the session's lock."""
        identity = (spec.name, spec.replicas, spec.nested)
        if identity not in self._codes:
            spec = self._own(spec)
            self.claims.claim(self.prefix + spec.name, self._source, spec.describe())
            entries, entry = self._stream.entries, self._stream.entry(Declare(self.number, spec))
            code = self._last_code + 1
            self._codes[identity], self._last_code, entries[END] = code, code, entry
        return self._codes[identity]
