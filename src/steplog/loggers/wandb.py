"""Rows for Weights & Biases.

Invariants:
- W&B discards a row whose `step=` is lower than the last. So the step goes in as a value, which is
  the x axis of every chart, and W&B's own step only counts rows.
- The W&B run is this logger's alone: `wandb.run`, the console and the keyboard stay the user's.
  Before wandb 0.19.10 a process has one run at most, which is `wandb.run`.
- Every attempt resumes, also offline: `wandb sync` would write its rows over the earlier ones.
- W&B's client queues, batches and retries in a process of its own.
"""

import atexit
import contextlib
import functools
import inspect
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np

from steplog._base.notices import warn
from steplog.loggers.base import Columns
from steplog.loggers.services import wandb_client, wandb_history, wandb_media
from steplog.loggers.services.base import ServiceLogger
from steplog.loggers.services.renaming import WANDB_STEP, for_wandb
from steplog.values import Audio, Histogram, Image, Table, Value, Video, has_files

#: The key of the run's status in the summary.
STATUS = "steplog/status"
_PLACE = ("id", "project", "entity")
#: Seconds that exit waits for a logger which the run's close has left busy.
_EXIT_PATIENCE = 10.0
_EXIT_CODES = {"finished": 0, "running": 0, "interrupted": 255}  # 255 is W&B's own for Ctrl-C.
_OWN_OPTIONS = ("config", "fork_from", "reinit", "resume", "resume_from")
_SETTINGS = {
    "console": "off",
    "silent": True,
    # Below the 30 s that a run waits at close. W&B's exit hook would wait without end.
    "init_timeout": 25.0,
    "finish_timeout": 25.0,
    "finish_timeout_raises": True,
    # By default W&B sends SIGINT.
    "stop_fn": functools.partial(warn, "W&B asked to stop this run. Training goes on."),
    # The run has `system/` series of its own, and W&B's probe calls a cloud metadata address.
    "x_disable_stats": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
}


