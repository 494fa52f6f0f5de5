"""What an attempt ran with, as docs/environment.md specifies it.

The facts are in numbered files that never change, so a mirror sends them as it sends a segment.
The diff's file has no number, and so stays where it was written.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import msgspec

from steplog.store.format.files import Folder

DIFF = "uncommitted.diff"
#: Begins a line of the diff that stands for a file's changes. `git apply` passes over it.
LEFT_OUT = "# steplog left out "
_FACTS = re.compile(r"environment-[0-9]{6}\.json")


class Checkout(msgspec.Struct):
    """The state of a git repository."""

    root: str | None = None
    commit: str | None = None
    branch: str | None = None
    #: Empty if nothing was edited, and None if it is not known. Stored in `DIFF`.
    diff: str | None = None
    #: Of the whole diff before masking: equal for equal edits, and empty for none.
    checksum: str | None = None
    #: Why the diff is missing, or what it lacks.
    note: str | None = None


class Environment(msgspec.Struct):
    argv: list[str] = []
    cwd: str | None = None
    python: str | None = None
    packages: dict[str, str] = {}
    hardware: dict[str, Any] = {}
    job: str | None = None
    git: Checkout | None = None
    #: What was too long to store whole, as sentences.
    cut: list[str] = []


def facts_name(number: int) -> str:
    return f"environment-{number:06d}.json"


def read_environment(attempt: Folder, report: Callable[[str], None]) -> Environment | None:
    """None if the attempt has none. `report` is given the name of a damaged file."""
    files = attempt.files()
    facts: dict[str, Any] = {}
    for name in sorted(filter(_FACTS.fullmatch, files)):
        try:
            more = msgspec.json.decode(attempt.read(name), type=dict[str, Any])
            msgspec.convert(more, Environment)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            report(name)
        else:
            facts |= more
    if not facts:
        return None
    found = msgspec.convert(facts, Environment)
    if (git := found.git) and git.checksum is not None:
        if DIFF in files:
            git.diff = attempt.read(DIFF).decode(errors="backslashreplace")
        elif git.checksum:
            git.note = "The diff is not in this copy of the run, since a mirror gets none."
        else:
            git.diff = ""
    return found
