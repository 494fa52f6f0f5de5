"""What the progress display says, and its form as one plain line.

Every name and value passes through `printable`, so none can carry a control code.
"""

import math
from numbers import Real
from typing import NamedTuple

from steplog._base.escaping import printable
from steplog._base.formatting import clock, format_number
from steplog.values import type_of

_MAX_TEXT = 40
_MAX_NAME = 100
_MAX_PLAIN_METRICS = 40


class Status(NamedTuple):
    step: int
    total: int | None
    metrics: list[tuple[str, object]]
    """The leading metrics, in order."""
    names: int
    """How many there are in all."""
    rate: float | None
    elapsed: float
    final: bool

    def step_text(self) -> str:
        return f"{self.step:,}" + (f"/{self.total:,}" if self.total else "")

    def rate_text(self) -> str:
        if not self.rate:
            return ""
        if self.rate < 1:
            return f"{1 / self.rate:,.1f} s/step"
        return f"{self.rate:,.{1 if self.rate < 100 else 0}f} steps/s"

    def time_text(self) -> str:
        if self.total and self.rate and self.step < self.total and not self.final:
            return f"{clock(math.ceil((self.total - self.step) / self.rate))} left"
        return f"{clock(round(self.elapsed))} elapsed"

    def cells(self) -> list[tuple[str, str]]:
        return [(printable(str(name), _MAX_NAME), _value(value)) for name, value in self.metrics]

    def plain_line(self) -> str:
        cells = [f"{name}={value}" for name, value in self.cells()[:_MAX_PLAIN_METRICS]]
        if self.names > len(cells):
            cells.append(f"+{self.names - len(cells)} more")
        parts = (f"step {self.step_text()}", "  ".join(cells), self.rate_text(), self.time_text())
        return " | ".join(filter(None, parts))


def _value(value: object) -> str:
    if (kind := type_of(value)) is not None:
        return printable(kind.brief(value), _MAX_TEXT)
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        try:
            number = float(value)  # type: ignore[arg-type]
        except (OverflowError, RuntimeError, TypeError, ValueError):
            pass
        else:
            return format_number(number)
    return f"<{printable(type(value).__name__, _MAX_TEXT)}>"
