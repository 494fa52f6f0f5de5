"""What a fork takes from its parent, which is only ever read.

A run deletes nothing, so what it showed at the fork can be told at any later time: leave out the
trainers that came after `Origin.as_of`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from steplog._base.escaping import encodable
from steplog._base.secrets import mask_text
from steplog.store.format import hiding, roles
from steplog.store.format.files import open_folder, without_password
from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import Manifest, Origin
from steplog.store.read.attempt import Attempt
from steplog.store.read.snapshot import Snapshot, StoredRun


class Share(NamedTuple):
    """The attempts of one ancestor that a fork takes from, each with how much of it."""

    run: Snapshot
    views: dict[Attempt, Horizon]  # Of two points at a step, the later attempt's wins.


def look(where: str) -> Snapshot | None:
    """None if there is no run. Values stay records, and damage is only noted."""
    try:
        return StoredRun(open_folder(where), defers=True, warns=False).snapshot()
    except (FileNotFoundError, NotADirectoryError):
        return None


def shown(where: str) -> str:
    """As it is stored, and so mirrored: a URL without its credentials."""
    return encodable(mask_text(without_password(where)) if "://" in where else where)


def origin_at(parent: Snapshot, step: int) -> Origin:
    return Origin(shown(parent.path), step, roles.owners(parent.manifests)[-1].created)


def is_parent(run: Snapshot, origin: Origin) -> bool:
    """Whether it is that run, wherever it has been moved or mirrored to."""
    return any(m.created == origin.as_of and not m.inherited for m in run.manifests)


def reach(run: Snapshot) -> int:
    """The last step that it is known to have finished, and has not abandoned."""

    def reached(manifest: Manifest) -> int:
        return max(run.attempt_of(manifest).reached() or 0, manifest.stepped_to or 0)

    origin = run.parent
    own = roles.step(run.manifests, reached) or 0
    has_stepped = any(map(roles.stepped, roles.owners(run.manifests)))
    return own if origin is None or has_stepped else max(own, origin.step)


def may_have_reached(run: Snapshot, step: int, log_every: int) -> bool:
    """A live or killed run has no record of its open window. `log_every` is a guess at its own."""
    newest = roles.owners(run.manifests)[-1]
    window = 1 if newest.ended else newest.log_every or log_every
    return step // window * window <= reach(run)


def shares(where: str, origin: Origin, within: Horizon | None = None) -> Iterator[Share]:
    """The oldest ancestor's first. There are several only if a parent's own copy is unfinished."""
    run = look(where)
    if run is None or not is_parent(run, origin):
        raise FileNotFoundError(f"the parent is no longer in {without_password(where)}")
    assert origin.step is not None
    limit = Horizon(origin.step, origin.step).and_(within or Horizon())
    last = max(i for i, m in enumerate(run.manifests) if m.created == origin.as_of)
    trainers = set(map(id, roles.trainers(run.manifests)))
    kept = [
        m
        for i, m in enumerate(run.manifests)
        if i <= last or not (id(m) in trainers or roles.displaces(m))
    ]
    if (above := roles.origin(kept)) is not None and not run.has_history:
        kept = [m for m in kept if not m.inherited]  # A mirror may have part of it.
        behind = limit
        for manifest in kept:
            behind = behind.behind(manifest)
        yield from shares(above.path, above, behind)
    attempts = dict(zip(map(id, run.manifests), run.attempts, strict=True))
    pairs = sorted(zip(kept, hiding.horizons(kept), strict=True), key=_precedence)
    views = {attempts[id(m)]: h.and_(limit) for m, h in pairs if not h.hides_all_from(None)}
    yield Share(run, views)


def _precedence(pair: tuple[Manifest, Horizon]) -> int:
    return hiding.precedence(pair[0])
