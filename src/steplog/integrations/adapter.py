"""What the framework adapters share: a run that follows somebody else's training loop.

- Every rank opens the run, steps it and loads its state. Any of them may save the state.
- A framework's own logs are finished values, so they are written, under a prefix that keeps them
  apart from the names of `log_*` calls.
- Nothing that a framework logs or saves raises here: the user did not make that call.
- A copy never writes to the original's run.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from steplog._base import notices
from steplog.merging.ledger import checkpoint
from steplog.merging.ledger.catalog import Catalog
from steplog.merging.ledger.windows import Moment, Windows
from steplog.recording import groups, hosting
from steplog.recording.config import as_config
from steplog.recording.run import Run

_IMPORTED = time.time_ns()


def _this_process() -> tuple[int, int]:
    return os.getpid(), _IMPORTED  # Each start of a container may give the same pid.


class Adapter:
    """Opens a run on demand, and again if it has been closed."""

    # These start on the class, since a callback pickled by an earlier version lacks them.
    #: The step of the weights that are being evaluated. None in training.
    weights_step: int | None = None
    _copied_in: tuple[int, int] | None = None
    _lost_loggers = False

    def __init__(
        self, call: str, dir: str | os.PathLike[str] | None, prefix: str, options: dict[str, Any]
    ) -> None:
        if not isinstance(prefix, str):
            raise TypeError(f'{call}: prefix must be a str, got {prefix!r:.60}. Pass "" for none.')
        if dir is not None and not isinstance(dir, str | os.PathLike):
            raise TypeError(
                f"{call}: dir must be a path or None, got {dir!r:.60}. This call opens the run, "
                "and takes the arguments of Run."
            )
        try:
            inspect.signature(Run).bind(dir, **options)
        except TypeError as error:
            raise TypeError(f"{call}: {error}. It takes prefix and the arguments of Run.") from None
        self.dir = dir
        self.options = options
        self.run: Run | None = None
        #: Whether the open run has taken a step, and whether its state is `evaluate_at`'s.
        self._stepped = self._emptied = False
        self._earlier: Run | None = None
        self._prefix = prefix
        self._config = as_config(options.get("config"), call)

    def __getstate__(self) -> dict[str, Any]:
        # A run belongs to the process that opened it, and so do the loggers that it has used.
        state = self.__dict__ | {"options": self.options | {"config": self._config}}
        if self.run is not None:
            state |= {"run": None, "_earlier": None, "_copied_in": _this_process()}
            state["_lost_loggers"] = bool(self.options.get("loggers"))
            state["options"]["loggers"] = []
        return state

    @property
    def is_copy(self) -> bool:
        """Whether this was copied from an adapter that had opened its run in this process."""
        return self._copied_in == _this_process()

    @property
    def step(self) -> int:
        """The step to which a finished value belongs."""
        if self.weights_step is not None:
            return self.weights_step
        return self.run.global_step if self.run else 0

    @property
    def live(self) -> Run | None:
        """The run, if it is open in this process."""
        return self.run if self.run is not None and hosting.is_open(self.run) else None

    def open(self) -> Run:
        """Return the run, open and current: another trainer may have opened one since."""
        if (run := self.live) is None:
            earlier = self._earlier = (
                None if not self.run or hosting.is_inherited(self.run) else self.run
            )
            # A second attempt belongs in the folder that the first one chose.
            if earlier is not None and self.dir is None:
                self.dir = hosting.known_folder(earlier)
            run = self.run = Run(self.dir, **self.options)
            self._stepped = self._emptied = False
            if self._lost_loggers:
                self.warn("loggers", "Loggers that were in use are not pickled, so get no rows.")
        else:
            hosting.make_current(run)
        return run

    def fail(self, error: BaseException) -> None:
        if (run := self.live) is not None:
            run.__exit__(type(error), error, error.__traceback__)

    def warn(self, cause: str, message: str) -> None:
        if self.run is None:
            notices.warn(message)
        else:
            hosting.warn(self.run, cause, message)

    def advance(self, step: int) -> None:
        """End the steps up to the framework's `step`. During accumulation there are none."""
        if (run := self.live) is not None and step > run.global_step:
            run.step(to=step)
            self._stepped, self.weights_step = True, None

    def evaluate_at(self, step: int | None) -> None:
        """Have evaluations stored at the `step` of the weights. None means the run's step.

        A run that has not trained also moves there. Its state is an empty one, since `rewind` would
        warn of totals that nobody has lost.
        """
        run = self.open()
        self.weights_step = step
        if not self._stepped and step is not None and step != run.global_step:
            empty = Windows(Catalog(self.warn), now=Moment(step), start=Moment(step))
            run.load_state_dict({"step": step, "meters": checkpoint.dump(empty)})
            self._emptied = True

    @contextlib.contextmanager
    def evaluation(self, name: str) -> Iterator[None]:
        """A group that is stored at the step of the weights, as are the groups inside it."""
        token = groups.stored_at.set(self.weights_step)
        try:
            with groups.group(name):
                yield
        finally:
            groups.stored_at.reset(token)

    def train_from(self, step: int) -> bool:
        """Bring the run to `step`, where training begins, and say whether it was elsewhere."""
        if moves := self.open().global_step != step or self._emptied:
            self.restore(None, step)
        return moves

    def configure(self, config: Any) -> None:
        """Store a framework's settings. Those that the user gave for the run win."""
        if (run := self.live) is not None:
            try:
                hosting.add_config(run, as_config(config, "config") | self._config)
            except (TypeError, ValueError) as error:
                self.warn("config", f"The framework's settings are not stored: {error}")

    def write(self, logs: Mapping[str, Any], step: int) -> dict[str, Any]:
        """Store a framework's logs, and return those that the run took."""
        if (run := self.live) is None:
            self.warn(
                "closed", "The run is closed, so the framework's further logs are not stored."
            )
            return {}
        row = flat(logs)
        try:
            run.write({self._prefix + name: value for name, value in row.items()}, step)
        except (TypeError, ValueError):
            for name in list(row):  # One refused item has kept all of them out.
                try:
                    run.write({self._prefix + name: row[name]}, step)
                except (TypeError, ValueError) as error:
                    del row[name]
                    self.warn(f"log {name}", f"A log of the framework's is not stored: {error}")
        return row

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
        self._emptied, self.weights_step = False, None
        if state is None and step:
            state = self._earlier_state(step)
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

    def _earlier_state(self, step: int) -> dict[str, Any] | None:
        """The closed run's state, if it ended at `step`: training goes on after Ctrl-C."""
        with contextlib.suppress(RuntimeError):
            if self._earlier is not None and (state := self._earlier.state_dict())["step"] == step:
                return state
        return None


def flat(logs: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested logs under names joined by slashes, without those that are None."""
    row: dict[str, Any] = {}
    for name, value in logs.items():
        if isinstance(value, Mapping):
            row |= flat(value, f"{prefix}{name}/")
        elif value is not None:
            row[f"{prefix}{name}"] = value
    return row
