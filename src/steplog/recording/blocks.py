"""Many values under fixed names, captured as one array. For steplog's own wide rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from operator import methodcaller
from typing import Any

from steplog import devices
from steplog.meters import Kind
from steplog.recording import recorder
from steplog.runtime.scope import Scope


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
