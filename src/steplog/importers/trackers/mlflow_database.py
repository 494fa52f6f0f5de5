"""MLflow's SQLite stores, read through its own description of the tables.

`MlflowClient` is of no use here: it writes to a database on opening it, and refuses one of any
other version until that has been migrated. So the connection is a read-only one of our own, and the
queries ask only for columns that MLflow has had since 1.2. A search merely lists the runs, for
which it does not wait for MLflow to be imported.
"""

from __future__ import annotations

import functools
import hashlib
import shutil
import sqlite3
import sys
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steplog.importers.points import POINT, SourcePoints
from steplog.importers.remembering import version_of
from steplog.importers.source import (
    ReadOptions,
    SearchScope,
    Sighting,
    Source,
    SourceError,
    reading,
)
from steplog.importers.trackers.common import library, told_apart
from steplog.importers.trackers.mlflow_runs import NAME_TAG, MlflowRun, deleted, hand_over, home_in

_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_SIDE_FILES = ("-wal", "-journal")
_TABLES = {"experiments", "runs", "metrics", "params", "tags"}
_PAGE = 50_000  # Rows in one query, during which a running job cannot write.
_LISTING = f"""
    SELECT runs.run_uuid, COALESCE(NULLIF(tags.value, ''), NULLIF(runs.name, ''), runs.run_uuid),
        experiments.name, 'deleted' IN (runs.lifecycle_stage, experiments.lifecycle_stage)
    FROM runs LEFT JOIN experiments USING (experiment_id)
    LEFT JOIN tags ON tags.run_uuid = runs.run_uuid AND tags.key = '{NAME_TAG}'
"""
#: All that changes in a run. MLflow only ever adds metrics and parameters.
_VERSIONS = """
    SELECT run_uuid, status, name,
        (SELECT MAX(rowid) FROM metrics WHERE run_uuid = runs.run_uuid),
        (SELECT COUNT(*) FROM params WHERE run_uuid = runs.run_uuid),
        (SELECT GROUP_CONCAT(HEX(key || '=' || IFNULL(value, ''))) FROM tags
            WHERE run_uuid = runs.run_uuid)
    FROM runs
"""
_INDEX = "index_metrics_run_uuid"  # An old database has none.


class _Listed(NamedTuple):
    id: str
    name: str
    experiment: str | None
    is_deleted: bool
    version: str | None


def find_databases(folder: Path, folders: list[str], names: list[str]) -> list[Path]:
    """One that cannot be opened is taken by its name, so that reading it says what is wrong."""
    paths = (folder / name for name in names if name.endswith(_SUFFIXES) and name[0] != ".")
    return [p for p in paths if p.is_file() and (p.stem == "mlflow" or _runs_in(p) is not None)]


def list_runs(seen: list[Sighting], scope: SearchScope) -> list[Sighting]:
    runs = []
    for path in (each.path for each in seen):
        # With one database in a folder, its name says nothing.
        is_alone = sum(each.path.parent == path.parent for each in seen) == 1
        store = path.parent if is_alone else path.with_suffix("")
        if not (listed := _runs_in(path)):
            runs.append((Sighting(path, path.with_suffix("")), ""))
        files = tuple(_files(path))
        for run in listed or ():
            if run.is_deleted:
                scope.passed_over.append(deleted(Path(f"{path} (run {run.id})")))
            else:
                home = home_in(store, str(run.experiment or "_"), str(run.name))
                runs.append((Sighting(path, home, run.id, files, run.version), str(run.id)))
    return told_apart(runs)


def read_database(source: Source, points: SourcePoints, options: ReadOptions) -> None:
    if _runs_in(source.path) == []:
        return
    what = "MLflow's database"
    sql = library("sqlalchemy", "mlflow", what)
    models = library("mlflow.store.tracking.dbmodels.models", "mlflow", what)
    try:
        with reading(source.path), _connected(source.path, indexed=True) as connection:
            if source.part is None:  # It could not be listed, and this finds out why.
                connection.execute(_LISTING)
                return
            engine = sql.create_engine("sqlite://", creator=lambda: connection)
            with engine.connect() as database:
                run = _read_run(sql, models, database, source.part)
    except (sqlite3.Error, sql.exc.SQLAlchemyError, ValueError, TypeError) as error:
        if isinstance(error, SourceError):
            raise
        problem = f"it cannot be read as MLflow's database ({getattr(error, 'orig', error)})."
        cure = (
            "Copy it again, or if it is from before MLflow 1.2, run `mlflow db upgrade` on a copy."
        )
        raise SourceError.at(source.path, None, f"{problem} {cure}") from None
    hand_over(run, points)


