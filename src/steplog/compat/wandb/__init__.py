"""Stands in for the `wandb` module, and stores steplog runs. See docs/migrating.md."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from steplog._base.notices import general
from steplog.compat import syncing
from steplog.compat.wandb import errors, starting
from steplog.compat.wandb.absent import ABSENT, absent
from steplog.compat.wandb.charts import Plots
from steplog.compat.wandb.configs import WandbConfig, as_items
from steplog.compat.wandb.errors import CommError, Error, UsageError
from steplog.compat.wandb.media import WandbAudio as Audio
from steplog.compat.wandb.media import WandbHistogram as Histogram
from steplog.compat.wandb.media import WandbImage as Image
from steplog.compat.wandb.media import WandbTable as Table
from steplog.compat.wandb.media import WandbVideo as Video
from steplog.compat.wandb.runs import AlertLevel
from steplog.compat.wandb.runs import WandbRun as Run

__all__ = [
    "AlertLevel",
    "Audio",
    "CommError",
    "Config",
    "Error",
    "Histogram",
    "Image",
    "Run",
    "Settings",
    "Table",
    "UsageError",
    "Video",
    "alert",
    "config",
    "define_metric",
    "errors",
    "finish",
    "init",
    "log",
    "login",
    "plot",
    "run",
    "summary",
    "unwatch",
    "util",
    "watch",
]
#: That of the W&B whose behaviour this follows, since scripts compare it with a floor.
__version__ = "0.32.0"
_DEFAULTS = "config-defaults.yaml"


class _BeforeInit:
    """`wandb.config` and `wandb.summary` while there is no run."""

    def __getattr__(self, key: str, value: object = None) -> Any:
        if str(key).startswith("_"):
            raise AttributeError(key)
        raise UsageError(f"There is no run to hold {key!r}. Call wandb.init() first.")

    __getitem__ = __setitem__ = __setattr__ = __getattr__


run: Run | None = None
config: Any = _BeforeInit()
summary: Any = _BeforeInit()
_active: list[Run] = []


def _make_current(new: Run | None) -> None:
    global run, config, summary
    run = new
    config, summary = (new.config, new.summary) if new else (_BeforeInit(), _BeforeInit())


def _forget(finished: Run) -> None:
    _active[:] = [each for each in _active if each is not finished]
    if run is finished:
        _make_current(None)


def _current(call: str) -> Run:
    if run is None:
        raise UsageError(f"There is no run for wandb.{call}(). Call wandb.init() first.")
    return run


def _warn(cause: str, message: str) -> None:
    (general.say if run is None else run.warn)(cause, message)


def init(
    entity: str | None = None,
    project: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    id: str | None = None,
    name: str | None = None,
    notes: str | None = None,
    tags: Any = None,
    config: Any = None,
    config_exclude_keys: list[str] | None = None,
    config_include_keys: list[str] | None = None,
    allow_val_change: bool | None = None,
    group: str | None = None,
    job_type: str | None = None,
    mode: str | None = None,
    force: bool | None = None,
    reinit: bool | str | None = None,
    resume: bool | str | None = None,
    resume_from: str | None = None,
    fork_from: str | None = None,
    save_code: bool | None = None,
    tensorboard: bool | None = None,
    sync_tensorboard: bool | None = None,
    monitor_gym: bool | None = None,
    settings: Any = None,
    anonymous: str | None = None,
    magic: Any = None,
) -> Run:
    """Open a run of this process alone, below `dir/runs`, `$STEPLOG_DIR` or `./runs`."""
    options = as_items(settings)
    reinit = options.get("reinit") if reinit is None else reinit
    wishes = starting.Wishes(
        entity,
        project,
        id,
        name,
        notes,
        tags,
        group,
        job_type,
        mode,
        resume,
        resume_from,
        fork_from,
    )
    wishes.complete(options)
    items = as_items(_DEFAULTS if os.path.isfile(_DEFAULTS) else None)
    for key, value in as_items(None if isinstance(config, _BeforeInit) else config).items():
        if key in (config_include_keys or [key]) and key not in (config_exclude_keys or ()):
            items[key] = value
    if (previous := _make_way(reinit)) is not None:
        return previous

    if wishes.mode == "disabled":
        wishes.id = wishes.id or starting.generate_id()
        new = Run(wishes, items, _forget)
    else:
        folder, resumed = starting.choose_folder(wishes, dir)
        if not wishes.silent:
            with contextlib.suppress(OSError, ValueError):
                print(f"steplog: {'resuming' if resumed else 'storing'} {folder}", file=sys.stderr)
        new = Run(wishes, items, _forget)
        new.open(folder, resumed)
        is_synced = tensorboard or sync_tensorboard or options.get("sync_tensorboard")
        syncing.offer(new.stored, is_asked=bool(is_synced))
        lacking = {"save_code": save_code, "monitor_gym": monitor_gym}
        if given := [key for key, value in lacking.items() if value]:
            new.warn("init", f"wandb.init: steplog has no counterpart of {' or '.join(given)}.")
        _active.append(new)
    if reinit != "create_new":
        _make_current(new)
    return new


def _make_way(reinit: bool | str | None) -> Run | None:
    """Deal with the runs that are open as `reinit` says. Return one that `init` is to return."""
    _active[:] = [each for each in _active if each.is_active]
    if not _active or reinit == "create_new":
        return None
    is_default = reinit in (None, "default")
    if reinit in (True, "finish_previous") or (is_default and "ipykernel" in sys.modules):
        for each in _active[:]:
            each.finish(0)
        return None
    if is_default:
        _active[-1].warn(
            "reinit",
            "wandb.init() was called while a run is open, and returns that run, as W&B does. For "
            'a new one, call wandb.finish() first or pass reinit="finish_previous".',
        )
    return _active[-1]


def log(
    data: Mapping[str, Any], step: Any = None, commit: bool | None = None, sync: bool | None = None
) -> None:
    _current("log").log(data, step, commit)


def define_metric(name: str, *arguments: Any, **options: Any) -> Any:
    return _current("define_metric").define_metric(name, *arguments, **options)


def alert(title: str, text: str, level: Any = None, wait_duration: Any = None) -> None:
    _current("alert").alert(title, text, level, wait_duration)


def watch(models: Any, *arguments: Any, **options: Any) -> None:
    _current("watch").watch(models, *arguments, **options)


def unwatch(models: Any = None) -> None:
    if run is not None:
        run.unwatch(models)


def finish(exit_code: int | None = None, quiet: bool | None = None) -> None:
    if run is not None:
        run.finish(exit_code)


def teardown(exit_code: int | None = None) -> None:
    for each in _active[:]:
        each.finish(exit_code)


def login(*arguments: Any, **options: Any) -> bool:
    """No account is needed."""
    return True


def setup(*arguments: Any, **options: Any) -> None:
    """There is nothing to set up."""


def termlog(string: str = "", *arguments: Any, **options: Any) -> None:
    print(f"wandb: {string}", file=sys.stderr)


def _patch_tensorboard(*arguments: Any, **options: Any) -> None:
    syncing.offer(None if run is None else run.stored, is_asked=True)


Settings, Config = SimpleNamespace, WandbConfig
join, require, termwarn, termerror = finish, setup, termlog, termlog
plot = Plots(_warn)
tensorboard = SimpleNamespace(patch=_patch_tensorboard, unpatch=setup)
util = SimpleNamespace(generate_id=starting.generate_id)
# The longer paths by which scripts name these, as in annotations.
data_types = SimpleNamespace(
    Audio=Audio, Histogram=Histogram, Image=Image, Table=Table, Video=Video
)
wandb_run = SimpleNamespace(Run=Run)
sdk = wandb_sdk = SimpleNamespace(
    wandb_run=wandb_run,
    wandb_config=SimpleNamespace(Config=Config),
    lib=SimpleNamespace(runid=util),
)


def __getattr__(name: str) -> Any:
    if name not in ABSENT:
        raise AttributeError(f"steplog's stand-in for wandb has no attribute {name!r}")
    return absent(name, ABSENT[name], _warn)
