"""A run as the viewer reads it: one look at the folder serves a whole request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from steplog.analysis import health
from steplog.store.format import roles
from steplog.store.format.crashes import Crashes
from steplog.store.format.files import Folder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import leaves, spelled
from steplog.store.read.attempt import Attempt
from steplog.store.read.cache import Slot
from steplog.store.read.overview import overview
from steplog.store.read.reader import RunReader, Views, _again_if_moved, _visible_names
from steplog.viewer import lines
from steplog.viewer.track import Track

_EVENTS = 500
_SLOTS = 2048  # For each run. An empty slot costs memory that the cache does not count.

T = TypeVar("T")


class Reader(RunReader):
    def __init__(self, folder: Folder) -> None:
        self._tracks: dict[tuple[str, int | None], Slot[Track]] = {}
        self._kept: Views = []
        self._types: Slot[dict[str, str]] = Slot()
        super().__init__(folder)

    @property
    def crashes(self) -> Crashes:
        return self._crashes

    @_again_if_moved
    def look(self, work: Callable[[Views], T]) -> T:
        with self._lock:
            # If `work` raises, as when a file has moved, the next look lists again.
            views, self._kept = self._kept or self._views(), []
            result = work(views)
            # Behind a URL a listing is a request for each chart and run. The table's poll will
            # notice if a run that ended changes after all.
            if "://" in self.path and all(attempt.manifest.ended for attempt, _ in views):
                self._kept = views
            return result

    def track(self, views: Views, name: str, attempt: int | None = None) -> Track:
        """Up to date with `views`, which are `chosen` for the attempt."""
        slot = self._tracks.pop((name, attempt), None) or Slot()
        track = slot.get() or Track(name)
        track.update(views)  # If this raises, the slot is gone and the track with it.
        slot.put(track, 4000 + track.buckets.size())
        self._tracks[name, attempt] = slot
        if len(self._tracks) > _SLOTS:
            del self._tracks[next(iter(self._tracks))]
        return track

    def axis(self, views: Views, x: str, attempt: int | None = None) -> lines.Axis | None:
        """None if the run lacks that series. `views` are of all attempts."""
        if not x.startswith("series:"):
            created = min((a.manifest.created for a, _ in views if a.manifest.created), default=0.0)
            return lines.Axis(views, {"step": None, "time": 0.0, "elapsed": created}[x])
        views = chosen(views, attempt)
        track = self.track(views, x.removeprefix("series:"), attempt)
        return lines.Axis(views, track=track) if track.buckets.table.finite.any() else None

    def typed_names(self, views: Views) -> dict[str, str]:
        names, types = _visible_names(views), self._types.get() or {}
        parts = (part for attempt, _ in reversed(views) for part in attempt.parts)
        while not all(map(types.__contains__, names)) and (part := next(parts, None)):
            types |= part.types(types)
        self._types.put(types, sum(150 + len(name) for name in types))
        return {name: types.get(name, "scalar") for name in names}

    def describe(self) -> dict[str, Any]:
        """What the run table shows, after a change. Without events, it reads only the last rows."""
        with self._pinned():
            self._kept, facts = [], overview(self)
            return {
                "name": self.name,
                "status": self.status,
                "health": facts.health,
                "step": facts.step,
                "created": facts.created or None,
                "updated": facts.updated or None,
                "attempts": self.attempts,
                "world_size": facts.world_size,
                "config": dict(leaves(spelled(self.config))),
                "error": self.error,
            }

    def marks(self, views: Views, x: str) -> dict[str, Any]:
        axis = self.axis(views, x)

        def place(step: int, time: float) -> float | None:
            return None if axis is None else axis.at(np.array([step]), np.array([time])).item()

        attempts, trained = [], False
        trainers = set(map(id, roles.trainers([attempt.manifest for attempt, _ in views])))
        for attempt, horizon in views:
            m, last = attempt.manifest, attempt.last_step()
            start = m.start.step if m.start else None
            trains = m.start is not None and id(m) in trainers
            attempts.append(
                {
                    "number": attempt.number,
                    "status": attempt.status,
                    **{k: getattr(m, k) for k in ("created", "host", "git_commit", "world_size")},
                    "trained": m.start is not None,
                    "restart": trained and trains,
                    "start_step": start,
                    "x": place(start or 0, m.created) if m.start else None,
                    "last_step": last,
                    "hidden": last is not None and last > horizon.closing_step,
                    "error": m.error,
                    "dropped": m.dropped,
                }
            )
            trained = trained or m.start is not None or last is not None
        events = [e for e in health.events([a for a, _ in views]) if not e.abandoned][-_EVENTS:]
        fields = "time", "step", "kind", "message", "ranks", "name", "stacks"
        xs: list[Any] = [None] * len(events)
        if axis is not None:
            steps, times = (np.array([getattr(e, k) for e in events]) for k in ("step", "time"))
            xs = axis.at(steps, times).tolist()
        pairs = zip(events, xs, strict=True)
        listed = [{"x": at} | {k: getattr(event, k) for k in fields} for event, at in pairs]
        return {"attempts": attempts, "events": listed}

    def read(self, attempt: str, file: str) -> bytes:
        return self._folder.child(attempt).read(file)

    def busy(self) -> bool:
        """Whether another thread is in the middle of a long read."""
        if free := self._lock.acquire(timeout=0.05):
            self._lock.release()
        return not free

    def first_damage(self, count: int) -> list[str]:
        """Without waiting for the lock."""
        return list(self._damage)[:count]

    def _attempts(self) -> list[Attempt]:
        with self._lock:
            attempts = super()._attempts()
            for attempt in attempts:
                attempt.place.defers = True
            return attempts

    def _report(self, file: str, problem: str) -> None:
        self._damaged_files.add(file)  # The page shows damage, so there is no warning.
        super()._report(file, problem)


def chosen(views: Views, attempt: int | None) -> Views:
    """All that is visible, or all of one attempt."""
    return views if attempt is None else [(a, Horizon()) for a, _ in views if a.number == attempt]
