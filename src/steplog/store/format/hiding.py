"""Which points of an attempt the later attempts hide, and which win at a step.

An attach may open before the trainer and outlive it, so a trainer's start hides only what the
attach had stored when that trainer opened, and the first trainer hides nothing of it. Beyond that:

- one without a name uses the trainer's steps, and is hidden with them;
- one with a name has steps of its own. Only a fresh start hides it, and only if it was attached
  before the previous trainer ended. What came later belongs to the new training.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from steplog.store.format.schema import SIDE, WRITER, Manifest

_LOWEST, _HIGHEST = -(2**63), 2**63 - 1


class Cut(NamedTuple):
    """Hides the points above `step` from before `time`, of an attach that may have gone on."""

    time: float
    step: int


@dataclass(frozen=True)
class Horizon:
    """The last step that is still visible, in any row and in a closing window row."""

    step: int = _HIGHEST
    closing_step: int = _HIGHEST
    cuts: tuple[Cut, ...] = ()

    def behind(self, later: Manifest) -> Horizon:
        """What stays visible when that later attempt hides its share too. Not for an attach."""
        start = later.start
        if start is None or later.append:
            return self
        step = min(self.step, _LOWEST if start.step is None else start.step)
        window_start = _HIGHEST if start.window_start is None else start.window_start
        return Horizon(step, min(step, self.closing_step, window_start))

    def and_(self, other: Horizon) -> Horizon:
        """What both leave visible."""
        steps = min(self.step, other.step), min(self.closing_step, other.closing_step)
        return Horizon(*steps, self.cuts + other.cuts)

    @property
    def safe_step(self) -> int:
        """Up to this step, nothing is hidden."""
        return min([self.closing_step, *(cut.step for cut in self.cuts)])

    def hides_all_from(self, start: int | None) -> bool:
        return self.step == _LOWEST or (start is not None and start > self.step)

    def hides(self, step: Any, closing: Any, time: Any = math.inf) -> Any:
        """For one row, or elementwise for arrays."""
        hidden = (step > self.step) | (closing & (step > self.closing_step))
        for cut in self.cuts:
            hidden = hidden | ((step > cut.step) & (time < cut.time))
        return hidden


def horizons(manifests: Sequence[Manifest]) -> list[Horizon]:
    """How much is visible of each attempt. They are given oldest first."""
    found, horizon = [], Horizon()
    starts = _Starts(manifests)
    for place, m in reversed(list(enumerate(manifests))):
        found.append(starts.horizon(place, m) if m.attached else horizon)
        horizon = horizon.behind(m)
    return found[::-1]


def precedence(manifest: Manifest) -> int:
    """Sort attempts by this, and the last point of a step wins.

    An attach covers no other attempt, but for the history that a fork has from its parent.
    """
    return 0 if manifest.inherited else 1 if manifest.attached else 2


def may_hold(manifest: Manifest, series: str) -> bool:
    """False if the attempt's files need not be read for this series."""
    name = manifest.attached.name if manifest.attached else None
    return name is None or series.startswith(f"{name}/")


class _Takeover(NamedTuple):
    """A trainer's start, in a folder that had a trainer before."""

    place: int
    cut: Cut
    previous: Manifest
    previous_place: int


class _Starts:
    """What the trainers' starts hide of the attaches."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self._all: list[_Takeover] = []
        last: int | None = None
        for place, m in enumerate(manifests):
            if last is not None and m.start is not None and not m.append:
                cut = Cut(m.created, Horizon().behind(m).step)
                self._all.append(_Takeover(place, cut, manifests[last], last))
            if m.role != SIDE and (m.start or m.role == WRITER or m.status != "finished"):
                last = place
        # The newest fresh start hides all that an earlier one does.
        self._fresh = [each for each in self._all if each.cut.step == _LOWEST][-1:]

    def horizon(self, place: int, attach: Manifest) -> Horizon:
        is_named = attach.attached is not None and attach.attached.name is not None
        # A killed attach has stored nothing after it was lost.
        end = attach.heartbeat + (0 if attach.ended else attach.heartbeat_timeout)
        step, cuts = _HIGHEST, []
        for start in reversed(self._fresh if is_named else self._all):
            if start.place < place:
                break
            if is_named and not _was_there(place, attach, start):
                continue
            if end < start.cut.time:
                step = min(step, start.cut.step)
            else:
                cuts.append(start.cut)
        return Horizon(step, step, tuple(cut for cut in cuts if cut.step < step))


def _was_there(place: int, attach: Manifest, start: _Takeover) -> bool:
    """Whether it opened before the previous trainer ended, which a kill leaves unrecorded."""
    previous = start.previous
    saw_it = previous.created in (attach.beside or ())
    return place < start.previous_place or saw_it or attach.created < previous.heartbeat
