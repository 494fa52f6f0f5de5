"""From two runs' uncommitted diffs to the lines in which their files differ.

Where both edited the same version of a file, the diffs hold every line near an edit. That is
enough to rebuild those parts of both files and compare them, so an edit that both have is left out.
"""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from steplog.store.format.environment import LEFT_OUT, Checkout

_CONTEXT = 3
_MOST_PAIRS = 2000**2  # Of lines. Aligning them can take time in proportion to that.
_HUNK = re.compile(r"@@ -([0-9]{1,12})(,[0-9]+)? ")
_HASHES = re.compile(r"index ([0-9a-f]+)\.\.([0-9a-f]+)")


class FileChange(NamedTuple):
    path: str
    #: Of a unified diff. Unless the note says otherwise, "-" marks A's lines and "+" B's.
    lines: list[str]
    note: str | None = None


@dataclass
class _Edit:
    """One file's part of a diff. Lines are numbered as in the commit."""

    before: str | None = None  # The hashes of the file.
    after: str | None = None
    mode: str | None = None
    unknown: str | None = None  # Why its lines are not known.
    hunks: list[str] = field(default_factory=list)
    old: dict[int, str] = field(default_factory=dict)
    removed: set[int] = field(default_factory=set)
    added: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))  # Ahead of it.

    def read(self, lines: list[str]) -> None:
        at = None
        for line in lines:
            if hunk := _HUNK.match(line):
                at = int(hunk[1]) + (hunk[2] == ",0")
            elif at is None:
                self._read_heading(line)
                continue
            elif line.startswith("+"):
                self.added[at].append(line[1:])
            elif line.startswith((" ", "-")):
                self.old[at] = line[1:]
                if line[0] == "-":
                    self.removed.add(at)
                at += 1
            else:
                continue
            self.hunks.append(line)

    def _read_heading(self, line: str) -> None:
        if hashes := _HASHES.match(line):
            self.before, self.after = self.before or hashes[1], hashes[2]
        elif line.startswith("new mode "):
            self.mode = line
        elif line.startswith("Binary files "):
            self.unknown = "It is binary or very large."
        elif line.startswith(LEFT_OUT):
            self.unknown = f"{line.removeprefix('# ')}."

    def changes(self) -> list[str]:
        return [line for line in self.hunks if line.startswith(("+", "-"))]

    def rebuilt(self, span: list[int], old: dict[int, str]) -> list[str]:
        lines: list[str] = []
        for at in span:
            lines += self.added.get(at, ())
            lines += [old[at]] if at in old and at not in self.removed else []
        return lines


def compare_edits(a: Checkout | None, b: Checkout | None) -> list[FileChange]:
    """If only one diff is known, or the runs edited different versions, each run's own edits."""
    if a and b and a.checksum is not None and a.checksum == b.checksum:
        return []
    first, second = (_edits(git.diff or "") if git else {} for git in (a, b))
    comparable = bool(a and b and a.commit == b.commit and None not in (a.diff, b.diff))
    found: list[FileChange] = []
    for path in sorted(first.keys() | second.keys()):
        one, other = first.get(path), second.get(path)
        if one and other and one.after == other.after and one.mode == other.mode:
            continue
        if comparable or (one and other and one.before == other.before):
            found.append(_between(path, one or _Edit(), other or _Edit()))
        elif not (one and other and one.changes() and one.changes() == other.changes()):
            found += [_own(path, edit, run) for run, edit in (("A", one), ("B", other)) if edit]
    return found


def _edits(diff: str) -> dict[str, _Edit]:
    edits: dict[str, _Edit] = defaultdict(_Edit)
    for part in f"\n{diff}".split("\ndiff --git ")[1:]:
        twice, *lines = part.split("\n")  # "a/PATH b/PATH", each perhaps in quotes.
        edits[twice[: len(twice) // 2].strip('"').removeprefix("a/")].read(lines)
    return dict(edits)


def _own(path: str, edit: _Edit, run: str) -> FileChange:
    note = f"As {run} changed it from its commit. {edit.unknown or ''}"
    return FileChange(path, _plain_ends(edit.hunks), note.rstrip())


def _between(path: str, a: _Edit, b: _Edit) -> FileChange:
    if unknown := a.unknown or b.unknown:
        return FileChange(path, [], f"The runs differ in this file. {unknown}")
    old, shifts = a.old | b.old, (0, 0)
    lines: list[str] = []
    known = sorted({*old, *a.added, *b.added})
    for _, stretch in groupby(enumerate(known), key=lambda pair: pair[1] - pair[0]):
        span = [at for _, at in stretch]
        one, other = a.rebuilt(span, old), b.rebuilt(span, old)
        lines += _unified(one, other, span[0] + shifts[0], span[0] + shifts[1])
        size = sum(at in old for at in span)
        shifts = shifts[0] + len(one) - size, shifts[1] + len(other) - size
    if lines:
        return FileChange(path, _plain_ends(lines))
    if a.mode != b.mode:
        return FileChange(path, [], "Its permissions differ.")
    return FileChange(path, [], "It differs in masked text or its last line's end, or is empty.")


def _unified(a: list[str], b: list[str], a_start: int, b_start: int) -> Iterator[str]:
    head = _alike(a, b)
    tail = _alike(a[head:][::-1], b[head:][::-1])
    skipped, kept = max(head - _CONTEXT, 0), max(tail - _CONTEXT, 0)
    a, b = a[skipped : len(a) - kept], b[skipped : len(b) - kept]
    groups: list[list[tuple[str, int, int, int, int]]] = [[("replace", 0, len(a), 0, len(b))]]
    if len(a) * len(b) <= _MOST_PAIRS:
        groups = [[*group] for group in difflib.SequenceMatcher(None, a, b).get_grouped_opcodes()]
    for group in groups:
        (_, i, _, j, _), (_, _, i_end, _, j_end) = group[0], group[-1]
        spans = _span(a_start + skipped + i, i_end - i), _span(b_start + skipped + j, j_end - j)
        yield f"@@ -{spans[0]} +{spans[1]} @@"
        for tag, i, i_end, j, j_end in group:
            yield from ((" " if tag == "equal" else "-") + line for line in a[i:i_end])
            yield from ("+" + line for line in b[j:j_end] if tag != "equal")


def _span(start: int, size: int) -> str:
    return f"{start - (size == 0)},{size}"


def _alike(a: list[str], b: list[str]) -> int:
    """How many lines they begin with alike."""
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (one, other) in pairs if one != other), min(len(a), len(b)))


def _plain_ends(lines: list[str]) -> list[str]:
    """Without Windows' line ends, unless those are what differs."""
    if all(line.endswith("\r") for line in lines if not line.startswith("@@")):
        return [line.removesuffix("\r") for line in lines]
    return lines
