"""`steplog diff`."""

from __future__ import annotations

import shlex

from steplog.analysis.diff.comparison import compare
from steplog.analysis.diff.wording import DiffLine, DiffSection, remarks, sections
from steplog.analysis.overview import overview
from steplog.cli.arguments import find_run, place
from steplog.cli.screen import GAP, Cell, Printer, as_json

_A, _B = "red", "green"
_LINE_STYLES = {"-": _A, "+": _B, "@": "dim"}


def diff_runs(first: str, second: str, json: bool) -> None:
    runs = [find_run(path, or_newest=False) for path in (first, second)]
    found = compare(*runs)
    if json:
        print(as_json(found.plain() | {"notes": remarks(found)}, indent=2))
        return
    screen = Printer()
    for letter, style, run in zip(("- A", "+ B"), (_A, _B), runs, strict=True):
        step = "" if run.step is None else f" at step {run.step:,}"
        path = screen.paint(shlex.quote(place(run.path)), "bold")
        print(f"{screen.paint(letter, style)}  {path}  {overview(run).condition}{step}")
    for text in remarks(found):
        screen.note(text)
    for section in sections(found):
        _section(screen, section)


def _section(screen: Printer, section: DiffSection) -> None:
    screen.heading(section.title)
    if section.rows:
        _rows(screen, section.rows)
    for change in section.files:
        print(f"  {screen.paint(change.path, 'bold')}")
        for line in change.lines:
            print(f"    {screen.paint(line, _LINE_STYLES.get(line[0], ''))}".rstrip())
        _notes(screen, [change.note] if change.note else [], 4)
    _notes(screen, section.notes, 2)


def _notes(screen: Printer, notes: list[str], indent: int) -> None:
    for note in notes:
        for line in screen.wrapped(note, screen.width - indent):
            print(" " * indent + screen.paint(line, "dim"))


def _rows(screen: Printer, lines: list[DiffLine]) -> None:
    """As a table, but for the rows whose values are too wide for one. Nothing is cut.

    A series' name, which is often long, comes last and takes the room that it needs.
    """
    of_series = lines[0].step is not None
    head = [(text, "dim") for text in ("first differs" * of_series, "A", "B")]
    rows, fitting = [_cells(line) for line in lines], [head]
    for row in sorted(rows, key=lambda row: sum(screen.widths([row]))):
        if sum(screen.widths([*fitting, row])) + GAP * len(row) <= screen.width:
            fitting.append(row)
    widths = screen.widths(fitting)

    def table(row: list[Cell], name: str) -> None:
        screen.table([[("", ""), *row, (name, "")]], [0, *widths, screen.measure(name)])

    if fitting[1:]:
        table(head, "")
    for line, row in zip(lines, rows, strict=True):
        name = f"{line.key} {line.more}" if of_series else ""
        if row in fitting:
            table(row, name)
        else:
            print(f"  {screen.paint(*row[0])}  {screen.paint(name)}".rstrip())
            for letter, cell in zip("AB", row[1:], strict=True):
                print(f"    {screen.paint(letter, 'dim')}  {screen.paint(*cell)}")


def _cells(line: DiffLine) -> list[Cell]:
    lead = line.key if line.step is None else f"step {line.step:,}"
    values = ((line.a, _A), (line.b, _B))
    return [(lead, ""), *(("unset", "dim") if t is None else (t, style) for t, style in values)]
