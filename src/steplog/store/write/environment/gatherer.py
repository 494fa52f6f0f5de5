"""Gathers a run's environment once, on a thread of its own, and gives it to each attempt.

Each part is stored as soon as it is known, so a program that hangs costs only its own part.
"""

from __future__ import annotations

import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from steplog._base import threads
from steplog._base.escaping import encodable
from steplog._base.settings import Settings
from steplog.store.format.environment import DIFF, Checkout, Environment, facts_name
from steplog.store.format.schema import pack_config
from steplog.store.write.environment import facts
from steplog.store.write.environment.edits import variables_for_git, with_edits
from steplog.store.write.environment.programs import Shell
from steplog.store.write.git import checked_out, repository_around

_HEAD_START = 0.1  # Seconds in which the opening and the first rows have the GIL to themselves.
_STOPPING = 0.25  # Seconds that the thread gets to stop a program and hand over what it has.

AddFile = Callable[[str, bytes], None]


class Gatherer:
    """What the script may change later, such as its working directory, is noted at once."""

    def __init__(self, settings: Settings, warn: Callable[[str], None]) -> None:
        self._settings, self._warn = settings, warn
        self._lock = threading.Lock()
        self._files: dict[str, bytes] = {}
        self._takers: list[AddFile] = []
        self._closing, self._done = threads.Flag(), threads.Flag()
        #: The seconds that the programs may take, and the monotonic time at which they started.
        self._allowed, self._since = settings.git_timeout, time.monotonic()
        if os.environ.get("STEPLOG_ENVIRONMENT", "").lower() in ("0", "false", "no", "off"):
            self._done.set()
            return
        cwd = None
        with suppress(OSError):  # It may have been deleted.
            cwd = os.getcwd()
        known = Environment(list(map(str, sys.argv)), cwd, job=facts.job_id())
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        folders = [os.path.join(cwd or "", str(folder)) for folder in sys.path]
        self._shell = Shell(variables_for_git(), self._is_late)
        self._opener = threading.get_ident()
        threads.start("environment", lambda: self._run(known, script, folders))

    def store_with(self, add_file: AddFile) -> None:
        """Give an attempt the files so far, and those to come."""
        with self._lock:
            for name, data in self._files.items():
                add_file(name, data)
            self._takers = [*self._takers[-7:], add_file]

    def finish(self, most: float) -> None:
        """For the thread that closes. Only a run that has just opened has anything to wait for."""
        self._allowed = min(self._allowed, self._settings.git_patience, most)
        self._closing.set()
        if not self._done.wait(self._allowed + _STOPPING):
            self._allowed = 0

    def _is_late(self) -> bool:
        return time.monotonic() - self._since >= self._allowed

    def _run(self, known: Environment, script: str | None, folders: list[str]) -> None:
        if has_thread := threading.get_ident() != self._opener:
            self._closing.wait(_HEAD_START)
        else:  # None could be started, so the opening waits for this.
            self._allowed = min(self._allowed, self._settings.git_patience)
        try:
            self._store(1, _completed(known, script, folders))
            self._since = time.monotonic()
            if known.git is not None:
                self._store_edits(known.git)
            if gpus := facts.nvidia_gpus(self._shell):
                self._store(3, {"hardware": known.hardware | gpus})
        except Exception as error:
            self._warn(
                f"Cannot gather the run's environment ({error!r}). Some of it is not stored."
            )
        finally:
            if has_thread and self._shell.is_open:
                self._closing.wait()  # The script may be in `os.wait()`, which its end would end.
            self._shell.close()
            self._done.set()

    def _store_edits(self, git: Checkout) -> None:
        try:
            git = with_edits(git, self._shell)
        except TimeoutError:
            git.note = (
                f"Git gave no diff: it was stopped after {time.monotonic() - self._since:.1f} s."
            )
        if git.diff:
            self._add(DIFF, encodable(git.diff).encode())
        self._store(2, {"git": msgspec.structs.replace(git, diff=None)})

    def _store(self, number: int, part: Any) -> None:
        plain = pack_config(msgspec.to_builtins(part))[0]
        self._add(facts_name(number), msgspec.json.format(msgspec.json.encode(plain)) + b"\n")

    def _add(self, name: str, data: bytes) -> None:
        with self._lock:
            self._files[name] = data
            for add_file in self._takers:
                add_file(name, data)


def _completed(known: Environment, script: str | None, folders: list[str]) -> Environment:
    """Fill in all that needs no other program."""
    known.argv, is_whole = facts.arguments(known.argv)
    if not is_whole:
        known.cut.append(f"The arguments are cut after the first {len(known.argv):,}.")
    packages = facts.packages(folders)
    if len(packages) > facts.MOST_PACKAGES:
        known.cut.append(f"The packages are cut after the first {facts.MOST_PACKAGES:,}.")
    known.packages = dict(list(packages.items())[: facts.MOST_PACKAGES])
    known.python, known.hardware = platform.python_version(), facts.hardware()
    if root := _repository(known.cwd, script):
        known.git = Checkout(str(root), *checked_out(root), note="Git has not given its diff.")
    return known


def _repository(cwd: str | None, script: str | None) -> Path | None:
    """The working directory's, or else the script's, unless that is an installed one."""
    if cwd and (root := repository_around(Path(cwd))):
        return root
    if not script or not os.path.isabs(script):
        return None
    is_installed = Path(script).is_relative_to(sys.prefix) or "-packages" in script
    return None if is_installed else repository_around(Path(script).parent)
