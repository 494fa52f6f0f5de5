"""Something that went wrong in a run."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from steplog.store.format.schema import Event

_MOST_SAID = 5
#: Of spikes, and of divergences, so many are printed, and then one more for each so many seconds.
_BURST, _PAUSE = 3, 600.0


@dataclass(frozen=True)
class Finding:
    """A `store.Event` that has yet to get its time."""

    kind: str
    step: int
    ranks: tuple[int, ...]
    message: str
    #: The metric concerned, if any.
    name: str | None = None
    stacks: dict[int, str] = field(default_factory=dict)
    layer: str | None = None

    def as_event(self) -> Event:
        return Event(time=time.time(), **vars(self))


def as_warning(findings: list[Event]) -> str:
    """Put findings in one message. Of the names that fail in one step, it names the first."""
    alike: dict[object, list[Event]] = {}
    for index, finding in enumerate(findings):
        key = ("step", finding.step) if finding.kind == "nonfinite" else index
        alike.setdefault(key, []).append(finding)
    said, unsaid = [], len(findings)
    for first, *rest in list(alike.values())[:_MOST_SAID]:
        said.append(first.message)
        if rest:
            names = f"{len(rest):,} more name{'s' * (len(rest) > 1)}"
            said.append(f"{names} followed in that step; the run's events list them in order.")
        unsaid -= 1 + len(rest)
    if unsaid:
        said.append(f"{unsaid:,} more like it are in the run's events.")
    return " ".join(said)


class Allowance:
    """Limits the warnings of one kind of finding that can recur without end."""

    def __init__(self) -> None:
        self._left, self._at, self._unsaid = float(_BURST), 0.0, 0

    def warning(self, event: Event, now: float) -> str | None:
        self._left, self._at = min(self._left + (now - self._at) / _PAUSE, _BURST), now
        if self._left < 1:
            self._unsaid += 1
            return None
        self._left, unsaid, self._unsaid = self._left - 1, self._unsaid, 0
        if unsaid:
            return (
                f"{event.message} {unsaid:,} more since the last warning are in the run's events."
            )
        if self._left < 1:
            return f"{event.message} More like it are stored, and shown only every 10 minutes."
        return event.message
