"""Progress on the console: a run's rows, and a trainer's train and eval lines."""

import logging
import math
from numbers import Integral, Real
from time import perf_counter
from typing import Any

from steplog._base.formatting import clock
from steplog.loggers.base import Logger
from steplog.loggers.console.display import Display
from steplog.loggers.rates import SampleRate
from steplog.values import layers

#: The names that a row of the health checks can begin with. Those rows are not shown.
_SYSTEM_ROW = frozenset({"system/cpu_percent", "system/recompiles"})


class ProgressLogger(Logger, protocol=2):
    """Shows the step, the newest metrics and the rate; with `total` steps, a bar and time left.

    A terminal gets a live display. A pipe or file gets a plain line for the first row, one every
    5 seconds while rows arrive, and one at `finalize` or exit.
    """

    value_types = (object,)

    def __init__(self, total: int | None = None) -> None:
        if total is not None and not (isinstance(total, Integral) and total > 0):
            raise ValueError(
                f"ProgressLogger(total={total!r}): expected a positive whole number of steps. "
                "Pass None if it is not known."
            )
        self._total: int | None = None if total is None else int(total)
        self._display: Display | None = None
        self._train = self._latest = SampleRate()
        self._validation: _ValidationPass | None = None
        # Each batch is charged the time since this mark, so no second is counted twice.
        self._mark = perf_counter()
        #: A fit's last step, and the step and time at which it began.
        self._fit: tuple[int, int, float] | None = None

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        self._show([metrics], [step], may_block=True)

    def _show(self, rows: list[dict[str, Any]], steps: list[int], may_block: bool = False) -> None:
        of_layers = tuple(layers.watched)
        for row, step in zip(rows, steps, strict=True):
            if next(iter(row), None) in _SYSTEM_ROW:
                continue
            if of_layers:
                row = {name: row[name] for name in row if not name.startswith(of_layers)}
            if (display := self._display) is None or display.ended:
                self._display = Display(self._total, row, step, may_block)
            else:
                display.take(row, step)

    def setup(self, trainer: Any) -> None:
        self._lap()

    def on_validate_start(self, trainer: Any) -> None:
        self._validation = None
        self._lap()

    on_fit_start = on_train_start = setup
    on_validate_end = on_validate_start

    def finalize(self, trainer: Any = None) -> None:
        """Stop refreshing and leave the last state on screen. A later row starts a new display."""
        if self._display is not None:
            self._display.end()

    @staticmethod
    def format_rate(rate: float) -> str:
        """Two significant digits below 1.0, else two decimals."""
        return f"{rate:.2g} samples/sec" if rate < 1.0 else f"{rate:.2f} samples/sec"

    @property
    def postfix(self) -> list[str]:
        """The smoothed and overall rate of training or validation, whichever counted last."""
        return [
            f"Rate={self.format_rate(self._latest.smoothed)}",
            f"GlobalRate={self.format_rate(self._latest.overall)}",
        ]

    def print_training_progress(self, trainer: Any, loss: Any, batch_size: float) -> None:
        """Count a training batch, log its line, and hand loss and rates to the trainer's run."""
        loss = _checked("print_training_progress", loss, batch_size)
        self._validation = None
        self._latest = self._train
        self._train.add(float(batch_size), self._lap())
        step = trainer.global_step
        self._log_line(f"Train Device={trainer.device}, Step={step}", loss, self._time_left(step))
        self._write(trainer, "train", loss)

    def print_validation_progress(self, trainer: Any, loss: Any, batch_size: float) -> None:
        """Like `print_training_progress`; the run gets the pass's sample-weighted mean loss."""
        loss = _checked("print_validation_progress", loss, batch_size)
        self._print_pass(trainer, loss, batch_size, 1)

    def _print_pass(self, trainer: Any, loss: float, samples: float, batches: int) -> None:
        """Count several validation batches at once, given their mean loss."""
        step = trainer.global_step
        if self._validation is None or self._validation.step != step:
            self._validation = _ValidationPass(step)
        current = self._validation
        current.add(loss, float(samples), batches, self._lap())
        self._latest = current.rate
        where = f"Eval Device={trainer.device}, GlobalStep={step}, Batch={current.batches}"
        self._log_line(where, loss)
        if current.samples:
            self._write(trainer, "eval", current.weighted_loss / current.samples)

    def _expect(self, steps: int, step: int) -> None:
        """A fit goes from `step` to `steps`, so the time left is known."""
        self._fit = steps, step, perf_counter()
        self._total = max(self._total or 0, steps)
        if self._display is not None:
            self._display.total = self._total

    def _time_left(self, step: int) -> str:
        if self._fit is None or not self._fit[1] < step <= self._fit[0]:
            return ""
        steps, first, began = self._fit
        return f", Left={clock(math.ceil((self._mark - began) * (steps - step) / (step - first)))}"

    def _lap(self) -> float:
        previous, self._mark = self._mark, perf_counter()
        return self._mark - previous

    def _log_line(self, where: str, loss: float, end: str = "") -> None:
        logging.getLogger("steplog.progress").info(
            "| %s, Loss=%.5f, %s", where, loss, ", ".join(self.postfix) + end
        )

    def _write(self, trainer: Any, mode: str, loss: float) -> None:
        run = getattr(trainer, "run", trainer)
        if hasattr(run, "write"):
            run.write(
                {
                    f"progress/{mode}_loss": loss,
                    f"progress/{mode}_rate": self._latest.smoothed,
                    f"progress/{mode}_global_rate": self._latest.overall,
                }
            )


class _ValidationPass:
    def __init__(self, step: int) -> None:
        self.step = step
        self.batches = 0
        self.samples = 0.0
        self.weighted_loss = 0.0
        self.rate = SampleRate()

    def add(self, loss: float, samples: float, batches: int, seconds: float) -> None:
        self.batches += batches
        self.rate.add(samples, seconds)
        if samples:  # An empty batch's loss is often NaN.
            self.samples += samples
            self.weighted_loss += loss * samples


def _checked(caller: str, loss: Any, batch_size: Any) -> float:
    """Check both arguments before anything is counted, and return the loss as a float."""
    if not (isinstance(batch_size, Real) and float(batch_size) >= 0):
        raise ValueError(
            f"{caller}: expected batch_size to be a number of samples, got {batch_size!r}. "
            "Pass len(batch)."
        )
    try:
        value = loss.item() if hasattr(loss, "item") else loss
    except (RuntimeError, TypeError, ValueError):
        value = None
    if not isinstance(value, Real):
        got = f"shape {tuple(loss.shape)}" if hasattr(loss, "shape") else repr(loss)
        raise TypeError(f"{caller}: expected a scalar loss, got {got}. Pass the batch's mean loss.")
    return float(value)
