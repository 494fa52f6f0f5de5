"""What the progress display says, and its form as one plain line.

Every name and value passes through `printable`, so none can carry a control code.
"""

import math
from numbers import Integral, Real
from typing import NamedTuple

from steplog.store import Histogram, Image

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


def printable(text: str, limit: int) -> str:
    """`text` with control characters escaped, cut to `limit` characters."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[: limit - 3] + "..."


def _value(value: object) -> str:
    if isinstance(value, str):
        return printable(value, _MAX_TEXT)
    if isinstance(value, Histogram):
        return f"<mean {_value(value.mean)}>"
    if isinstance(value, Image):
        return f"<image {value.width}x{value.height}>"
    if isinstance(value, Integral) and abs(int(value)) < 10**15:
        return f"{int(value):,}"
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        try:
            number = float(value)  # type: ignore[arg-type]
        except (OverflowError, RuntimeError, TypeError, ValueError):
            pass
        else:
            return f"{number:,.0f}" if 1e4 <= abs(number) < 1e15 else f"{number:.5g}"
    return f"<{printable(type(value).__name__, _MAX_TEXT)}>"


def clock(seconds: int) -> str:
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