def _read_run(sql: Any, models: Any, database: Any, run_id: str) -> MlflowRun:
    def select(model: Any, *names: str) -> Any:
        columns = model.__table__.c
        return sql.select(*(columns[name] for name in names)).where(columns.run_uuid == run_id)

    def texts(model: Any) -> dict[str, str]:
        return {key: text or "" for key, text in database.execute(select(model, "key", "value"))}

    name, status, start = database.execute(
        select(models.SqlRun, "name", "status", "start_time")
    ).one()
    run = MlflowRun(name, status, start, texts(models.SqlParam), texts(models.SqlTag))
    place, last = sql.literal_column("rowid"), -1
    query = select(models.SqlMetric, "key", "step", "timestamp", "value", "is_nan")
    query = query.add_columns(place).order_by(place).limit(_PAGE)
    series: dict[str, tuple[array[int], array[float], array[float]]] = {}
    while rows := database.execute(query.where(place > last)).all():
        for key, step, time, value, is_nan, _ in rows:
            if key not in series:
                series[key] = array("q"), array("d"), array("d")
            steps, times, values = series[key]
            steps.append(step)
            times.append(time or 0)
            values.append(np.nan if is_nan else value)
        last = rows[-1][-1]
    for key in list(series):
        steps, times, values = series.pop(key)
        part = run.metrics[key] = np.empty(len(steps), POINT)
        part["step"], part["time"], part["value"] = steps, times, values
        part["value"][np.abs(part["value"]) == sys.float_info.max] *= np.inf  # MLflow's infinities.
    return run


def _runs_in(path: Path) -> list[_Listed] | None:
    """None if it is not MLflow's, or cannot be read."""
    try:
        return _list(path, *map(version_of, _files(path)))
    except (sqlite3.Error, OSError):
        return None


@functools.lru_cache(maxsize=256)
def _list(path: Path, *versions: object) -> list[_Listed] | None:
    with _connected(path, indexed=False) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if not tables >= _TABLES:
            return None if tables or path.stem != "mlflow" else []
        rows = connection.execute(_VERSIONS) if _INDEX in tables else ()
        digests = {row[0]: hashlib.sha256(ascii(row).encode()).hexdigest() for row in rows}
        return [_Listed._make((*row, digests.get(row[0]))) for row in connection.execute(_LISTING)]


def _files(path: Path) -> list[Path]:
    return [path, *(side for end in _SIDE_FILES if (side := Path(f"{path}{end}")).is_file())]


@contextmanager
def _connected(path: Path, indexed: bool) -> Iterator[sqlite3.Connection]:
    """Nothing is written to the database or beside it. Where that would be needed, it is copied.

    So it is if a killed job left a transaction to be undone. With `indexed`, it also is if an old
    MLflow made it, where each run would cost a pass over all runs' metrics.
    """
    with path.open("rb") as file:
        has_log = file.read(19)[18:] == b"\x02"  # In this mode, even a reader makes files.
    is_idle = has_log and not Path(f"{path}-wal").exists()
    access = "immutable=1" if is_idle else "mode=ro&readonly_shm=1"
    with closing(sqlite3.connect(f"{path.as_uri()}?{access}", 30, uri=True)) as connection:
        fits = False
        with suppress(sqlite3.OperationalError):
            names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
            fits = not indexed or _INDEX in names
        if fits:
            yield connection
            return
    copy = _copy(path, *map(version_of, _files(path)))
    with closing(sqlite3.connect(Path(copy.name, "copy"), 30)) as connection:
        for table in ("metrics", "params", "tags") if indexed else ():
            connection.execute(f"CREATE INDEX IF NOT EXISTS by_run_{table} ON {table} (run_uuid)")
        yield connection


@functools.lru_cache(maxsize=2)
def _copy(path: Path, *versions: object) -> tempfile.TemporaryDirectory[str]:
    """Kept for the database's other runs, and removed at exit."""
    folder = tempfile.TemporaryDirectory(prefix="steplog-")
    for each in _files(path):
        shutil.copyfile(each, Path(folder.name, "copy" + each.name.removeprefix(path.name)))
    return folder
