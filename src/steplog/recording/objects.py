"""The `log_*` functions that feed meter objects: distributions, gathers, and the user's own."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from steplog import devices, meters
from steplog.devices import Pending
from steplog.merging.reducer import Use
from steplog.meters import BaseMeter, Kind
from steplog.recording import capture, replicas, timers
from steplog.recording.compile.registry import functions
from steplog.recording.compile.tracing import in_graph
from steplog.recording.recorder import active, declare, evaluated, skips
from steplog.runtime.books import Live
from steplog.runtime.names import named
from steplog.runtime.scope import Scope
from steplog.runtime.stream import END, Later


def _queue(
    scope: Scope, name: str, code: float, needs: list[Pending], call: Callable[[Any], object]
) -> None:
    """Have the worker make a call on a slot's meter, once `needs` have arrived."""
    use = Use(int(code), call)
    scope.session.stream.push(Later(name, needs, lambda: use) if needs else use)


@in_graph
def log_distribution(
    name: str,
    value: Any,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log every element of an array into a histogram whose quantiles are within 1%."""
    if (scope := active("log_distribution")) is None:
        return

    def sample() -> None:
        _bin(scope, name, evaluated(value), round, reset, priority)

    if callable(value):
        declare(scope, Kind.DISTRIBUTION, name, round, reset, priority)
        if skips(scope, name, reset, sample):
            return
    sample()


def _bin(
    scope: Scope, name: str, array: Any, round: int | None, reset: bool, priority: float
) -> None:
    needs = []
    try:
        if devices.is_array(array):
            needs.append(devices.bin_values(array))
            scope = replicas.of_value(scope, array)
        else:
            binned = meters.DistributionMeter()
            binned.log(array)
    except (TypeError, ValueError) as error:
        raise named(error, "log_distribution", name) from None

    def add(meter: meters.DistributionMeter) -> None:
        if needs:
            meter._log_binned(*needs[0].result())
        else:
            meter.merge(vars(binned))

    codes = declare(scope, Kind.DISTRIBUTION, name, round, reset, priority)
    if math.prod(np.shape(array)):  # An empty array is no observation, and so gives no point.
        for code in codes:
            _queue(scope, name, code, needs, add)


@in_graph
def log_gathered(name: str, value: Any, reset: bool = True, priority: float = 100) -> None:
    """Collect plain data or arrays, which `compute()` returns as one list in rank order.

    Each call adds one item, with arrays as nested lists. Nothing is stored.
    """
    if (scope := active("log_gathered")) is None:
        return
    value = evaluated(value)
    needs: list[Pending] = []
    try:
        copy = capture.plain_snapshot(value, needs)
        scope = replicas.of_value(scope, value)
        codes = scope.codes(name, Kind.GATHER, None, reset, priority)
    except (TypeError, ValueError) as error:
        raise named(error, "log_gathered", name) from None
    session = scope.session  # which knows the rank by the time that the worker calls

    def add(meter: Any) -> None:
        meter.log(capture.arrived(copy), session.rank)

    for code in codes:
        _queue(scope, name, code, needs, add)


def _stopwatch(name: str, mode: str, **options: Any) -> None:
    if mode not in ("start", "end"):
        raise named(AssertionError('Unknown mode. Pass "start" or "end".'), "log_meter", name)
    (timers.log_event_start if mode == "start" else timers.log_event_end)(name, **options)


#: Built-in meters take the path of their own function, so that the two can share a name.
_BUILT_IN: dict[type, str] = {kind.meter: kind.function for kind in Kind}
_SPECIAL: dict[type, Callable[..., None]] = {
    meters.StopwatchMeter: _stopwatch,
    meters.GatherMeter: lambda name, value, round, **options: log_gathered(name, value, **options),
}


@in_graph
def log_meter(
    name: str,
    meter_factory: Callable[[], BaseMeter],
    reset: bool = True,
    priority: float = 100,
    force_log: bool = False,
    **kwargs: Any,
) -> None:
    """Call `log(**kwargs)` on the meter that `meter_factory()` makes for each step and rank.

    Callable arguments are lazy, unless `force_log`. If any argument holds a torch or JAX array,
    the call is made later, on the worker, with a copy on the host.
    """
    if (scope := active("log_meter")) is None:
        return
    try:
        meter = _new_meter(meter_factory)
        built_in = _SPECIAL.get(type(meter)) or functions.get(_BUILT_IN.get(type(meter), ""))
        arguments = _arguments(meter, kwargs) if built_in else ()
    except TypeError as error:
        raise named(error, "log_meter", name) from None
    if built_in is not None:
        arguments = tuple(map(evaluated, arguments)) if force_log else arguments
        built_in(name, *arguments, round=meter.round, reset=reset, priority=priority)
        return

    def sample() -> None:
        now = {key: evaluated(value) for key, value in kwargs.items()}
        try:
            _feed(scope, name, meter, meter_factory, reset, priority, now)
        except Exception as error:
            raise named(error, "log_meter", name)  # noqa: B904 (it is the same error)

    if not force_log and any(map(callable, kwargs.values())):
        try:
            _codes(scope, name, meter, reset, priority, kwargs)
        except (TypeError, ValueError) as error:
            raise named(error, "log_meter", name) from None
        if skips(scope, name, reset, sample):
            return
    sample()


def _new_meter(factory: Any) -> BaseMeter:
    meter = factory() if callable(factory) else None
    if not isinstance(meter, BaseMeter):
        raise TypeError(
            f"meter_factory must return a new BaseMeter, got {factory!r:.60}. Pass the class, or "
            "a lambda that calls it."
        )
    return meter


def _arguments(meter: BaseMeter, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    signature = inspect.signature(meter.log)
    try:
        return signature.bind(**kwargs).args
    except TypeError as error:
        expected = ", ".join(signature.parameters) or "no arguments"
        raise TypeError(f"{error}. {type(meter).__name__}.log takes: {expected}.") from None


def _codes(
    scope: Scope, name: str, fresh: BaseMeter, reset: bool, priority: float, kwargs: dict[str, Any]
) -> tuple[float, ...]:
    blueprint = ""
    if not (isinstance(name, str) and name in scope.declared):
        blueprint = meters.to_json(meters.blueprint(fresh))
        _arguments(fresh, kwargs)
    meter_class = meters.class_name(type(fresh))
    return scope.codes(name, Kind.CUSTOM, None, reset, priority, meter_class, blueprint)


def _feed(
    scope: Scope,
    name: str,
    fresh: BaseMeter,
    factory: Callable[[], BaseMeter],
    reset: bool,
    priority: float,
    kwargs: dict[str, Any],
) -> None:
    session = scope.session
    needs: list[Pending] = []
    kwargs = capture.snapshot(kwargs, needs)
    codes = _codes(scope, name, fresh, reset, priority, kwargs)
    # Under the lock, so that a step cannot end, and the worker read the meter, during the call.
    with session.lock:
        for position, (book, code) in enumerate(zip(scope.books, codes, strict=True)):
            old = live = book.live.get(code)
            if live is None or live.serial != session.serial:
                live = Live(factory() if position else fresh, session.serial)
                if old is not None:
                    if live.meter is old.meter:
                        raise TypeError("meter_factory must return a new meter on each call.")
                    old.meter._hand_over(live.meter)
            live.handed_over |= bool(needs)
            if not live.handed_over:
                live.meter.log(**kwargs)
            if live is not old:
                entry = session.stream.entry(Use(int(code), meter=live.meter))
                book.live[code], session.stream.entries[END] = live, entry
            if live.handed_over:
                _queue(scope, name, code, needs, partial(_log_later, kwargs))


def _log_later(kwargs: dict[str, Any], meter: BaseMeter) -> None:
    meter.log(**capture.arrived(kwargs))
