"""The general path of every `log_*` call that takes scalars."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from steplog import devices
from steplog._base.notices import general
from steplog.devices import Pending, autograd
from steplog.merging.kernels.cells import LIMB, addend
from steplog.meters import Kind
from steplog.recording import capture, replicas
from steplog.recording.compile.registry import shield
from steplog.runtime import process
from steplog.runtime import scope as scopes
from steplog.runtime.names import named
from steplog.runtime.scope import Scope, current, thread
from steplog.runtime.shutdown import signals
from steplog.runtime.stream import NUMBERS, Awaited, Number, interleave

#: Skipped lazy calls kept in one step. Beyond these, only each name's last is.
_MAX_SKIPPED = 4096


def active(function: str) -> Scope | None:
    """Return this thread's scope, or None if the call is to do nothing."""
    if autograd.graph_task() != -1:
        if autograd.is_recomputing():
            return None
        if autograd.on_engine_thread() and not scopes.main.stale:
            main: Scope = scopes.main  # which is waiting in backward(), perhaps inside a group
            return main
    if thread.scope.stale:
        shield()
    scope = current()
    if scope is None and signals.terminating:
        signals.stand_still()
    elif scope is None and process.forked_from_run:
        general.say(
            f"forked {os.getpid()}",
            f"{function}() was called in a forked process, such as a DataLoader worker, and values "
            "logged there are not stored. Return them with the batch, and log them in the parent. "
            "Or, as in an actor, first call steplog.attach(dir, name) in this process.",
        )
    elif scope is None:
        general.say(
            "nothing open",
            f"{function}() was called with no Run and no group open, so it does nothing. Open a "
            "steplog.Run first. This is said once.",
        )
    return scope


def skips(scope: Scope, name: str, reset: bool, again: Callable[[], None]) -> bool:
    """Say whether a lazy value is passed over in this step. `again` logs it after all."""
    if not reset or scope.in_group or scope.session.samples():
        return False
    # Each micro-batch's call is kept, so that the sample is of the whole step.
    scope.session.skip(f"{min(len(scope.session.skipped), _MAX_SKIPPED)} {name}", again)
    return True


def record(
    kind: Kind,
    name: str,
    value: Any,
    weight: Any,
    round: int | None,
    reset: bool,
    priority: float,
) -> None:
    """Log a scalar, which may be lazy or on a device."""
    scope = thread.scope
    quick = scope.quick.get(name) if type(name) is str else None
    if (
        quick is not None
        and quick[0] is kind
        and quick[1] is reset
        and (weight is ONE or (type(weight) in NUMBERS and 0 <= weight < 1e300))
        and autograd.graph_task() == -1
    ):
        # A name that has been logged before, with a value that needs no conversion.
        sort, summed = type(value), kind.summed
        if sort is float:
            scope.extend((quick[2], value, math.nan if summed else weight))
            return
        if sort is int and -LIMB < value < LIMB:
            scope.extend((quick[2], value, 0.0 if summed else weight))
            return
        if (capture := devices.ordinary.get(sort)) is not None:
            try:
                number = capture(value)
            except TypeError as error:
                raise named(error, kind.function, name) from None
            scope.session.stream.push(Awaited(name, quick[2], number, None if summed else weight))
            return

    scope = active(kind.function)
    if scope is None:
        return
    if not (callable(value) or callable(weight)):
        _record(scope, kind, name, value, weight, round, reset, priority)
        return

    def sample() -> None:
        _record(scope, kind, name, evaluated(value), evaluated(weight), round, reset, priority)

    # First, so that a wrong name is refused in every step, and is never kept for later.
    declare(scope, kind, name, round, reset, priority)
    if not kind.sampled or not skips(scope, name, reset, sample):
        sample()


def evaluated(value: Any) -> Any:
    return autograd.call_lazy(value) if callable(value) else value


def declare(
    scope: Scope,
    kind: Kind,
    name: str,
    round: int | None,
    reset: bool,
    priority: float,
    function: str = "",
) -> tuple[float, ...]:
    """Return a name's codes; raise, naming the call, if the name means something else."""
    try:
        return scope.codes(name, kind, round, reset, priority)
    except (TypeError, ValueError) as error:
        raise named(error, function or kind.function, name) from None


