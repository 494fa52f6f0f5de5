"""What an attempt that only writes is to a folder in which nothing has ever stepped.

No `step()` says where such a script takes up, so its names and steps must:

- the curves' own names from their first step again: it is the script run anew, and starts afresh;
- those names at several steps that they already span: it mixes with them, and is told so;
- those names at later steps: it goes on with the run;
- anything else: it is a side job, such as an evaluation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steplog.store.format import roles
from steplog.store.format.files import LocalFolder
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import WRITER, Manifest, Start, attempt_name, segments_in
from steplog.store.read.attempt import Attempt
from steplog.store.write.columns import ROW, Columns
from steplog.store.write.sealing import import_pyarrow

_PROBES = 8  # Names whose last step is looked up.


def _listed(dir: Path, number: int) -> Attempt:
    folder = LocalFolder(str(dir / attempt_name(number)))
    if segments_in(folder.files()):
        import_pyarrow()
    attempt = Attempt(number, folder, lambda file, problem: None)
    attempt.read_manifest()
    attempt.list_parts()
    return attempt


class SharedNames:
    """Tells an attach without a name that it writes one of the trainer's series."""

    def __init__(
        self,
        dir: Path,
        earlier: dict[int, Manifest],
        names: Sequence[str],
        say: Callable[[object, str], None],
    ) -> None:
        """As for `Reruns`. Only what the newest trainer has stored by now is compared."""
        self._names, self._say, self._checked = names, say, 0
        trained = [n for n, m in earlier.items() if m.start or m.role == WRITER]
        self._taken = set(_listed(dir, max(trained)).firsts() if trained else ())

    def check(self) -> None:
        new = self._names[self._checked :]
        self._checked += len(new)
        if name := next(filter(self._taken.__contains__, new), None):
            self._say(
                "shared name",
                f"attach: the trainer also stores {name!r}. The series holds the points of both, "
                "and the trainer's where they share a step. To keep them apart, use another name.",
            )


class Reruns:
    """The writer's thread makes this at the first rows of an attempt that has not stepped."""

    def __init__(
        self,
        dir: Path,
        earlier: dict[int, Manifest],
        names: Sequence[str],
        say: Callable[[object, str], None],
    ) -> None:
        """`names` are the packer's, and `earlier` is by number."""
        self._dir, self._names, self._say = dir, names, say
        manifests = [earlier[number] for number in sorted(earlier)]
        self._settled = any(map(roles.stepped, manifests))
        self._attempts: list[Attempt] = []
        self._firsts: dict[str, int] = {}  # Of the curves, as are the last steps.
        self._lasts: dict[str, int] = {}
        self._top = 0
        self._mixed = False
        self._written: dict[str, set[int]] = {}  # This attempt's lowest steps of those names.
        owners, horizon = set(map(id, roles.owners(manifests))), Horizon()
        for number in sorted(earlier, reverse=True):
            if self._settled or horizon.hides_all_from(None):
                break
            if id(earlier[number]) in owners:
                self._learn(number)
            horizon = horizon.behind(earlier[number])
        self._bottom = min(self._firsts.values(), default=0)
        self._opening = [name for name, step in self._firsts.items() if step == self._bottom]

    @property
    def is_aside(self) -> bool:
        """Whether there are curves of earlier attempts, of which this one has redone no part."""
        return bool(self._firsts) and not self._mixed

    def written(self, columns: Columns, own: Manifest) -> dict[str, Any]:
        """Take note of rows, and return the fields of `own` that they change."""
        if self._settled:
            return {}
        if not self._firsts:
            self._settled = True
            return {} if own.beside else {"role": WRITER}
        rows = np.frombuffer(columns.rows, ROW)
        steps, ids = np.repeat(rows["step"], rows["size"]), np.frombuffer(columns.ids, np.int32)
        for id_, step in zip(ids.tolist(), steps.tolist(), strict=True):
            if (name := self._names[id_]) in self._firsts:
                seen = self._written.setdefault(name, set())
                if len(seen) < _PROBES or step > self._top >= max(seen):
                    seen.add(step)
        name = None if own.append or self._mixed else next(filter(self._mixes, self._written), None)
        if name is not None:
            self._mixed = True
            # A resumed script may repeat a header at step 0. A live job's points must stay.
            from_first = min(self._written[name]) <= self._firsts[name]
            afresh = from_first and self._starts_over() and not own.beside
            self._warn(name, afresh)
            if afresh:
                return {"role": WRITER, "start": Start()}
        goes_on = any(max(seen) > self._top for seen in self._written.values())
        replaces = self._bottom == self._top and self._starts_over()
        self._settled = goes_on or replaces
        return {"role": WRITER} if self._settled else {}

    def _learn(self, number: int) -> None:
        attempt = _listed(self._dir, number)
        for name, (step, _) in attempt.firsts().items():
            self._firsts[name] = min(step, self._firsts.get(name, step))
        self._top = max(self._top, attempt.last_step() or 0)
        self._attempts.append(attempt)

    def _mixes(self, name: str) -> bool:
        """One point is a correction or an evaluation, so it takes two."""
        inside = sorted(s for s in self._written[name] if self._firsts[name] <= s <= self._top)
        if len(inside) < 2:
            return False
        if name not in self._lasts and len(self._lasts) < _PROBES:
            found = (attempt.points(name, inside[0]).steps for attempt in self._attempts)
            self._lasts[name] = max((int(s.max()) for s in found if len(s)), default=-1)
        return inside[1] <= self._lasts.get(name, -1)

    def _starts_over(self) -> bool:
        """Whether it has written all that the curves began with, as early as they did."""
        first = self._bottom
        return all(min(self._written.get(name, [first + 1])) <= first for name in self._opening)

    def _warn(self, name: str, afresh: bool) -> None:
        what = (
            "from the start again, so it starts afresh and hides the points of earlier attempts. "
            "Nothing is deleted: series(name, attempt=...) still reads them."
            if afresh
            else f"from step {min(self._written[name])} on, and earlier attempts wrote it up to "
            f"step {self._lasts[name]}. The series holds the points of both; "
            "series(name, attempt=...) tells them apart."
        )
        self._say(
            "rerun",
            f"This attempt writes {name!r} in {self._dir} {what} Give each experiment a folder of "
            "its own, or pass append=True to add to this one.",
        )
