"""Configs side by side: how a value is spelled, which keys differ, and in what order values go.

The configs here have dotted keys. Two values differ exactly if they are spelled differently, so
what is marked as different never looks alike.
"""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

from steplog.analysis.labels import natural

_MOST_KEYS = 500  # Of one mapping. A trainer's arguments are fewer, and a table of labels is more.
_SAMPLE = 5
_DEPTH = 8
_FEW_LEVELS = 12  # A grid of values, rather than a random search.
_LOOKS_LIKE_NO_TEXT = re.compile(r"""|-|unset|true|false|null|none|["\[{].*""", re.IGNORECASE)


class ComparedKey(NamedTuple):
    key: str
    differs: bool


class Levels(NamedTuple):
    """The values that one key takes in some configs."""

    texts: list[str]  # Spelled, each once, in order.
    of: list[int | None]  # For each config: an index into these, or None if it lacks the key.
    scale: str  # The axis that suits them: "linear", "log", or "ordinal" for equal gaps.
    places: list[float]  # Of each on that axis.


def spell_setting(value: Any) -> str:
    """As JSON, but text goes without quotes unless it could be taken for something else."""
    if (
        isinstance(value, str)
        and value.isprintable()
        and value == " ".join(value.split())
        and as_number(value) is None
        and not _LOOKS_LIKE_NO_TEXT.fullmatch(value)
    ):
        return value
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def as_number(value: Any) -> float | None:
    """Text counts, as YAML leaves `1e-3` text. Whole numbers stay exact."""
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return kind(value)
    return value if type(value) in (int, float) else None


def setting_order(config: Mapping[str, Any], key: str) -> tuple[int, float, str]:
    """To sort by: numbers by their size, then the rest as text, then configs without the key."""
    if key not in config:
        return 2, 0, ""
    number, text = as_number(config[key]), spell_setting(config[key])
    return (1, 0, natural(text)) if number is None or number != number else (0, number, text)


def differing(configs: Iterable[Mapping[str, Any]]) -> list[str]:
    """The keys that not all have with the same value.

    An empty config differs in every key, so the keys in which the others differ come first.
    """
    configs = list(configs)
    given = [config for config in configs if config]
    keys = dict.fromkeys(key for config in given for key in config)
    varied = dict.fromkeys(key for key in keys if _varies(given, key))
    return list(varied if len(given) == len(configs) else varied | keys)


def compare_configs(configs: Sequence[Mapping[str, Any]]) -> list[ComparedKey]:
    """Every key: those that differ first, and otherwise by name."""
    given = [config for config in configs if config]
    varied, keys = set(differing(given)), {key for config in given for key in config}
    ordered = sorted(keys, key=lambda key: (key not in varied, natural(key), key))
    return [ComparedKey(key, key in varied or len(given) < len(configs)) for key in ordered]


def side_by_side(configs: Sequence[Mapping[str, Any]], key: str) -> list[str | None]:
    """Each config's value, spelled, or None if it lacks the key."""
    return [spell_setting(config[key]) if key in config else None for config in configs]


def levels(configs: Sequence[Mapping[str, Any]], key: str) -> Levels:
    spelled = side_by_side(configs, key)
    having = {text: c for text, c in zip(spelled, configs, strict=True) if text is not None}
    texts = sorted(having, key=lambda text: (setting_order(having[text], key), text))
    index: dict[str | None, int] = {text: i for i, text in enumerate(texts)}
    axis = _axis([as_number(having[text][key]) for text in texts])
    return Levels(texts, [index.get(text) for text in spelled], *axis)


def _axis(numbers: Sequence[float | None]) -> tuple[str, list[float]]:
    """One on which all values have a place of their own, and a grid's are not crowded."""
    places = [float(n) for n in numbers if n is not None and abs(n) < 1e300]
    if 1 < len(places) == len(numbers) == len(set(places)):
        log = 0 < 10 * places[0] <= places[-1]
        scaled = [math.log(place) for place in places] if log else places
        least_gap = min(b - a for a, b in pairwise(scaled))
        if len(places) > _FEW_LEVELS or least_gap > (scaled[-1] - scaled[0]) / 25:
            return "log" if log else "linear", places
    return "ordinal", list(map(float, range(len(numbers))))


def _varies(configs: Sequence[Mapping[str, Any]], key: str) -> bool:
    values = [config[key] for config in configs if key in config]
    # Most keys are plainly the same in all, which is quicker to see than to spell them out.
    return len(values) < len(configs) or (
        len(set(map(repr, values))) > 1 and len(set(map(spell_setting, values))) > 1
    )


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
