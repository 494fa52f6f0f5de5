"""The Trainer of Hugging Face saves its whole history each time, so only the newest counts."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from steplog.importers.remembering import remembered
from steplog.importers.source import SearchScope, Sighting, SourceError
from steplog.importers.text.textfiles import read_start

_STATE = "trainer_state.json"
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")


def find_states(folder: Path, folders: list[str], names: list[str]) -> list[Path]:
    return [folder / _STATE] if _STATE in names and (folder / _STATE).is_file() else []


def is_state(start: str, step: str | None) -> bool:
    return start.startswith("{") and '"log_history"' in start


def newest_states(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    runs: dict[Path, list[Path]] = {}
    for path, home, *_ in seen:
        is_inner = _CHECKPOINT.fullmatch(home.name) and home.parent.is_relative_to(scope.top)
        runs.setdefault(home.parent if is_inner else home, []).append(path)
    return [Sighting(max(paths, key=_age), home) for home, paths in runs.items()]


@remembered
def _age(state: Path) -> float:
    """The step that a state has reached. One beside the checkpoints may be of an earlier job."""
    if match := _CHECKPOINT.fullmatch(state.parent.name):
        return int(match[1])
    with suppress(SourceError):
        if match := re.search(r'"global_step"\s*:\s*([0-9]{1,18})', read_start(state)):
            return int(match[1]) + 0.5
    return -1
