"""What a session is asked to be, once the arguments have been checked."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from steplog._base.settings import DEFAULT, Settings
from steplog.loggers import Callback
from steplog.store.format.schema import Attachment


class Config(NamedTuple):
    """A run's config, masked, when `update_config` last set each key, and its tags and notes."""

    values: dict[str, Any]
    updated: dict[str, float]
    tags: list[str] | None = None
    notes: str | None = None


class Target(msgspec.Struct, frozen=True):
    """Where a run's rows go."""

    dir: Path
    #: The caller named no folder, so rank 0's `dir` counts and the others have to be told it.
    chosen: bool
    name: str | None
    mirror: str | None
    append: bool
    callbacks: list[Callback]
    #: What the callbacks' hooks are given.
    run: Any
    #: It neither closes this process's other runs in the folder, nor is closed by them.
    shares_folder: bool = False
    attached: Attachment | None = None
    #: The folder or URL of the run to fork.
    parent: str | os.PathLike[str] | None = None
    #: The health checks see its rows, so readers need not look through them.
    judged: bool = False


class Plan(msgspec.Struct, frozen=True):
    #: None for the groups that are entered without a run.
    target: Target | None
    local: bool
    log_every: int = 1
    timeout: float = 600.0
    settings: Settings = DEFAULT
