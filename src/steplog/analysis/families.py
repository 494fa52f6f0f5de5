"""Which series are one measure taken in many places, such as a gradient norm in each layer.

A family goes by a pattern that reads like a glob, as `grad_norm/*` or `actor/*/return`. It is made
of names that differ in a number, and of their like without one, such as a model's head.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

from steplog.values.layers import forward_sorted, layer_series

FEWEST = 5  # Fewer series read better as charts of their own.

_NUMBER = re.compile(r"([0-9]+)")
_OF_LAYERS = re.compile(
    r"(?i)(?<![a-z])(grad(ient)?|norm|weight|param(eter)?|act(ivation)?|update|rms)s?(?![a-z])"
)
_STATISTIC = re.compile(r"(?i)[/._](mean|std|var|min|max|absmax|median|rms)\Z")
_MEASURE = re.compile(r"(?i)[/._]((grad|weight|param|act|update)_[a-z_]+|grad)\Z")
_MODULE_PATH = re.compile(r"[^0-9]\.|\.[^0-9]")  # A dot that is not a decimal point.
_PARAMETER = re.compile(r"(?i)weight|bias|kernel|scale|embedding|gamma|beta")
_WHOLE_MODEL = re.compile(r"(?i)(total|global|all|overall|mean|max)(_.*)?|.*_(total|global)")


def families(names: Iterable[str]) -> dict[str, list[str]]:
    """Each family's pattern and its members, in the order of `names` or of a watched model."""
    names = forward_sorted(names)
    patterns = dict(_numbered(names))
    sizes = Counter(patterns.values())
    # By their beginning, the endings of the families that take layers without a number.
    ends: dict[str, list[str]] = defaultdict(list)
    for pattern in sorted(sizes, key=len, reverse=True):
        stem, _, end = pattern.partition("*")
        if sizes[pattern] > 1 and "*" not in end and stem[-1:] in ("", "/"):
            ends[stem].append(end)
    found: dict[str, list[str]] = {}
    watched = set()
    for name in names:
        if series := layer_series(name):
            watched.add(key := f"{series.prefix}/{series.stat}/*")
        else:
            key = patterns.get(name) or _adopted(name, ends)
        if key:
            found.setdefault(key, []).append(name)
    return {k: v for k, v in found.items() if len(v) >= (2 if k in watched else FEWEST)}


def place(name: str, pattern: str) -> str:
    """What tells a member from the others: its name without the pattern's beginning and end."""
    stem, end = pattern.partition("*")[0], pattern.rpartition("*")[2]
    stem = stem[: stem.rfind("/") + 1]
    return name.removeprefix(stem).removesuffix(end if end.startswith("/") else "") or name


def _numbered(names: list[str]) -> Iterator[tuple[str, str]]:
    """The names that differ from another only in numbers, each with its pattern."""
    alike: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for name in names:
        pieces = _NUMBER.split(name)
        alike[tuple(pieces[::2])].append(pieces)
    for group in alike.values():
        columns = [set(column) for column in zip(*group, strict=True)]
        varying = [i for i, values in enumerate(columns) if len(values) > 1]
        if not varying:
            continue
        template = "".join("*" if i in varying else piece for i, piece in enumerate(group[0]))
        pattern = _pattern(template, len("".join(group[0][: varying[0]])))
        yield from (("".join(pieces), pattern) for pieces in group)


@lru_cache(1024)
def _pattern(template: str, first_number: int) -> str:
    """Layers of one model have many templates, and all of them give the same pattern."""
    cut = template.rfind("/", 0, first_number) + 1
    stem, rest = template[:cut], template[cut:]
    folder, _, leaf = rest.rpartition("/")
    ending = _STATISTIC.search(rest)
    if _OF_LAYERS.search(stem):  # grad_norm/layer_*/attention
        return f"{stem}*{ending[0] if ending else ''}"
    if _MODULE_PATH.search(leaf) or _PARAMETER.fullmatch(leaf):  # stats/layers.*.mlp.weight
        ending = _MEASURE.search(rest) or ending
        return f"{stem}*{ending[0] if ending else ''}"
    if _MODULE_PATH.search(folder) or (folder.count("/") and _OF_LAYERS.search(leaf)):
        return f"{stem}*/{leaf}"  # stats/layers.*.mlp/grad_norm
    return template  # actor/*/return


def _adopted(name: str, ends: dict[str, list[str]]) -> str:
    """The pattern of the family in which `name` is one more layer, if any."""
    cuts = [0, *(i + 1 for i, letter in enumerate(name) if letter == "/")]
    for stem in (name[:cut] for cut in reversed(cuts)):
        for end in ends.get(stem, ()):
            layer = name[len(stem) : len(name) - len(end)]
            if not name.endswith(end) or not layer or _WHOLE_MODEL.fullmatch(layer):
                continue
            if _MODULE_PATH.search(layer) or (stem and _OF_LAYERS.search(stem + end)):
                return f"{stem}*{end}"
    return ""
