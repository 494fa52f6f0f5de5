"""The store's read interface. A `StoredRun` gives a `Snapshot` of its folder whenever asked.

Nothing is ever written, only what a question needs is read, and what one snapshot has parsed
serves the next.
"""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import msgspec

from steplog._base.settings import DEFAULT, Settings
from steplog.store.format import hiding, roles
from steplog.store.format.crashes import Crashes
from steplog.store.format.files import Folder
from steplog.store.format.hiding import Horizon
from steplog.store.format.loose import LooseFiles
from steplog.store.format.processes import is_gone
from steplog.store.format.schema import (
    GROUP,
    HISTORY,
    PROVISIONAL,
    WRITE,
    Event,
    LogRecord,
    Manifest,
    Status,
    attempt_name,
    attempts_in,
)
from steplog.store.format.tags import EDIT_NAME, Description, TagEdit, described
from steplog.store.read.attempt import Attempt
from steplog.store.read.parts import Moved
from steplog.store.read.series import Series, StoredPoints

_DAMAGE_REPORTS = 1000
_LOOKS = 100
_FEW_NAMES = 100  # For more, one pass over the files beats a look into each file for each name.

T = TypeVar("T")
View = tuple[Attempt, Horizon]  # An attempt, and how much of it is visible.


class Parent(NamedTuple):
    """The run that a fork came from, as its folder or URL was then, and the last shared step."""

    path: str
    step: int


