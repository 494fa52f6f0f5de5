"""What `wandb.init` returns."""

from __future__ import annotations

import enum
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any

import numpy as np
from typing_extensions import Self

from steplog._base.notices import general
from steplog._base.process import is_instance
from steplog.compat.running import QuietRun
from steplog.compat.wandb import media
from steplog.compat.wandb.absent import ABSENT, absent
from steplog.compat.wandb.configs import WandbConfig
from steplog.compat.wandb.errors import UsageError
from steplog.compat.wandb.metrics import MetricDefinition, MetricDefinitions
from steplog.compat.wandb.starting import Wishes
from steplog.compat.wandb.summaries import PREFIX, Stored, WandbSummary
from steplog.compat.wandb.watched import WatchedModels
from steplog.recording.compile.tracing import outside_graph
from steplog.runtime.names import quoted

_MAX_DEPTH = 32
#: Keys that W&B sets itself.
_OWN = frozenset({"_step", "_runtime", "_timestamp"})
_LEVELS = {"INFO": "INFO", "WARN": "WARNING", "ERROR": "ERROR"}


class AlertLevel(enum.Enum):
    INFO, WARN, ERROR = "INFO", "WARN", "ERROR"


class WandbRun:
    """Values are stored at once, so a commit only moves on to the next step."""

    url = project_url = sweep_id = None

    def __init__(
        self,
        wishes: Wishes,
        config: dict[str, Any],
        on_finish: Callable[[WandbRun], None] | None = None,
    ) -> None:
        """It stores nothing until `open`, which a disabled run leaves out."""
        self._wishes, self._on_finish = wishes, on_finish
        #: The steplog run behind it.
        self.stored: QuietRun | None = None
        self._lock = threading.RLock()
        self.id, self.project = str(wishes.id), wishes.project or "uncategorized"
        self.entity, self.group, self.job_type = wishes.entity or "", wishes.group, wishes.job_type
        self.disabled, self.offline = wishes.mode == "disabled", wishes.mode != "disabled"
        self.resumed = self.is_finished = self._is_copy = False
        self.dir, self.start_time = tempfile.gettempdir(), time.time()
        #: The step that `log` adds to, and where that began.
        self.step = self.starting_step = 0
        #: The lowest step that may still be given, and the highest that has been.
        self._lowest = self._reached = 0
        #: After a resume, until a step is named.
        self._may_go_back = False
        #: By name, the last value for the summary, and the last that was logged.
        self._last: dict[str, Any] = {}
        self._logged: dict[str, Any] = {}
        self._own: dict[str, float] = {}
        self._metrics = MetricDefinitions()
        self._watched = WatchedModels(self.warn)
        self.config = WandbConfig(config, self._store_config)
        self.summary = WandbSummary(self._last, self._own, self._store_summary, self._statistics)

    def open(self, folder: Path, resumed: bool) -> None:
        wishes, last = self._wishes, self._take_up(folder) if resumed else None
        name = None if wishes.name is None else str(wishes.name)
        captures = wishes.console != "off"
        run = self.stored = QuietRun(
            folder, name=name, capture_output=captures, parent=wishes.parent
        )
        self.dir, self.resumed = str(run.model_dir), resumed
        run.add_config(dict(self.config))
        run.describe(wishes.tags, wishes.notes)
        if (last := wishes.rewind_to if wishes.parent else last) is not None:
            try:
                run.take_up(last)
            except ValueError as error:  # The parent never reached that step.
                run.end(error)
                raise
            self._may_go_back = True
            self.step = self.starting_step = last + 1
            self._reached = self._own["_step"] = last

    def _take_up(self, folder: Path) -> int | None:
        """Take over what the earlier attempts have left, and return their last step."""
        from steplog.store.format.files import open_folder
        from steplog.store.read.snapshot import StoredRun

        stored, wishes = StoredRun(open_folder(folder)).snapshot(), self._wishes
        self.config = WandbConfig(stored.config | dict(self.config), self._store_config)
        wishes.name = wishes.name or stored.given_name
        wishes.tags = stored.tags if wishes.tags is None else wishes.tags
        wishes.notes = stored.notes if wishes.notes is None else wishes.notes
        stop = None if wishes.rewind_to is None else wishes.rewind_to + 1
        for name in sorted(stored.names(), key=lambda name: name.startswith(PREFIX)):
            is_left = stop is None or len(stored.points(name, None, stop).steps)
            if is_left and not name.startswith("system/"):
                self._last[name.removeprefix(PREFIX)] = Stored(partial(self._read, stop=stop), name)
        ends = [step for step in (stored.step, wishes.rewind_to) if step is not None]
        return max(0, min(ends)) if stored.step is not None else None

    @property
    def name(self) -> str:
        """The id, unless it has been given a name."""
        return self._wishes.name or self.id

    @name.setter
    def name(self, name: str) -> None:
        self._wishes.name = str(name)
        if run := self._storing("Setting run.name"):
            run.rename(str(name))

    @property
    def tags(self) -> tuple[str, ...]:
        tags = self._wishes.tags or ()
        return (tags,) if isinstance(tags, str) else tuple(tags)

    @tags.setter
    def tags(self, tags: Any) -> None:
        self._wishes.tags = tags
        if run := self._storing("Setting run.tags"):
            run.describe(self.tags, self.notes)

    @property
    def notes(self) -> str | None:
        return self._wishes.notes

    @notes.setter
    def notes(self, notes: str | None) -> None:
        self._wishes.notes = notes
        if run := self._storing("Setting run.notes"):
            run.describe(self.tags, self.notes)

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.entity, self.project, self.id)))

    @property
    def settings(self) -> SimpleNamespace:
        mode = "disabled" if self.disabled else "offline"
        return SimpleNamespace(mode=mode, run_id=self.id, files_dir=self.dir, sync_dir=self.dir)

    _settings = settings

    @property
    def is_active(self) -> bool:
        """In a forked child it is not, so that the child can have a run of its own."""
        return not self.is_finished and (self.stored is None or self.stored.is_open)

    def get_url(self) -> None:
        return None

    get_project_url = get_sweep_url = get_url

    def project_name(self) -> str:
        return self.project

    def _storing(self, call: str) -> QuietRun | None:
        if self._is_copy:
            general.say(
                "copied run",
                f"{call} on a pickled W&B run stores nothing. In another process, use the run that "
                "steplog.attach(run.dir, name) returns.",
            )
        return self.stored if self.stored is not None and self.stored.takes(call) else None

    def warn(self, cause: str, message: str) -> None:
        """Warn once for this run, unless it is disabled."""
        if self.stored is not None:
            (self.stored.warn if self.stored.is_open else general.say)(cause, message)

    @outside_graph
    def log(
        self,
        data: Mapping[str, Any],
        step: Any = None,
        commit: bool | None = None,
        sync: bool | None = None,
    ) -> None:
        """Add values to a step. It ends if `commit` says so, or by default if none is given."""
        if self.is_finished and not self.disabled:
            raise UsageError("wandb.log: the run is finished. Call wandb.init() for another.")
        if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
            raise TypeError(f"wandb.log: expected a dict with str keys, got {data!r:.60}.")
        if (at := self._step_for(step, commit)) is None:
            return
        values, when = self._taken(data, ""), data.get("_timestamp")
        when = float(when) if isinstance(when, int | float) else time.time()
        self._own.update(_step=at, _timestamp=when, _runtime=when - self.start_time)
        if run := self._storing("wandb.log()"):
            run.put(self._with_axes(values) + self._watched.due(), at, when, averaged=False)
            run.reach(at)

    def _step_for(self, step: Any, commit: bool | None) -> int | None:
        """Return where the values go, if anywhere.

        After a resume, the first step that is named may be one that the earlier attempt took.
        """
        with self._lock:
            at = self.step if step is None else int(step)
            if step is not None and self._may_go_back and at >= 0:
                self._may_go_back, self._lowest, self.step = False, 0, min(self.step, at)
            if not self._lowest <= at < 2**53:
                self.warn(
                    "step",
                    f"wandb.log: got step {at:,} at step {self._lowest:,}. As in W&B, values for "
                    "a step that has ended are left out. Log the counter as a value instead.",
                )
                return None
            self._lowest = at + bool(step is None if commit is None else commit)
            self.step, self._reached = max(self.step, self._lowest), max(self._reached, at)
            return at

    def _taken(self, data: Mapping[str, Any], prefix: str) -> list[tuple[str, Any]]:
        """Copy the values, under their stored names, and note them for the summary."""
        taken = []
        for name, given in _flat(data, "", 0):
            is_plain = type(given) is float or type(given) is int
            value = given if is_plain else self._copied(name, given)
            if value is not None and name not in _OWN:
                self._last[name] = given if isinstance(given, media.Media) else value
                taken.append((prefix + name, value))
        return taken

    def _copied(self, name: str, value: Any) -> Any:
        if self.stored is None:  # Only the summary keeps it, and must keep no graph.
            return value.detach() if is_instance(value, "torch", "Tensor") else value
        for each in value if isinstance(value, list) else [value]:
            for what in each.ignored if isinstance(each, media.Media) else ():
                self.warn(
                    what, f"{quoted(name)} is stored without its {what}, which steplog lacks."
                )
        try:
            return media.logged(value)
        except (TypeError, ValueError) as error:
            self.warn(f"value {name}", f"A value of {quoted(name)} is left out: {error}")
            return None

    def _with_axes(self, values: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Repeat the last value of each `step_metric`, so that these have one at their step."""
        self._logged.update(values)
        if not self._metrics:
            return values
        defined = filter(None, (self._metrics.of(name) for name, _ in values))
        axes = {each.step_metric or "" for each in defined if each.step_sync}
        axes.difference_update(name for name, _ in values)
        return values + [(name, self._logged[name]) for name in axes if name in self._logged]

    def _store_config(self, changes: dict[str, Any]) -> None:
        if run := self._storing("Changing wandb.config"):
            run.add_config(changes)

    def _store_summary(self, changes: dict[str, Any]) -> None:
        values = self._taken(changes, PREFIX)
        if run := self._storing("Changing wandb.summary"):
            run.put(values, self._reached, time.time(), averaged=False)

    def _read(self, name: str, stop: int | None = None) -> np.ndarray:
        from steplog.reading import open_run

        return open_run(self.dir).series(name, stop=stop).values

    def _statistics(self, name: str) -> dict[str, Any]:
        defined = self._metrics.of(name)
        if self.stored is None or defined is None or not defined.summary:
            return {}
        self.stored.save()
        try:
            return defined.statistics(self._read(name))
        except (LookupError, OSError, TypeError, ValueError):  # It is no series of numbers.
            return {}

    def define_metric(
        self,
        name: str,
        step_metric: str | MetricDefinition | None = None,
        step_sync: bool | None = None,
        hidden: bool | None = None,
        summary: str | None = None,
        goal: str | None = None,
        overwrite: bool | None = None,
    ) -> MetricDefinition:
        """Keep a `step_metric` beside the values, and give statistics in `summary`."""
        return self._metrics.define(name, step_metric, step_sync, summary, goal)

    def alert(self, title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
        """Store a line in the run's log. Nobody is notified."""
        if (word := getattr(level, "value", level) or "INFO") not in _LEVELS:
            raise ValueError(f"wandb.alert: level must be one of {[*_LEVELS]}, got {level!r}.")
        if run := self._storing("wandb.alert()"):
            run.add_line(_LEVELS[word], "wandb.alert", f"{title}: {text}")

    def watch(
        self,
        models: Any,
        criterion: Any = None,
        log: str | None = "gradients",
        log_freq: int = 1000,
        idx: int | None = None,
        log_graph: bool = False,
    ) -> None:
        """Store the layers' statistics with the first `log` after each `log_freq` batches."""
        if log_graph:
            self.warn("graph", "wandb.watch: steplog has no counterpart of log_graph.")
        if self._storing("wandb.watch()"):
            self._watched.add(models, log, log_freq, idx)

    def unwatch(self, models: Any = None) -> None:
        self._watched.remove(models)

    def finish(self, exit_code: int | None = None, quiet: bool | None = None) -> None:
        """The run has failed if `exit_code` is not 0, or else if an exception is on its way."""
        raised = self.stored.raised() if self.stored else None
        if exit_code is None:
            self._end(raised)
        else:
            failure = raised or SystemExit(f"wandb.finish(exit_code={exit_code})")
            self._end(failure if exit_code else None)

    def _end(self, error: BaseException | None) -> None:
        self.is_finished = True
        self._watched.remove()
        if self._on_finish is not None:
            self._on_finish(self)
        if self.stored is not None:
            self.stored.end(error)

    def __getattr__(self, name: str) -> Any:
        if name not in ABSENT:
            raise AttributeError(f"steplog's stand-in for a W&B run has no attribute {name!r}")
        return absent(name, ABSENT[name], self.warn)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a model that holds its run goes on logging to it."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"dir": self.dir, "_is_copy": not self.disabled}
        return WandbRun, (self._wishes, dict(self.config)), state

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._end(error)

    def __repr__(self) -> str:
        return f"<wandb run {self.name!r}, {'disabled' if self.disabled else f'in {self.dir}'}>"


def _flat(data: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Nested keys are joined with dots, as W&B does."""
    if depth > _MAX_DEPTH:
        raise ValueError(f"wandb.log: dicts may be nested {_MAX_DEPTH} deep. Flatten {prefix:.60}")
    for key, value in data.items():
        if type(value) is not float and isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value
