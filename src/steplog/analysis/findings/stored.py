"""Findings from a run's stored series, so also of imported and older runs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from itertools import islice

import numpy as np
from msgspec.structs import replace

from steplog.analysis.findings import layers
from steplog.analysis.findings.baseline import ends_raised, least_divergence
from steplog.analysis.findings.course import LASTING
from steplog.analysis.findings.detector import Detector
from steplog.analysis.findings.layers import Culprit, LayerHistory, LayerPoints
from steplog.analysis.findings.names import role_of, tells_of_moving_targets
from steplog.store.format import roles
from steplog.store.format.schema import PROVISIONAL, Event
from steplog.store.read.series import StoredPoints
from steplog.store.read.snapshot import Snapshot
from steplog.values.layers import layer_series

#: `glimpse` judges a series' last so many points, and as many that are spread over all of it.
_GLANCE = 1000
#: Findings for which the layers are read.
_MOST_BLAMED = 10
_BATCH = 2**16


def findings(run: Snapshot) -> list[Event]:
    """Return the visible spikes and divergences by step: the stored events, and those they lack.

    A divergence stands also for the spike with which it began. The run has recovered from all but
    the one that `divergence` returns.
    """
    replay = _Replay(run)
    found = list(replay.stored)
    for event in filter(None, [replay.divergence(), *replay.whole[0]]):
        if replay.same_in(found, event) is None:
            found.append(event)
    diverged = [event for event in found if event.kind == "diverged"]
    spikes = [event for event in found if event.kind == "spike"]
    spikes = [e for e in spikes if not any(0 <= d.step - e.step <= LASTING for d in diverged)]
    return sorted([*diverged, *spikes], key=lambda event: event.step)


def divergence(run: Snapshot) -> Event | None:
    """Return the divergence that is still going on at the newest steps, if any."""
    return _Replay(run).divergence()


def glimpse(run: Snapshot) -> Event | None:
    """As `divergence`, in a time that hardly grows with the run. Only a live one names a layer."""
    replay = _Replay(run)
    return (seen := replay.glimpse()) and (replay.same_in(replay.stored, seen) or seen)


def first_nonfinite_layer(run: Snapshot, step: int) -> Culprit | None:
    """Return where the NaN or infinity of a row began, if the run's layers were watched."""
    names = [name for name in run.names() if layer_series(name)]
    rows = {name: run.points(name, step, step + 1) for name in names}
    wrong = {name: row for name, row in rows.items() if not np.isfinite(row.numbers).all()}
    if (name := layers.first_wrong(names, wrong)) is None:
        return None
    ranks = layers.ranks_behind(name, int(wrong[name].high_rank[0]))
    return layers.culprit(name, ranks, layers.spelled(wrong[name].numbers[0]))


def _around(steps: np.ndarray, step: int) -> tuple[int, int]:
    """The places between which lies what a sample has first shown at `step`, with a margin."""
    at, margin = int(steps.searchsorted(step)), len(steps) // _GLANCE * 2 + _GLANCE // 2
    return max(at - margin, 0), at + _GLANCE // 2


