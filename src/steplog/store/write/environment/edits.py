"""The uncommitted diff of a repository's tracked files, masked and of bounded size.

Git is run so that it writes nothing, asks no server, and starts none of the programs that a
repository may name: diff drivers, text converters, filters and file monitors.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from functools import partial

from msgspec.structs import replace

from steplog._base.escaping import printable
from steplog._base.secrets import mask_source, mask_text
from steplog.store.format.environment import LEFT_OUT, Checkout
from steplog.store.write.environment.programs import Printout, Shell

MOST_STORED = 2**19
_MOST_READ = 2**25
_SETTINGS = [
    "core.fsmonitor=",
    "core.quotePath=false",
    "core.bigFileThreshold=8m",  # A larger file counts as binary, and is not held in memory.
    "diff.suppressBlankEmpty=false",
]
# Unlike `git diff`, this never refreshes the index. In a submodule git would run `git status`.
_DIFF = (
    "diff-index --patch --full-index --no-ext-diff --no-textconv --no-renames --no-color "
    "--ignore-submodules=dirty"
)
_FILTER_OFF = "clean=", "process=", "required=false"
_TOO_LARGE = f"{LEFT_OUT}these changes for their size\n"
_CREDENTIALS = f"{LEFT_OUT}what may be credentials\n"
_SECRET_FILE = re.compile(
    r"/(?:\.env(?:\.[^/]*)?|\.netrc|\.pypirc|\.git-credentials|id_(?:rsa|dsa|ecdsa|ed25519)|"
    r"(?:credentials|secrets?)(?:\.(?:json|ya?ml|toml|ini|txt))?|[^/]*\.(?:env|pem|key))\"?\Z"
)


def variables_for_git() -> dict[str, str]:
    # A hook or an editor that started the script may have pointed git at another repository.
    env = {k: v for k, v in os.environ.copy().items() if not re.match("GIT_(?!CONFIG_)", k)}
    return env | {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}


def with_edits(git: Checkout, shell: Shell) -> Checkout:
    """With the diff against its commit, or a note on why there is none. Raises TimeoutError."""
    ask = partial(_ask_git, shell, str(git.root))
    try:
        if git.commit is None:
            if not (head := ask([], "rev-parse", "--verify", "--quiet", "HEAD").output):
                return replace(git, note="Git finds no commit to compare the files with.")
            git = replace(git, commit=head.decode().strip())
        names = os.fsdecode(_checked(ask([], "config", "--null", "--name-only", "--list")).output)
        filters = {n.rpartition(".")[0] for n in names.split("\0") if n.startswith("filter.")}
        if any("=" in name for name in filters):
            raise OSError("a filter with = in its name cannot be turned off")
        unfiltered = [f"{name}.{off}" for name in sorted(filters) for off in _FILTER_OFF]
        printed = _checked(ask(unfiltered, *_DIFF.split(), str(git.commit), "--"))
    except TimeoutError:
        raise
    except OSError as error:
        return replace(git, note=f"Git gave no diff: {printable(mask_text(str(error)), 300)}")
    whole = printed.output[:_MOST_READ]
    diff, note = _stored(whole, is_whole=printed.code is not None)
    return replace(git, diff=diff, note=note, checksum=f"{zlib.crc32(whole):08x}" if whole else "")


def _ask_git(shell: Shell, root: str, settings: list[str], *words: str) -> Printout:
    options = [word for setting in (*_SETTINGS, *settings) for word in ("-c", setting)]
    return shell.ask(["git", "-C", root, *options, *words], _MOST_READ)


def _checked(printed: Printout) -> Printout:
    if printed.code:
        raise OSError(os.fsdecode(printed.errors).strip().partition("\n")[0] or "it failed")
    return printed


def _stored(diff: bytes, is_whole: bool) -> tuple[str, str | None]:
    """The diff to store, and what it lacks.

    A file's changes are kept whole or not at all, the smallest first, so that a notebook does not
    push out an edit of one line. The heading above them holds a hash of the file.
    """
    heads, bodies, room, notes = [], [], MOST_STORED, []
    for head, body in _files(diff):
        if (needed := _size(head + _TOO_LARGE)) > room:
            is_whole = False
            break
        room -= needed
        heads.append(head)
        bodies.append(body)
    if not is_whole:
        notes.append(f"The diff is cut after {_count(heads)}.")
    texts = [_TOO_LARGE] * len(heads)
    for i in sorted(range(len(heads)), key=lambda i: len(bodies[i])):
        if _SECRET_FILE.search(heads[i].partition("\n")[0]):
            texts[i] = _CREDENTIALS
        elif not is_whole and i == len(heads) - 1:  # It may end anywhere.
            continue
        elif len(bodies[i]) <= room and _size(text := _masked(bodies[i])) <= room:
            texts[i], room = text, room - _size(text)
    if large := [text for text in texts if text == _TOO_LARGE]:
        notes.append(f"The changes of {_count(large)} are cut, to fit in {MOST_STORED >> 10} KiB.")
    return "".join(map(str.__add__, heads, texts)), " ".join(notes) or None


def _files(diff: bytes) -> Iterator[tuple[str, bytes]]:
    """Each file's heading and changes."""
    start = 0
    while start < len(diff):
        stop = diff.find(b"\ndiff --git ", start) + 1 or len(diff)
        middle = diff.find(b"\n--- ", start, stop) + 1 or stop
        yield _decoded(diff[start:middle]), diff[middle:stop]
        start = stop


def _count(files: list[str]) -> str:
    return "1 file" if len(files) == 1 else f"{len(files):,} files"


def _size(text: str) -> int:
    return len(text.encode())


def _decoded(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _masked(changes: bytes) -> str:
    lines = _decoded(changes).split("\n")
    # A hunk's first line ends with a line from above it.
    marks = [line[: line.find("@@", 2) + 2 if line.startswith("@@") else 1] for line in lines]
    masked = mask_source(line[len(mark) :] for mark, line in zip(marks, lines, strict=True))
    return "\n".join(mark + line for mark, line in zip(marks, masked, strict=True))
