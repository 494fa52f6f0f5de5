"""What runs and series are called on screen. Different ones never look alike."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import PurePath

# A number or a value stays with the word before it: "layer_10/", "lr1e-4_", "opt=adam,".
_WORD = re.compile(r".+?(?:[\W_](?<!=)(?!\d)|\Z)", re.DOTALL)
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?")


def label(name: str | None, path: str | os.PathLike[str]) -> str:
    """The run's name, else its folder. `path` may be a URL."""
    return name or PurePath(os.path.abspath(path)).name or os.fspath(path)


def distinct(labels: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Runs that share a label go by their paths, without the folders that all lie in."""
    uses, split = Counter(labels), [path.split("/") for path in paths]
    shared = len(os.path.commonprefix([parts[:-1] for parts in split]))  # noqa: RUF071 - lists
    paths = ["/".join(parts[shared:]) for parts in split]
    found = [path if uses[text] > 1 else text for text, path in zip(labels, paths, strict=True)]
    return found if found == list(labels) else distinct(found, paths)  # A path may be a label too.


def natural(text: str) -> str:
    """A key to sort by, with which run-9 comes before run-10, and lr0.001 before lr0.01."""

    def padded(number: re.Match[str]) -> str:
        return (number["zero"] or number[0]).zfill(20) + (number["fraction"] or "")

    return re.sub(r"(?<![0-9.])(?P<zero>0)(?P<fraction>\.[0-9]+)|[0-9]+", padded, text)


def shorten(labels: Sequence[str], width: int) -> list[str]:
    """Each in at most `width` characters, with "…" in place of what the labels share most.

    Equal labels stay equal. Where there is no room for what tells two apart, they are numbered.
    """
    if all(len(text) <= width for text in labels):
        return list(labels)
    forks = _forks(sorted(set(labels)))
    uses = Counter(word for text in forks for word in set(_WORD.findall(text)))
    short = {text: text for text in forks if len(text) <= width}
    taken, number = set(short), 1
    idle = {text: _idle_words(text, forks[text], uses) for text in forks if text not in short}
    # What most share and one has to lose, all lose, so that a list can be read down its columns.
    needed = (text[s.start : s.stop] for text in idle for s in _needed(text, idle[text], width))
    lost = {word for word in needed if 2 * uses[word] > len(forks)}
    for text, words in idle.items():
        shared = [span for span in words if text[span.start : span.stop] in lost]
        cut = _cut(text, shared, words, forks[text], width)
        while cut in taken:
            mark = f"#{(number := number + 1)}"
            cut = _cut(text, shared, words, forks[text], width - len(mark)) + mark
        short[text] = cut
        taken.add(cut)
    return [short[text] for text in labels]


def _forks(ordered: list[str]) -> dict[str, set[int]]:
    """The positions at which each of these sorted labels first differs from some other one."""
    forks: dict[str, set[int]] = {text: set() for text in ordered}
    for texts in (ordered, ordered[::-1]):
        found: set[int] = set()
        for before, text in pairwise(texts):
            common = len(os.path.commonprefix([before, text]))  # noqa: RUF071 - letters, not paths
            found = {at for at in found if at < common} | {common}
            forks[text] |= found
    return forks


def _idle_words(text: str, forks: set[int], uses: Counter[str]) -> list[range]:
    """The words that tell it from no other label, the most common first."""
    words = sorted(_WORD.finditer(text), key=lambda word: -uses[word[0]])
    return [span for word in words if forks.isdisjoint(span := range(*word.span()))]


def _letters(text: str, forks: set[int], gone: list[range]) -> Iterator[range]:
    """The remaining letters: separators before a gap, then those far from a fork and its number."""
    numbers = (range(n.start(), n.end() + 1) for n in _NUMBER.finditer(text))
    kept = forks.union(*(span[:-1] for span in numbers if not forks.isdisjoint(span)))
    starts = {span.start for span in gone}

    def worth(at: int) -> tuple[bool, bool, int]:
        idle = at + 1 in starts and not text[at].isalnum() and at not in kept
        return not idle, at in kept, -min(abs(at - fork) for fork in forks)

    left = sorted(set(range(len(text))).difference(*gone))
    yield from (range(at, at + 1) for at in sorted(left, key=worth))


def _needed(
    text: str, cuts: Iterable[range], width: int, anyway: Sequence[range] = ()
) -> Iterator[range]:
    """Those to make `anyway`, and as many of `cuts` as it takes to fit."""
    ends: set[int] = set()  # Of the gaps. Two that meet become one, with one "…".
    length = len(text)
    for i, span in enumerate(chain(anyway, cuts)):
        if length <= width and i >= len(anyway):
            return
        length += 1 - len(span) - (span.start in ends) - (span.stop in ends)
        ends ^= {span.start, span.stop}
        yield span


def _cut(text: str, anyway: list[range], words: list[range], forks: set[int], width: int) -> str:
    made = set(anyway)
    cuts = chain((span for span in words if span not in made), _letters(text, forks, words))
    ends: set[int] = set()
    for span in _needed(text, cuts, width, anyway):
        ends ^= {span.start, span.stop}
    bounds = [0, *sorted(ends), len(text)]
    return "…".join(text[start:stop] for start, stop in zip(bounds[::2], bounds[1::2], strict=True))