class WandbLogger(ServiceLogger, protocol=2):
    """Sends a run's config, rows and final status to Weights & Biases.

    Args:
        project: The W&B project. None means the one that this folder went to before, if any.
        settings: Fields of `wandb.Settings`, as a dict.
        **options: Further arguments of `wandb.init`, such as `entity`, `id`, `tags` or `mode`.
    """

    value_types = (str, Histogram, Image, list, Table, Audio, Video)
    _SERVICE = "wandb"

    def __init__(
        self, project: str | None = None, *, settings: dict[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(project=project)
        allowed = inspect.signature(self._library.init).parameters.keys() - _OWN_OPTIONS
        if unknown := sorted(options.keys() - allowed):
            raise TypeError(
                f"WandbLogger: cannot take {unknown[0]}=. It takes the arguments of wandb.init, "
                "but resumes by itself and gets the config from the Run."
            )
        if settings is not None and not isinstance(settings, dict):
            raise TypeError(f"WandbLogger: settings must be a dict, got {settings!r:.60}.")
        known = self._library.Settings.model_fields  # An older client lacks some.
        ours = {k: v for k, v in _SETTINGS.items() if k in known}
        ours = {k: v for k, v in ours.items() if f"WANDB_{k.upper()}" not in os.environ}
        self._settings = ours | (settings or {})
        if "finish_timeout" not in known and self._settings.get("finish_timeout") == 0:
            del self._settings["finish_timeout"]  # Without the setting there is no limit anyway.
        self._library.Settings(**self._settings)  # A mistake raises here, and not on a thread.
        given = options | {"project": project}
        self._options = {key: value for key, value in given.items() if value is not None}
        self._remote: Any = None
        self._refusal: Exception | None = None
        self._sent_config: dict[str, Any] | None = None
        self._old_error: BaseException | None = None
        self._ended = threading.Event()
        #: The remote run's summary, as a sync found it.
        self._found: dict[str, Any] = {}

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._refusal, self._found = None, {}
        self._ended.clear()
        if hasattr(trainer, "__exit__"):
            # Starting W&B's local process registers the exit hook that stops it. Hooks run last
            # first, so ours can close a run that was left open while W&B still takes its rows.
            wandb_client.start_process(self._library)
            self._old_error = getattr(sys, "last_value", None)
            atexit.register(self._close_run, trainer)

    def _close_run(self, run: Any) -> None:
        error = getattr(sys, "last_value", None)
        if error is self._old_error or hasattr(sys, "ps1"):
            error = None
        run.__exit__(error and type(error), error, None)
        self._ended.wait(_EXIT_PATIENCE)

    def finalize(self, trainer: Any = None) -> None:
        """End the remote run as finished, unless a `Run` has ended it."""
        atexit.unregister(self._close_run)
        if self._remote is not None:
            WandbLogger.end_run(self, "finished")

    def _take(self, row: dict[str, Value], step: int, when: float) -> None:
        remote = self._open()
        sent: dict[str, Any] = {WANDB_STEP: step, "_timestamp": when}
        with contextlib.closing(wandb_media.WandbMedia(self._library)) as media:
            for name, value in row.items():
                key = for_wandb(name, has_files(value))
                if refused := wandb_media.refusal(value) or self._offline_refusal(value):
                    self._say(refused, f"leaves out {refused}, such as {name!r}.")
                elif isinstance(value, Histogram):
                    sent[key] = self._library.Histogram(np_histogram=wandb_history.bins(value))
                else:
                    sent[key] = media.convert(key, value) if has_files(value) else value
            remote.log(sent | media.digests())

    def flush(self) -> None:
        if self._remote is not None:
            self._open()

    def end_run(self, status: str) -> None:
        try:
            if self._remote is None and self._found.get(STATUS) == status:
                return
            remote, self._remote = self._open(), None
            remote.summary[STATUS] = status
            try:
                remote.finish(exit_code=_EXIT_CODES.get(status, 1))
            except OSError as error:  # Which a run would repeat, by opening the remote run again.
                raise RuntimeError(f"W&B did not finish its upload: {error}") from error
        finally:
            self._ended.set()

    def begin_sync(self, folder: Path, name: str, config: dict[str, Any]) -> str:
        self._folder, self._stored_name, self._stored_config = folder, name, config
        address, offline = self._address(), self._is_offline()
        if self._library.setup().settings.mode == "disabled":
            raise ValueError("W&B is disabled, and would drop all it gets. Set WANDB_MODE=online.")
        self._options["id"] = address["id"]
        return f"{'offline ' * offline}W&B run {address['id']}"

    def find_missing(self, series: Columns) -> dict[str, np.ndarray]:
        address = self._address()
        if self._is_offline():
            folders = {Path(each["dir"]) for each in (address, *self._recall()) if "dir" in each}
            history = wandb_history.offline(folders, address["id"], self._found)
        else:
            self._log_in()
            api = self._library.Api()
            # Named outright, since the default of `wandb.init` depends on the working directory.
            entity = address.get("entity") or api.settings["entity"] or api.default_entity
            project = address.get("project") or api.settings["project"] or "uncategorized"
            self._options |= {"entity": entity, "project": project}
            history = wandb_history.online(api, f"{entity}/{project}/{address['id']}", self._found)
        return wandb_history.missing(series, history)

    def _address(self) -> dict[str, Any]:
        """The arguments of `wandb.init`, with the same remote run as before."""
        defaults = self._library.setup().settings  # From variables such as WANDB_RUN_ID.
        given = {"id": defaults.run_id} | self._options
        fresh = {"id": os.urandom(6).hex(), "name": self._run_name(defaults.run_name)}
        for known in self._recall():
            place = {key: known[key] for key in _PLACE if key in known}
            if all(given.get(key) in (None, value) for key, value in place.items()):
                fresh |= place
                break
        return {"dir": self._folder} | fresh | {k: v for k, v in given.items() if v is not None}

    def _is_offline(self) -> bool:
        mode = self._options.get("mode") or self._settings.get("mode")
        return (mode or self._library.setup().settings.mode) in ("offline", "dryrun", "disabled")

    def _offline_refusal(self, value: Value) -> str | None:
        """An older client asks its server about a table even offline, and waits for that."""
        if not isinstance(value, Table) or not self._is_offline():
            return None
        release = tuple(map(int, re.findall("[0-9]+", self._library.__version__)[:3]))
        return "tables offline (wandb 0.19.11 takes them)" if release < (0, 19, 11) else None

    def _log_in(self) -> None:
        """Left to itself, `wandb.init` would ask for a key on the terminal."""
        defaults = self._library.setup().settings
        host = str(self._settings.get("base_url") or defaults.base_url)
        if not (self._settings.get("api_key") or wandb_client.has_login(host, defaults)):
            raise ValueError(
                "W&B has no API key. Run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline."
            )

    def _open(self) -> Any:
        if self._remote is None:
            # Each try can take W&B's whole `init_timeout`, which must not be paid for each row.
            if self._refusal is not None:
                raise self._refusal.with_traceback(None)
            try:
                self._start()
            except self._library.errors.CommError as error:
                if isinstance(error, self._library.errors.AuthenticationError):
                    self._refusal = error
                    raise
                raise ConnectionError(f"W&B cannot be reached: {error}") from error
            except (self._library.Error, ValueError) as error:
                self._refusal = error
                raise
        if (config := self._config()) is not self._sent_config:
            self._sent_config = config
            try:
                self._remote.config.update(_as_text(config or {}), allow_val_change=True)
            except (self._library.Error, TypeError, ValueError) as error:
                self._say("config", f"could not send the config ({error}). Rows still go.")
        return self._remote

    def _start(self) -> None:
        address, offline = self._address(), self._is_offline()
        own_run = wandb_client.ask_for_own_run(self._library)
        if not offline:
            self._log_in()
        logs = os.path.abspath(self._options["dir"]) if "dir" in self._options else None
        self._remember(**{key: address.get(key) for key in _PLACE}, dir=logs)
        if address["dir"] is not None:
            # An older client takes only text, and goes elsewhere if the folder does not exist.
            address["dir"] = os.path.expanduser(address["dir"])
            with contextlib.suppress(OSError):
                os.makedirs(address["dir"], exist_ok=True)
        settings = self._library.Settings(**self._settings)
        try:
            remote = self._library.init(**address, **own_run, resume="allow", settings=settings)
        except self._library.errors.CommError:
            wandb_client.forget_start(self._library, address["id"])
            raise
        remote.define_metric(WANDB_STEP, hidden=True)
        remote.define_metric("*", step_metric=WANDB_STEP)
        remote.summary[STATUS] = "running"
        self._remote, self._sent_config = remote, None
        if not remote.disabled:  # W&B has filled in its defaults, which may differ next time.
            self._remember(id=remote.id, project=remote.project, entity=remote.entity, dir=logs)
        if not offline:
            self._library.termlog(f"View run at {remote.url}")


def _as_text(value: Any) -> Any:
    """W&B takes a text like this for an order to fetch an artifact, unless it is in quotes."""
    if isinstance(value, dict):
        return {key: _as_text(each) for key, each in value.items()}
    is_order = isinstance(value, str) and value.startswith("wandb-artifact://")
    return f'"{value}"' if is_order else value
