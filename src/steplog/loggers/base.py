"""The hooks of a training loop, and the interface of a back end.

A "trainer" is anything with `model_dir`, `global_step` and `device`; a `Run` is one. It is typed
`Any` so that a subclass may narrow it to its own trainer class.
"""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from steplog._base.notices import Notices
from steplog.values import TYPES, Histogram, Image

#: By name, the steps of a series and its values.
Columns = dict[str, tuple[np.ndarray, np.ndarray]]


class Callback:
    """Hooks that a trainer calls on the training thread. Each does nothing until overridden."""

    def setup(self, trainer: Any) -> None:
        """Called once, before any other hook."""

    def on_fit_start(self, trainer: Any) -> None:
        """Called before the first training batch of a fit."""

    def on_fit_end(self, trainer: Any) -> None:
        """Called when a fit ends without an exception."""

    def on_fit_exception(self, trainer: Any, exception: BaseException) -> None:
        """Called when an exception ends a fit, before it propagates."""

    def on_train_start(self, trainer: Any) -> None:
        """Called when a stretch of training batches begins, also after a validation pass."""

    def on_train_end(self, trainer: Any) -> None:
        """Called when a stretch of training batches ends."""

    def on_train_batch_start(self, trainer: Any, batch: Any, batch_idx: int) -> None:
        """Called before each training batch."""

    def on_train_batch_end(self, trainer: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after each training batch, with what the training step returned."""

    def on_validate_start(self, trainer: Any) -> None:
        """Called before a validation pass."""

    def on_validate_end(self, trainer: Any) -> None:
        """Called after a validation pass."""

    def on_validate_batch_start(self, trainer: Any, batch: Any, batch_idx: int) -> None:
        """Called before each validation batch."""

    def on_validate_batch_end(self, trainer: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Called after each validation batch, with what the validation step returned."""

    def finalize(self, trainer: Any) -> None:
        """Called once, last: release files, connections and threads here."""


def call_hook(callbacks: Iterable[Callback], hook: str, notices: Notices, *arguments: Any) -> None:
    """Call a hook of each. One that raises costs only a warning."""
    for callback in callbacks:
        try:
            getattr(callback, hook)(*arguments)
        except Exception as error:
            who = f"{type(callback).__name__}.{hook}"
            notices.say(
                who,
                f"{who} raised {error!r}, so what it does may be missing. The store and other "
                "loggers are not affected.",
            )


class Logger(Callback, ABC):
    """A back end for rows.

    Under a run, `log_metrics` and `flush` are called in order, on rank 0, on a thread that serves
    this logger alone, so they may block. The hooks still run on the training thread.

    A call that raises a passing `OSError`, such as `ConnectionError` or a full disk, is repeated.
    So a `log_metrics` that raises one must not have kept the row.

    `value_types` and the methods from `log_row` on count only in a class that is declared as
    `class Mine(Logger, protocol=2)`. Any other class may use those names for its own ends.
    """

    #: What it takes besides numbers. A value of another type is left out of its rows.
    value_types: ClassVar[tuple[type, ...]] = (str, Histogram, Image)

    #: Ends a warning about rows that this logger may miss.
    _CURE = ""
    _declarer: ClassVar[type["Logger"]]

    def __init_subclass__(cls, protocol: int = 1, **options: Any) -> None:
        super().__init_subclass__(**options)
        if protocol not in (1, 2):
            raise TypeError(f"{cls.__name__}: protocol must be 1 or 2, got {protocol!r:.60}.")
        if protocol == 2:
            cls._declarer = cls
        # Nor may a default hide the member of a mixin that is listed after `Logger`.
        base = getattr(cls, "_declarer", Logger)
        own = ChainMap(*(dict(vars(each)) for each in cls.__mro__ if each not in base.__mro__))
        for name in own.keys() & vars(Logger).keys() - {"log_metrics", "flush"}:
            if not name.startswith("_") and getattr(cls, name, None) is getattr(base, name):
                setattr(cls, name, own[name])

    @abstractmethod
    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        """Take one row: numbers and values of `value_types`, highest priority first."""

    def flush(self) -> None:
        """Write out whatever is buffered."""

    def log_row(self, metrics: dict[str, Any], step: int, wall_time: float) -> None:
        """Take a row that was made at `wall_time`. It may wait for `end_batch` or `flush`."""
        self.log_metrics(metrics, step)

    def end_batch(self) -> None:
        """The rows that arrived together have been handed over."""

    def restart_after(self, step: int | None) -> None:
        """An attempt takes its first step after `step`, or afresh if None: the old rest is void.

        Called in order with the rows, and never with `append=True`. Rows that the attempt wrote
        before its first step may come before this call, and stand.
        """

    def end_run(self, status: str) -> None:
        """The run is "finished", "failed" or "interrupted". Only a last `flush` follows.

        In a sync it may also be "lost" or "running".
        """

    def begin_sync(self, folder: Path, name: str, config: dict[str, Any]) -> str:
        """Get ready for a stored run, in place of `setup`. Return where it goes, for the user."""
        return str(folder)

    def find_missing(self, series: Columns) -> dict[str, np.ndarray]:
        """Say, by name and for each point, whether the back end lacks it. A sync sends those."""
        return {name: np.ones(len(steps), bool) for name, (steps, _) in series.items()}


def declarer(logger: Logger) -> type[Logger]:
    """The logger's nearest class with `protocol=2`. Look that protocol's members up only here."""
    return getattr(type(logger), "_declarer", Logger)


def refused_types(logger: Logger) -> tuple[type, ...]:
    """The types of value that must not reach it. No class inherits a type beyond the default."""
    declared = declarer(logger)
    limits = (declared, declared if declared is type(logger) else Logger)
    kinds = (each.value_class for each in TYPES.values())
    return tuple(k for k in kinds if not all(issubclass(k, by.value_types) for by in limits))
