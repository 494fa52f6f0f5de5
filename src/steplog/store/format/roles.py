"""Which attempts speak for a run. Each function takes its manifests, oldest first.

Status, error, step, config, name and world size are the trainer's. A side job is

- an attempt whose manifest says so, as that of every attach does, and of a fork's history;
- one with `append` that opened beside a live trainer;
- one that finishes without stepping, in a folder that has a trainer.

Every other attempt counts, also one that dies before its first step. Where nothing steps, the
script that writes the curves is the trainer.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from steplog.store.format.crashes import Crash
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import SIDE, WRITER, Manifest, Origin, Status, unpack_config

_CRASH_LAG = 5.0  # Seconds by which a rank's crash file may follow the end of its attempt.

Manifests = Sequence[Manifest]


def status(manifest: Manifest) -> Status:
    """Of one attempt."""
    lapsed = time.time() - manifest.heartbeat > manifest.heartbeat_timeout
    return "lost" if manifest.status == "running" and lapsed else manifest.status


def stepped(manifest: Manifest) -> bool:
    return manifest.start is not None and manifest.role != WRITER


def displaces(manifest: Manifest) -> bool:
    """Whether it has taken the curves over from the attempts before it."""
    return manifest.start is not None and not manifest.append


def same_process(one: Manifest, other: Manifest) -> bool:
    return (one.host, one.pid, one.process_start) == (other.host, other.pid, other.process_start)


def trainers(manifests: Manifests) -> list[Manifest]:
    """All but the side jobs; or else all but the attaches; or else all."""
    everyone, manifests = manifests, [m for m in manifests if not (m.attached or m.inherited)]
    times = _Overlaps(manifests)
    has_trainer = any(stepped(m) and displaces(m) for m in manifests)
    has_rows = any(m.last_step is not None for m in manifests)
    found: list[Manifest] = []
    for m in manifests:
        idle = not stepped(m) and (has_trainer or (has_rows and m.last_step is None))
        if m.role == SIDE or (idle and m.status == "finished"):
            continue
        if not (m.append and any(times.may_overlap(earlier, m) for earlier in found)):
            found.append(m)
            has_trainer |= stepped(m)
    return found or list(manifests or everyone)


def owners(manifests: Manifests) -> list[Manifest]:
    """The trainers that made the curves; or all trainers, while there is no curve."""
    counted = trainers(manifests)
    if any(map(stepped, counted)):
        return [m for m in counted if m.start is not None]
    # A manifest without `beside` is from before roles were recorded.
    wrote = [
        m for m in counted if m.role == WRITER or (m.beside is None and m.last_step is not None)
    ]
    return wrote or counted


def speaker(manifests: Manifests) -> Manifest:
    """The attempt whose status is the run's: the newest trainer, unless another outlives it."""
    times, counted = _Overlaps(manifests), trainers(manifests)
    left = counted if counted[0].attached else []  # Attaches do not succeed one another.
    for m in () if left else counted:
        outlives = times.overlap if displaces(m) else times.may_overlap
        left = [*(earlier for earlier in left if outlives(earlier, m)), m]
    running = [m for m in left if status(m) == "running"]
    ended = [m for m in left if status(m) != "running"]
    if training := list(filter(stepped, running)):
        return training[-1]
    # What runs on without stepping may be an evaluation job, and must not cover a crash.
    if running and not any(stepped(m) and m.status != "finished" for m in ended):
        return running[-1]
    return max(reversed(ended), key=lambda m: m.heartbeat)


def error(manifests: Manifests, crashes: Callable[[], Iterable[Crash]]) -> str | None:
    """The speaker's, or else the first in a crash file, which usually caused the others."""
    own = speaker(manifests)
    if own.error or own.status == "finished":
        return own.error
    counted = set(map(id, trainers(manifests)))
    sides = [m for m in manifests if id(m) not in counted and m.status == "failed"]
    spans = [(m.created, m.heartbeat + _CRASH_LAG) for m in sides if m.world_size > 1]
    for crash in crashes():
        of_side_job = any(first <= crash.time <= last for first, last in spans)
        if crash.error and crash.time >= own.created and not of_side_job:
            return crash.error
    return None