class StoredRun:
    """A run's folder, and what is remembered of it. It takes ended attempts as final."""

    def __init__(
        self,
        folder: Folder,
        settings: Settings = DEFAULT,
        *,
        defers: bool = False,
        warns: bool = True,
    ) -> None:
        """`defers` gives values as `Deferred`, and `warns` gives a warning for a damaged file."""
        self.folder, self.settings = folder, settings
        self.lock = threading.RLock()  # Around all reading, since snapshots share parsed files.
        self.crashes = Crashes(folder, self._report)
        self.edits = LooseFiles(folder, self._report, EDIT_NAME, TagEdit)
        self.damage: dict[str, None] = {}  # What has been found so far.
        self._defers, self.warns = defers, warns
        self._known: dict[str, Attempt] = {}
        self._damaged_files: set[str] = set()

    def anew(self, *, warns: bool) -> StoredRun:
        """The same folder, of which nothing is remembered."""
        return StoredRun(self.folder, self.settings, defers=self._defers, warns=warns)

    def snapshot(self) -> Snapshot:
        """Raises FileNotFoundError if the folder holds no run."""
        with self.lock:
            numbered = attempts_in(self.folder.folders())
            attempts = [a for a in (self._attempt(*each) for each in numbered) if a.exists]
            if not attempts and self.crashes.all():  # Rank 0 never got as far as an attempt.
                attempts = [Attempt(0, self.folder, self._report)]
                attempts[0].manifest.status = "failed"
        if not attempts:
            raise FileNotFoundError(f"There is no run in {self.folder}.")
        gaps = tuple(self._gaps([number for number, _ in numbered]))
        run = Snapshot(self, tuple(attempts), tuple(a.manifest for a in attempts), gaps)
        if not (parent := run.parent) or run.has_history:
            return run
        if run.status == "running" and not is_gone(run.speaker.manifest):
            return run  # It is still being copied.
        file = f"{self.folder}/{attempt_name(HISTORY)}"
        lacking = (
            f"the parent's history up to step {parent.step:,} has not been copied; the next Run "
            "on this folder copies it"
        )
        self._warn_once(file, lacking)
        return replace(run, gaps=(f"{file}: {lacking}", *gaps))

    def _attempt(self, number: int, name: str) -> Attempt:
        if name in self._known:
            attempt = self._known[name].successor()
        else:
            folder = self.folder.child(name)
            attempt = Attempt(number, folder, self._report, self.settings, self._defers)
        self._known[name] = attempt
        attempt.read_manifest()
        return attempt

    def _gaps(self, numbers: list[int]) -> Iterator[str]:
        """Not remembered, since a mirror fetches earlier attempts in the background."""
        for before, after in pairwise([0, *numbers]):
            if after > before + 1:
                more = f", as are those up to {attempt_name(after - 1)}" * (after > before + 2)
                yield f"{self.folder}/{attempt_name(before + 1)}: the folder is missing{more}"

    def _report(self, file: str, problem: str) -> None:
        if len(self.damage) < _DAMAGE_REPORTS:
            self.damage[f"{file}: {problem}"] = None
        self._warn_once(file, problem)

    def _warn_once(self, file: str, problem: str) -> None:
        if self.warns and file not in self._damaged_files:
            self._damaged_files.add(file)
            warnings.warn(f"{file}: {problem}. The rest is read.", RuntimeWarning, stacklevel=2)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A run at one look. What is written later shows only in a later snapshot.

    The manifests are read at once. An attempt's files are listed when they are first needed, and
    again only if one of them has gone. So the status is never newer than the points, and a run
    never looks finished without its end.
    """

    run: StoredRun
    attempts: tuple[Attempt, ...]  # Oldest first.
    manifests: tuple[Manifest, ...]
    gaps: tuple[str, ...]  # Attempts whose folders are missing.
    chosen: int | None = None  # See `only`.

    @property
    def path(self) -> str:
        return str(self.run.folder)

    @property
    def given_name(self) -> str | None:
        return roles.name(self.manifests)

    @property
    def speaker(self) -> Attempt:
        """The attempt whose status is the run's."""
        return self.attempt_of(roles.speaker(self.manifests))

    @functools.cached_property
    def status(self) -> Status:
        return roles.status(roles.speaker(self.manifests))

    @functools.cached_property
    def error(self) -> str | None:
        with self.run.lock:
            return roles.error(self.manifests, self.run.crashes.all)

    @functools.cached_property
    def step(self) -> int | None:
        """The trainer's last one that is visible."""
        return roles.step(self.manifests, lambda manifest: self.attempt_of(manifest).reached())

    @property
    def config(self) -> dict[str, Any]:
        """The caller's own copy."""
        return roles.config(self.manifests)

    @functools.cached_property
    def description(self) -> Description:
        with self.run.lock:
            return described(self.manifests, self.run.edits.records())

    @property
    def tags(self) -> list[str]:
        """The caller's own copy, in the order added."""
        return list(self.description.tags)

    @property
    def notes(self) -> str | None:
        return self.description.notes

    @property
    def created(self) -> float:
        return min(
            (m.created for m in self.manifests if m.created and not m.inherited), default=0.0
        )

    @property
    def began(self) -> float:
        """As `created`, but a fork's curves began with its parent's."""
        return min((m.created for m in self.manifests if m.created), default=0.0)

    @property
    def parent(self) -> Parent | None:
        origin = roles.origin(self.manifests)
        return None if origin is None or origin.step is None else Parent(origin.path, origin.step)

    @property
    def has_history(self) -> bool:
        """Whether it is a fork whose copy of its parent's history is whole."""
        return any(m.inherited and m.ended for m in self.manifests)

    @property
    def updated(self) -> float:
        return max(max(m.heartbeat, m.created) for m in self.manifests)

    def again(self) -> Snapshot:
        """As it is now. If its folder has been made anew, the result has another `run`."""
        # Ended attempts are taken as final, so only a new `StoredRun` sees that.
        if _first_opened(self.run.anew(warns=False).snapshot()) == _first_opened(self):
            return self.run.snapshot()
        return self.run.anew(warns=self.run.warns).snapshot()

    def attempt_of(self, manifest: Manifest) -> Attempt:
        """For one of `manifests`."""
        return next(a for a, m in zip(self.attempts, self.manifests, strict=True) if m is manifest)

    def only(self, attempt: int | None) -> Snapshot:
        """With the points of just that attempt, hidden ones too. None changes nothing."""
        return self if attempt is None else replace(self, chosen=attempt)

    def horizons(self) -> list[View]:
        """Each attempt and how much of it is visible, without a look at its files."""
        visible = hiding.horizons([attempt.manifest for attempt in self.attempts])
        return list(zip(self.attempts, visible, strict=True))

    def views(self) -> list[View]:
        """As `horizons`, with the attempts' parts listed. Use those inside `read`."""
        for attempt in self.attempts:
            if not attempt.is_listed:
                attempt.list_parts()
                attempt.read_manifest()  # Again: the rows may belong to a start just recorded.
        if self.chosen is None:
            return self.horizons()
        return [(attempt, Horizon()) for attempt in self.attempts if attempt.number == self.chosen]

    def read(self, work: Callable[[Snapshot], T]) -> T:
        """Call `work` under the lock, and again if a journal was sealed since it was listed."""
        with self.run.lock:
            for _ in range(_LOOKS):
                with suppress(Moved):
                    return work(self)
                for attempt in self.attempts:
                    attempt.forget_listing()
            return work(self)

    def names(self) -> list[str]:
        """Those with a visible point, in order of their first step."""
        return self.read(lambda _: _visible_names(self.views()))

    def has(self, name: str) -> bool:
        """Whether any attempt has a point of that name, visible or not."""
        whole = replace(self, chosen=None)
        return self.read(lambda _: any(name in a.firsts() for a, _ in whole.views()))

    def points(self, name: str, start: int | None = None, stop: int | None = None) -> StoredPoints:
        """The visible ones with `start <= step < stop`, in order of step. Perhaps none."""
        return self.read(lambda _: _points(self.views(), name, start, stop))

    def series(self, name: str, max_points: int | None = None) -> Series:
        points = self.points(name)
        return (points if max_points is None else points.thinned(max_points)).as_series(name)

    def everything(self, names: list[str] | None = None) -> Iterator[tuple[str, StoredPoints]]:
        """The visible points of all names, or of some of `names()`. Use it inside `read`."""
        views = self.views()
        if names is not None and len(names) <= _FEW_NAMES:
            yield from ((name, _points(views, name, None, None)) for name in names)
            return
        wanted = dict.fromkeys(_visible_names(views) if names is None else names)
        found: dict[str, list[StoredPoints]] = {name: [] for name in wanted}
        for attempt, horizon in sorted(views, key=_precedence):
            if not horizon.hides_all_from(None):
                for name, points in attempt.everything(wanted).items():
                    found[name].append(points.within(horizon))
        for name in wanted:
            yield name, StoredPoints.joined(found.pop(name)).last_by_step()

    def logs(self) -> list[LogRecord]:
        """The messages of all attempts as written, with those that only a crash file has."""
        records = self.read(lambda _: [record for a in self.attempts for record in a.logs()])
        with self.run.lock:
            return self.run.crashes.merged_into(records)

    def events(self) -> list[Event]:
        """All of them, as the caller's own copies. One is abandoned if its step is hidden."""
        found = self.read(lambda _: [(e, h) for a, h in self.horizons() for e in a.events()])
        return [
            msgspec.structs.replace(
                e, stacks=dict(e.stacks), abandoned=h.hides(e.step, False, e.time)
            )
            for e, h in found
        ]

    def damage(self) -> list[str]:
        """What ended attempts lack, and what reading has skipped so far, each with its file."""
        with self.run.lock:
            with suppress(OSError):
                for attempt in self.attempts:
                    attempt.check()
            return [*self.gaps, *self.run.damage]


