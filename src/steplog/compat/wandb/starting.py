"""What `wandb.init` is asked for, and the folder that this means."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import os
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from steplog.compat.wandb.errors import UsageError
from steplog.store.format.paths import default_root
from steplog.store.format.schema import attempts_in

#: In a project's folder: the id of the last run that was opened with `resume="auto"`.
_AUTO = ".resume"
_RESUMES = {True: "auto", False: None, "true": "auto", "false": None}
_MODES = ("online", "offline", "shared", "disabled", "dryrun", "run")
#: W&B's settings, and so its variables, have other names for these.
_SETTINGS = {name: f"run_{name}" for name in ("id", "name", "notes", "tags", "group", "job_type")}
_VARIABLES = {"id": "RUN_ID", "group": "RUN_GROUP"}


def generate_id(length: int = 8) -> str:
    """Not by the `random` module: training scripts seed it alike."""
    return "".join("abcdefghijklmnopqrstuvwxyz0123456789"[n % 36] for n in os.urandom(length))


@dataclass
class Wishes:
    """Each is `init`'s argument, or else from its `settings`, or else from the environment."""

    entity: str | None = None
    project: str | None = None
    id: str | None = None
    name: str | None = None
    notes: str | None = None
    tags: Any = None
    group: str | None = None
    job_type: str | None = None
    mode: str | None = None
    resume: Any = None
    resume_from: str | None = None
    fork_from: str | None = None
    console: str | None = None
    silent: Any = None
    #: From `resume_from` or `fork_from`.
    rewind_to: int | None = field(default=None, init=False)
    parent_id: str | None = field(default=None, init=False)
    parent: Path | None = field(default=None, init=False)

    def complete(self, settings: dict[str, Any]) -> None:
        for name in (each.name for each in fields(self) if each.init):
            variable = os.environ.get(f"WANDB_{_VARIABLES.get(name, name.upper())}") or None
            if name == "tags" and variable:
                variable = variable.split(",")  # type: ignore[assignment]
            found = getattr(self, name), settings.get(_SETTINGS.get(name, name)), variable
            setattr(self, name, next((each for each in found if each is not None), None))
        if self.mode is None and _is_true(os.environ.get("WANDB_DISABLED")):
            self.mode = "disabled"
        self.silent, self.resume = _is_true(self.silent), _RESUMES.get(self.resume, self.resume)
        _check("mode", self.mode, _MODES)
        _check("resume", self.resume, ("allow", "must", "never", "auto"))
        if self.resume_from is not None:
            self.id, self.rewind_to = _moment("resume_from", self.resume_from)
            self.resume = "must"
        if self.fork_from is not None:
            if self.resume:
                raise UsageError("wandb.init: pass only one of fork_from, resume and resume_from.")
            self.parent_id, self.rewind_to = _moment("fork_from", self.fork_from)


def _moment(argument: str, text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(.+)\?_step=(\d+)", text)):
        raise UsageError(f'wandb.init: {argument} must be like "ID?_step=9", got {text!r}.')
    return match[1], int(match[2])


def _is_true(value: object) -> bool:
    return str(value).lower() in ("true", "1", "yes")


def _check(argument: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        raise UsageError(f"wandb.init: {argument} must be one of {choices[:4]}, got {value!r}.")


def _part(text: object) -> str:
    """A folder's name. Different texts give different ones, and none leads elsewhere."""
    given = str(text)
    name = re.sub(r"[^\w.+=,@ -]", "-", given)[:60].strip(". ")
    if name == given and not attempts_in([name]):
        return name
    return f"{name}-{hashlib.sha256(given.encode(errors='replace')).hexdigest()[:6]}x"


def _holds_run(folder: Path) -> bool:
    try:
        return bool(attempts_in(os.listdir(folder)))
    except OSError:
        return False


def choose_folder(wishes: Wishes, dir: str | os.PathLike[str] | None) -> tuple[Path, bool]:
    """Settle the id. Return ROOT/project/[group/][job_type/]id, and whether its run is resumed."""
    root = os.path.join(dir, "runs") if dir else default_root()
    project = Path(os.path.expanduser(root), _part(wishes.project or "uncategorized")).absolute()
    if wishes.resume == "auto":
        wishes.id = _auto_id(project, wishes.id)
    if wishes.parent_id is not None:
        wishes.parent = _find(project, wishes.parent_id)
        if wishes.parent is None:
            raise UsageError(
                f"wandb.init: cannot fork, since {project} has no run with the id "
                f"{wishes.parent_id!r}. Pass the project and id of one."
            )
    known = _find(project, wishes.id) if wishes.id else None
    if known is None and wishes.resume == "must":
        raise UsageError(
            f'wandb.init: resume is "must", but {project} has no run with the id {wishes.id!r}. '
            'Pass the project and id of one, or resume="allow".'
        )
    if known is not None and wishes.resume == "never":
        raise UsageError(f'wandb.init: resume is "never", but {known} has this id. Pass another.')
    wishes.id = wishes.id or generate_id()
    parts = filter(None, (wishes.group, wishes.job_type, wishes.id))
    return known or project.joinpath(*map(_part, parts)), bool(known and wishes.resume)


def _find(project: Path, id: str) -> Path | None:
    patterns = (f"{'*/' * depth}{glob.escape(_part(id))}" for depth in range(3))
    return next((f for each in patterns for f in sorted(project.glob(each)) if _holds_run(f)), None)


def _auto_id(project: Path, id: str | None) -> str:
    """Without an id, go on with the last such run, unless it finished."""
    from steplog.reading import open_run

    with contextlib.suppress(OSError, ValueError):
        if not id and (folder := _find(project, last := (project / _AUTO).read_text("utf-8"))):
            id = None if open_run(folder).status == "finished" else last
    id = id or generate_id()
    with contextlib.suppress(OSError):  # The store reports a disk that cannot be written.
        project.mkdir(parents=True, exist_ok=True)
        (project / _AUTO).write_text(id, "utf-8")
    return id
