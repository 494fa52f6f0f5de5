"""Series as Bokeh figures. Importing this imports bokeh.

Users' text enters only as legend labels and renderer names, never as a template, and
never as a title string, in which Bokeh reads $$...$$ as TeX.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from bokeh import models
from bokeh.core.property.vectorization import value
from bokeh.models.annotations.legends import Legend, LegendItem
from bokeh.palettes import Category10_10, Category20_20
from bokeh.plotting import figure

from steplog._base.escaping import printable
from steplog._base.formatting import format_number
from steplog.display.summary import kinds
from steplog.store.read.series import Series

MAX_POINTS = 2000
COLORS = (*Category10_10, *Category20_20[1::2])
_DOTS_UP_TO = 60


def plot(chosen: Iterable[Series]) -> figure:
    lines = [(s.name, color, s) for s, color in zip(chosen, itertools.cycle(COLORS))]
    for name, _, series in lines:
        if series.values.dtype == object:
            raise ValueError(f"plot: {name!r} holds {kinds(series)}. Read it with series().")
    return chart(lines, legend=True, height=360)


def chart(lines: Sequence[tuple[str, str, Series]], *, legend: bool, height: int) -> figure:
    """Draw each (label, color, series) with its extremes as a band, and non-finites as crosses."""
    plot: Any = figure()
    plot.update(height=height, sizing_mode="stretch_width", outline_line_color=None)
    plot.toolbar = models.Toolbar(
        tools=[zoom := models.BoxZoomTool(), models.PanTool(), models.ResetTool()],
        active_drag=zoom,
        logo=None,
        autohide=True,
    )
    plot.xaxis.update(axis_label="step", formatter=models.NumeralTickFormatter(format="0,0.[0]"))
    for axis in plot.axis:
        axis.update(axis_line_color="#bbb", major_tick_line_color="#bbb")
        axis.update(minor_tick_line_color=None, axis_label_text_font_style="normal")
    plot.grid.grid_line_color = "#eee"
    bounds = np.concatenate(
        [[], *(c[np.isfinite(c)] for *_, s in lines for c in (s.values, s.high))]
    )
    top = bounds.max() if len(bounds) else 0.0
    items, hovered = [], []
    for label, color, series in lines:
        drawn, tips = _draw(plot, printable(label), color, series, top)
        items.append(LegendItem(label=value(printable(label)), renderers=drawn))
        hovered += tips
    tooltips = [("", "$name"), ("step", "@step{0,0}"), ("value", "@text")]
    plot.add_tools(models.HoverTool(renderers=hovered, tooltips=tooltips, visible=False, limit=3))
    if legend and items:
        plot.add_layout(Legend(items=items, click_policy="hide"), "right")
    result: figure = plot
    return result


def _draw(plot: Any, label: str, color: str, series: Series, top: float) -> tuple[Any, Any]:
    """All renderers, and those that have tooltips."""
    steps, values = series.steps.astype(float), series.values
    finite = np.isfinite(values)
    shown = np.where(finite, values, np.nan)
    text = list(map(format_number, values.tolist()))
    source = models.ColumnDataSource({"step": steps, "value": shown, "text": text})
    drawn = []
    low, high = (np.where(np.isfinite(c), c, values)[finite] for c in (series.low, series.high))
    if (low != high).any():
        # With an outline: a band that is one step wide has no area to fill.
        x, y = np.r_[steps[finite], steps[finite][::-1]], np.r_[high, low[::-1]]
        drawn.append(plot.patch(x, y, color=color, fill_alpha=0.12, line_alpha=0.25))
    line = plot.line("step", "value", source=source, color=color, line_width=1.5, name=label)
    tips = [line]
    # A point between two gaps is part of no line.
    alone = finite & ~np.r_[False, finite[:-1]] & ~np.r_[finite[1:], False]
    dots = finite if len(steps) <= _DOTS_UP_TO else alone
    for where, y, style in (
        (dots, shown, {"size": 4, "color": color}),
        (~finite, np.full(len(steps), top), {"size": 10, "color": color, "marker": "x"}),
    ):
        if where.any():
            data = {"step": steps[where], "value": y[where], "text": np.array(text)[where].tolist()}
            marks = plot.scatter("step", "value", source=data, name=label, line_width=2, **style)
            (tips if where is not dots or alone.any() else drawn).append(marks)
    return [*tips, *drawn], tips
