"""Which series to show where there is no room for all."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from steplog.analysis.labels import natural
from steplog.analysis.overview import own_steps
from steplog.store.read.snapshot import Snapshot


def trainer_first(run: Snapshot, names: Sequence[str]) -> list[str]:
    """Then those of named attaches, sorted, since the order in which actors begin is chance."""
    actors = own_steps(run)
    return sorted(names, key=lambda name: natural(name) if name.startswith(actors) else "")


def foremost(names: Sequence[str], count: int) -> list[str]:
    """At most `count` of them, in their order but with `system/` last.

    Names that differ only in their numbers give one each before any gives a second. Losses go
    first, and then the names with the fewest others under their prefix.
    """
    prefixes, alike = Counter(name.partition("/")[0] for name in names), Counter[str]()
    ranks = {}
    for name in names:
        alike[family := re.sub("[0-9]+", "", name)] += 1
        is_loss, crowd = name.rpartition("/")[2] == "loss", prefixes[name.partition("/")[0]]
        ranks[name] = name.startswith("system/"), alike[family], not is_loss, crowd
    chosen = set(sorted(names, key=ranks.__getitem__)[:count])
    return sorted(filter(chosen.__contains__, names), key=lambda name: ranks[name][0])
