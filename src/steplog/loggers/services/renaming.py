"""Names for services that refuse some.

A name's replacement depends on that name alone, so it is the same in every process and attempt.
Distinct names stay distinct: a replacement ends in a digest of the original, and a name that
already ends like one is replaced too. Only `RemoteKeys` looks at other names.
"""

import functools
import hashlib
import posixpath
import re
from collections.abc import Callable, Iterable

_MAX_LENGTH = 200  # MLflow takes 250 characters, and a file's name 255 bytes. Suffixes need room.
_MARKED = re.compile(r"--[0-9a-f]{10}\Z")
_REFUSED = re.compile(r"[^/\w.\- ]")  # MLflow takes a colon too, but not on Windows.

#: The key under which W&B gets the step.
WANDB_STEP = "global_step"
#: What stands between a histogram's name and one of its statistics in MLflow.
HISTOGRAM = "/histogram."


@functools.lru_cache(maxsize=65_536)
def as_path(name: str) -> str:
    """`name` if it is a plain relative path, as MLflow's keys and W&B's pictures must be."""
    is_plain = (
        not (_REFUSED.search(name) or _MARKED.search(name) or HISTOGRAM in name)
        and len(name.encode()) <= _MAX_LENGTH
        and posixpath.normpath(name) == name != "."
        and not name.startswith(("..", "/"))
    )
    return name if is_plain else _replaced(name)


@functools.lru_cache(maxsize=65_536)
def for_wandb(name: str, is_picture: bool = False) -> str:
    """W&B takes any text as a key, but those with a leading underscore are its own."""
    if not name or name.startswith("_") or name == WANDB_STEP or _MARKED.search(name):
        return _replaced(name)
    return as_path(name) if is_picture or not name.isprintable() else name


class RemoteKeys:
    """A remote run's keys of one kind. In a store of files, `a` and `a/b` cannot both be paths."""

    def __init__(self, held: Iterable[str], must_move: Callable[[str, str], bool]) -> None:
        """`must_move` gets a key that clashes and its stand-in, and says whether to use that."""
        self._must_move = must_move
        self._placed: dict[str, str] = {}
        self._folders: set[str] = set()
        for key in held:
            self._keep(key)

    def place(self, key: str) -> str:
        """Return what to call `key`, a result of `as_path`. The first to come keeps its name."""
        if key not in self._placed:
            digest = hashlib.blake2b(key.encode(), digest_size=5).hexdigest()
            stand_in = f"{key.replace('/', '_')}--{digest}"
            taken = (self._placed.get(folder) == folder for folder in _folders(key))
            if (key in self._folders or any(taken)) and self._must_move(key, stand_in):
                self._placed[key] = stand_in
            else:
                self._keep(key)
        return self._placed[key]

    def _keep(self, key: str) -> None:
        self._placed[key] = key
        self._folders.update(_folders(key))


def _folders(key: str) -> list[str]:
    return [key[:index] for index, character in enumerate(key) if character == "/"]


def _replaced(name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
    short = _REFUSED.sub("_", name).encode()[: _MAX_LENGTH - 12].decode(errors="ignore")
    path = "/".join(filter(None, (part.strip(". ") for part in short.split("/"))))
    return f"{path.lstrip('_./') or 'x'}--{digest}"
