"""Which series to show where there is no room for all."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from steplog.analysis.labels import natural
from steplog.analysis.overview import own_steps
from steplog.analysis.unusual import Anomaly, anomalies
from steplog.store.read.bulk.following import GridReader
from steplog.store.read.snapshot import Snapshot


def trainer_first(run: Snapshot, names: Sequence[str]) -> list[str]:
    """Then those of named attaches, sorted, since the order in which actors begin is chance."""
    actors = own_steps(run)
    return sorted(names, key=lambda name: natural(name) if name.startswith(actors) else "")


def _unusual(run: Snapshot) -> list[Anomaly]:
    names = run.names()
    grid = GridReader().read(run, names)
    assert grid is not None  # It had no time limit.
    return anomalies(run, grid, names)


def _most_telling(runs: Sequence[Snapshot]) -> list[str]:
    """The series that lead an episode, then the first of each other kind in it, then the rest."""
    ranks, seen = [], set()
    for i, run in enumerate(runs):
        for one in run.read(_unusual):
            kind = i, one.follows or one.name, one.kind
            ranks.append((kind in seen, bool(one.follows), -one.score, one.name))
            seen.add(kind)
    return list(dict.fromkeys(name for *_, name in sorted(ranks)))


def foremost(names: Sequence[str], count: int, runs: Sequence[Snapshot] = ()) -> list[str]:
    """At most `count` of them, in their order but with `system/` last.

    If some are left out, those that are unusual in `runs` come first, in up to half of the places.
    Names that differ only in their numbers give one each before any gives a second. Losses go
    first, and then the names with the fewest others under their prefix.
    """
    known = set(names)
    telling = _most_telling(runs) if len(names) > count else []
    first = [name for name in telling if name in known][: count // 2]
    names, count = [name for name in names if name not in first], count - len(first)
    prefixes, alike = Counter(name.partition("/")[0] for name in names), Counter[str]()
    ranks = {}
    for name in names:
        alike[family := re.sub("[0-9]+", "", name)] += 1
        is_loss, crowd = name.rpartition("/")[2] == "loss", prefixes[name.partition("/")[0]]
        ranks[name] = name.startswith("system/"), alike[family], not is_loss, crowd
    chosen = set(sorted(names, key=ranks.__getitem__)[:count])
    return first + sorted(filter(chosen.__contains__, names), key=lambda name: ranks[name][0])
