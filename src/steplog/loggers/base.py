"""The hooks of a training loop, and the interface of a back end.

A "trainer" is anything with `model_dir`, `global_step` and `device`; a `Run` is one. It is typed
`Any` so that a subclass may narrow it to its own trainer class.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from steplog._base.notices import Notices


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
    """

    #: Ends a warning about rows that this logger may miss.
    _CURE = ""

    @abstractmethod
    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        """Take one row: int, float, str, `Histogram` or `Image` values, highest priority first."""

    def flush(self) -> None:
        """Write out whatever is buffered."""

    def _log_at(self, metrics: dict[str, Any], step: int, wall_time: float) -> None:
        """Take a row that was made at `wall_time`. It may wait for `_after_batch` or `flush`."""
        self.log_metrics(metrics, step)

    def _after_batch(self) -> None:
        """The rows that arrived together have been handed over."""

    def _restart(self, step: int | None) -> None:
        """An attempt takes its first step after `step`, or afresh if None: the old rest is void.

        Called in order with the rows, and never with `append=True`. Rows that the attempt wrote
        before its first step may come before this call, and stand.
        """

    def _end(self, status: str) -> None:
        """The run is "finished", "failed" or "interrupted". Only a last `flush` follows."""
