"""Former names, for the modules that still import them."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from steplog.cli import arguments
from steplog.reading import RunReader


def find_run(path: str, *, or_newest: bool) -> RunReader:
    return RunReader(arguments.find_run(path, or_newest=or_newest).run)


def place(run: RunReader) -> str:
    return arguments.place(run.path)


def choose(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that the patterns match, in the patterns' order. All, if there is no pattern."""
    chosen: list[str] = []
    for pattern in patterns:
        found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not found:
            raise ValueError(f"No series matches {pattern!r}. {hint(pattern, names)}")
        chosen += found
    return list(dict.fromkeys(chosen if patterns else names))


def hint(wanted: str, names: Sequence[str]) -> str:
    near = [name for name in names if wanted.lower() in name.lower()][:4]
    if near := near or difflib.get_close_matches(wanted, names, n=4):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    some = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"There are: {some}." if names else "There are none yet."
