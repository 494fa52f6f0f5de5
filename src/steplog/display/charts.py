"""Series as Bokeh figures. Importing this imports bokeh.

Users' text enters only as legend labels and a formatter's arguments, never as a template, and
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
from numpy.lib.stride_tricks import sliding_window_view

from steplog._base.escaping import printable
from steplog._base.formatting import format_number
from steplog.analysis.labels import shorten
from steplog.display.summary import kinds
from steplog.store.read.series import Series

MAX_POINTS = 2000
COLORS = (*Category10_10, *Category20_20[1::2])
_NAME_WIDTH = 60
_DOTS_UP_TO = 60
_FLAT = 10  # Curves that get less than this part of a chart's height show no shape.

# A tick's label, written as in the viewer: 0, 2e-5, 0.25, 40k, 1.5M.
_TICK = """
const largest = Math.max(...ticks.map(Math.abs)), size = Math.abs(tick);
const tidy = (number) => +number.toPrecision(12);
if (size <= largest * 1e-12) return "0";
if (largest < 1e-3 || largest >= 1e15) return tidy(tick).toExponential().replace("+", "");
const power = Math.floor(Math.log10(size) / 3), unit = 1000 ** power;
const isCoarse = power > 0 && Math.abs(ticks[1] - ticks[0]) >= unit / 100;
if (isCoarse) return tidy(tick / unit) + " kMBT"[power];
return tidy(tick).toLocaleString("en-US", {maximumFractionDigits: 16});
"""
# A cell of the tooltip, named by `format`. A line is read at its point nearest to the pointer: by
# step, and among those within a few pixels by value, so that a one-step spike is easy to hit.
_HOVER = """
const [number, cell] = format.split(" "), line = lines[number], {x, y} = special_vars;
const {step, value: values, text} = line.data_source.data;
if (cell === "label") return line.name;
if (!step.length) return "";
const reach = (range.end - range.start) / 150;
const far = (i) => Math.max(Math.abs(step[i] - x), reach);
const seen = (value) => Math.min(Math.max(value, height.start), height.end);
const off = (i) => Math.abs((Number.isNaN(values[i]) ? top : seen(values[i])) - y);
let at = 0;
for (let i = 1; i < step.length; i++) if ((far(i) - far(at) || off(i) - off(at)) < 0) at = i;
return cell === "value" ? text[at] : `at step ${step[at].toLocaleString("en-US")}`;
"""


def plot(chosen: Iterable[Series]) -> figure:
    drawn = list(chosen)
    for series in drawn:
        if series.values.dtype == object:
            raise ValueError(f"plot: {series.name!r} holds {kinds(series)}. Read it with series().")
    labels = shorten([series.name for series in drawn], _NAME_WIDTH)
    return chart(list(zip(labels, itertools.cycle(COLORS), drawn)), legend=True, height=360)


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
    plot.xaxis.axis_label = "step"
    for axis in plot.axis:
        axis.update(axis_line_color="#bbb", major_tick_line_color="#bbb")
        axis.update(minor_tick_line_color=None, axis_label_text_font_style="normal")
        axis.formatter = models.CustomJSTickFormatter(code=_TICK)
    plot.grid.grid_line_color = "#eee"
    bounds = np.concatenate(
        [[], *(c[np.isfinite(c)] for *_, s in lines for c in (s.values, s.high))]
    )
    top = bounds.max() if len(bounds) else 0.0
    if calm := _without_spikes([series for *_, series in lines]):
        (bottom, top), air = calm, (calm[1] - calm[0]) * 0.08
        plot.y_range = models.Range1d(start=bottom - air, end=top + air)
    drawn = [_draw(plot, printable(label), color, series, top) for label, color, series in lines]
    for own, (_, color, series) in zip(drawn, lines, strict=True):
        own += _arrows(plot, color, series, *calm) if calm else []
    if steps := [step for *_, series in lines for step in (*series.steps[:1], *series.steps[-1:])]:
        _add_hover(plot, [own[0] for own in drawn], float(min(steps)), float(max(steps)), top)
    if legend and drawn:
        items = [LegendItem(label=value(own[0].name), renderers=own) for own in drawn]
        plot.add_layout(Legend(items=items, click_policy="hide"), "right")
    result: figure = plot
    return result


def _without_spikes(lines: list[Series]) -> tuple[float, float] | None:
    """The range to show, if a few single values would flatten all the others."""
    columns = [c[np.isfinite(c)] for s in lines for c in (s.values, s.low, s.high)]
    if not (columns := [column for column in columns if len(column)]):
        return None
    courses = np.concatenate(
        [
            np.sort(sliding_window_view(np.pad(c, 3, "reflect"), 7))[:, 3] if len(c) > 20 else c
            for c in columns
        ]
    )
    every, low, high = np.concatenate(columns), float(courses.min()), float(courses.max())
    near = every[(every >= low - 2 * (high - low)) & (every <= high + 2 * (high - low))]
    low, high = float(near.min()), float(near.max())
    is_flattened = 0 < _FLAT * (high - low) < float(every.max()) - float(every.min())
    return (low, high) if is_flattened else None


def _arrows(plot: Any, color: str, series: Series, bottom: float, top: float) -> list[Any]:
    """At each edge of the frame, the line's furthest value beyond it."""
    drawn = []
    for sign, column, edge, arrow in (1, series.high, top, "▲"), (-1, series.low, bottom, "▼"):
        beyond = np.flatnonzero(np.isfinite(column) & (sign * column > sign * edge))
        if len(beyond):
            at = beyond[(sign * column[beyond]).argmax()]
            side = "right" if 2 * at > len(column) else "left"
            text = f" {arrow} {format_number(float(column[at]))} "
            style = {"text_font_size": "11px", "text_baseline": "middle", "text_align": side}
            drawn.append(plot.text([float(series.steps[at])], [edge], [text], color=color, **style))
    return drawn


def _add_hover(plot: Any, lines: list[Any], first: float, last: float, top: float) -> None:
    """Bokeh shows a tooltip for each renderer, so one unseen strip answers for all the lines."""
    strip = plot.vstrip(x0=[first - 0.5], x1=[last + 0.5], fill_alpha=0, line_alpha=0)
    arguments = {"lines": lines, "range": plot.x_range, "height": plot.y_range, "top": float(top)}
    rows = "".join(
        f'<tr><td style="color:{line.glyph.line_color}">&#9679;</td><td>@x0{{{i} label}}</td>'
        f'<th style="text-align:right">@x0{{{i} value}}</th><td>@x0{{{i} step}}</td></tr>'
        for i, line in enumerate(lines)
    )
    hover = models.HoverTool(
        renderers=[strip],
        tooltips=f'<table style="border-spacing:6px 1px">{rows}</table>',
        formatters={"@x0": models.CustomJSHover(args=arguments, code=_HOVER)},
        point_policy="follow_mouse",
        visible=False,
    )
    plot.add_tools(hover)


def _draw(plot: Any, label: str, color: str, series: Series, top: float) -> list[Any]:
    """Its renderers, of which the first is the line."""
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
    # A point between two gaps is part of no line.
    alone = finite & ~np.r_[False, finite[:-1]] & ~np.r_[finite[1:], False]
    for where, y, style in (
        (finite if len(steps) <= _DOTS_UP_TO else alone, shown, {"size": 4}),
        (~finite, np.full(len(steps), top), {"size": 10, "marker": "x"}),
    ):
        if where.any():
            drawn.append(plot.scatter(steps[where], y[where], color=color, line_width=2, **style))
    return [line, *drawn]
