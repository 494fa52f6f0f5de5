"""Finds sources by their names and, for text files, their first 64 KiB."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steplog.importers.formats import FORMATS, TITLES
from steplog.importers.source import SearchScope, Sighting, Source, SourceError, is_events
from steplog.importers.text.textfiles import read_start
from steplog.store.format.files import without_password
from steplog.store.format.schema import attempts_in

_STATE = "trainer_state.json"
_SUFFIXES = {suffix for each in FORMATS.values() for suffix in each.suffixes}
_NOT_LOGS = {"node_modules", "site-packages", "__pycache__"}


def find_sources(path: str | os.PathLike[str], step: str | None = None) -> list[Source]:
    """The source that a file is, or all those at or below a folder, sorted by name.

    In a folder, steplog runs, hidden folders and files with no step are passed over. A file that
    is named outright is taken at its word, so that `convert` can say what is wrong with it.
    """
    if "://" in os.fspath(path):
        where = without_password(os.fspath(path))
        raise SourceError(f"{where}: other tools' logs must be local. Download them first.")
    top = Path(os.path.abspath(path))
    scope = SearchScope(top, step)
    if top.is_file():
        one = _named_file(top)
        runs = FORMATS[one.kind].runs([Sighting(top, top.parent / one.name)], scope)
        home = top.parent / one.name
        return _named([(one.kind, run) for run in runs], home if runs[1:] else top.parent)
    if not top.is_dir():
        raise SourceError.at(Path(path), None, "there is no such file or folder. Check the path.")
    seen: dict[str, list[Sighting]] = {}
    for place, kind in _walk(top):
        seen.setdefault(kind, []).append(Sighting(place, _home(place, kind, top)))
    return _named([(k, run) for k in seen for run in FORMATS[k].runs(seen[k], scope)], top)


def _named(found: list[tuple[str, Sighting]], top: Path) -> list[Source]:
    """The folder names the run. Only where that is not enough does the file come into it."""
    homes = [
        run.home.relative_to(top if run.home.is_relative_to(top) else run.home.parent).as_posix()
        for _, run in found
    ]
    shared, sources = Counter(homes), []
    for (kind, run), home in zip(found, homes, strict=True):
        name = home if shared[home] == 1 or run.part else run.path.relative_to(top).as_posix()
        if name == ".":
            name = top.name if len(found) == 1 else kind
        elif kind == "tensorboard" and shared[home] > 1:
            name += "/tensorboard"
        while shared[name] and (name != home or shared[home] > 1):
            name += "_"
        shared[name] += name != home
        sources.append(Source(run.path, name, kind, part=run.part, members=run.members))
    return sorted(sources, key=lambda source: source.name)


def _named_file(path: Path) -> Source:
    if is_events(path.name):
        return Source(path, path.parent.name, "tensorboard")
    start, suffix = read_start(path).lstrip(), path.suffix.lower()
    if path.name == _STATE or (start.startswith("{") and '"log_history"' in start):
        kind = "trainer_state"
    elif known := _recognised(suffix, start):
        kind = known
    elif suffix in FORMATS["csv"].suffixes:
        kind = "csv"
    elif suffix in (".json", *FORMATS["jsonl"].suffixes) or start.startswith("{"):
        kind = "jsonl"
    elif suffix == ".txt" or FORMATS["csv"].knows(start, None):
        kind = "csv"
    else:
        cure = "Save a spreadsheet as CSV, and unpack an archive first."
        raise SourceError.at(path, None, f"this is no {TITLES}. {cure}")
    return Source(path, path.parent.name if _has_stock_name(path) else path.stem, kind)


def _walk(top: Path) -> Iterator[tuple[Path, str]]:
    seen = set()
    states: dict[Path, tuple[float, Path]] = {}
    for where, folders, names in os.walk(top, followlinks=True):
        if attempts_in(folders) or (real := os.path.realpath(where)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folder = Path(where)
        folders[:] = sorted(n for n in folders if n[0] != "." and n not in _NOT_LOGS)
        if any(map(is_events, names)):
            yield folder, "tensorboard"
        for name in sorted(names):
            if name == _STATE and (folder / name).is_file():
                home = _home(folder / name, "trainer_state", top)
                state = _age(folder / name), folder / name
                states[home] = max(state, states.get(home, state))
            elif kind := _kind_of_log(folder / name):
                yield folder / name, kind
    for _, path in states.values():
        yield path, "trainer_state"


def _kind_of_log(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES and not path.name.startswith(".") and path.is_file():
        with suppress(SourceError):
            return _recognised(suffix, read_start(path))
    return None


def _recognised(suffix: str, start: str) -> str | None:
    kinds = (
        kind
        for kind, each in FORMATS.items()
        if suffix in each.suffixes and each.knows(start, None)
    )
    return next(kinds, None)


def _age(state: Path) -> float:
    """The step that a state has reached. One beside the checkpoints may be of an earlier job."""
    if match := re.fullmatch(r"checkpoint-([0-9]+)", state.parent.name):
        return int(match[1])
    with suppress(SourceError):
        if match := re.search(r'"global_step"\s*:\s*([0-9]{1,18})', read_start(state)):
            return int(match[1]) + 0.5
    return -1


def _home(place: Path, kind: str, top: Path) -> Path:
    if kind == "tensorboard":
        return place
    if kind == "trainer_state":
        inner = place.parent != top and re.fullmatch(r"checkpoint-[0-9]+", place.parent.name)
        return place.parents[1] if inner else place.parent
    return place.parent if _has_stock_name(place) else place.with_suffix("")


def _has_stock_name(path: Path) -> bool:
    return path.stem in ("metrics", "trainer_state") and bool(path.parent.name)
