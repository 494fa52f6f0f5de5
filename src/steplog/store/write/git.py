"""What is checked out, read from git's own files.

That needs no `git`, and takes no time in a repository of any size.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path


def current_commit() -> str | None:
    """HEAD of the repository around the working directory, if there is one."""
    try:
        root = repository_around(Path.cwd())
    except OSError:
        return None
    return checked_out(root)[0] if root else None


def repository_around(folder: Path) -> Path | None:
    return next((p for p in (folder, *folder.parents) if os.path.exists(p / ".git")), None)


def checked_out(root: Path) -> tuple[str | None, str | None]:
    """The commit and the branch, where the files tell."""
    commit = branch = ""
    with suppress(OSError, ValueError):
        git = root / ".git"
        if git.is_file():  # A worktree or a submodule.
            git = root / _text(git).removeprefix("gitdir: ")
        head = _text(git / "HEAD")
        if head.startswith("ref: "):
            ref = head.removeprefix("ref: ")
            # With its references in a table, a repository names this branch for older tools.
            branch = ref.removeprefix("refs/heads/").removesuffix(".invalid")
            head = _resolved(git, ref)
        commit = head
    return commit if re.fullmatch(r"[0-9a-f]{40,64}", commit) else None, branch or None


def _resolved(git: Path, ref: str) -> str:
    if (git / "commondir").exists():
        git = git / _text(git / "commondir")
    if (git / ref).exists():
        return _text(git / ref)
    packed = (line.partition(" ") for line in _text(git / "packed-refs").splitlines())
    return next((commit for commit, _, name in packed if name == ref), "")


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8").strip()