class _Replay:
    """Feeds a run's series to detectors."""

    def __init__(self, run: Snapshot) -> None:
        self._run, self._names = run, run.names()
        self._world_size = roles.speaker(run.manifests).world_size or 1
        self._is_wide = (roles.speaker(run.manifests).log_every or 1) > 1
        self._culprits: dict[int, Culprit | None] = {}
        kinds = ("spike", "diverged")
        self.stored = [e for e in run.events() if e.kind in kinds and not e.abandoned]
        #: An actor's series has steps of its own, and does not speak for the run.
        attached = (manifest.attached for manifest in run.manifests if manifest.attached)
        actors = tuple({f"{each.name}/" for each in attached if each.name})
        own = [name for name in self._names if not name.startswith(actors)]
        self._telling = [*islice(filter(tells_of_moving_targets, self._names), 1)]
        self._series: dict[str, StoredPoints] = {}
        for name in Detector(1, self._blame).choose(own):
            points = run.points(name)
            self._series[name] = points.take(points.flags & PROVISIONAL == 0)

    def judge(
        self, part: Callable[[str], slice | np.ndarray], *, blames: bool = True
    ) -> tuple[list[Event], list[Event]]:
        """In each series' `part`: all findings, and those that go on with the foremost first."""
        detector = Detector(self._world_size, self._blame if blames else lambda *_: None)
        detector.choose([*self._series, *self._telling])
        for name in self._series:
            points = self._series[name].take(part(name))
            for start in range(0, len(points.steps), _BATCH):
                columns = points.steps, points.high, points.low, points.high_rank
                lists = (column[start : start + _BATCH].tolist() for column in columns)
                detector.add(name, zip(*lists, strict=True))
        found = [self._timed(event) for event in detector.take()]
        going_on = [self._timed(event) for event in detector.diverged.values()]
        if (parent := self._run.parent) is not None:  # Only its own steps speak for a fork.
            going_on = [e for e in going_on if self._series[e.name or ""].steps[-1] > parent.step]
        return found, sorted(going_on, key=lambda e: (role_of(e.name or "") != "loss", e.step))

    def glimpse(self) -> Event | None:
        """Judge a sample. What that shows counts once a closer look, or a live event, agrees."""
        if (live := next(filter(self._outlasts_wide_rows, self.stored[::-1]), None)) is not None:
            return live
        if (seen := self._in_sample(None)) is None:
            return None
        if all(len(points.steps) <= _GLANCE for points in self._series.values()):
            return seen
        if (closer := self._in_sample(seen.step)) is None:
            return None
        steps = self._series[closer.name or ""].steps
        first, last = _around(steps, seen.step)
        is_abrupt = first + bool(first) * _GLANCE // 4 <= steps.searchsorted(closer.step) < last
        if is_abrupt or any(event.kind == "diverged" for event in self.stored):
            return closer
        return next(iter(self.whole[1]), None)

    def _outlasts_wide_rows(self, event: Event) -> bool:
        """Whether a live divergence goes on, in rows that may be too few to show it."""
        name, parent = event.name or "", self._run.parent
        if event.kind != "diverged" or not self._is_wide or (role := role_of(name)) is None:
            return False
        if parent is not None and event.step <= parent.step:
            return False
        points = self._series.get(name, StoredPoints.empty())
        at = int(points.steps.searchsorted(event.step))
        if at >= len(points.steps) - 1:  # No window has begun and ended since.
            return True
        level = float(points.numbers[at - 1] if at else points.low[0])
        line = level + least_divergence(role, level, float(points.numbers[0] if at else level)) / 2
        # Once it was back, any later divergence has an event of its own.
        return not (points.numbers[at + 1 :] <= line).any()

    def _in_sample(self, onset: int | None) -> Event | None:
        def sample(name: str) -> np.ndarray:
            points = self._series[name]
            stride = (size := len(points.steps)) // _GLANCE + 1
            starts = np.arange(0, size - stride, stride)
            chosen = np.zeros(size, bool)
            # At even distances, it could meet a series' own rhythm, such as that of its epochs.
            chosen[starts + np.random.default_rng(0).integers(stride, size=len(starts))] = True
            chosen[:LASTING] = chosen[-_GLANCE:] = True
            if onset is not None:
                chosen[slice(*_around(points.steps, onset))] = True
            return chosen & ends_raised(points.high[chosen], role_of(name) or "loss")

        return next(iter(self.judge(sample, blames=False)[1]), None)

    @functools.cached_property
    def whole(self) -> tuple[list[Event], list[Event]]:
        return self.judge(lambda _: slice(None))

    def divergence(self) -> Event | None:
        """The glimpse decides whether there is one, so that a list of runs says the same."""
        if (seen := self.glimpse()) is None:
            return None
        found = self.same_in(self.stored, seen) or next(iter(self.whole[1]), seen)
        return self.same_in(self.stored, found) or found

    def same_in(self, events: list[Event], found: Event) -> Event | None:
        """A row stands for all steps since the one before it, and a live finding for any."""
        steps = self._series[found.name].steps if found.name in self._series else np.empty(0)
        at = int(steps.searchsorted(found.step))
        first, last = (steps[at - 1] if at else found.step) - LASTING, found.step + LASTING
        return next((e for e in events if e.kind == found.kind and first <= e.step <= last), None)

    def _timed(self, event: Event) -> Event:
        points = self._series[event.name or ""]
        return replace(event, time=float(points.times[points.steps.searchsorted(event.step)]))

    def _blame(self, step: int, until: int, in_loss: bool) -> Culprit | None:
        if step not in self._culprits and len(self._culprits) < _MOST_BLAMED:
            self._culprits[step] = self._history(step, until).culprit(step, until, in_loss)
        return self._culprits.get(step)

    def _history(self, step: int, until: int) -> LayerHistory:
        history, parts = LayerHistory(), []
        start: int | None = None
        for name in self._names:
            if (series := layer_series(name)) is None:
                continue
            points = self._run.points(name, start, until + 1)
            at = int(points.steps.searchsorted(step))
            points = points.take(slice(max(0, at - layers.COMPARED), at + 1))
            if start is None and at:  # The first series tells how far back the others are needed.
                start = int(points.steps[0])
            columns = np.full(len(points.steps), history.column(name, series))
            parts.append((points.steps, columns, points.numbers, points.high_rank))
        if parts:
            history.add(LayerPoints(*map(np.concatenate, zip(*parts, strict=True))))
        return history
