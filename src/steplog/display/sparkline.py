"""A series in a few characters, in which a one-step spike or NaN still shows."""

from __future__ import annotations

import numpy as np

from steplog.display.notebook import columns
from steplog.store.read.series import Series

BLOCKS, ASCII = "▁▂▃▄▅▆▇█", "_.-~=+*#"
NONFINITE = "!"


def sparkline(series: Series, width: int, levels: str) -> str:
    """Each character is the median of its steps, or the one value that stands out from them."""
    if series.values.dtype == object or not len(series):
        return ""
    stretches = columns(series, width)
    finites = [values[np.isfinite(values)] / 2 for values in stretches]  # No difference overflows.
    middles = [np.median(finite) if len(finite) else None for finite in finites]
    chosen: dict[int, float] = {}
    for i, finite in enumerate(finites):
        if len(finite):
            near = [m for m in middles[max(i - 1, 0) : i + 2] if m is not None]
            chosen[i] = _typical_or_spike(finite, float(np.median(near)))
    low, high = min(chosen.values(), default=0), max(chosen.values(), default=0)
    line = []
    for i, values in enumerate(stretches):
        if len(finites[i]) < len(values):
            line.append(NONFINITE)
        elif i not in chosen:
            line.append(" ")
        else:
            share = (chosen[i] - low) / (high - low) if high > low else 0.4
            line.append(levels[round(share * (len(levels) - 1))])
    # Few points are spread over the whole width, so that all lines end at the last step.
    return "".join(line[i * len(line) // width] for i in range(width)) if line[1:] else line[0]


def _typical_or_spike(values: np.ndarray, middle: float) -> float:
    """Plain noise gives the median: its extremes would jump up and down at random."""
    furthest = float(values[np.abs(values - middle).argmax()])
    if len(values) < 8:
        return furthest
    lower, median, upper = map(float, np.quantile(values, [0.25, 0.5, 0.75]))
    return furthest if abs(furthest - median) > 4 * (upper - lower) else median
