"""What the loggers of tracking services share.

Invariants:
- One run folder is one remote run. A small file in the folder names it, so that a later attempt
  and `steplog sync` find it again.
- `setup` only remembers. The remote run opens with the first call on the logger's own thread.
"""

import importlib
import json
import os
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from steplog.loggers.base import Logger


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


class ServiceLogger(Logger):
    _SERVICE: ClassVar[str]

    def __init__(self, **texts: object) -> None:
        who = type(self).__name__
        for argument, value in texts.items():
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{who}: {argument} must be a str or None, got {value!r:.60}.")
        self._library = library(self._SERVICE, who)
        self._source: Any = None
        self._folder: Path | None = None

    def setup(self, trainer: Any) -> None:
        self._source = getattr(trainer, "run", trainer)
        self._folder = Path(trainer.model_dir)

    def finalize(self, trainer: Any = None) -> None:
        """End the remote run as finished, unless a `Run` has ended it."""
        self._close()

    @abstractmethod
    def _close(self) -> None:
        """Call `_end("finished")` if a remote run is open."""

    def _config(self) -> dict[str, Any] | None:
        """The run's config: a new object after each change."""
        return getattr(self._source, "_config", None)

    def _run_name(self) -> str | None:
        return getattr(self._source, "_name", None) or (self._folder.name if self._folder else None)

    def _recall(self) -> dict[str, Any]:
        """What `_remember` was last given for this folder."""
        if self._folder is None:
            return {}
        path = self._folder / f"{self._SERVICE}-run.json"
        try:
            known = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            known = None
        if not isinstance(known, dict):
            raise ValueError(f"{path} is damaged. Delete it to start a new remote run.")
        return known

    def _remember(self, **known: str | None) -> None:
        if self._folder is not None and known != self._recall():
            path = self._folder / f"{self._SERVICE}-run.json"
            draft = path.with_suffix(f".{os.getpid()}.tmp")
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(known))
            draft.replace(path)
