"""Many values under fixed names, captured as one array. For steplog's own wide rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

from steplog import devices
from steplog.meters import Kind
from steplog.recording import recorder
from steplog.runtime.scope import Replicas, Scope
from steplog.runtime.session import Session


class ValueBlock:
    """Costs the training thread one copy, whatever the number of names.

    Each element counts as a float with a weight of 1, logged by `kind`'s function.
    """

    def __init__(
        self, names: Iterable[str], kind: Kind = Kind.AVERAGE, priority: float = 100
    ) -> None:
        self._names, self._kind, self._priority = tuple(names), kind, priority
        #: The scope that was last logged into, and the names' codes for each of its books.
        self._declared: tuple[Scope | None, list[tuple[float, ...]]] = (None, [])

    def log(self, values: Any) -> None:
        """Log a torch or JAX array that has an element for each name, in their order."""
        names, kind = self._names, self._kind
        if tuple(values.shape) != (len(names),):
            raise ValueError(f"Expected shape ({len(names)},), got {tuple(values.shape)}.")
        if (scope := recorder.active(kind.function)) is None:
            return
        known, codes = self._declared
        if known is not scope:
            found = (recorder.declare(scope, kind, n, None, True, self._priority) for n in names)
            self._declared = scope, (codes := list(zip(*found, strict=True)))
        numbers = devices.Derived(methodcaller("tolist"), [devices.capture_array(values)])
        weight = math.nan if kind.summed else 1.0  # In a sum, that marks a float.
        for of_book in codes:
            scope.session.stream.push_all(names[0], of_book, numbers, weight)


class WeightedBlock:
    """Like `ValueBlock`, for values that the worker works out, each with a kind and a weight.

    They go to the run itself, whatever group is open. A weight of 0 leaves a value out.
    """

    def __init__(self, session: Session, kinds: Mapping[str, Kind], priority: float) -> None:
        """Declares the names, and raises if one of them means something else in this run."""
        scope = Scope(session, (session.book,), Replicas())
        self.session, self._first = session, next(iter(kinds))
        self._codes = [
            recorder.declare(scope, kind, name, None, True, priority)[0]
            for name, kind in kinds.items()
        ]

    def log(self, values_and_weights: devices.Pending) -> None:
        """Its result is two NumPy arrays, in the order of the names."""
        self.session.stream.push_all(self._first, self._codes, values_and_weights, None)