def name(manifests: Manifests) -> str | None:
    preferred = (*manifests, *trainers(manifests), *owners(manifests))
    return next((m.name for m in reversed(preferred) if m.name), None)


def step(manifests: Manifests, reached: Callable[[Manifest], int | None]) -> int | None:
    """The trainer's last visible step. `reached` gives an attempt's own."""
    own = {id(m) for m in owners(manifests) if not m.attached}
    own.update(id(m) for m in manifests if m.inherited)
    steps, horizon = [], Horizon()
    for m in reversed(manifests):
        if id(m) in own and not horizon.hides_all_from(None) and (last := reached(m)) is not None:
            steps.append(min(last, horizon.step))
        horizon = horizon.behind(m)
    return max(steps, default=None)


def origin(manifests: Manifests) -> Origin | None:
    """Where the run was forked from, as its first load fixed it. A fresh start ends that."""
    found = None
    for m in manifests:
        if displaces(m) and m.start is not None and m.start.step is None:
            found = None
        elif found is None and m.parent is not None and m.parent.step is not None:
            found = m.parent
    return found


def config(manifests: Manifests) -> dict[str, Any]:
    """The newest that a trainer was given, under the keys that `update_config` has set."""
    givers = [m for m in owners(manifests) if m.config]
    givers = givers or [m for m in manifests if m.config.keys() - m.config_updates.keys()]
    giving = set(map(id, givers))
    shown: dict[str, Any] = {}
    added: dict[str, Any] = {}  # Updates that no later `config=` repeats, so a resume keeps them.
    times: dict[str, float] = {}
    for m in _as_updated(manifests):
        values = unpack_config(m) if id(m) in giving or m.config_updates else {}
        afresh = displaces(m) and m.start is not None and m.start.step is None
        if id(m) in giving and (afresh or values.keys() - m.config_updates.keys()):
            added = {} if afresh else {k: v for k, v in added.items() if k not in values}
            shown, times = values | added, dict(m.config_updates)
            continue
        for key, when in m.config_updates.items():
            if key in values and when >= times.get(key, when):  # A live trainer may update later.
                shown[key] = added[key] = values[key]
                times[key] = when
    return shown


def _as_updated(manifests: Manifests) -> list[Manifest]:
    """With each attach after the attempts that opened before its last `update_config`."""
    others = [(place, m.created) for place, m in enumerate(manifests) if not m.attached]

    def rank(place: int) -> tuple[int, bool]:
        m = manifests[place]
        if not (m.attached and m.config_updates):
            return place, False
        when = max(m.config_updates.values())
        return max([place, *(other for other, created in others if created < when)]), True

    return [manifests[place] for place in sorted(range(len(manifests)), key=rank)]


class _Overlaps:
    """Whether an attempt was still alive when a later one opened."""

    def __init__(self, manifests: Manifests) -> None:
        self._places = {m.created: place for place, m in enumerate(manifests)}

    def overlap(self, earlier: Manifest, later: Manifest) -> bool:
        """On evidence. Clocks differ between hosts, so they count only where there is no other."""
        if same_process(earlier, later):
            return False
        if earlier.created in (later.beside or ()):
            return True
        if earlier.beside is None:
            return earlier.heartbeat > later.created > 0
        seen = -1 if earlier.outlived is None else self._places.get(earlier.outlived, -1)
        return seen >= self._places[later.created]

    def may_overlap(self, earlier: Manifest, later: Manifest) -> bool:
        """Also if `earlier` reads as running, and `later` could not look for its process."""
        looked = later.beside is not None and earlier.process_start and earlier.host == later.host
        doubt = not looked or same_process(earlier, later)
        return self.overlap(earlier, later) or (doubt and status(earlier) == "running")
