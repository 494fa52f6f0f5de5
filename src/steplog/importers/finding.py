"""Finds sources by their names and, for text files, their first 64 KiB."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from steplog.importers.source import Kind, Source, SourceError, is_events
from steplog.importers.text.delimited import looks_like_csv_log
from steplog.importers.text.records import looks_like_json_lines_log
from steplog.importers.text.textfiles import read_start
from steplog.store.format.files import without_password
from steplog.store.format.schema import attempts_in

_STATE = "trainer_state.json"
_KINDS: dict[str, Kind] = {".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}
_NOT_LOGS = {"node_modules", "site-packages", "__pycache__"}


def find_sources(path: str | os.PathLike[str]) -> list[Source]:
    """The source that a file is, or all those at or below a folder, sorted by name.

    In a folder, steplog runs, hidden folders and files with no step are passed over. A file that
    is named outright is taken at its word, so that `convert` can say what is wrong with it.
    """
    if "://" in os.fspath(path):
        where = without_password(os.fspath(path))
        raise SourceError(f"{where}: other tools' logs must be local. Download them first.")
    top = Path(os.path.abspath(path))
    if top.is_file():
        return [_named_file(top)]
    if not top.is_dir():
        raise SourceError.at(Path(path), None, "there is no such file or folder. Check the path.")
    found = list(_walk(top))
    # The folder names the run. Only where that is not enough does the file come into it.
    homes = [_home(place, kind, top).relative_to(top).as_posix() for place, kind in found]
    shared, sources = Counter(homes), []
    for (place, kind), home in zip(found, homes, strict=True):
        name = home if shared[home] == 1 else place.relative_to(top).as_posix()
        if name == ".":
            name = top.name if len(found) == 1 else kind
        elif kind == "tensorboard" and shared[home] > 1:
            name += "/tensorboard"
        while shared[name] and name != home:
            name += "_"
        sources.append(Source(place, name, kind))
    return sorted(sources, key=lambda source: source.name)


def _named_file(path: Path) -> Source:
    if is_events(path.name):
        return Source(path, path.parent.name, "tensorboard")
    start, suffix = read_start(path).lstrip(), path.suffix.lower()
    kind: Kind
    if path.name == _STATE or (start.startswith("{") and '"log_history"' in start):
        kind = "trainer_state"
    elif suffix in _KINDS:
        kind = _KINDS[suffix]
    elif suffix == ".json" or start.startswith("{"):
        kind = "jsonl"
    elif suffix == ".txt" or looks_like_csv_log(start):
        kind = "csv"
    else:
        raise SourceError.at(
            path,
            None,
            "this is no TensorBoard event file, CSV with a step column, trainer_state.json or "
            "JSON Lines. Save a spreadsheet as CSV, and unpack an archive first.",
        )
    return Source(path, path.parent.name if _has_stock_name(path) else path.stem, kind)


def _walk(top: Path) -> Iterator[tuple[Path, Kind]]:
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


def _kind_of_log(path: Path) -> Kind | None:
    kind = _KINDS.get(path.suffix.lower())
    if kind is None or path.name.startswith(".") or not path.is_file():
        return None
    try:
        start = read_start(path)
    except SourceError:
        return None
    looks_like_log = looks_like_csv_log if kind == "csv" else looks_like_json_lines_log
    return kind if looks_like_log(start) else None


def _age(state: Path) -> float:
    """The step that a state has reached. One beside the checkpoints may be of an earlier job."""
    if match := re.fullmatch(r"checkpoint-([0-9]+)", state.parent.name):
        return int(match[1])
    try:
        match = re.search(r'"global_step"\s*:\s*([0-9]{1,18})', read_start(state))
    except SourceError:
        return -1
    return int(match[1]) + 0.5 if match else -1


def _home(place: Path, kind: Kind, top: Path) -> Path:
    if kind == "tensorboard":
        return place
    if kind == "trainer_state":
        inner = place.parent != top and re.fullmatch(r"checkpoint-[0-9]+", place.parent.name)
        return place.parents[1] if inner else place.parent
    return place.parent if _has_stock_name(place) else place.with_suffix("")


def _has_stock_name(path: Path) -> bool:
    return path.stem in ("metrics", "trainer_state") and bool(path.parent.name)
