"""What the framework adapters share: a run that follows somebody else's training loop.

- Every rank opens the run, steps it and loads its state. Any of them may save the state.
- A framework's own logs are finished values, so they are written, under a prefix that keeps them
  apart from the names of `log_*` calls.
- Nothing that a framework logs or saves raises here: the user did not make that call.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from steplog.recording.config import as_config
from steplog.recording.notices import Notices
from steplog.recording.run import Run


class Adapter:
    """Opens a run on demand, and again if it has been closed."""

    def __init__(
        self, call: str, dir: str | os.PathLike[str] | None, prefix: str, options: dict[str, Any]
    ) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f'{call}: prefix must be a str, got {prefix!r:.60}. Pass "" for none.')
        try:
            inspect.signature(Run).bind(dir, **options)
        except TypeError as error:
            raise TypeError(f"{call}: {error}. It takes prefix and the arguments of Run.") from None
        self.dir = dir
        self.options = options
        self.run: Run | None = None
        self._prefix = prefix
        self._config = as_config(options.get("config"), call)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"run": None}  # A run belongs to the process that opened it.

    @property
    def live(self) -> Run | None:
        """The run, if it is open in this process."""
        return None if self.run is None or self.run._session.closed else self.run

    def open(self) -> Run:
        if (run := self.live) is None:
            # A second attempt belongs in the folder that the first one chose.
            if self.run is not None and self.dir is None and not self.run._session.inherited:
                self.dir = self.run._session.waiters.folder or self.run._dir
            run = self.run = Run(self.dir, **self.options)
        return run

    def fail(self, error: BaseException) -> None:
        if (run := self.live) is not None:
            run.__exit__(type(error), error, error.__traceback__)

    def warn(self, cause: str, message: str) -> None:
        notices = Notices() if self.run is None else self.run._session.notices
        notices.say(cause, message)

    def advance(self, step: int) -> None:
        """End the steps up to the framework's `step`. During accumulation there are none."""
        if (run := self.live) is not None and step > run.global_step:
            run.step(to=step)

    def configure(self, config: Any) -> None:
        """Store a framework's settings. Those that the user gave for the run win."""
        if (run := self.live) is not None:
            try:
                run.update_config(as_config(config, "config") | self._config)
            except (TypeError, ValueError) as error:
                self.warn("config", f"The framework's settings are not stored: {error}")

    def write(self, logs: Mapping[str, Any], step: int | None = None) -> None:
        if (run := self.live) is None:
            self.warn("closed", "The run is closed, so the framework's further logs are not stored.")
            return
        row = {f"{self._prefix}{name}": value for name, value in _flat(logs).items()}
        try:
            run.write(row, step)
        except (TypeError, ValueError):
            for name, value in row.items():  # One refused item has kept all of them out.
                try:
                    run.write({name: value}, step)
                except (TypeError, ValueError) as error:
                    self.warn(f"log {name}", f"A log of the framework's is not stored: {error}")

    def state(self) -> dict[str, Any] | None:
        """Return the run's state, or None: the model's checkpoint must be saved regardless."""
        if self.run is None:
            return None
        try:
            return self.run.state_dict()
        except (RuntimeError, TimeoutError) as error:
            self.warn("save", f"The checkpoint lacks the run's totals and open window: {error}")
            return None

    def restore(self, state: Any, step: int | None) -> None:
        """Go on from a checkpoint's `state`, or failing that from its `step`, if it has one."""
        run = self.open()
        if state is not None:
            try:
                run.load_state_dict(state)
            except (TypeError, ValueError) as error:
                self.warn("load", f"The checkpoint's totals and open window are lost: {error}")
            else:
                if step in (None, run.global_step):
                    return
        if step is not None:
            run.rewind(step)


def _flat(logs: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{name}/")
        elif value is not None:
            flat[f"{prefix}{name}"] = value
    return flat
