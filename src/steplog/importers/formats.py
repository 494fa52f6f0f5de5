"""The logs that can be imported. To add a kind of file, write its reader and give it a row here."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from steplog.importers import checkpoints
from steplog.importers.points import SourcePoints
from steplog.importers.source import (
    SETTINGS_FILES,
    ReadOptions,
    SearchScope,
    Sighting,
    Source,
    is_events,
)
from steplog.importers.tensorboard.events import read_events
from steplog.importers.tensorboard.folders import join_folders
from steplog.importers.text import delimited, records
from steplog.importers.trackers import mlflow_database, mlflow_folders, wandb_files, wandb_runs


class LogFormat(NamedTuple):
    title: str  # What a message calls it.
    read: Callable[[Source, SourcePoints, ReadOptions], None]
    #: A text file is of the first format that knows its first 64 KiB, given --step. Those that have
    #: its suffix are asked first.
    suffixes: tuple[str, ...] = ()
    knows: Callable[[str, str | None], bool] = lambda start, step: False
    #: From all that a search saw of this format to its runs, where a file is not one run: it may
    #: split, join and rename. The viewer calls it every few seconds, so whatever it reads from a
    #: file goes through `remembered`. It raises nothing: `read` says what is wrong with a file.
    runs: Callable[[list[Sighting], SearchScope], list[Sighting]] = lambda seen, scope: seen
    #: For a format that is known by name: its logs in a folder, given the folders and files there.
    finds: Callable[[Path, list[str], list[str]], list[Path]] = lambda folder, folders, names: []
    #: Whether a folder where it found some is all its own, and is searched no further.
    fills: Callable[[Path], bool] = lambda folder: False
    settings: tuple[str, ...] = SETTINGS_FILES


def _find_events(folder: Path, folders: list[str], names: list[str]) -> list[Path]:
    return [folder] if any(map(is_events, names)) else []


#: By `Source.kind`.
FORMATS = {
    "tensorboard": LogFormat(
        "TensorBoard event file", read_events, runs=join_folders, finds=_find_events
    ),
    "trainer_state": LogFormat(
        "trainer_state.json",
        records.read_trainer_state,
        knows=checkpoints.is_state,
        runs=checkpoints.newest_states,
        finds=checkpoints.find_states,
        settings=("hparams.yaml",),  # The config.json of a checkpoint describes the model.
    ),
    "csv": LogFormat(
        "CSV with a step",
        delimited.read_csv,
        (".csv", ".tsv"),
        delimited.is_log,
        delimited.find_runs,
    ),
    "jsonl": LogFormat(
        "JSON Lines with a step",
        records.read_json_lines,
        (".jsonl", ".ndjson"),
        records.is_log,
        records.find_runs,
    ),
    "wandb": LogFormat(
        "W&B run",
        wandb_runs.read_wandb,
        runs=wandb_files.join_sessions,
        finds=wandb_files.find_files,
        fills=wandb_files.is_run_folder,
        settings=(),
    ),
    "mlflow": LogFormat(
        "MLflow run",
        mlflow_folders.read_folder,
        runs=mlflow_folders.name_runs,
        finds=mlflow_folders.find_run,
        fills=lambda folder: True,
        settings=(),
    ),
    "mlflow_db": LogFormat(
        "MLflow database",
        mlflow_database.read_database,
        runs=mlflow_database.list_runs,
        finds=mlflow_database.find_databases,
        settings=(),
    ),
}
TITLES = " or ".join(", ".join(each.title for each in FORMATS.values()).rsplit(", ", 1))
