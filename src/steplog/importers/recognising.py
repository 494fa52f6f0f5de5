"""What a file is, by its first 64 KiB."""

from __future__ import annotations

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from steplog.importers.formats import FORMATS, TITLES
from steplog.importers.remembering import remembered
from steplog.importers.source import LFS_CURE, SourceError, is_lfs_pointer, reading
from steplog.importers.text.records import is_by_columns
from steplog.importers.text.textfiles import read_start

#: These say nothing of what a file holds, so every text format is tried.
_LOOSE = (".json", ".txt", ".log")
_TABLES = {suffix for each in FORMATS.values() for suffix in each.suffixes}
_SUFFIXES = {*_TABLES, *_LOOSE}
_LOG_WORD = re.compile(
    r"(?<![a-z])(logs?|metrics?|results?|scalars?|history|progress|monitor|stats|loss(es)?)(?![a-z])",
    re.IGNORECASE,
)
_NO_LOG = "It is no log in CSV or JSON."
_NO_STEP = "It has no step. If it is a log, name its step with --step, or pass --step row."


class Recognition(NamedTuple):
    kind: str | None  # A key of `FORMATS`, if it is a log.
    reason: str = ""  # Otherwise, why it is passed over.
    missed: bool = False  # Whether it seems to be a log nonetheless.
    lacks_step: bool = False  # It has a step, but not the one that was asked for.


def suffix_to_try(name: str) -> str | None:
    """None if a file of this name is not worth opening."""
    if name[0] == ".":
        return None
    if (dot := name.rfind(".")) < 0:
        return "" if _sounds_like_log(name) else None
    return suffix if (suffix := name[dot:].lower()) in _SUFFIXES else None


def recognise(path: Path, step: str | None) -> Recognition:
    """For a file that a search comes across."""
    try:
        return _recognise(path, step)
    except OSError as error:
        reason = f"It cannot be read ({error.strerror}). Check its path and permissions."
        return Recognition(
            None, reason, missed=path.suffix in _TABLES and _sounds_like_log(path.stem)
        )
    except SourceError as error:
        return Recognition(None, str(error).removeprefix(f"{path}: "), _sounds_like_log(path.stem))


@remembered
def _recognise(path: Path, step: str | None) -> Recognition:
    if not path.is_file():  # A pipe, which would wait for ever, or a link to nothing.
        path.stat()
        return Recognition(None, _NO_LOG)
    start, suffix = read_start(path).lstrip(), path.suffix.lower()
    if is_lfs_pointer(start):
        return Recognition(None, f"It {LFS_CURE}", _sounds_like_log(path.stem))
    first, _, rest = start.partition("\n")
    is_object = first.startswith('{"') and first.rstrip().endswith("}")
    is_single = is_object and not rest.strip() and '"log_history"' not in first
    if suffix == ".json" and is_single and not any(is_by_columns(first, s) for s in (step, None)):
        return Recognition(None, "It is a single object, and no rows.")
    for wanted in dict.fromkeys((step, None)):
        kind = _known(suffix, start, wanted)
        # Among a console's output, any line may happen to look like a header.
        if kind and (kind != "csv" or suffix != ".log" or _known(suffix, first, wanted)):
            return Recognition(kind, lacks_step=wanted != step)
    if not rest.strip() and suffix in _TABLES:
        return Recognition(None, "It holds no rows.")
    if suffix in _TABLES or is_object:
        has_numbers = re.search(r"\d\.\d", rest) is not None
        is_telling = _sounds_like_log(path.stem) or "loss" in first.lower()
        return Recognition(None, _NO_STEP, missed=has_numbers and is_telling)
    if _sounds_like_log(path.stem):  # Told apart, so that it is not lost among the rest.
        return Recognition(None, "It is named like a log, but has no rows of CSV or JSON.")
    return Recognition(None, _NO_LOG)


def kind_of_named(path: Path, step: str | None) -> str:
    """A file that is named outright is taken at its word, so that its reader says what is wrong."""
    with reading(path):
        for kind, each in FORMATS.items():
            if any(each.finds(path.parent, [], [path.name])):
                return kind
    start, suffix = read_start(path).lstrip(), path.suffix.lower()
    if is_lfs_pointer(start):
        raise SourceError.at(path, None, f"it {LFS_CURE}")
    if known := _known(suffix, start, step):
        return known
    for kind, each in FORMATS.items():
        if suffix in each.suffixes:
            return kind
    if suffix == ".json" or start.startswith("{"):
        return "jsonl"
    if suffix == ".txt":
        return "csv"
    cure = "Save a spreadsheet as CSV, and unpack an archive first."
    raise SourceError.at(path, None, f"this is no {TITLES}. {cure}")


def _known(suffix: str, start: str, step: str | None) -> str | None:
    if suffix in _TABLES:  # Its name says that it holds rows, so one without a line end counts.
        start += "\n"
    kinds = sorted(FORMATS, key=lambda kind: suffix not in FORMATS[kind].suffixes)
    return next((kind for kind in kinds if FORMATS[kind].knows(start, step)), None)


def _sounds_like_log(name: str) -> bool:
    return _LOG_WORD.search(name) is not None


class Patience:
    """Keeps a search quick in a data set: it stops opening files like many that were no logs.

    Files are alike if they have one folder and suffix, or one name but for its numbers.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._misses: Counter[tuple[str, str]] = Counter()

    def allows(self, folder: str, name: str, suffix: str) -> bool:
        misses = self._misses
        if misses[folder, suffix] < self.limit and misses[_shape(name)] < self.limit:
            return True
        return _sounds_like_log(name[: len(name) - len(suffix)])

    def missed(self, folder: str, name: str, suffix: str) -> None:
        self._misses.update([(folder, suffix), _shape(name)])


def _shape(name: str) -> tuple[str, str]:
    return "", re.sub(r"[0-9][0-9a-f]*", "0", name)
