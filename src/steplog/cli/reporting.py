"""`steplog report`: one page that holds its data and BokehJS, and may fetch nothing.

Headings and legends are escaped HTML. Charts travel as JSON in which no "<" is left.
"""

from __future__ import annotations

import html
import json
import re
import sys
import time
from collections.abc import Iterator
from importlib.resources import files

from bokeh.embed import json_item
from bokeh.resources import Resources

from steplog._base.escaping import printable
from steplog._base.secrets import describe_masking, mask_config, mask_text
from steplog.analysis.best import goals
from steplog.cli.errors import say
from steplog.cli.finding import choose, find_runs, no_runs
from steplog.cli.listing import Entry, best_text, count_names, measure, survey
from steplog.cli.output import STDOUT, check_output, opened
from steplog.display.charts import COLORS, MAX_POINTS, chart
from steplog.display.notebook import escaped, findings, setting, table
from steplog.store.read.overview import differing, flattened

_MOST_CHARTS = 60  # Unless the user chose them.
_MOST_KEYS = 6  # In the table of runs.
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; "
    "img-src data: blob:"
)

Colored = list[tuple[Entry, str]]


def write_report(
    paths: list[str], output: str, patterns: list[str], title: str | None, force: bool
) -> None:
    if output == STDOUT and sys.stdout.isatty():
        raise ValueError("A report is not for a terminal. Pass --output FILE.")
    runs = find_runs(paths)
    check_output(output, runs, force)
    if len(runs) > len(COLORS):
        raise ValueError(
            f"A report holds up to {len(COLORS)} runs, and there are {len(runs):,}. Name the ones "
            "to compare, or use `steplog view`."
        )
    if not (entries := survey(runs)):
        raise ValueError(no_runs(paths))
    _mask_configs(entries)
    title = title or (entries[0].run.name if len(entries) == 1 else f"{len(entries)} runs")
    page = _page(list(zip(entries, COLORS, strict=False)), patterns, title).encode()
    with opened(output, force) as file:
        file.write(page)
    if output != STDOUT:
        say(f"wrote {output} ({len(page) / 1e6:.1f} MB)")


def _mask_configs(entries: list[Entry]) -> None:
    """A report is made to be passed on, and a run may have been stored with its credentials."""
    masked: dict[str, None] = {}
    for entry in entries:
        config, keys = mask_config(entry.run.config)
        entry.config = flattened(config)
        masked |= dict.fromkeys(keys)
    if masked:
        say(describe_masking(list(masked)))


def _masked_html(markup: str) -> str:
    """Mask the text between the tags: a traceback may quote a URL with its password."""
    markup = markup.replace("<span>$</span>", "$")  # which would split one. Only notebooks need it.
    return re.sub(r"(?<=>)[^<]+", lambda m: html.escape(mask_text(html.unescape(m[0]))), markup)


def _page(runs: Colored, patterns: list[str], title: str) -> str:
    body = [
        f"<h1>{escaped(title)}</h1>",
        f'<p class="note">Written by steplog on {time.strftime("%Y-%m-%d %H:%M %Z")}</p>',
        _runs(runs),
        *_charts(runs, patterns),
        *_findings(runs),
        *_config(runs),
    ]
    assets = files("steplog.cli")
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


def _label(entry: Entry, color: str) -> str:
    return f'<span class="run"><i style="background:{color}"></i>{escaped(entry.label)}</span>'


def _runs(runs: Colored) -> str:
    entries = [entry for entry, _ in runs]
    wanted = goals([], count_names(entries))
    measure(entries, wanted)
    keys = differing(entry.config for entry in entries)[:_MOST_KEYS]
    rows = [
        [
            _label(entry, color),
            f'<span class="{entry.status}">{entry.status}</span>',
            "-" if entry.facts.step is None else f"{entry.facts.step:,}",
            *(best_text(entry.best.get(goal)) for goal in wanted),
            *(_setting(entry, key) for key in keys),
        ]
        for entry, color in runs
    ]
    header = ["run", "status", "step", *map(str, wanted), *keys]
    return f'<div class="card">{table(header, rows, range(2, 3 + len(wanted)))}</div>'


def _charts(runs: Colored, patterns: list[str]) -> Iterator[str]:
    names = choose([*count_names([entry for entry, _ in runs])], patterns)
    names.sort(key=lambda name: name.startswith("system/"))
    notes = []
    if not patterns and len(names) > _MOST_CHARTS:
        notes.append(
            f"{len(names) - _MOST_CHARTS:,} more series are left out; choose with --metric"
        )
        del names[_MOST_CHARTS:]
    cards, others = [], []
    for name in names:
        found = [
            (e, c, e.run.series(name, max_points=MAX_POINTS)) for e, c in runs if name in e.names
        ]
        if not (found := [line for line in found if line[2].values.dtype != object]):
            others.append(name)
            continue
        plot = chart([(e.label, c, s) for e, c, s in found], legend=False, height=250)
        data = json.dumps(json_item(plot)).replace("<", "\\u003c")
        legend = "".join(_label(e, c) for e, c, _ in found) if len(runs) > 1 else ""
        cards.append(
            f'<figure class="card"><h3>{escaped(name)}</h3><div class="chart"></div>'
            f'<script type="application/json">{data}</script>'
            f"<figcaption>{legend}</figcaption></figure>"
        )
    if others:
        notes.append(f"text, histograms and images are not drawn: {', '.join(others)}")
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
    heading = "<h2>Events and errors</h2>"
    for entry, color in runs:
        found = _masked_html(findings(entry.run))
        if damage := len(entry.run.damage):
            found += f"<p>{damage:,} damaged part(s) of its files could not be read.</p>"
        if found:
            yield f'{heading}<div class="card"><h3>{_label(entry, color)}</h3>{found}</div>'
            heading = ""


def _config(runs: Colored) -> Iterator[str]:
    entries = [entry for entry, _ in runs]
    varied = differing(entry.config for entry in entries)
    if varied:
        rows = ([escaped(key), *(_setting(entry, key) for entry in entries)] for key in varied)
        header = ["key", *(entry.label for entry in entries)]
        yield f'<h2>Config that differs</h2><div class="card">{table(header, rows)}</div>'
    if same := [key for key in entries[0].config if key not in varied]:
        pairs = ([escaped(key), _setting(entries[0], key)] for key in same)
        yield f"<h2>{'Config in common' if entries[1:] else 'Config'}</h2>"
        yield f'<div class="card">{table(["key", "value"], pairs)}</div>'


def _setting(entry: Entry, key: str) -> str:
    return escaped(setting(entry.config[key])) if key in entry.config else "-"