def _visible_names(views: list[View]) -> list[str]:
    """By first step; at one step windows, then groups, then writes, each in the order written."""
    places: dict[str, tuple[int, int]] = {}
    for attempt, horizon in views:
        if horizon.hides_all_from(None):
            continue
        whole = horizon == Horizon()
        for name, (step, flags) in attempt.firsts().items():
            if step > horizon.step:
                continue
            # Only its points can tell if a first point that may be hidden or replaced was the last.
            doubtful = not whole and (step > horizon.safe_step or flags & PROVISIONAL)
            if doubtful and not len(_points([(attempt, horizon)], name, None, None).steps):
                continue
            place = step, flags & (GROUP | WRITE)
            places[name] = min(place, places.get(name, place))
    return sorted(places, key=places.__getitem__)


def _first_opened(run: Snapshot) -> float | None:
    """A fork's history comes later, and is no sign of a new run."""
    return next((m.created for m in run.manifests if not m.inherited), None)


def _precedence(view: View) -> int:
    return hiding.precedence(view[0].manifest)


def _points(views: list[View], name: str, start: int | None, stop: int | None) -> StoredPoints:
    views = [(a, h) for a, h in views if hiding.may_hold(a.manifest, name)]
    views.sort(key=_precedence)
    parts = [a.points(name, start, stop).within(h) for a, h in views if not h.hides_all_from(start)]
    return StoredPoints.joined(parts).last_by_step().between(start, stop)
