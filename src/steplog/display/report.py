"""A report: one page that holds its data and BokehJS, and may fetch nothing.

Headings and legends are escaped HTML. Charts travel as JSON in which no "<" is left.
"""

from __future__ import annotations

import html
import json
import re
import time
from collections.abc import Callable, Iterator
from importlib.resources import files

from bokeh.embed import json_item
from bokeh.resources import Resources

from steplog._base.escaping import printable
from steplog._base.secrets import describe_masking, mask_config, mask_text
from steplog.analysis.best import goals
from steplog.analysis.configs import abridged, differing
from steplog.analysis.failure import failure
from steplog.analysis.foremost import foremost
from steplog.analysis.labels import shorten
from steplog.analysis.overview import Overview
from steplog.analysis.survey import Compared, count_names, measure
from steplog.display.charts import COLORS, MAX_POINTS, chart
from steplog.display.notebook import block, config_table, error, escaped, findings, table
from steplog.display.summary import best_cell, setting
from steplog.store.format.schema import leaves

_MOST_CHARTS = 60  # Unless the user chose them.
_MOST_KEYS = 6  # In the table of runs.
_LABEL_WIDTH = 40  # In a chart.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)

Colored = list[tuple[Compared, str]]


def render(
    entries: list[Compared], chosen: list[str] | None, title: str | None, say: Callable[[str], None]
) -> str:
    """With charts of the `chosen` series, or the foremost. `say` is told what is left out."""
    _mask_configs(entries, say)
    runs = list(zip(entries, COLORS, strict=False))
    title = title or (entries[0].label if len(entries) == 1 else f"{len(entries)} runs")
    varied = differing(entry.config for entry in entries)
    return _page(
        title,
        [
            *_failures(runs),
            _runs(runs, varied),
            *_notes(runs),
            *_charts(runs, chosen, say),
            *_findings(runs),
            *_config(entries, varied),
        ],
    )


def _mask_configs(entries: list[Compared], say: Callable[[str], None]) -> None:
    """A report is made to be passed on, and a run may have been stored with its credentials."""
    masked: dict[str, None] = {}
    for entry in entries:
        config, keys = mask_config(entry.run.config)
        entry.config = dict(leaves(config))
        masked |= dict.fromkeys(keys)
    if masked:
        say(describe_masking(list(masked)))


def _masked_html(markup: str) -> str:
    """Mask the text between the tags: a traceback may quote a URL with its password."""
    markup = markup.replace("<span>$</span>", "$")  # which would split one. Only notebooks need it.
    return re.sub(r"(?<=>)[^<]+", lambda m: html.escape(mask_text(html.unescape(m[0]))), markup)


def _page(title: str, sections: list[str]) -> str:
    body = [
        f"<h1>{escaped(title)}</h1>",
        f'<p class="note">Written by steplog on {time.strftime("%Y-%m-%d %H:%M %Z")}</p>',
        *sections,
    ]
    assets = files("steplog.display")
    bokeh = Resources(mode="inline", components=["bokeh"], log_level="warn").render_js()
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{html.escape(printable(title))}</title>"
        f"<style>{(assets / 'report.css').read_text('utf-8')}</style></head>"
        f"<body><main>{''.join(body)}</main>{bokeh}"
        f"<script>{(assets / 'report.js').read_text('utf-8')}</script></body></html>\n"
    )


def _label(entry: Compared, color: str, short: str = "") -> str:
    text = f"<span>{escaped(short or entry.label)}</span>"
    return f'<span class="run"><i style="background:{color}"></i>{text}</span>'


def _status(facts: Overview) -> str:
    return f'<span class="{facts.health or facts.status}">{facts.condition}</span>'


def _failures(runs: Colored) -> Iterator[str]:
    for entry, color in runs:
        if failed := failure(entry.run):
            found = _masked_html(error(failed))
            yield f'<div class="card failure"><h3>{_label(entry, color)}</h3>{found}</div>'