def _record(
    scope: Scope,
    kind: Kind,
    name: str,
    value: Any,
    weight: Any,
    round: int | None,
    reset: bool,
    priority: float,
) -> None:
    try:
        number = capture.number(value)
        weight = weight if weight is ONE else capture.weight(weight)
        if isinstance(number, Pending):
            scope = replicas.of_value(scope, value)
        codes = scope.codes(name, kind, round, reset, priority)
    except (TypeError, ValueError) as error:
        raise named(error, kind.function, name) from None
    append(scope, name, codes, number, None if kind.summed else weight)


#: The default weight, which needs no checking.
ONE = 1.0


def append(
    scope: Scope,
    name: str,
    codes: tuple[float, ...],
    number: Number | Pending,
    weight: Number | Pending | None,
) -> None:
    """Add a captured value to the stream, once for each book. `weight` is None for a sum."""
    for code in codes:
        if isinstance(number, Pending) or isinstance(weight, Pending):
            scope.session.stream.push(Awaited(name, code, number, weight))
        elif weight is None:
            scope.extend((code, *addend(number)))
        else:
            scope.extend((code, number, weight))


def record_dict(metrics: Mapping[str, Any], weight: Any) -> None:
    """Log averages. If one item is refused, none is logged."""
    if type(metrics) is not dict and not isinstance(metrics, Mapping):
        raise TypeError(
            f"log_dict: expected a mapping of names to scalars, got {type(metrics).__name__}. "
            "For one value, call log_averaged(name, value)."
        )
    scope = active("log_dict")
    if scope is None or not metrics:
        return
    if weight is ONE and _record_familiar(scope, metrics, weight):
        return
    if not (callable(weight) or any(map(callable, metrics.values()))):
        _record_dict(scope, metrics, weight)
        return
    lazy = {name: value for name, value in metrics.items() if callable(weight) or callable(value)}
    for name in metrics:
        declare(scope, Kind.AVERAGE, name, None, True, 100, "log_dict")

    def sample(items: Mapping[str, Any]) -> None:
        now = {name: evaluated(value) for name, value in items.items()}
        _record_dict(scope, now, evaluated(weight))

    if not skips(scope, next(iter(lazy)), True, lambda: sample(lazy)):
        sample(metrics)
    elif plain := {name: value for name, value in metrics.items() if name not in lazy}:
        _record_dict(scope, plain, weight)


def _record_dict(scope: Scope, metrics: Mapping[str, Any], weight: Any) -> None:
    name = next(iter(metrics))
    try:
        captured = weight if weight is ONE else capture.weight(weight)
        if weight is not ONE and _record_familiar(scope, metrics, captured):
            return
        # Only their names: the tensors must not be kept until the worker comes.
        arrays = dict.fromkeys(name for name, value in metrics.items() if devices.is_array(value))
        together = None
        if arrays:
            try:
                together = devices.capture_scalars([metrics[name] for name in arrays])
            except TypeError:
                for name in arrays:  # One by one, to find the item to name.
                    capture.number(metrics[name])
                raise
        numbers: dict[str, Any] = {}
        for name, value in metrics.items():
            numbers[name] = None if name in arrays else capture.number(value)
        codes = []
        for name, value in metrics.items():
            own = replicas.of_value(scope, value) if name in arrays else scope
            codes.append(own.codes(name, Kind.AVERAGE, None, True, 100))
    except (TypeError, ValueError) as error:
        raise named(error, "log_dict", name) from None

    def in_order(results: Sequence[Number] = ()) -> list[Number]:
        return list((numbers | dict(zip(arrays, results, strict=True))).values())

    for of_book in zip(*codes, strict=True):
        if together is None and not isinstance(captured, Pending):
            scope.extend(interleave(of_book, in_order(), captured))
        else:
            values = devices.Derived(in_order, [together] if together else [])
            scope.session.stream.push_all(next(iter(numbers)), of_book, values, captured)


def _record_familiar(scope: Scope, metrics: Mapping[str, Any], weight: Number | Pending) -> bool:
    """Log names that have been logged before, if all are floats or all are ordinary tensors."""
    try:
        names, items = list(metrics), list(metrics.values())
        known, codes = scope.last_dict
        if names != known:
            codes = [scope.averages[name] for name in names]
            scope.last_dict = names, codes
        sorts = list(map(type, items))
        if sorts.count(float) == len(sorts) and type(weight) in NUMBERS:
            scope.extend(interleave(codes, items, weight))
        elif devices.ordinary.keys() >= set(sorts):
            numbers = devices.capture_scalars(items)
            scope.session.stream.push_all(names[0], codes, numbers, weight)
        else:
            return False
    except (KeyError, TypeError):
        return False
    return True
