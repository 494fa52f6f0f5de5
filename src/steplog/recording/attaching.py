"""`attach`: a run for a process beside the trainer, such as an actor or an evaluation job."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from steplog._base import threads
from steplog._base.notices import warn
from steplog._base.settings import DEFAULT
from steplog.recording.compile.registry import shield
from steplog.recording.compile.tracing import outside_graph
from steplog.recording.run import Run
from steplog.runtime import process, scope
from steplog.runtime.names import check_name, named, quoted
from steplog.store.format.paths import check_run_dir
from steplog.store.format.schema import Attachment

_LONGEST_NAME = 200
#: Those of this process, and perhaps of the parent that it was forked from.
_attaches: weakref.WeakSet[_AttachedRun] = weakref.WeakSet()


class _AttachedRun(Run):
    """A local run that is a side job, whatever it finds and does."""

    def __init__(self, dir: Path, attached: Attachment, options: dict[str, Any]) -> None:
        self._attached, self._prefix = attached, attached.name
        #: Until an unnamed one steps or rewinds, it stands at the trainer's step.
        self._trainers_step = 0 if self._prefix else attached.step
        self._is_current = True
        #: The step of the last `write` that named none, and the names written so.
        self._written: tuple[int | None, set[str]] = None, set()
        super().__init__(dir, **options)
        if self._prefix and attached.step:
            self._session.restart(attached.step, None)

    def _make_current(self) -> None:
        shield()
        self._is_current = scope.open_attach(self._session)

    def _configure(self, config: Any, call: str, *, overrides: bool = False) -> None:
        if overrides:
            super()._configure(config, call, overrides=True)
        elif config is not None:
            self._session.notices.tell(
                "attach: the config is ignored, since a run has its trainer's. To add keys to "
                "that, call update_config."
            )

    @property
    def global_step(self) -> int:
        """The number of the last finished step: its name's own, or else the trainer's."""
        session = self._session
        return session.step if session.step or session.waiters.era else self._trainers_step

    @outside_graph
    def write(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Store finished values at `step` or `global_step`."""
        super().write(metrics, step)
        if step is None:
            at, names = self._written if self._written[0] == self.global_step else (None, set())
            if again := names.intersection(metrics):
                self._session.notices.say(
                    "written again",
                    f"attach: {quoted(min(again))} was written twice at step {at:,}, and only the "
                    "last value shows. Call step() between the two, or pass step=.",
                )
            self._written = self.global_step, names.union(metrics)

    @outside_graph
    def step(self, to: int | None = None) -> None:
        """End a step. `to` jumps forward to that number."""
        session = self._session
        if not self._is_current and not session.book.claims and not session.closed:
            session.notices.say(
                "not current",
                "attach: this step is empty, since log_* calls on the thread of an open Run go to "
                "that Run. Use write(), or call attach on another thread.",
            )
        if (
            not self._prefix
            and not session.step
            and session.visits.counts
            and to != self.global_step
        ):
            session.notices.say(
                "early group",
                f"attach: the groups so far are stored at step {self.global_step:,}, since a group "
                "belongs to the last step that has ended. Call step(to=n) before the group.",
            )
        if to is None and not self._prefix and not session.closed:
            session.notices.say(
                "unnamed step",
                "attach: without a name the steps are the trainer's, so step() may overwrite what "
                "another process logs. Pass to=, or give attach a name for steps of its own.",
            )
            to = self.global_step + 1
        super().step(to)


def attach(dir: str | os.PathLike[str], name: str | None = None, **options: Any) -> Run:
    """Open the run in `dir` from a process that is not one of its ranks.

    It works before, during and after training. It hides nothing, leaves the trainer's status and
    curves alone, and closes no open `Run`.

    Args:
        dir: The trainer's folder.
        name: Its series are stored as `<name>/<series>`, with a step counter that goes on from
            that name's last step. Without a name, they are stored at the trainer's steps.
        options: As for `Run`, but `loggers` is empty and `health` false unless given, and
            `config` is ignored.
    """
    folder, name = _checked_dir(dir), _checked_name(name)
    for fixed in ("append", "local"):
        if not options.pop(fixed, True):
            raise ValueError(f"attach: {fixed} is always true. To open a trainer, call Run().")
    options = {"health": False, **options, "append": True, "local": True}
    if options.get("loggers") is None:
        options["loggers"] = []
    if (mirror := options.get("mirror")) is not None:
        from steplog.store.mirror.remote import check_mirror_url

        mirror = check_mirror_url(mirror, folder)
    twins = _open_here(folder, name)
    step = max([_stored_step(folder, mirror, name), *(twin.global_step for twin in twins)])
    run = _AttachedRun(folder, Attachment(name, step, mirror is not None), options)
    with process.lock:
        _attaches.add(run)
    if twins:
        run._session.notices.tell(
            f"attach: {quoted(name)} is still open in this process. If both go on, they overwrite "
            "each other's steps. Close the first, or give each a name of its own."
        )
    return run


def _checked_dir(dir: object) -> Path:
    if not isinstance(dir, str | os.PathLike):
        raise TypeError(f"attach: dir must be a path, got {dir!r:.60}. Pass run.model_dir.")
    if dir == "":  # as from an unset shell variable
        raise ValueError("attach: dir must not be empty. Pass the trainer's run.model_dir.")
    check_run_dir(dir)
    return Path(os.path.abspath(os.path.expanduser(dir)))


def _checked_name(name: object) -> str | None:
    if name is None:
        return None
    cure = 'Pass one such as "actor/3".'
    if not isinstance(name, str):
        raise TypeError(f"attach: name must be a str or None, got {name!r:.60}. {cure}")
    if not all(name.split("/")) or len(name) > _LONGEST_NAME:
        raise ValueError(
            f"attach: a name has 1 to {_LONGEST_NAME} characters, and no empty part before or "
            f"after a slash, got {quoted(name)}. {cure}"
        )
    try:
        return check_name(name)
    except ValueError as error:
        raise named(error, "attach", name) from None


def _open_here(folder: Path, name: str | None) -> list[_AttachedRun]:
    """This process's open attaches of that name."""
    with process.lock:
        alike = [run for run in _attaches if name and run._prefix == name]
    real = os.path.realpath(folder)
    return [run for run in alike if not run._session.closed and os.path.realpath(run._dir) == real]


def _stored_step(folder: Path, mirror: str | None, name: str | None) -> int:
    """The last step of that name, or the trainer's. A new machine has it only on the mirror."""
    from steplog.store.format.files import without_password
    from steplog.store.read.counters import last_step

    found: list[int | None] = []

    def complain(where: str, why: str) -> None:
        risk = "so it starts at step 0, and may overwrite earlier steps"
        warn(without_password(f"attach: cannot read the last step in {where} ({why}), {risk}."))

    def look(where: str) -> None:
        try:
            found.append(last_step(where, name))
        except Exception as error:  # Each file system has errors of its own.
            complain(where, f"{type(error).__name__}: {error}")

    look(str(folder))
    if mirror is not None and not any(found):
        patience = DEFAULT.patience
        if thread := threads.start("attach", lambda: look(mirror)):
            thread.join(patience)
            if thread.is_alive():
                complain(mirror, f"no answer within {patience:g} s")
    return max([0, *filter(None, found)])
