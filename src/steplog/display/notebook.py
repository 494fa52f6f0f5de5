"""A run as HTML, for notebooks and reports. All of a user's text is escaped."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterable, Sequence

from steplog._base.escaping import printable
from steplog.analysis.configs import abridged
from steplog.analysis.failure import Failure, failure
from steplog.analysis.foremost import foremost
from steplog.analysis.health.verdicts import verdict
from steplog.analysis.overview import overview
from steplog.display.sparkline import svg_sparkline
from steplog.display.summary import Config, nonfinite, setting, statistics
from steplog.store.format.schema import leaves
from steplog.store.read.snapshot import Snapshot

_MOST_ROWS = 50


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


def config_table(header: Sequence[str], keys: Iterable[str], configs: Sequence[Config]) -> str:
    """A row for each of these dotted keys, and a column for each config."""
    shown, notes = abridged(keys)
    rows = ([escaped(key), *(escaped(setting(c, key)) for c in configs)] for key in shown)
    return table(header, rows) + "".join(f"<p>and {escaped(note)}</p>" for note in notes)


def error(failed: Failure) -> str:
    heading = f"Error {failed.where}".rstrip()
    return f'<p><b style="color:#cf222e">{heading}</b></p>{block(failed.traceback)}'


def findings(run: Snapshot) -> str:
    """The health and its events, or nothing."""
    parts = [f"<p>{escaped(found.reason)}</p>"] if (found := verdict(run)) else []
    if events := [event for event in run.events() if not event.abandoned]:
        rows = ((f"{e.step:,}", escaped(e.kind), escaped(e.message)) for e in events[:_MOST_ROWS])
        parts += [table(("step", "event", "message"), rows), _more(len(events), "events")]
    return "".join(parts)


def as_html(run: Snapshot) -> str:
    known, names = overview(run), run.names()
    step = "no steps" if known.step is None else f"step {known.step:,}"
    if (failed := failure(run)) and failed.step is not None and known.status == "failed":
        step = f"step {failed.step:,}"
    facts = f"<b>{escaped(known.name)}</b>", *map(escaped, (known.condition, step, known.path))
    parts = [
        f"<p>{' &middot; '.join(facts)}</p>",
        error(failed) if failed else "",
        f"<p>tags: {escaped(', '.join(known.tags))}</p>" if known.tags else "",
        block(known.notes) if known.notes else "",
    ]
    rows = []
    for series in filter(len, map(run.series, foremost(names, _MOST_ROWS, [run]))):
        cells = series.name, f"{len(series):,}", *statistics(series.values)
        rows.append([*map(escaped, cells), svg_sparkline(series), nonfinite(series.values)])
    if rows:
        header = "series", "points", "last", "min", "max", "", ""
        parts += [table(header, rows, range(1, 5)), _more(len(names), "series")]
    parts.append(findings(run))
    if config := dict(leaves(run.config)):
        listed = config_table(("key", "value"), config, [config])
        parts.append(f"<details><summary>config</summary>{listed}</details>")
    return f"<div>{''.join(parts)}</div>"


def _more(count: int, what: str) -> str:
    return f"<p>and {count - _MOST_ROWS:,} more {what}</p>" if count > _MOST_ROWS else ""
