"""Configs side by side, and which keys of a huge one to show."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

_MOST_KEYS = 500  # Of one mapping. A trainer's arguments are fewer, and a table of labels is more.
_SAMPLE = 5
_DEPTH = 8


def differing(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys that not all have with the same value. By `repr`, NaN equals NaN, and 1 not True."""
    configs = list(configs)
    keys = dict.fromkeys(key for config in configs for key in config)
    return [k for k in keys if len({repr(c[k]) if k in c else None for c in configs}) > 1]


def abridged(keys: Iterable[str]) -> tuple[list[str], list[str]]:
    """The dotted keys but for most of a huge mapping's, and a note on each such mapping."""
    kept, notes = {key: key.split(".") for key in keys}, []
    for depth in reversed(range(_DEPTH)):
        below = defaultdict(list)
        for key, parts in kept.items():
            if len(parts) > depth:
                below[".".join(parts[:depth])].append(key)
        for mapping, its in below.items():
            if len(its) > _MOST_KEYS:
                rest = its[_SAMPLE if depth else _MOST_KEYS :]
                notes.append(f"{len(rest):,} more keys" + (f" of {mapping}" if depth else ""))
                for key in rest:
                    del kept[key]
    return list(kept), notes
