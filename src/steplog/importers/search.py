"""Finds the logs at or below a path, and keeps a list of what it passes over."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from steplog.importers import checkpoints
from steplog.importers.formats import FORMATS
from steplog.importers.naming import home_of, named
from steplog.importers.recognising import Patience, kind_of_named, recognise, suffix_to_try
from steplog.importers.remembering import remembered
from steplog.importers.source import (
    SETTINGS_FILES,
    PassedOver,
    SearchScope,
    Sighting,
    Source,
    SourceError,
)
from steplog.importers.text.textfiles import read_start
from steplog.store.format.crashes import crashes_in
from steplog.store.format.files import is_folder, without_password
from steplog.store.format.schema import attempts_in

_NOT_LOGS = {"node_modules", "site-packages", "__pycache__"}
_CHATTER = ("debug.log", "debug-internal.log")  # W&B links these beside its runs.
#: Tools that write one log twice: the file to keep, its copy, and a word that both hold.
_COPIES = {
    "result.json": ("progress.csv", "training_iteration"),  # Ray Tune and RLlib
    "progress.csv": ("progress.json", "total_timesteps"),  # Stable-Baselines3
    "scalars.json": ("[0-9]*_[0-9]*.json", '"step"'),  # mmengine
}


@dataclass
class SearchResult:
    sources: list[Source] = field(default_factory=list)  # Sorted by name.
    passed_over: list[PassedOver] = field(default_factory=list)
    #: For each text log, whether it has the step that was asked for.
    has_step: dict[Path, bool] = field(default_factory=dict)


def find_sources(path: str | os.PathLike[str], step: str | None = None) -> list[Source]:
    """The sources that a file holds, or all those at or below a folder, sorted by name."""
    return search(path, step, patience=200).sources


def search(path: str | os.PathLike[str], step: str | None, patience: int = 5000) -> SearchResult:
    """`step` names a step that logs may have. `patience` is the limit of `Patience`."""
    if "://" in (where := os.fspath(path).removeprefix("sqlite:///")):
        problem = "other tools' logs must be local. Download them first."
        raise SourceError(f"{without_password(where)}: {problem}")
    top, result = Path(os.path.abspath(where)), SearchResult()
    scope = SearchScope(top, step, result.passed_over)
    if top.is_file():
        kind = kind_of_named(top, step)
        seen = {kind: [top]}
    elif top.is_dir():
        seen = _Walk(scope, result, Patience(patience)).seen
    else:
        raise SourceError.at(Path(where), None, "there is no such file or folder. Check the path.")
    found = [
        (kind, run)
        for kind, paths in seen.items()
        for run in FORMATS[kind].runs([Sighting(each, home_of(each)) for each in paths], scope)
    ]
    if found and top.is_file():  # Names start below what all its runs have in common.
        top = Path(os.path.commonpath([run.home.parent for _, run in found]))
    result.sources = named(found, top)
    return result


class _Walk:
    """Hidden folders and those of installed packages are left out without a word."""

    def __init__(self, scope: SearchScope, result: SearchResult, patience: Patience) -> None:
        self._scope, self._result, self._patience = scope, result, patience
        self.seen: defaultdict[str, list[Path]] = defaultdict(list)
        # Links come last, so that a run is known by its own folder and not as "latest".
        waiting, links, visited = [str(scope.top)], list[str](), set()
        while waiting or links:
            where = waiting.pop() if waiting else links.pop()
            try:
                status = os.stat(where)
                if (identity := (status.st_dev, status.st_ino or where)) in visited:
                    continue
                visited.add(identity)
                for entry in reversed(self._visit(where)):
                    (links if entry.is_symlink() else waiting).append(entry.path)
            except FileNotFoundError:
                continue
            except OSError as error:
                reason = f"It cannot be listed ({error.strerror}). Check its permissions."
                scope.passed_over.append(PassedOver(Path(where), reason))

    def _visit(self, where: str) -> list[os.DirEntry[str]]:
        """Look at one folder, and give those below it that are to be searched."""
        below, names = {}, []
        with os.scandir(where) as entries:
            for entry in entries:
                if is_folder(entry):
                    below[entry.name] = entry
                else:
                    names.append(entry.name)
        folder, folders = Path(where), sorted(below)
        if attempts_in(folders) or crashes_in(names):
            reason = "It is a steplog run, which needs no import."
            self._scope.passed_over.append(PassedOver(folder, reason))
            return []
        names.sort()
        claimed = {*SETTINGS_FILES, *_CHATTER}
        for kind, each in FORMATS.items():
            if paths := each.finds(folder, folders, names):
                self.seen[kind] += paths
                if each.fills(folder):
                    return []
                claimed.update(path.name for path in paths)
        if step := self._scope.step:  # These were found by name, and not asked for their step.
            for path in checkpoints.find_states(folder, folders, names):
                self._result.has_step[path] = _holds(path, f'"{step}"')
        self._add(folder, self._logs_among(folder, [name for name in names if name not in claimed]))
        return [below[name] for name in folders if name[0] != "." and name not in _NOT_LOGS]

    def _logs_among(self, folder: Path, names: list[str]) -> dict[str, str]:
        """The kind of each."""
        where, patience, passed_over = str(folder), self._patience, self._scope.passed_over
        logs, unopened = {}, False
        for name in names:
            if (suffix := suffix_to_try(name)) is None:
                continue
            if not patience.allows(where, name, suffix):
                unopened = True
                continue
            verdict = recognise(path := folder / name, self._scope.step)
            if verdict.kind:
                logs[name] = verdict.kind
                self._result.has_step[path] = not verdict.lacks_step
            else:
                passed_over.append(PassedOver(path, verdict.reason, verdict.missed))
                patience.missed(where, name, suffix)
        if unopened:
            reason = (
                f"Some files in it were not opened, as {patience.limit:,} like them are no logs."
            )
            passed_over.append(PassedOver(folder, f"{reason} Name one to import it."))
        return logs

    def _add(self, folder: Path, logs: dict[str, str]) -> None:
        for kept, (pattern, word) in _COPIES.items():
            if kept in logs and _holds(folder / kept, word):
                for name in [n for n in logs if fnmatch(n, pattern) and _holds(folder / n, word)]:
                    del logs[name]
                    reason = f"It repeats the {kept} beside it."
                    self._scope.passed_over.append(PassedOver(folder / name, reason))
        for name, kind in logs.items():
            self.seen[kind].append(folder / name)


@remembered
def _holds(path: Path, word: str) -> bool:
    try:
        return word in read_start(path)
    except SourceError:
        return False
