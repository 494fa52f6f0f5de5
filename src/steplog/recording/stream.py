"""The list that a rank's threads append to and the worker drains. `merging.folder` has its layout.

No lock is taken: `list.extend` of a tuple, slicing, and deleting a prefix are each atomic, and
only one thread drains at a time. A signal handler or a finalizer may therefore append too.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steplog.devices import Pending
from steplog.merging.cells import Floats, addend
from steplog.merging.folder import Event
from steplog.merging.outputs import Warn

Number: TypeAlias = int | float


class Awaited:
    """A logged value whose number or weight is still on its way from a device."""

    __slots__ = ("code", "name", "value", "weight")

    def __init__(
        self, name: str, code: float, value: Number | Pending, weight: Number | Pending | None
    ) -> None:
        """`weight` is None for a sum."""
        self.name = name
        self.code = code
        self.value = value
        self.weight = weight

    def resolve(self) -> tuple[float, float, float] | None:
        value, weight = self.value, self.weight
        if isinstance(value, Pending):
            if not value.ready():
                return None
            value = value.result()
        if weight is None:
            return self.code, *addend(value)
        if isinstance(weight, Pending):
            if not weight.ready():
                return None
            if (weight := weight.result()) < 0:
                raise ValueError(f"its weight is negative ({weight})")
        return self.code, value, weight


class Later:
    """An event that can be made once some values have arrived from their devices."""

    __slots__ = ("make", "name", "needs")

    def __init__(self, name: str, needs: list[Pending], make: Callable[[], Event]) -> None:
        self.name = name
        self.needs = needs
        self.make = make

    def resolve(self) -> Event | None:
        return self.make() if all(need.ready() for need in self.needs) else None


class Stream:
    """All that one rank logs to one run, in order."""

    def __init__(self, warn: Warn) -> None:
        self.entries: list[Any] = []
        self._events: dict[int, Event | Awaited | Later] = {}
        self._tickets = itertools.count()
        self._warn = warn
        #: Nobody drains this stream any more.
        self.abandoned = False
        #: When the worker began the round that it is in, or 0 between rounds.
        self.busy_since = 0.0

    def push(self, event: Event | Awaited | Later) -> None:
        ticket = next(self._tickets)
        self._events[ticket] = event
        self.entries.extend((0.0, ticket, 0.0))

    def discard(self) -> None:
        """Drop what is here. From now on, whoever ends a step should do so again."""
        self.abandoned = True
        self.entries.clear()
        self._events.clear()

    def drain(self, limit: int, *, impatient: bool = False) -> tuple[Floats, list[Event]]:
        """Remove up to `limit` entries, stopping before the first that awaits a device.

        If `impatient`, such entries are left out instead.
        """
        raw = self.entries[: 3 * limit]
        entries = np.fromiter(raw, np.float64, len(raw)).reshape(-1, 3)
        count = len(entries)
        events: list[Event] = []
        arrived: dict[int, tuple[float, float, float]] = {}
        lost = []
        for position in np.flatnonzero(entries[:, 0] == 0).tolist() if self._events else ():
            ticket = raw[3 * position + 1]
            event: Any = self._events[ticket]
            if isinstance(event, Awaited | Later):
                name = event.name
                try:
                    event = event.resolve()
                    if event is None and impatient:
                        raise TimeoutError("its device has not delivered it")
                except Exception as error:
                    self._warn(f"value {name}", f'A value of "{name}" is left out: {error}.')
                    lost.append(position)
                    del self._events[ticket]
                    continue
                if event is None:
                    count = position
                    break
            del self._events[ticket]
            if type(event) is tuple:
                arrived[position] = event
            else:
                events.append(event)
        del self.entries[: 3 * count]
        if arrived:
            entries[list(arrived)] = list(arrived.values())
        return (np.delete(entries[:count], lost, axis=0) if lost else entries[:count]), events
