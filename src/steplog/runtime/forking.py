"""The checks of `Run(parent=...)`, on the user's thread. They read manifests, and no series.

Only the ranks on rank 0's node make them, since the others may not see its disks.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from steplog._base import threads
from steplog.ranks.launchers import find_placement, local_rank
from steplog.runtime.plan import Plan
from steplog.runtime.worker.outlet import Outlet
from steplog.store.format import roles
from steplog.store.format.files import open_folder, without_password
from steplog.store.format.schema import WRITER, NewerFormatError, Origin, attempts_in, read_manifest
from steplog.store.read.snapshot import Snapshot
from steplog.store.write.forks import parents


class Fork:
    """Making it raises unless the run's folder is a fork of that parent, or can become one."""

    def __init__(self, plan: Plan, warn: Callable[[str], None]) -> None:
        assert plan.target is not None
        self._warn = warn
        self._plan, self._dir, given = plan, str(plan.target.dir), plan.target.parent
        if plan.target.attached is not None:
            raise ValueError("attach: an attach has no parent. Pass parent= to the trainer's Run.")
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"Run: parent must be a folder, a URL or None, got {given!r:.60}.")
        if given == "":  # as from an unset shell variable
            raise ValueError("Run: parent must not be empty. Pass a run's folder, or None.")
        #: The parent's folder or URL, with any password.
        self.where = str(open_folder(given))
        self.origin = Origin(parents.shown(self.where))
        self.is_loaded = False
        self._resumed: Snapshot | None = None  # The fork as it was found, if it existed.
        placement = None if plan.local else find_placement()
        self._checks = placement is None or local_rank(placement) == placement.rank
        for own in filter(None, (self._dir, plan.target.mirror)):
            if _place(own) == _place(self.where):
                raise ValueError(
                    f"Run: parent={self.origin.path!r} is this run's own folder or mirror. Give "
                    "the fork a new one, or leave out parent= to resume."
                )
        if self._checks:
            self._take_up(plan.target.mirror)

    def load(self, step: int) -> None:
        """Fix the fork's step, unless an earlier load has. If this raises, nothing has changed."""
        if self._checks and self.origin.step is None:
            self.origin = parents.origin_at(self._parent_at(step), step)
        own, self._resumed, self.is_loaded = self._resumed, None, True
        with suppress(OSError):
            if own is not None and not parents.may_have_reached(own, step, self._plan.log_every):
                self._warn(
                    f"This fork left its parent at step {self.origin.step:,} and has reached step "
                    f"{parents.reach(own):,}, so it lacks the steps from there to the loaded "
                    f"{step:,}. To fork at another step, use a new folder."
                )

    def tell(self, outlet: Outlet) -> None:
        """Have the fork recorded and its history copied, once its step is known."""
        if self.origin.step is not None:
            outlet.set_parent(self.origin)
            outlet.copy_history(self.origin, self.where)

    def before_step(self) -> None:
        if not self.is_loaded:
            raise RuntimeError(
                f"run.step(): this run is a fork of {self.origin.path}, and has not been told at "
                "which step to go on. First call run.load_state_dict(state) with a checkpoint's "
                "state, or run.rewind(step), on every rank."
            )

    def _take_up(self, mirror: str | None) -> None:
        """A fork that has been made needs its parent no more. A new machine has only the mirror."""
        own: list[Snapshot] = []

        def look(where: str) -> None:
            with suppress(Exception):  # The store and the mirror report their faults.
                own.extend(filter(None, [parents.look(where)]))

        look(self._dir)
        is_known = any(roles.origin(run.manifests) for run in own)
        if mirror and not is_known and (thread := threads.start("look", lambda: look(mirror))):
            thread.join(self._plan.settings.patience)
        for run in list(own):
            if (origin := roles.origin(run.manifests)) is not None:
                self._check_same(origin)
                self.origin, self._resumed = origin, run
                return
        for run in list(own):
            trainers = roles.trainers(run.manifests)
            if any((m.start or m.role == WRITER) and m.parent is None for m in trainers):
                raise ValueError(
                    f"Run: {without_password(run.path)} already holds a run that is not a fork. "
                    "Give the fork a new folder and mirror, or leave out parent= to resume."
                )
        self._parent("Run")

    def _check_same(self, origin: Origin) -> None:
        if _place(origin.path) == _place(self.origin.path):
            return
        with suppress(Exception):
            if (run := parents.look(self.where)) and parents.is_parent(run, origin):
                return
        raise ValueError(
            f"Run: {self._dir} is a fork of {origin.path}, got parent={self.origin.path!r}. Pass "
            "that parent to resume it, or give the new fork a folder of its own."
        )

    def _parent(self, call: str) -> Snapshot:
        try:
            run = parents.look(self.where)
        except NewerFormatError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            why = without_password(f"{type(error).__name__}: {error}")
            raise OSError(f"{call}: cannot read the parent {self.origin.path} ({why}).") from error
        if run is None:
            raise FileNotFoundError(
                f"{call}: there is no run in the parent {self.origin.path}. Pass the folder or URL "
                "that holds attempt-0001. Another tool's log needs `steplog import` first."
            )
        return run

    def _parent_at(self, step: int) -> Snapshot:
        """A live run's mirror may be a round behind its checkpoint."""
        call, settings = f"Cannot fork at step {step:,}", self._plan.settings
        until = time.monotonic() + settings.mirror_every + settings.mirror_start
        while not parents.may_have_reached(run := self._parent(call), step, self._plan.log_every):
            is_live = run.status == "running"
            if not (is_live and "://" in self.where and time.monotonic() < until):
                raise ValueError(
                    f"{call}: the parent {self.origin.path} has only reached step "
                    f"{parents.reach(run):,}{' so far' * is_live}. Load a checkpoint that it saved "
                    "up to there, or pass the run that saved this one as parent=."
                )
            time.sleep(settings.mirror_retry * 4)
        return run


def cut_off(dir: Path) -> Origin | None:
    """The origin of a fork that lacks its history. Other runs cost about one manifest."""
    with suppress(OSError, ValueError):
        for _, name in attempts_in(os.listdir(dir)):
            with suppress(FileNotFoundError):
                if (manifest := read_manifest(dir / name)).start or manifest.parent:
                    run = manifest.parent and not manifest.inherited and parents.look(str(dir))
                    return roles.origin(run.manifests) if run else None
    return None


def _place(where: str) -> str:
    """The same for all spellings of one folder or URL."""
    path = where.removeprefix("file://")
    return without_password(path).rstrip("/") if "://" in path else os.path.realpath(path)
