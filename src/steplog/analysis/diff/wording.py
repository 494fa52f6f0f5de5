"""A comparison as people read it. The command prints these sections, and the page draws them."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steplog._base.escaping import printable
from steplog.analysis.configs import spell_setting
from steplog.analysis.diff.code import FileChange
from steplog.analysis.diff.comparison import Comparison, Differences
from steplog.analysis.diff.series import Parting
from steplog.analysis.families import families
from steplog.store.format.files import without_password

_MOST_ROWS, _MOST_SERIES, _MOST_NAMED = 60, 20, 4
_NAMED_LETTERS = 80
_MOST_FILES, _MOST_LINES, _MOST_OF_FILE = 30, 300, 100
_LONGEST, _AHEAD = 300, 40  # Letters of a value, and of those the ones before its first difference.
_OPTION = re.compile(r"(--?[A-Za-z][^=\s]*|[+~]*[A-Za-z_][\w./@-]*(?==))(?:=(.*))?", re.DOTALL)
_REST = "`steplog diff --json` has all."


class DiffLine(NamedTuple):
    """A value is None if the run lacks the key."""

    key: str
    a: str | None
    b: str | None
    step: int | None = None  # Of a series.
    more: str = ""  # Of a series: the others of its family that differ.


class DiffSection(NamedTuple):
    title: str
    rows: list[DiffLine]
    files: list[FileChange]
    notes: list[str]


def sections(found: Comparison) -> list[DiffSection]:
    """The config comes first. A section with nothing to say is left out."""
    config = _table("Config", found.config)
    sides = {"A": found.a, "B": found.b}
    if found.config and (bare := [run for run, side in sides.items() if not side.config]):
        config = DiffSection("Config", [], [], [f"{bare[0]} has no config."])
    python = {key: found.facts[key] for key in ("python",) if key in found.facts}
    places = {key: found.facts[key] for key in ("ranks", "cwd", "job") if key in found.facts}
    arguments = _arguments(found.facts["argv"]) if "argv" in found.facts else {}
    every = [
        config,
        _table("Arguments", arguments, literal=True),
        _code(found),
        _table("Packages", python | found.packages, literal=True),
        _table("Machine", places | found.hardware, literal=True),
        _series(found),
    ]
    return [section for section in every if any(section[1:])]


def remarks(found: Comparison) -> list[str]:
    """What is the same, and what could not be compared."""
    sides = {"A": found.a, "B": found.b}
    lacking = [run for run, side in sides.items() if side.environment is None]
    same = {"config": not found.config and bool(found.a.config)}
    if not lacking:
        edits = [side.git and side.git.checksum for side in sides.values()]
        same["arguments"] = "argv" not in found.facts
        same["code"] = None not in edits and not found.git.keys() - {"branch"}
        same["packages"] = not found.packages and "python" not in found.facts
    said = [f"The same in both: {_listed(alike)}."] if (alike := [*filter(same.get, same)]) else []
    if same.get("code") and not found.config and _parted(found):
        said.append("Files that git does not track are not compared.")
    if lacking:
        who = "Neither run has a" if lacking[1:] else f"{lacking[0]} has no"
        said.append(f"{who} stored environment, so arguments and packages are not compared.")
    called = {without_password(side.path): run for run, side in sides.items()}
    for run, side in sides.items():
        if parent := side.parent:
            path = without_password(parent.path)
            history = "and has that history" if side.has_history else "but lacks that history"
            said.append(
                f"{run} was forked from {called.get(path, printable(path))} at step "
                f"{parent.step:,}, {history} up to there."
            )
        said += [f"{run}: {text}" for text in side.environment.cut] if side.environment else []
    return said


def _table(title: str, differences: Differences, literal: bool = False) -> DiffSection:
    """With `literal`, text that looks like a number needs no quotes."""
    rows = []
    for key, pair in list(differences.items())[:_MOST_ROWS]:
        texts = {
            side: _listing(value) if literal else spell_setting(value)
            for side, value in pair.items()
            if value is not None or not literal
        }
        rows.append(DiffLine(printable(key, _LONGEST), *_apart(texts.get("a"), texts.get("b"))))
    more = len(differences) - len(rows)
    return DiffSection(title, rows, [], [f"{more:,} more differ. {_REST}"] * (more > 0))


def _listing(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(f"{n} x {item}" for item, n in Counter(map(str, value)).items())
    return str(value)


def _apart(a: str | None, b: str | None) -> tuple[str | None, str | None]:
    """Long texts are cut to the place where they begin to differ."""
    if a is not None and b is not None and max(len(a), len(b)) > _LONGEST:
        pairs = enumerate(zip(a, b, strict=False))
        alike = next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
        if alike > 2 * _AHEAD:
            a, b = (f"...{text[alike - _AHEAD :]}" for text in (a, b))
    return a and printable(a, _LONGEST), b and printable(b, _LONGEST)


def _arguments(argv: dict[str, list[str]]) -> Differences:
    """The options that differ, or the whole command lines if only their order does."""
    a, b = _options(argv["a"]), _options(argv["b"])
    found = {
        key: {side: its[key] for side, its in (("a", a), ("b", b)) if key in its}
        for key in a | b
        if a.get(key) != b.get(key)
    }
    return found or {"command": {side: shlex.join(words) for side, words in argv.items()}}


def _options(argv: list[str]) -> dict[str, str]:
    """What follows each `--flag`, `--flag=` or `key=`. Other words go by their number."""
    found: dict[str, list[str]] = {"script": argv[:1]}
    key, loose = None, 0
    for word in argv[1:]:
        if option := _OPTION.fullmatch(word):
            found.setdefault(option[1], []).extend([] if option[2] is None else [option[2]])
            key = option[1] if option[2] is None else None
        else:
            found.setdefault(key or f"argument {(loose := loose + 1)}", []).append(word)
    return {key: " ".join(map(_word, words)) or "(given)" for key, words in found.items()}


def _word(word: str) -> str:
    return word if re.fullmatch(r"[^\s'\"]+", word) else shlex.quote(word)


def _code(found: Comparison) -> DiffSection:
    a, b = found.a.git, found.b.git
    rows, notes = [], []
    if "branch" in found.git:
        rows.append(DiffLine("branch", *_apart(*found.git["branch"].values())))
    if "commit" in found.git:
        one, other = (printable(commit[:12]) for commit in found.git["commit"].values())
        rows.append(DiffLine("commit", one, other))
        notes.append(f"`git diff {one} {other}` shows what was committed.")
    if "checksum" in found.git and not found.edits:
        unknown = a and b and (a.note or b.note)
        notes += ["The uncommitted edits differ."] if unknown or "commit" not in found.git else []
    sides = {"A": found.a, "B": found.b}
    if outside := [run for run, side in sides.items() if side.environment and not side.git]:
        who = "Neither ran" if outside[1:] else f"{outside[0]} did not run"
        notes.append(f"{who} in a git repository, so the code is not compared.")
    for run, side in sides.items():
        if side.git and not side.environment:
            notes.append(f"{run}'s uncommitted edits are not known.")
        elif (
            side.git and side.git.note and not (a and b and a.checksum and a.checksum == b.checksum)
        ):
            notes.append(f"{run}: {side.git.note}")
        if side.other_code is not None:
            notes.append(
                f"This is of {run}'s attempt {side.attempt}. Its attempt {side.other_code} ran "
                "other code."
            )
    files, room = [], _MOST_LINES
    for change in sorted(found.edits, key=lambda change: len(change.lines))[:_MOST_FILES]:
        lines = change.lines[: min(room, _MOST_OF_FILE)]
        room, more = room - len(lines), len(change.lines) - len(lines)
        note = f"{more:,} more lines. {_REST} " * (more > 0) + (change.note or "")
        files.append(FileChange(printable(change.path), _shown(lines), note.strip() or None))
    if more := len(found.edits) - len(files):
        notes.append(f"{more:,} more files differ. {_REST}")
    return DiffSection("Code", rows, sorted(files, key=lambda change: change.path), notes)


def _shown(lines: list[str]) -> list[str]:
    return [line[0] + printable(line[1:].expandtabs(4), _LONGEST) for line in lines]


def _parted(found: Comparison) -> list[Parting]:
    return [one for one in found.series if one.first_difference is not None and not one.timing]


def _series(found: Comparison) -> DiffSection:
    rows, left_out = _series_rows(_parted(found))
    notes = [f"{left_out:,} more differ, none of them earlier. {_REST}"] * (left_out > 0)
    if any(one.merged for one in found.series if not one.timing):
        notes.append(
            "The runs' rows cover different steps, so they are compared over the windows that end "
            "at a step of both."
        )
    return DiffSection("Series", rows, [], notes + list(_other_series(found)))


def _series_rows(differ: list[Parting]) -> tuple[list[DiffLine], int]:
    """Of a family, only the member that differs first. Also how many series no row stands for."""
    grouped = families(one.name for one in differ) if len(differ) > _MOST_SERIES else {}
    followers = {name for names in grouped.values() for name in names[1:]}
    leaders = {names[0]: (pattern, len(names) - 1) for pattern, names in grouped.items()}
    rows, left_out = [], len(differ)
    for one in [one for one in differ if one.name not in followers][:_MOST_SERIES]:
        pattern, others = leaders.get(one.name, ("", 0))
        more = f"and {others:,} more of {printable(pattern)}" * (others > 0)
        rows.append(DiffLine(printable(one.name), *_values(one), one.first_difference, more))
        left_out -= 1 + others
    return rows, left_out


def _values(one: Parting) -> tuple[str | None, str | None]:
    """With as many digits as tell them apart."""
    if isinstance(one.a, float) and isinstance(one.b, float):
        for digits in range(6, 18):
            a, b = (f"{value:.{digits}g}" for value in (one.a, one.b))
            if a != b:
                return a, b
    return _apart(*("(histogram)" if v is None else spell_setting(v) for v in (one.a, one.b)))


def _other_series(found: Comparison) -> Iterator[str]:
    rest = [one for one in found.series if one.first_difference is None and not one.timing]
    if same := [one for one in rest if one.last_compared is not None]:
        last = max(one.last_compared or 0 for one in same)
        yield f"The same at all shared steps, up to {last:,}: {_some([o.name for o in same])}."
    kinds = {
        "Left out, as they measure time or the machine": [o.name for o in found.series if o.timing],
        "Not compared, being media or without a shared step": [
            one.name for one in rest if not one.compared
        ],
        "Only in A": found.only_a,
        "Only in B": found.only_b,
    }
    yield from (f"{kind}: {_some(names)}." for kind, names in kinds.items() if names)
    if not found.series:
        yield "The runs share no series."


def _some(names: Sequence[str]) -> str:
    shown = [printable(name, 80) for name in sorted(names, key=len)[:_MOST_NAMED]]
    while shown[1:] and sum(map(len, shown)) > _NAMED_LETTERS:
        shown.pop()
    return _listed(shown + [f"{len(names) - len(shown):,} more"] * (len(names) > len(shown)))


def _listed(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if words[1:] else words[0]
