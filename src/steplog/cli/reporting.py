"""`steplog report`."""

from __future__ import annotations

import sys

from steplog.analysis.filter import choose
from steplog.analysis.survey import count_names, survey
from steplog.cli.arguments import find_runs, no_runs
from steplog.cli.errors import say
from steplog.cli.output import STDOUT, check_output, opened
from steplog.display.charts import COLORS
from steplog.display.report import render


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
    chosen = choose([*count_names(entries)], patterns) if patterns else None
    page = render(entries, chosen, title, say).encode()
    with opened(output, force) as file:
        file.write(page)
    if output != STDOUT:
        say(f"wrote {output} ({len(page) / 1e6:.1f} MB)")
