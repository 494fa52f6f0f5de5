"""A series in a few characters or pixels, in which a one-step spike or NaN still shows."""

from __future__ import annotations

import numpy as np

from steplog.store.read.series import Series

BLOCKS, ASCII = "▁▂▃▄▅▆▇█", "_.-~=+*#"
NONFINITE = "!"
_WIDTH, _HEIGHT = 160, 22  # In pixels.


def sparkline(series: Series, width: int, levels: str) -> str:
    """Each character is the median of its steps, or the one value that stands out from them."""
    if series.values.dtype == object or not len(series):
        return ""
    stretches = _stretches(series, width)
    finites = [values[np.isfinite(values)] / 2 for values in stretches]  # No difference overflows.
    middles = [np.median(finite) if len(finite) else None for finite in finites]
    chosen: dict[int, float] = {}
    for i, finite in enumerate(finites):
        if len(finite):
            near = [m for m in middles[max(i - 1, 0) : i + 2] if m is not None]
            around = np.concatenate(finites[max(i - 2, 0) : i + 3])
            chosen[i] = _typical_or_spike(finite, float(np.median(near)), around)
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


def svg_sparkline(series: Series) -> str:
    if series.values.dtype == object:
        return ""
    stretches, points, marks = _stretches(series, _WIDTH // 2), [], []
    every = np.concatenate(stretches)
    usable = every[np.isfinite(every)] / 2  # Halved, no difference overflows.
    low, high = (usable.min(), usable.max()) if len(usable) else (0.0, 0.0)
    for x, values in zip(np.linspace(2, _WIDTH - 2, len(stretches)), stretches, strict=True):
        if len(finite := values[np.isfinite(values)] / 2):
            for value in finite[sorted([finite.argmin(), finite.argmax()])]:
                share = (value - low) / (high - low) if high > low else 0.5
                points.append(f"{x:.0f},{_HEIGHT - 2 - share * (_HEIGHT - 4):.1f}")
        if len(finite) < len(values):
            marks.append(f"M{x:.0f} 0V{_HEIGHT}")
    return (
        f'<svg width="{_WIDTH}" height="{_HEIGHT}" fill="none" stroke-linecap="round">'
        f'<polyline points="{" ".join(points)}" stroke="#1f77b4" stroke-width="1.3"/>'
        f'<path d="{"".join(marks)}" stroke="#d62728"/></svg>'
    )


def _stretches(series: Series, count: int) -> list[np.ndarray]:
    """The values in at most `count` stretches of equally many steps. Some may be empty."""
    values = _with_window_spikes(series)
    if len(series) <= count:
        return np.split(values, len(series))
    edges = np.linspace(float(series.steps[0]), float(series.steps[-1]), count + 1)[1:-1]
    return np.split(values, np.searchsorted(series.steps, edges))


def _with_window_spikes(series: Series) -> np.ndarray:
    """A mean over many steps or ranks dilutes a spike: take the extreme where it is unusual."""
    values = series.values
    for bound in (series.low, series.high):
        if (usable := np.isfinite(bound) & np.isfinite(series.values)).any():
            reach = np.abs(np.where(usable, bound, 0) / 2 - np.where(usable, series.values, 0) / 2)
            values = np.where(reach / 8 > np.median(reach[usable]), bound, values)
    return values


def _typical_or_spike(values: np.ndarray, middle: float, around: np.ndarray) -> float:
    """Plain noise gives the median: its extremes would jump up and down at random."""
    furthest = float(values[np.abs(values - middle).argmax()])
    if len(around) < 8:
        return furthest
    # A few values say little of their own noise, so it is taken from those `around` too.
    noise = float(np.median(np.abs(np.diff(around))))
    if len(values) < 8:
        return furthest if abs(furthest - middle) / 8 > noise else float(np.median(values))
    lower, median, upper = map(float, np.quantile(values, [0.25, 0.5, 0.75]))
    return furthest if abs(furthest - median) / 8 > max((upper - lower) / 2, noise) else median
