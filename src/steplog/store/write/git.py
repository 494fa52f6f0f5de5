"""The commit that is checked out, read from git's own files.

Starting `git` from a thread can hang when the training thread forks at the same moment: the
forked child keeps the pipes open.
"""

from __future__ import annotations

import re
from pathlib import Path


def current_commit() -> str | None:
    """HEAD of the repository around the working directory, if there is one."""
    try:
        here = Path.cwd()
        git = next((p / ".git" for p in (here, *here.parents) if (p / ".git").exists()), None)
        commit = _head(git) if git else ""
    except (OSError, ValueError):
        return None
    return commit if re.fullmatch(r"[0-9a-f]{40,64}", commit) else None


def _head(git: Path) -> str:
    if git.is_file():  # A worktree or a submodule.
        git = git.parent / _text(git).removeprefix("gitdir: ")
    head = _text(git / "HEAD")
    if not head.startswith("ref: "):
        return head
    ref = head.removeprefix("ref: ")
    if (git / "commondir").exists():
        git = git / _text(git / "commondir")
    if (git / ref).exists():
        return _text(git / ref)
    packed = (line.partition(" ") for line in _text(git / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == ref), "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
