"""MLflow's mlruns folders: a folder for each run, with a small text file for each thing logged.

These need no library, and newer versions of it refuse to open them.
"""

from __future__ import annotations

import os
import re
from array import array
from contextlib import suppress
from pathlib import Path

import numpy as np

from steplog.importers.points import POINT, SourcePoints
from steplog.importers.remembering import remembered
from steplog.importers.source import ReadOptions, SearchScope, Sighting, Source, reading, shown
from steplog.importers.trackers.common import told_apart
from steplog.importers.trackers.mlflow_runs import NAME_TAG, MlflowRun, deleted, hand_over, home_in

_META = "meta.yaml"
_PARTS = ("metrics", "params", "tags")
_RUN_ID = re.compile(r"[0-9a-f]{32}")
_RUN_KEYS = {"start_time", "status"}  # For a folder that was renamed. A model has no start.
_MAX_TEXT = 2**20  # MLflow itself takes 8,000 characters.


def find_run(folder: Path, folders: list[str], names: list[str]) -> list[Path]:
    if _META not in names or not any(part in folders for part in _PARTS):
        return []
    is_run = _RUN_ID.fullmatch(folder.name) or _meta(folder / _META).keys() >= _RUN_KEYS
    return [folder] if is_run else []


def name_runs(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    runs = []
    for folder in (each.path for each in seen):
        meta, experiment = _meta(folder / _META), _meta(folder.parent / _META)
        if meta.get("lifecycle_stage") == "deleted" and folder != scope.top:
            scope.passed_over.append(deleted(folder))
            continue
        name = _name(folder / "tags" / NAME_TAG) or meta.get("run_name") or meta.get("name")
        home = home_in(
            folder.parent.parent, experiment.get("name") or folder.parent.name, name or folder.name
        )
        files = [folder / _META]
        for part in _PARTS:
            for where, _, names in os.walk(folder / part):
                files += (Path(where, name) for name in sorted(names) if not _is_litter(name))
        runs.append((Sighting(folder, home, members=tuple(files)), folder.name))
    return told_apart(runs)


def read_folder(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    if not (meta := _meta(source.path / _META)):
        points.skip("A damaged file, with the run's status", _META, damaged=True)
    start = int(text) if re.fullmatch("[0-9]{1,18}", text := meta.get("start_time", "")) else None
    run = MlflowRun(meta.get("run_name") or meta.get("name"), meta.get("status", ""), start)
    with reading(source.path):
        sizes = {path: path.stat().st_size for path in source.files()[1:] if path.is_file()}
    done, total = 0, sum(sizes.values())
    for path, size in sizes.items():
        part, _, key = path.relative_to(source.path).as_posix().partition("/")
        with reading(path):
            if part == "metrics":
                run.metrics[key] = _read_metric(path, key, points)
            elif size > _MAX_TEXT:
                points.skip("A parameter or tag of over 1 MiB", shown(key))
            else:
                (run.params if part == "params" else run.tags)[key] = _text(path)
        options.progress(done := done + size, total)
    with suppress(OSError):
        if artifacts := os.listdir(source.path / "artifacts"):
            points.skip("An artifact", shown(min(artifacts)), len(artifacts))
    hand_over(run, points)


def _read_metric(path: Path, name: str, points: SourcePoints) -> np.ndarray:
    """A line has the time, the value, since MLflow 1.0 the step, and maybe more."""
    steps, times, values = array("q"), array("d"), array("d")
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not (cells := line.split()):
                continue
            try:
                time, value, step = int(cells[0]), float(cells[1]), int((*cells, b"0")[2])
                is_sound = 0 <= time < 2**53 and -(2**63) <= step < 2**63
            except (ValueError, IndexError):
                is_sound = False
            # MLflow ends each line, but an editor may not: only a step that falls looks cut.
            if not line.endswith(b"\n") and not (is_sound and (not steps or step > steps[-1])):
                points.skip("An unfinished last line", f"{shown(name)}, line {number}")
            elif is_sound:
                steps.append(step)
                times.append(time)
                values.append(value)
            else:
                points.skip("A damaged line", f"{shown(name)}, line {number}", damaged=True)
    part = np.empty(len(steps), POINT)
    part["step"], part["time"], part["value"] = steps, times, values
    return part


@remembered
def _meta(path: Path) -> dict[str, str]:
    """Empty if it cannot be read."""
    import yaml

    with suppress(OSError, yaml.YAMLError, RecursionError):
        if path.is_file() and isinstance(meta := yaml.load(_text(path), yaml.BaseLoader), dict):
            return {k: v for k, v in meta.items() if isinstance(v, str) and v != "null"}
    return {}


@remembered
def _name(path: Path) -> str | None:
    """The viewer shows this before it has checked where links lead."""
    with suppress(OSError):
        if path.is_file() and not (path.is_symlink() or path.parent.is_symlink()):
            return _text(path)
    return None


def _text(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return file.read(_MAX_TEXT)


def _is_litter(name: str) -> bool:
    return name.startswith("._") or name in (".DS_Store", "Thumbs.db")
