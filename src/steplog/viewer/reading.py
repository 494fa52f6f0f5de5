"""A run as the viewer reads it: one snapshot serves a whole request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from steplog._base.settings import DEFAULT, Settings
from steplog.analysis.failure import failure
from steplog.analysis.health.verdicts import status_of, verdict, verdict_by_events
from steplog.analysis.labels import label
from steplog.analysis.overview import overview
from steplog.store.format import roles
from steplog.store.format.files import Folder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import leaves, spelled
from steplog.store.read.cache import Slot
from steplog.store.read.snapshot import Snapshot, StoredRun
from steplog.viewer.curves.axis import Axis
from steplog.viewer.judging import SeriesHealth
from steplog.viewer.tracks.track import Track

_EVENTS = 500
_SLOTS = 2048  # For each run. An empty slot costs memory that the cache does not count.

T = TypeVar("T")


class Reader:
    """The viewer's summaries of one run. The methods that take a snapshot are for `look`."""

    def __init__(self, folder: Folder, settings: Settings = DEFAULT) -> None:
        # The page shows damage, so there is no warning.
        self.run = StoredRun(folder, settings, defers=True, warns=False)
        self._tracks: dict[tuple[str, int | None, Horizon | None], Slot[Track]] = {}
        self._kept: Snapshot | None = None
        self._gaps: tuple[str, ...] = ()
        self.dotted_config: dict[str, Any] = {}  # As of the last `describe`.
        self._types: Slot[dict[str, str]] = Slot(settings)
        self.series_health = SeriesHealth()

    @property
    def config(self) -> dict[str, Any]:
        return self.run.snapshot().config

    def look(self, work: Callable[[Snapshot], T]) -> T:
        with self.run.lock:
            snapshot, self._kept = self._kept or self.run.snapshot(), None
            result = snapshot.read(work)
            # Behind a URL a listing is a request for each chart and run. The table's poll will
            # notice if a run that ended changes after all.
            if "://" in snapshot.path and all(manifest.ended for manifest in snapshot.manifests):
                self._kept = snapshot
            return result

    def track(self, run: Snapshot, name: str, abandoned: bool = False) -> Track:
        """Up to date with `run`. If `abandoned`, only what is hidden of its chosen attempt."""
        views = run.horizons() if abandoned else []
        hidden_by = next((h for attempt, h in views if attempt.number == run.chosen), None)
        slot = self._tracks.pop((name, run.chosen, hidden_by), None) or Slot(self.run.settings)
        track = slot.get() or Track(name, self.run.settings, hidden_by)
        track.update(run)  # If this raises, the slot is gone and the track with it.
        slot.put(track, 4000 + track.buckets.size())
        self._tracks[name, run.chosen, hidden_by] = slot
        if len(self._tracks) > _SLOTS:
            del self._tracks[next(iter(self._tracks))]
        return track

    def axis(self, run: Snapshot, x: str) -> Axis | None:
        """None if the run lacks that series."""
        if not x.startswith("series:"):
            return Axis(run, {"step": None, "time": 0.0, "elapsed": run.began}[x])
        track = self.track(run, x.removeprefix("series:"))
        return Axis(run, track=track) if track.buckets.table.finite.any() else None

    def typed_names(self, run: Snapshot) -> dict[str, str]:
        names, types = run.names(), self._types.get() or {}
        parts = (part for attempt, _ in reversed(run.views()) for part in attempt.parts)
        while not all(map(types.__contains__, names)) and (part := next(parts, None)):
            types |= part.types(types)
        self._types.put(types, sum(150 + len(name) for name in types))
        return {name: types.get(name, "scalar") for name in names}

    def describe(self, *, judge: bool = False) -> dict[str, Any]:
        """What the run table shows, after a change. Without events, it reads only the last rows.

        Unless it is to `judge` the series at once, that is left to `series_health`.
        """
        with self.run.lock:
            self._kept, run = None, self.run.snapshot()
            self._gaps, facts = run.gaps, overview(run, verdict if judge else verdict_by_events)
            if not judge:
                self.series_health.changed(run)
            self.dotted_config = dict(leaves(run.config))
            return {
                **{
                    k: getattr(facts, k) for k in ("name", "status", "health", "step", "world_size")
                },
                "created": facts.created or None,
                "updated": facts.updated or None,
                "attempts": [attempt.number for attempt in run.attempts],
                "config": spelled(self.dotted_config),
                "tags": run.tags,
                "notes": run.notes,
                "error": run.error,
                "failure": failed.plain() if (failed := failure(run)) else None,
            }

    def marks(self, run: Snapshot, x: str) -> dict[str, Any]:
        axis, views = self.axis(run, x), run.horizons()

        def places(steps: list[int], times: list[float]) -> list[float | None]:
            return [None] * len(steps) if axis is None else axis.places(steps, times)

        attempts, trained, speaker = [], False, run.speaker
        parent = run.parent
        trainers = set(map(id, roles.trainers([attempt.manifest for attempt, _ in views])))
        for attempt, horizon in views:
            m, last = attempt.manifest, attempt.last_step()
            start = m.start.step if m.start else None
            trains = m.start is not None and id(m) in trainers
            # The first to train in a fork has the fork's mark, unless it went further back.
            is_restart = trained or (parent is not None and start != parent.step)
            attempts.append(
                {
                    "number": attempt.number,
                    "status": status_of(run) if attempt is speaker else attempt.status,
                    **{k: getattr(m, k) for k in ("created", "host", "git_commit", "world_size")},
                    "trained": m.start is not None,
                    "restart": is_restart and trains,
                    "start_step": start,
                    "x": places([start or 0], [m.created])[0] if m.start else None,
                    "last_step": last,
                    "hidden": last is not None and last > horizon.safe_step,
                    "error": m.error,
                    "attached": m.attached and {"name": m.attached.name},
                    "inherited": m.inherited,
                    "dropped": m.dropped,
                }
            )
            trained |= not (m.attached or m.inherited) and (m.start is not None or last is not None)
        events = [e for e in run.events() if not e.abandoned][-_EVENTS:]
        fields = "time", "step", "kind", "message", "ranks", "name", "stacks", "layer"
        xs = places([event.step for event in events], [event.time for event in events])
        pairs = zip(events, xs, strict=True)
        listed = [{"x": at} | {k: getattr(event, k) for k in fields} for event, at in pairs]
        fork = None
        if parent is not None:
            at = places([parent.step], [run.created])[0]
            fork = parent._asdict() | {"label": label(None, parent.path), "x": at}
        return {"attempts": attempts, "events": listed, "fork": fork}

    def busy(self) -> bool:
        """Whether another thread is in the middle of a long read."""
        if free := self.run.lock.acquire(timeout=0.05):
            self.run.lock.release()
        return not free

    def first_damage(self, count: int) -> list[str]:
        """Without waiting for the lock."""
        return [*self._gaps, *self.run.damage][:count]
