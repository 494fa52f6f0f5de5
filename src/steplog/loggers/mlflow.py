"""Rows for an MLflow tracking server or database.

Invariants:
- Only `MlflowClient` is used, so the user's active run and tracking URI stay as they are.
- A number waits until a batch is full or `service_delay` has passed. A batch that meets an outage
  is kept with its timestamps, by which MLflow knows what it has already got. Rows are refused
  meanwhile, so at most a batch and a row wait here.
- `_lock` keeps the timer's thread and the logger's apart.
"""

import contextlib
import functools
import hashlib
import json
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from steplog._base.escaping import encodable
from steplog._base.settings import DEFAULT
from steplog.loggers.base import Columns
from steplog.loggers.builtin import as_float
from steplog.loggers.services.base import ServiceLogger
from steplog.loggers.services.renaming import HISTOGRAM, RemoteKeys, as_path
from steplog.store.format.files import without_password
from steplog.store.format.schema import leaves
from steplog.values import Audio, Histogram, Image, Table, Value, Video, files_of, has_files

_BATCH = 1000
_MAX_PARAMETER = 6000
_PARAMETER_BATCH = 10  # A request may hold 1 MB, and JSON spends up to 12 bytes on a character.
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "running": "RUNNING"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_PASSING = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED")
_NO_RUN = "0" * 32
#: For each value of `MLFLOW_RUN_ID`, the folder that took it first in this process.
_takers: dict[str, Path | None] = {}


