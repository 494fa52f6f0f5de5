"""What runs and series are called on screen. Different ones never look alike."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import PurePath

# A number stays with the word before it: "layer_10/", "wd0.1_", "lr=1e-4_".
_WORD = re.compile(r".+?(?:[\W_](?!\d)|\Z)", re.DOTALL)


def label(name: str | None, path: str | os.PathLike[str]) -> str:
    """The run's name, else its folder. `path` may be a URL."""
    return name or PurePath(os.path.abspath(path)).name or os.fspath(path)


def distinct(labels: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Runs that share a label go by their paths."""
    uses = Counter(labels)
    return [path if uses[text] > 1 else text for text, path in zip(labels, paths, strict=True)]


def shorten(labels: Sequence[str], width: int) -> list[str]:
    """Each in at most `width` characters, with "…" in place of what the labels share most.

    Equal labels stay equal. Where there is no room for what tells two apart, they are numbered.
    """
    forks = _forks(sorted(set(labels)))
    uses = Counter(word for text in forks for word in set(_WORD.findall(text)))
    short = {text: text for text in forks if len(text) <= width}
    taken, number = set(short), 1
    for text in forks:
        if text not in short:
            cut = _cut(text, _cuts(text, forks[text], uses), width)
            while cut in taken:
                mark = f"#{(number := number + 1)}"
                cut = _cut(text, _cuts(text, forks[text], uses), width - len(mark)) + mark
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


def _cuts(text: str, forks: set[int], uses: Counter[str]) -> Iterator[range]:
    """What to leave out, in order: the words without a fork, then the letters far from one."""
    words = sorted(_WORD.finditer(text), key=lambda word: -uses[word[0]])
    spans = [range(*word.span()) for word in words]
    yield from (span for span in spans if forks.isdisjoint(span))
    letters = [at for span in spans if not forks.isdisjoint(span) for at in span]
    letters.sort(key=lambda at: -min(abs(at - fork) for fork in forks))
    yield from (range(at, at + 1) for at in letters)


def _cut(text: str, cuts: Iterator[range], width: int) -> str:
    gone: set[int] = set()
    length = len(text)
    for span in cuts:
        if length <= width:
            break
        length += 1 - len(span) - (span.start - 1 in gone) - (span.stop in gone)  # Gaps join.
        gone.update(span)
    parts = groupby(range(len(text)), gone.__contains__)
    return "".join("…" if gap else "".join(text[at] for at in part) for gap, part in parts)