def _notes(runs: Colored) -> Iterator[str]:
    if rows := [[_label(e, c), block(e.facts.notes)] for e, c in runs if e.facts.notes]:
        yield f'<div class="card notes">{_masked_html(table(["run", "notes"], rows))}</div>'


def _runs(runs: Colored, varied: list[str]) -> str:
    entries = [entry for entry, _ in runs]
    wanted = goals([], count_names(entries))
    measure(entries, wanted)
    keys = abridged(varied)[0][:_MOST_KEYS]
    tagged = any(entry.facts.tags for entry in entries)
    rows = [
        [
            _label(entry, color),
            _status(entry.facts),
            "-" if entry.facts.step is None else f"{entry.facts.step:,}",
            *(
                best_cell(b.value, b.last) if (b := entry.best.get(goal)) else "-"
                for goal in wanted
            ),
            *(escaped(setting(entry.config, key)) for key in keys),
            *[escaped(", ".join(entry.facts.tags))] * tagged,
        ]
        for entry, color in runs
    ]
    header = ["run", "status", "step", *map(str, wanted), *keys, *["tags"] * tagged]
    return f'<div class="card">{table(header, rows, range(2, 3 + len(wanted)))}</div>'


def _charts(runs: Colored, chosen: list[str] | None, say: Callable[[str], None]) -> Iterator[str]:
    known = [*count_names([entry for entry, _ in runs])]
    room = len(chosen) if chosen else _MOST_CHARTS
    names, notes = foremost(chosen or known, room, [entry.run for entry, _ in runs]), []
    if not chosen and len(known) > len(names):
        notes.append(f"{len(known) - len(names):,} more series are left out; choose with --metric")
    cards, others = [], []
    labels = [entry.label for entry, _ in runs]
    short = dict(zip(labels, shorten(labels, _LABEL_WIDTH), strict=True))
    for name in names:
        found = [
            (e, c, e.run.series(name, max_points=MAX_POINTS)) for e, c in runs if name in e.names
        ]
        if not (found := [line for line in found if line[2].values.dtype != object]):
            others.append(name)
            continue
        plot = chart([(short[e.label], c, s) for e, c, s in found], legend=False, height=250)
        data = json.dumps(json_item(plot)).replace("<", "\\u003c")
        legend = "".join(_label(e, c, short[e.label]) for e, c, _ in found) if len(runs) > 1 else ""
        cards.append(
            f'<figure class="card"><h3>{escaped(name)}</h3><div class="chart"></div>'
            f'<script type="application/json">{data}</script>'
            f"<figcaption>{legend}</figcaption></figure>"
        )
    if others:
        notes.append(f"series that are not numbers are not drawn: {', '.join(others)}")
    for note in notes:
        say(note)
    yield "<h2>Charts</h2>"
    if cards:
        yield (
            '<p class="note">Drag to zoom. A band shows the extremes over steps and ranks, and a '
            f'cross NaN or infinity.</p><div class="charts">{"".join(cards)}</div>'
        )
    else:
        yield '<p class="note">There are no numbers to draw.</p>'
    yield from (f'<p class="note">Note: {escaped(note)}.</p>' for note in notes)


def _findings(runs: Colored) -> Iterator[str]:
    heading = "<h2>Events</h2>"
    for entry, color in runs:
        found = _masked_html(findings(entry.run))
        if damage := len(entry.run.damage()):
            found += f"<p>{damage:,} damaged part(s) of its files could not be read.</p>"
        if found:
            yield f'{heading}<div class="card"><h3>{_label(entry, color)}</h3>{found}</div>'
            heading = ""


def _config(entries: list[Compared], varied: list[str]) -> Iterator[str]:
    configs, differs = [entry.config for entry in entries], set(varied)
    if varied:
        listed = config_table(["key", *(entry.label for entry in entries)], varied, configs)
        yield f'<h2>Config that differs</h2><div class="card">{listed}</div>'
    if same := [key for key in configs[0] if key not in differs]:
        yield f"<h2>{'Config in common' if entries[1:] else 'Config'}</h2>"
        yield f'<div class="card">{config_table(["key", "value"], same, configs[:1])}</div>'
