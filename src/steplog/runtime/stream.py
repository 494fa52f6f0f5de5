"""The list that a rank's threads append to and the worker drains. `merging.reducer` has its layout.

No lock is taken: `list.extend` of a tuple, slicing, and deleting a prefix are each atomic, and
only one thread drains at a time. A signal handler or a finalizer may therefore append too.

Some entries go with a change on the training thread's side, such as its step number, and Ctrl-C
must not part the two. CPython runs signal handlers only at calls and loops, so those places do both
in one assignment on one line: `self.step, entries[END] = step, entry`.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from steplog.devices import Pending
from steplog.merging.kernels.cells import addend
from steplog.merging.protocol.outputs import Warn
from steplog.merging.reducer import Event, Use
from steplog.runtime.worker.thread import worker

Number: TypeAlias = int | float
NUMBERS = frozenset({int, float})
#: Assigning to this slice of a list extends it, without a call.
END = slice(sys.maxsize, None)
#: Entries that `drain` may keep back until their step or their window has ended.
_MAX_KEPT = 4096


class Awaited:
    """Logged values whose numbers or weight are still on their way from a device."""

    __slots__ = ("code", "name", "value", "weight")

    def __init__(
        self,
        name: str,
        code: float | Sequence[float],
        value: Number | Pending,
        weight: Number | Pending | None,
    ) -> None:
        """`weight` is None for a sum. With a list of codes, `value` gives a list too.

        Or, without a weight, it gives two arrays: the values, and a weight for each.
        """
        self.name = name
        self.code = code
        self.value = value
        self.weight = weight

    def resolve(self) -> Sequence[Any] | None:
        """Return the entries, flat, once all has arrived."""
        value: Any = self.value
        weight = self.weight
        if type(value) not in NUMBERS:
            if not value.ready():
                return None
            value = value.result()
        if weight is None and isinstance(self.code, float):
            return self.code, *addend(value)
        if weight is None:
            entries: list[float] = np.array([self.code, *value]).T[value[1] != 0].ravel().tolist()
            return entries
        if not isinstance(weight, int | float):
            if not weight.ready():
                return None
            if (weight := weight.result()) < 0:
                raise ValueError(f"its weight is negative ({weight})")
        if isinstance(self.code, float):
            return self.code, value, weight
        return interleave(self.code, value, weight)


def interleave(codes: Sequence[float], numbers: Iterable[Any], weight: Any) -> list[Any]:
    """Return the entries of several values with one weight."""
    entries = [weight] * (3 * len(codes))
    entries[::3], entries[1::3] = codes, numbers
    return entries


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
        #: Drained entries that cannot be stored yet, and how far their steps have ended.
        self._kept: list[Any] = []
        self._ready = 0
        #: How much longer `entries` would be with all the values that its tickets stand for.
        self.unlisted = 0
        #: The last `drain` stopped at a value that a device has yet to deliver.
        self.awaits_device = False
        #: Nobody drains this stream any more.
        self.abandoned = False
        #: When the worker began the round that it is in, or 0 between rounds.
        self.busy_since = 0.0

    @property
    def size(self) -> int:
        """About how many values and events are waiting."""
        return (len(self.entries) + self.unlisted) // 3

    def push(self, event: Event | Awaited | Later) -> None:
        ticket = next(self._tickets)
        self._events[ticket] = event
        self.entries.extend((0.0, ticket, 0))
        if type(event) is not Awaited and type(event) is not Use:  # Those wait for their step.
            worker.nudge()

    def push_all(
        self, name: str, codes: Sequence[float], values: Pending, weight: Number | Pending | None
    ) -> None:
        """Add a value for each code. `name` stands for all in a warning."""
        ticket = next(self._tickets)
        self._events[ticket] = Awaited(name, codes, values, weight)
        more = 3 * len(codes)
        self.unlisted, self.entries[END] = self.unlisted + more, (0.0, ticket, more)

    def entry(self, event: Event) -> tuple[float, int, int]:
        """Return the entry that stands for an event, for the caller to put at the `END`.

        Unless the caller also nudges the worker, the event may wait for a second.
        """
        ticket = next(self._tickets)
        self._events[ticket] = event
        return 0.0, ticket, 0

    def discard(self) -> None:
        """Drop what is here. From now on, whoever ends a step should do so again."""
        self.abandoned = True
        self.entries.clear()
        self._events.clear()
        self._kept, self._ready, self.unlisted = [], 0, 0

    def drain(
        self, limit: int, *, impatient: bool = False, until: int = 0
    ) -> tuple[list[Any], list[Event], bool]:
        """Remove up to `limit` entries, stopping before the first that awaits a device.

        If `impatient`, such entries are left out instead. What is returned ends with a step or an
        event, unless it is long, and is empty while there is no event and no step from `until` on.
        Also says whether `limit` was reached.
        """
        entries, events = self.entries[: 3 * limit], list[Event]()
        taken, self.awaits_device = len(entries), False
        if self._events:
            entries, events, taken = self._resolved(entries, 3 * limit, impatient)
        del self.entries[:taken]
        kept, end = self._kept, len(entries)
        if kept:
            kept += entries
        else:
            kept = self._kept = entries
        lowest = max(0, end - 3 * _MAX_KEPT)
        while end > lowest and entries[end - 3] > 0:
            end -= 3
        if end > lowest:
            self._ready = len(kept) - (len(entries) - end)
        if len(kept) - self._ready >= 3 * _MAX_KEPT:
            self._ready = len(kept)
        ready, is_full = self._ready, max(taken, len(entries)) >= 3 * limit
        if ready < 3 * _MAX_KEPT and not events and not (ready and -kept[ready - 3] >= until):
            return [], events, is_full
        self._kept, self._ready = kept[ready:], 0
        del kept[ready:]
        return kept, events, is_full

    def _resolved(
        self, raw: list[Any], enough: int, impatient: bool
    ) -> tuple[list[Any], list[Event], int]:
        """Put arrived values in the place of their tickets. Also say how much of `raw` is used."""
        entries: list[Any] = []
        events: list[Event] = []
        codes, copied, end, at = raw[::3], 0, len(raw), -3
        for _ in range(codes.count(0.0)):
            at = 3 * codes.index(0.0, at // 3 + 1)
            if len(entries) >= enough:
                end = at
                break
            held = self._events[raw[at + 1]]
            event: Any = self._resolve(held, impatient) if isinstance(held, _WAITING) else held
            if event is None:
                end, self.awaits_device = at, True
                break
            del self._events[raw[at + 1]]
            self.unlisted -= raw[at + 2]
            if type(event) in (tuple, list):
                entries += raw[copied:at]
                entries += event
                copied = at + 3
            else:
                events.append(event)
        return entries + raw[copied:end], events, end

    def _resolve(self, held: Awaited | Later, impatient: bool) -> Any:
        try:
            resolved = held.resolve()
            if resolved is None and impatient:
                raise TimeoutError("its device has not delivered it")
        except Exception as error:
            self._warn(f"value {held.name}", f'A value of "{held.name}" is left out: {error}.')
            return ()
        return resolved


_WAITING = (Awaited, Later)
