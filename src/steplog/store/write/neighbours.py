"""What a writer learns of the other attempts in its folder. Only the writer's thread uses this.

A fresh heartbeat alone shows nothing, since a job may be requeued a second after a kill. An earlier
attempt is alive if its heartbeat advances after this one has opened, or if its process is on this
host and has the recorded start time. Attempts of this process are never neighbours.

A folder may hold thousands of attaches, many of them killed and so never ended. Nobody reads an
attach's manifest twice, except its successor while it may be alive.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from steplog.store.format import roles
from steplog.store.format.processes import is_found
from steplog.store.format.schema import SIDE, Manifest, attempts_in, read_manifest


class _LifeSigns:
    def __init__(self) -> None:
        self._first_beats: dict[int, float] = {}

    def is_alive(self, number: int, other: Manifest, own: Manifest) -> bool:
        first_beat = self._first_beats.setdefault(number, other.heartbeat)
        if other.status != "running":
            return False
        if other.heartbeat > first_beat:
            return True
        return other.host == own.host and is_found(other)


class Neighbours:
    """For an attempt that may be a trainer."""

    def __init__(self, dir: Path, say: Callable[[object, str], None]) -> None:
        self._dir, self._say = dir, say
        #: The other attempts as last seen, by number, without the attaches.
        self.manifests: dict[int, Manifest] = {}
        self._attaches: set[int] = set()
        self._is_alive = _LifeSigns().is_alive

    def look(self, number: int, own: Manifest) -> dict[str, Any]:
        """Warn of a second trainer, and return the fields of `own` that have changed."""
        self._read(number)
        others = {n: m for n, m in self.manifests.items() if not roles.same_process(m, own)}
        alive = {n: m for n, m in others.items() if n < number and self._is_alive(n, m, own)}
        later = {n: m for n, m in others.items() if n > number}
        everyone = [m for _, m in sorted((self.manifests | {number: own}).items())]
        counted = set(map(id, roles.trainers(everyone)))
        rivals = {n: m for n, m in alive.items() if id(m) in counted}

        fields: dict[str, Any] = {}
        fields["beside"] = sorted({*(own.beside or ()), *(m.created for m in rivals.values())})
        if later:
            fields["outlived"] = later[max(later)].created
        if own.append and any(map(roles.stepped, rivals.values())):
            fields["role"] = SIDE
        elif own.role != SIDE and roles.stepped(own):
            for n, m in rivals.items():
                if roles.displaces(own) and (roles.stepped(m) or self._is_about_to_train(n, m)):
                    self._warn(n, m, "This attempt is the newer, and hides what that one logs")
            for n, m in later.items():
                if roles.displaces(m):
                    self._warn(n, m, "That attempt is the newer, and hides what this one logs")
        return {key: value for key, value in fields.items() if value != getattr(own, key)}

    def _read(self, own: int) -> None:
        with suppress(OSError):
            for number, name in attempts_in(os.listdir(self._dir)):
                known = self.manifests.get(number)
                if number != own and number not in self._attaches and not (known and known.ended):
                    with suppress(OSError, ValueError):
                        if (other := read_manifest(self._dir / name)).attached:
                            self._attaches.add(number)
                        else:
                            self.manifests[number] = other

    def _is_about_to_train(self, number: int, other: Manifest) -> bool:
        """Whether it has stored nothing yet, in a folder that had nothing to evaluate."""
        earlier = (m for n, m in self.manifests.items() if n < number)
        return not other.append and other.last_step is None and not any(m.start for m in earlier)

    def _warn(self, number: int, other: Manifest, outcome: str) -> None:
        self._say(
            ("second trainer", number),
            f"Another trainer has opened {self._dir} too: attempt {number}, on host {other.host} "
            f"with pid {other.pid}. {outcome}; series(name, attempt=...) still reads it. Give "
            "each job a folder of its own, and open a side job with steplog.attach(dir, name).",
        )


class Forerunners:
    """For an attach: whether a trainer, or an attach of its name, was alive when it opened."""

    def __init__(self, dir: Path, say: Callable[[object, str], None]) -> None:
        self._dir, self._say = dir, say
        #: The earlier attempts as last seen, by number, without the attaches.
        self.manifests: dict[int, Manifest] = {}
        #: The folders of the earlier attempts that have yet to prove alive or dead.
        self._doubtful: dict[int, str] | None = None
        self._is_alive = _LifeSigns().is_alive

    def look(self, number: int, own: Manifest) -> dict[str, Any]:
        """Warn of a namesake, and return the fields of `own` that have changed."""
        if self._doubtful is None:
            self._doubtful = {n: f for n, f in attempts_in(os.listdir(self._dir)) if n < number}
        beside = set(own.beside or ())
        for n, folder in list(self._doubtful.items()):
            try:
                other = read_manifest(self._dir / folder)
            except (OSError, ValueError):  # It may be opening at this moment.
                continue
            is_namesake = _are_namesakes(other, own)
            if not other.attached:
                self.manifests[n] = other
            if is_namesake or other.role != SIDE:
                if self._is_alive(n, other, own):
                    if is_namesake:
                        self._warn(n, other)
                    else:
                        beside.add(other.created)
                elif is_namesake and other.host == own.host and other.heartbeat > own.created:
                    self._warn(n, other)
                elif other.host != own.host and roles.status(other) == "running":
                    continue
            del self._doubtful[n]
        return {} if own.beside == sorted(beside) else {"beside": sorted(beside)}

    def _warn(self, number: int, other: Manifest) -> None:
        self._say(
            "namesake",
            f"Another process has attached to {self._dir} under the same name: attempt {number}, "
            f"on host {other.host} with pid {other.pid}. At equal steps this one's points replace "
            "that one's; series(name, attempt=...) still reads them. Give each process a name of "
            'its own, such as f"actor/{index}".',
        )


def _are_namesakes(other: Manifest, own: Manifest) -> bool:
    """Those of one process are not, as after a rollback. `attach` itself sees to them."""
    if other.attached is None or own.attached is None or roles.same_process(other, own):
        return False
    return own.attached.name is not None and other.attached.name == own.attached.name
