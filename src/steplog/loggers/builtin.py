"""What steplog's loggers of files and of services share."""

import math
import operator
import threading
import time
from abc import abstractmethod
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

from steplog._base.escaping import encodable
from steplog._base.notices import Notices
from steplog.loggers.base import Logger, declarer
from steplog.values import Histogram, Image, Value, type_of

_OF_THREADS = (type(threading.RLock()), threading.Event, threading.local)


class _Delivery(threading.local):
    #: The time of the row that this thread is handing over, unless the user calls directly.
    time: float | None = None
    #: Whether this thread has handed rows over, and so wants to hear of errors.
    is_feed = False


class _New(NamedTuple):
    kind: type


class BuiltinLogger(Logger, protocol=2):
    """It never calls a method of protocol 2 on itself: a user's subclass may have that name."""

    def __init__(self) -> None:
        self._who = type(self).__name__
        self._delivery = _Delivery()
        self._said = Notices()

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        who, taken = self._who, declarer(self).value_types
        row = {encodable(name): _plain(who, name, x, taken) for name, x in metrics.items()}
        made = self._delivery.time
        self._take(row, operator.index(step), time.time() if made is None else made)

    @abstractmethod
    def _take(self, row: dict[str, Value], step: int, when: float) -> None:
        """Take a row as a run would have delivered it, whoever has called."""

    def log_row(self, metrics: dict[str, Any], step: int, wall_time: float) -> None:
        # By way of `log_metrics`, which a subclass may override to filter or rename.
        self._delivery.is_feed, self._delivery.time = True, wall_time
        try:
            self.log_metrics(metrics, step)
        finally:
            self._delivery.time = None

    def _say(self, cause: str, message: str) -> None:
        self._said.say(cause, f"{self._who} {message}")

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as for a rank that is spawned, gets new locks, events and thread-local values."""
        held = vars(self).items()
        return {name: _New(type(x)) if isinstance(x, _OF_THREADS) else x for name, x in held}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({n: x.kind() if isinstance(x, _New) else x for n, x in state.items()})


def _plain(who: str, name: str, value: Any, taken: tuple[type, ...]) -> Value:
    if type(value) in (float, int) or isinstance(value, Histogram | Image):
        return value
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, taken) and type_of(value):
        return value
    shape = getattr(value, "shape", None)
    number = value.item() if shape is not None and math.prod(shape) == 1 else value
    if isinstance(number, Integral):
        return int(number)
    if isinstance(number, Real | Decimal):
        return float(number)
    got = f"shape {tuple(shape)}" if shape else f"{value!r:.60}"
    raise TypeError(
        f"{who}.log_metrics: {name!r} must be a real scalar, a str, a Histogram or an "
        f"Image, got {got}. Reduce an array to one of these."
    )


def as_float(number: float) -> float:
    try:
        return float(number)
    except OverflowError:  # An integer may be too large for a float.
        return math.inf if number > 0 else -math.inf
