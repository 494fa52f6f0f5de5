"""The `log_*` functions for scalars.

A value or weight is a number, a one-element array on any device, or a callable that returns one.
`round`, and `priority` (higher is listed first), are taken from a name's first use.
`reset=False` accumulates over the whole run instead of one window.
"""

from __future__ import annotations

from collections.abc import Mapping

from steplog.devices import autograd
from steplog.meters import DelayedScalar, Kind
from steplog.recording.compile.tracing import in_graph
from steplog.recording.recorder import ONE, record, record_dict
from steplog.runtime import scope as scopes
from steplog.runtime.stream import NUMBERS

# Read once, since reading a member of an enum is slow.
_AVERAGE, _EXPONENT, _STD, _LAST = Kind.AVERAGE, Kind.EXPONENT, Kind.STD, Kind.LAST
_SUM, _RATE, _MAX, _MIN, _NORM = Kind.SUM, Kind.RATE, Kind.MAX, Kind.MIN, Kind.NORM


@in_graph
def log_averaged(
    name: str,
    value: DelayedScalar,
    weight: DelayedScalar = ONE,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the weighted mean over all ranks, micro-batches and steps of a window."""
    if (
        type(value) is float
        and reset is True
        and autograd.graph_task() == -1
        and (weight is ONE or (type(weight) in NUMBERS and 0 <= weight < 1e300))  # type: ignore[operator]
    ):
        scope = scopes.common or scopes.thread.scope
        try:
            code = scope.averages[name]
        except (KeyError, TypeError):
            pass
        else:
            scope.extend((code, value, weight))
            return
    record(_AVERAGE, name, value, weight, round, reset, priority)


@in_graph
def log_averaged_exponent(
    name: str,
    value: DelayedScalar,
    weight: DelayedScalar = ONE,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the exponential of the weighted mean: perplexity, given the cross-entropy."""
    record(_EXPONENT, name, value, weight, round, reset, priority)


@in_graph
def log_std(
    name: str,
    value: DelayedScalar,
    weight: DelayedScalar = ONE,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the weighted population standard deviation of the values."""
    record(_STD, name, value, weight, round, reset, priority)


@in_graph
def log_summed(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the total. Integers stay exact."""
    record(_SUM, name, value, ONE, round, reset, priority)


@in_graph
def log_max(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the largest value."""
    record(_MAX, name, value, ONE, round, reset, priority)


@in_graph
def log_min(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the smallest value."""
    record(_MIN, name, value, ONE, round, reset, priority)


@in_graph
def log_last(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the newest value, averaged over the ranks that logged it in that step."""
    record(_LAST, name, value, ONE, round, reset, priority)


@in_graph
def log_sharded_norm(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Given each shard's L2 norm, log the whole's: the largest over a window's steps."""
    record(_NORM, name, value, ONE, round, reset, priority)


@in_graph
def log_rate(
    name: str,
    value: DelayedScalar,
    round: int | None = None,
    reset: bool = True,
    priority: float = 100,
) -> None:
    """Log the total over all ranks per second of rank 0's training time."""
    record(_RATE, name, value, ONE, round, reset, priority)


@in_graph
def log_dict(metrics: Mapping[str, DelayedScalar], weight: DelayedScalar = ONE) -> None:
    """Call `log_averaged` for each item, with one device copy for all."""
    record_dict(metrics, weight)
