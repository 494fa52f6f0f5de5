"""Follows a run's losses and gradient norms, and makes one finding of each fault."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from steplog._base.formatting import format_number, name_ranks
from steplog.analysis.findings.course import LASTING, Course, Shift
from steplog.analysis.findings.layers import Culprit
from steplog.analysis.findings.names import Role, role_of, tells_of_moving_targets
from steplog.store.format.schema import Event

#: The most series that are judged. Each one more costs time, and is a chance of a false alarm.
MOST: dict[Role, int] = {"loss": 16, "gradient": 8}
#: Two figures of the watched layers together, under names that no series has. They are judged like
#: gradient norms. But they only spike, since no reader could tell whether a divergence goes on.
_NORM, _GROWTH = _OF_LAYERS = "\0norm", "\0growth"

#: Given a fault's first step, the newest, and whether a loss shows it, says where it began.
Blame = Callable[[int, int, bool], Culprit | None]


class Detector:
    """Give it each series' points with `add`, and then call `take`.

    How the steps are cut into batches does not matter, as long as all series are cut alike.
    """

    def __init__(self, world_size: int, blame: Blame) -> None:
        self.world_size, self._blame = world_size, blame
        self._courses: dict[str, Course] = {}
        #: In order of precedence within each role.
        self._roles: dict[str, Role] = {}
        self._shifts: list[tuple[Shift, str]] = []
        self._targets_move = False
        self._last_spike = -math.inf
        self._last_culprit: tuple[int, Culprit | None] = -1, None
        #: The series that are diverged now, each with its finding, or that of which it is part.
        self.diverged: dict[str, Event] = {}

    def choose(self, names: Collection[str]) -> list[str]:
        """Return those of `names` that are judged. Where there are too many, the shortest are.

        It must be shown all of a run's names, sooner or later.
        """
        if not self._targets_move and any(map(tells_of_moving_targets, names)):
            self._targets_move = True
            for course in self._courses.values():
                course.expect_moving_target()
        roles = {name: role for name in names if (role := role_of(name)) is not None}
        room = {role: most - [*self._roles.values()].count(role) for role, most in MOST.items()}
        for name in sorted(roles, key=len):
            if name not in self._roles and room[roles[name]] > 0:
                room[roles[name]] -= 1
                self._follow(name, roles[name])
        return [name for name in roles if name in self._roles]

    def _follow(self, name: str, role: Role) -> None:
        self._roles[name], self._courses[name] = role, Course(name, role)
        if self._targets_move:
            self._courses[name].expect_moving_target()

    def add(self, name: str, readings: Iterable[tuple[int, float, float, int]]) -> None:
        """Take a chosen series' next `Reading`s."""
        if shifts := self._courses[name].add(readings):
            self._shifts += [(shift, name) for shift in shifts]

    def add_layers(self, figures: list[tuple[int, float, float]]) -> None:
        """Take what `LayerHistory.add` has returned."""
        for place, name in enumerate(_OF_LAYERS, 1):
            if name not in self._courses:
                self._follow(name, "gradient")
            self.add(name, [(its[0], its[place], its[place], -1) for its in figures if its[place]])

    def unbroken_nonfinite(self, name: str) -> tuple[int, int, float]:
        """How many of a series' newest points are non-finite, and where and how they began."""
        return self._courses[name].nonfinite if name in self._courses else (0, 0, 0.0)

    def is_judged(self, name: str) -> bool:
        return name in self._courses

    def was_finite_after(self, name: str, step: int) -> bool:
        return self._courses[name].last_finite > step

    def culprit_before(self, step: int) -> tuple[int, Culprit] | None:
        """The step and layer in which a fault began before `step`, if it is still going on."""
        onset, culprit = self._last_culprit
        onsets = (course.onset for course in self._courses.values())
        if culprit is None or onset >= step or all(o is None or o >= step for o in onsets):
            return None
        return onset, culprit

    def take(self) -> list[Event]:
        """Return the new findings. Their `time` is for the caller to set."""
        if not self._shifts:
            return []
        shifts, self._shifts, order = self._shifts, [], list(self._roles)

        def precedence(each: tuple[Shift, str]) -> tuple[int, bool, bool, int]:
            shift, name = each
            is_gradient = self._roles[name] == "gradient"
            return shift.known, is_gradient, name in _OF_LAYERS, order.index(name)

        found = (self._finding(shift, name) for shift, name in sorted(shifts, key=precedence))
        return [event for event in found if event is not None]

    def _finding(self, shift: Shift, name: str) -> Event | None:
        """Return None for a shift that belongs to a fault that is known."""
        if shift.kind != "spike" and name in _OF_LAYERS:
            return None
        if shift.kind == "recovered":
            del self.diverged[name]
            return None
        # A diverged loss accounts for all else, and a diverged gradient for other gradients.
        causes = ("loss", self._roles[name])
        known = next((e for n, e in self.diverged.items() if self._roles[n] in causes), None)
        if shift.kind == "diverged":
            self.diverged[name] = known or self._event(shift, name)
            return None if known else self.diverged[name]
        if known or abs(shift.known - self._last_spike) <= LASTING:
            return None
        # An output near zero grows by large factors on its way back to its usual size.
        if (event := self._event(shift, name)).layer is None and name == _GROWTH:
            return None
        self._last_spike = shift.known
        return event

    def _event(self, shift: Shift, name: str) -> Event:
        step = shift.onset.step
        if self._last_culprit[0] != step or self._last_culprit[1] is None:
            self._last_culprit = step, self._blame(step, shift.known, self._roles[name] == "loss")
        culprit, ranks = self._last_culprit[1], self._ranks(shift)
        if culprit is not None:
            # Some rank's figure is the largest, also where the fault is everyone's.
            ranks, culprit = ranks or culprit.ranks, culprit._replace(ranks=())
        who = "The layers' gradient norm" if name == _NORM else f'"{name}"'
        when = f"at step {step:,}"
        if ranks and self.world_size > 1:
            when += " on all ranks" if len(ranks) > 1 else f" on {name_ranks(ranks)}"
        usual, now = _rounded(shift.usual), _rounded(shift.now)
        if name == _GROWTH:
            message = f"A layer's output grew by a factor of {now} {when}."
        elif shift.kind == "spike":
            message = f"{who} spiked {when}, from about {usual} to {now}."
        else:
            message = f"{who} diverged {when}, from about {usual} to {now} by step {shift.known:,}."
        series = name if name not in _OF_LAYERS else culprit.name if culprit else None
        if culprit is None:
            return Event(0.0, step, shift.kind, message, ranks, series)
        message += f" {culprit.sentence}"
        return Event(0.0, step, shift.kind, message, ranks, series, layer=culprit.layer)

    def _ranks(self, shift: Shift) -> tuple[int, ...]:
        """The worst rank if some rank stayed low, and all if none did. It may be unknown."""
        _, high, low, rank = shift.onset
        if self.world_size == 1:
            return (0,)
        if low == high:  # Of ranks with one value the lowest is named, so only another tells.
            return (rank,) if rank > 0 else ()
        if low - shift.usual > (high - shift.usual) / 10 or low > 2 * shift.usual > 0:
            return tuple(range(self.world_size))
        return (rank,) if rank >= 0 else ()


def _rounded(value: float) -> str:
    return format_number(float(f"{value:.3g}"))
