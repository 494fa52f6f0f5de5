"""What the loggers of tracking services share.

Invariants:
- One run folder is one remote run in each place that it goes to. A small file in the folder lists
  them, so that a later attempt and `steplog sync` find them again. It names no server: a folder
  from elsewhere must not decide where credentials are sent.
- `setup` only remembers. The remote run opens with the first call on the logger's own thread.
"""

import importlib
import json
import logging
import operator
import time
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from steplog._base.files import write_whole
from steplog.loggers.base import Logger
from steplog.loggers.copying import Copyable
from steplog.loggers.values import plain_row
from steplog.values import Value


def library(service: str, who: str) -> Any:
    """Import a service's client, whose extra has the same name."""
    try:
        return importlib.import_module(service)
    except ModuleNotFoundError as error:
        if error.name != service:
            raise
        raise ModuleNotFoundError(
            f"{who} needs {service}. Install it with: pip install 'steplog[{service}]'",
            name=service,
        ) from None


class ServiceLogger(Copyable, Logger):
    _SERVICE: ClassVar[str]
    _CURE = "`steplog sync` can send what it missed."

    def __init__(self, **texts: object) -> None:
        who = type(self).__name__
        for argument, value in texts.items():
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{who}: {argument} must be a str or None, got {value!r:.60}.")
        library(self._SERVICE, who)
        self._source: Any = None
        self._folder: Path | None = None
        #: When the row that a run is handing over was made. None in a direct call.
        self._row_time: float | None = None
        self._said: set[str] = set()

    @property
    def _library(self) -> Any:
        """Not an attribute, since a module cannot be pickled."""
        return library(self._SERVICE, type(self).__name__)

    def setup(self, trainer: Any) -> None:
        self._source = getattr(trainer, "run", trainer)
        self._folder = Path(trainer.model_dir)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        row = plain_row(type(self).__name__, metrics)
        self._take(row, operator.index(step), self._row_time or time.time())

    def _log_at(self, metrics: dict[str, Any], step: int, wall_time: float) -> None:
        # By way of `log_metrics`, which a subclass may override to filter or rename.
        self._row_time = wall_time
        try:
            self.log_metrics(metrics, step)
        finally:
            self._row_time = None

    @abstractmethod
    def _take(self, row: dict[str, Value], step: int, when: float) -> None:
        """Send the row, or keep it for a batch."""

    def finalize(self, trainer: Any = None) -> None:
        """End the remote run as finished, unless a `Run` has ended it."""
        self._close()

    @abstractmethod
    def _close(self) -> None:
        """Call `_end("finished")` if a remote run is open."""

    def _config(self) -> dict[str, Any] | None:
        """The run's config: a new object after each change."""
        return getattr(self._source, "_config", None)

    def _run_name(self, default: str | None = None) -> str | None:
        folder = self._folder.name if self._folder else None
        return getattr(self._source, "_name", None) or default or folder

    def _recall(self) -> list[dict[str, str]]:
        """The remote runs that `_remember` was given for this folder, the last one first."""
        if self._folder is None:
            return []
        path = self._folder / f"{self._SERVICE}-runs.json"
        try:
            known = json.loads(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except ValueError:
            known = None
        if not isinstance(known, list) or not all(map(_is_address, known)):
            raise ValueError(f"{path} is damaged. Delete it to start a new remote run.")
        return known

    def _remember(self, **fields: str | None) -> None:
        """Put a remote run first, in place of any entry that says only a part of the same."""
        address = {key: value for key, value in fields.items() if value}
        known = self._recall()
        if self._folder is None or known[:1] == [address]:
            return
        others = [each for each in known if not each.items() <= address.items()]
        path = self._folder / f"{self._SERVICE}-runs.json"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps([address, *others]).encode())
        except OSError as error:
            self._say("id", f"cannot write {path} ({error}). A resume may start a new remote run.")

    def _say(self, cause: str, message: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            logging.getLogger("steplog").warning("%s %s", type(self).__name__, message)


def _is_address(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and "id" in entry
        and all(isinstance(value, str) for value in entry.values())
    )