class MLflowLogger(ServiceLogger, protocol=2):
    """Sends a run's config, rows and final status to MLflow.

    Args:
        experiment: The experiment's name; it is created if need be. None means
            `$MLFLOW_EXPERIMENT_NAME`, else MLflow's default.
        tracking_uri: None means MLflow's current one, as from `$MLFLOW_TRACKING_URI`.
        run_id: An existing run to go on with. None means `$MLFLOW_RUN_ID`, else this folder's,
            else a new one.
        tags: Tags for a new run, or for that of `$MLFLOW_RUN_ID`.
    """

    value_types = (str, Histogram, Image, list, Table, Audio, Video)
    _SERVICE = "mlflow"
    #: Tests set others, in a subclass.
    _SETTINGS = DEFAULT

    def __init__(
        self,
        experiment: str | None = None,
        *,
        tracking_uri: str | None = None,
        run_id: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        super().__init__(experiment=experiment, tracking_uri=tracking_uri, run_id=run_id)
        if tags is not None and not isinstance(tags, dict):
            raise TypeError(f"MLflowLogger: tags must be a dict, got {tags!r:.60}.")
        self._experiment, self._uri, self._given_id = experiment, tracking_uri, run_id
        self._tags = {as_path(str(key)): _text(value) for key, value in (tags or {}).items()}
        self._lock = threading.RLock()
        self._client: Any = None
        self._id: str | None = None
        self._is_open = False
        self._was_told_end = False
        self._waiting: list[Any] = []
        self._timer: threading.Timer | None = None
        self._sent_config: dict[str, Any] | None = None
        # Read now, since `mlflow.start_run` removes it.
        self._handed_id = self._library.environment_variables.MLFLOW_RUN_ID.get()
        self._keeps_files: bool | None = None
        self._keys = RemoteKeys((), self._must_move)
        #: The keys and steps that a sync found of histograms that arrived in part.
        self._arrived: set[tuple[str, int]] = set()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._id, self._is_open, self._was_told_end, self._waiting = None, False, False, []

    def begin_sync(self, folder: Path, name: str, config: dict[str, Any]) -> str:
        self._folder, self._stored_name, self._stored_config = folder, name, config
        is_named = self._uri or self._library.is_tracking_uri_set()
        if self._recall() and not (is_named or any(map(os.path.exists, ("mlflow.db", "mlruns")))):
            raise ValueError(
                "This run has been sent to MLflow before, but there is no MLflow store here. Set "
                "MLFLOW_TRACKING_URI to the one that it went to, or to a new one."
            )
        with self._outages():
            self._open()
        uri = self._uri or self._library.get_tracking_uri()
        return f"MLflow run {self._id} at {without_password(uri)}"

    def find_missing(self, series: Columns) -> dict[str, np.ndarray]:
        with self._outages():
            return {name: self._lacks(name, *columns) for name, columns in series.items()}

    def _lacks(self, name: str, steps: np.ndarray, values: np.ndarray) -> np.ndarray:
        @functools.cache
        def held(key: str) -> set[tuple[int, str]]:
            history = self._client.get_metric_history(self._id, self._keys.place(key))
            return {(point.step, _mark(point.value)) for point in history}

        is_numeric = values.dtype != object
        files = () if is_numeric else self._client.list_artifacts(self._id, as_path(name))
        paths, lacking = {file.path for file in files}, []
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            if isinstance(value, str) or has_files(value):
                lacking.append(not paths.issuperset(_as_files(name, value, step)))
                continue
            numbers = _as_numbers(name, value)
            found = [(key, step) for key, x in numbers if (step, _mark(x)) in held(key)]
            lacking.append(len(found) < len(numbers))
            self._arrived.update(found if lacking[-1] else ())
        return np.array(lacking, bool)

    def _take(self, row: dict[str, Value], step: int, when: float) -> None:
        with self._lock, self._outages():
            self._open()
            # Numbers first: artifacts go to another store, which may fail by itself.
            points = [point for item in row.items() for point in _as_numbers(*item)]
            self._add([each for each in points if (each[0], step) not in self._arrived], step, when)
            for name, value in row.items():
                for path, data in _as_files(name, value, step).items():
                    self._upload(path, data)

    def _add(self, points: list[tuple[str, float]], step: int, when: float) -> None:
        if len(self._waiting) >= _BATCH:
            self._send()
        make, stamp = self._library.entities.Metric, int(when * 1000)
        self._waiting += [make(self._keys.place(key), x, stamp, step) for key, x in points]
        if self._timer is None:
            self._timer = threading.Timer(self._SETTINGS.service_delay, self._send_late)
            # Without a run nothing flushes at exit, so the interpreter has to wait for it.
            self._timer.daemon = self._source is not None or self._delivery.time is not None
            with contextlib.suppress(RuntimeError):  # At exit, where a flush follows.
                self._timer.start()

    def flush(self) -> None:
        with self._lock, self._outages():
            if self._is_open:
                self._open()
                self._send()

    def end_run(self, status: str) -> None:
        with self._lock, self._outages():
            self._was_told_end = True
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
            self._open()
            self._send()
            if status != "running":
                self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))
            self._is_open = self._was_told_end = False

    def finalize(self, trainer: Any = None) -> None:
        """End the remote run as finished, unless a `Run` has ended it."""
        # An `end_run` that failed is not repeated here, on the training thread.
        if self._is_open and not self._was_told_end:
            MLflowLogger.end_run(self, "finished")

    @contextlib.contextmanager
    def _outages(self) -> Iterator[None]:
        """Raise what may pass as the `ConnectionError` that makes a run try again."""
        try:
            yield
        except self._library.MlflowException as error:
            if error.error_code in _PASSING:
                raise ConnectionError(f"MLflow failed: {error}") from error
            raise

    def _send(self) -> None:
        while self._waiting:
            try:
                with self._outages():
                    self._send_batch()
            except self._library.MlflowException:
                del self._waiting[:_BATCH]  # It would be refused again, and hold up the rest.
                raise

    def _send_batch(self) -> None:
        self._client.log_batch(self._id, self._waiting[:_BATCH], synchronous=True)
        del self._waiting[:_BATCH]

    def _send_late(self) -> None:
        with self._lock:
            self._timer = None
            # After a failure the batch still waits, and the logger's own thread meets the error.
            with contextlib.suppress(Exception):
                while self._waiting:
                    self._send_batch()

    def _upload(self, path: str, data: bytes) -> None:
        remote = PurePosixPath(path)
        with tempfile.TemporaryDirectory(prefix="steplog-") as scratch:
            local = Path(scratch, remote.name)
            local.write_bytes(data)
            self._client.log_artifact(self._id, str(local), str(remote.parent))

    def _open(self) -> None:
        if not self._is_open:
            self._client, self._keeps_files = self._connect(), None
            self._id = self._id or self._given_id or self._handed_run() or self._earlier_run()
            self._id = self._id or self._new_run()
            self._keys = RemoteKeys(self._client.get_run(self._id).data.metrics, self._must_move)
            self._client.update_run(self._id, status="RUNNING")
            self._remember(id=self._id)
            self._is_open, self._sent_config = True, None
        if (config := self._config()) is not self._sent_config:
            try:
                with self._outages():
                    self._send_config(config or {})
            except self._library.MlflowException as error:
                self._say("config", f"could not send all of the config ({error}). Rows still go.")
            self._sent_config = config

    def _connect(self) -> Any:
        uri = self._uri or self._library.get_tracking_uri()
        if uri.startswith(_DATABASES) and not all(map(find_spec, ("sqlalchemy", "alembic"))):
            raise ModuleNotFoundError(
                "MLflow needs more to write to a database. Set MLFLOW_TRACKING_URI to a server, "
                "or run: pip install sqlalchemy alembic"
            )
        return self._library.MlflowClient(uri)

    def _must_move(self, key: str, stand_in: str) -> bool:
        """Say whether the store is one of files, in which `key` would clash with another.

        Trying would not do: such a store keeps a part of the batch, and its error is an outage's,
        which the client repeats for minutes. But it has its own words for a run that is missing.
        """
        if self._keeps_files is None:
            try:
                with self._outages():
                    self._client.get_run(_NO_RUN)
            except self._library.MlflowException as error:
                self._keeps_files = error.message.endswith(f"Run '{_NO_RUN}' not found")
        if self._keeps_files:
            self._say(
                "clash",
                f'sends "{key}" as "{stand_in}", and others like it alike: MLflow\'s file store '
                'cannot hold both "a" and "a/b". A database can.',
            )
        return bool(self._keeps_files)

    def _active_run(self, run_id: str) -> Any:
        """The run, or None if it was deleted or is in another store."""
        try:
            run = self._client.get_run(run_id)
        except self._library.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _handed_run(self) -> str | None:
        """The run of `MLFLOW_RUN_ID`, unless another folder of this process has taken it."""
        run_id: str | None = self._handed_id
        if not run_id:
            return None
        if (run := self._active_run(run_id)) is None:
            self._say("handed", f"ignores MLFLOW_RUN_ID: this store has no active run {run_id}.")
            return None
        if _takers.setdefault(run_id, self._folder) != self._folder:
            return None
        for key, text in self._placed_tags(run.data.tags).items():
            self._client.set_tag(run_id, key, text, synchronous=True)
        return run_id

    def _placed_tags(self, held: Iterable[str] = ()) -> dict[str, str]:
        keys = RemoteKeys(held, self._must_move)
        return {keys.place(key): text for key, text in self._tags.items()}

    def _earlier_run(self) -> str | None:
        """This folder's run, unless it was deleted, or is in another store or experiment."""
        for known in self._recall():
            if (run := self._active_run(known["id"])) is not None:
                experiment = self._client.get_experiment(run.info.experiment_id).name
                if self._experiment in (None, experiment):
                    return known["id"]
        return None

    def _new_run(self) -> str:
        variables = self._library.environment_variables
        name = self._experiment or variables.MLFLOW_EXPERIMENT_NAME.get()
        experiment_id = variables.MLFLOW_EXPERIMENT_ID.get() or "0"
        if name:
            if self._client.get_experiment_by_name(name) is None:
                try:
                    self._client.create_experiment(name)
                except self._library.MlflowException as error:  # Another job may be first.
                    if error.error_code != "RESOURCE_ALREADY_EXISTS":
                        raise
            experiment_id = self._client.get_experiment_by_name(name).experiment_id
        tags = self._placed_tags()
        run = self._client.create_run(experiment_id, tags=tags, run_name=self._run_name())
        return str(run.info.run_id)

    def _send_config(self, config: dict[str, Any]) -> None:
        """A parameter can never change, so a later value becomes the tag `config.KEY`."""
        data, entities = self._client.get_run(self._id).data, self._library.entities
        texts: dict[str, str] = {}
        for key, value in leaves(config):
            while as_path(key) in texts:  # As in {"a": {"b": 1}, "a.b": 2}.
                key += "_"
            texts[as_path(key)] = _text(value)
        parameters, tags = [], []
        keys = RemoteKeys(data.params, self._must_move)
        for key, text in {keys.place(key): text for key, text in texts.items()}.items():
            if key not in data.params:
                parameters.append(entities.Param(key, text))
            elif text != data.tags.get(f"config.{key}", data.params[key]):
                tags.append(entities.RunTag(f"config.{key}", text))
        for kind, items in (("params", parameters), ("tags", tags)):
            for start in range(0, len(items), _PARAMETER_BATCH):
                batch = {kind: items[start : start + _PARAMETER_BATCH]}
                self._client.log_batch(self._id, **batch, synchronous=True)


