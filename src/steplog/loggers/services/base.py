"""What the loggers of tracking services share.

Invariants:
- One run folder is one remote run in each place that it goes to. A small file in the folder lists
  them, so that a later attempt and `steplog sync` find them again. It names no server: a folder
  from elsewhere must not decide where credentials are sent.
- `setup` only remembers. The remote run opens with the first call on the logger's own thread.
"""

import importlib
import json
from pathlib import Path
from typing import Any, ClassVar

from steplog._base.files import write_whole
from steplog.loggers.builtin import BuiltinLogger


class ServiceLogger(BuiltinLogger, protocol=2):
    _SERVICE: ClassVar[str]
    _CURE = "`steplog sync` can send what it missed."

    def __init__(self, **texts: object) -> None:
        super().__init__()
        for name, value in texts.items():
            if value is not None and not isinstance(value, str):
                raise TypeError(f"{self._who}: {name} must be a str or None, got {value!r:.60}.")
        _ = self._library  # A missing one raises now.
        self._source: Any = None
        self._folder: Path | None = None
        #: In a sync, where there is no run to ask.
        self._stored_name: str | None = None
        self._stored_config: dict[str, Any] | None = None

    @property
    def _library(self) -> Any:
        """The client, whose extra has the same name. Not kept, as a module cannot be pickled."""
        try:
            return importlib.import_module(name := self._SERVICE)
        except ModuleNotFoundError as error:
            if error.name != name:
                raise
            message = f"{self._who} needs {name}. Install it with: pip install 'steplog[{name}]'"
            raise ModuleNotFoundError(message, name=name) from None

    def setup(self, trainer: Any) -> None:
        self._source = getattr(trainer, "run", trainer)
        self._folder = Path(trainer.model_dir)

    def _config(self) -> dict[str, Any] | None:
        """The run's config: a new object after each change."""
        return getattr(self._source, "_config", self._stored_config)

    def _run_name(self, default: str | None = None) -> str | None:
        folder = self._folder.name if self._folder else None
        return getattr(self._source, "_name", self._stored_name) or default or folder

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


def _is_address(entry: object) -> bool:
    return (
        isinstance(entry, dict)
        and "id" in entry
        and all(isinstance(value, str) for value in entry.values())
    )
