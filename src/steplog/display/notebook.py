"""A run as HTML and as a figure, for notebooks and reports. All of a user's text is escaped."""

from __future__ import annotations

import html
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from steplog._base.escaping import printable
from steplog.display.summary import statistics
from steplog.store.read.overview import condition, flattened, overview
from steplog.store.read.reader import RunReader
from steplog.store.read.series import Series

if TYPE_CHECKING:
    from bokeh.plotting import figure

_MOST_ROWS = 50
_MOST_LINES = 10
_WIDTH, _HEIGHT = 160, 22


def escaped(text: str) -> str:
    # In a span of its own, since Jupyter's MathJax takes two dollars in one text node for TeX.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def block(text: str) -> str:
    lines = "\n".join(escaped(line.expandtabs()) for line in text.strip("\n").split("\n"))
    return f'<pre style="white-space:pre-wrap">{lines}</pre>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: range = range(0)) -> str:
    """The header is text, and the cells are HTML."""

    def row(tag: str, cells: Iterable[str]) -> str:
        sides = ("right" if i in numeric else "left" for i in itertools.count())
        pairs = zip(cells, sides, strict=False)
        inner = "".join(f'<{tag} style="text-align:{s}">{cell}</{tag}>' for cell, s in pairs)
        return f"<tr>{inner}</tr>"

    head, body = row("th", map(escaped, header)), "".join(row("td", cells) for cells in rows)
    return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"


def setting(value: Any) -> str:
    """A config value on one line."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def findings(run: RunReader) -> str:
    """The health events and the error, or nothing."""
    parts = []
    if events := [event for event in run.events() if not event.abandoned]:
        rows = ((f"{e.step:,}", escaped(e.kind), escaped(e.message)) for e in events[:_MOST_ROWS])
        parts += [table(("step", "event", "message"), rows), _more(len(events), "events")]
    if error := run.error:
        parts.append(block(error))
    return "".join(parts)


def as_html(run: RunReader) -> str:
    known, names = overview(run), run.names()
    step, status = known.step, condition(run.status, known)
    facts = [status, "no steps" if step is None else f"step {step:,}", run.path]
    parts = [f"<p><b>{escaped(run.name)}</b> &middot; {' &middot; '.join(map(escaped, facts))}</p>"]
    rows = []
    for series in filter(len, map(run.series, names[:_MOST_ROWS])):
        cells = series.name, f"{len(series):,}", *statistics(series.values)
        rows.append([*map(escaped, cells), _sparkline(series)])
    if rows:
        header = "series", "points", "last", "min", "max", ""
        parts += [table(header, rows, range(1, 5)), _more(len(names), "series")]
    parts.append(findings(run))
    if config := flattened(run.config):
        pairs = ((escaped(key), escaped(setting(value))) for key, value in config.items())
        parts.append(
            f"<details><summary>config</summary>{table(('key', 'value'), pairs)}</details>"
        )
    return f"<div>{''.join(parts)}</div>"


def plot(run: RunReader, names: str | Iterable[str] | None) -> figure:
    from steplog.display.charts import COLORS, MAX_POINTS, chart

    if names is None:
        own = (name for name in run.names() if not name.startswith("system/"))
        numeric = (
            s for n in own if (s := run.series(n, max_points=MAX_POINTS)).values.dtype != object
        )
        chosen = list(itertools.islice(numeric, _MOST_LINES))
    else:
        wanted = [names] if isinstance(names, str) else names
        chosen = [run.series(name, max_points=MAX_POINTS) for name in wanted]
    for series in chosen:
        if series.values.dtype == object:
            raise ValueError(
                f"plot: {series.name!r} holds text, histograms or images. Read it with series()."
            )
    lines = [(s.name, color, s) for s, color in zip(chosen, itertools.cycle(COLORS))]
    return chart(lines, legend=True, height=360)


def columns(series: Series, count: int) -> list[np.ndarray]:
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


def _sparkline(series: Series) -> str:
    if series.values.dtype == object:
        return ""
    stretches, points, marks = columns(series, _WIDTH // 2), [], []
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


def _more(count: int, what: str) -> str:
    return f"<p>and {count - _MOST_ROWS:,} more {what}</p>" if count > _MOST_ROWS else ""