def _as_numbers(name: str, value: Any) -> list[tuple[str, float]]:
    """The metrics that stand for a number or a histogram."""
    key = as_path(name)
    if isinstance(value, str) or has_files(value):
        return []
    if not isinstance(value, Histogram):
        return [(key, as_float(value))]
    found = {"min": value.min, "median": value.quantile(0.5), "mean": value.mean, "max": value.max}
    return [(f"{key}{HISTOGRAM}{what}", number) for what, number in found.items()]


def _as_files(name: str, value: Value, step: int) -> dict[str, bytes]:
    """The artifacts that stand for a text or a value with files, by path."""
    files = [(file.suffix, file.encode()) for file in files_of(value)]
    if isinstance(value, str):
        files = [(".txt", value.encode(errors="backslashreplace"))]
    artifacts = {}
    for i, (suffix, data) in enumerate(files):
        place = f"{step:09}-{i:03}" if isinstance(value, list) else f"{step:09}"
        artifacts[f"{as_path(name)}/{place}-{hashlib.sha256(data).hexdigest()[:8]}{suffix}"] = data
    return artifacts


def _mark(number: float) -> str:
    """A text, so that NaN equals NaN. MLflow's databases keep infinity as the largest float."""
    return repr(min(max(number, -sys.float_info.max), sys.float_info.max) + 0.0)


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=repr)
    text = encodable(text).replace("\0", "\\x00")
    return text if len(text) <= _MAX_PARAMETER else text[: _MAX_PARAMETER - 3] + "..."
