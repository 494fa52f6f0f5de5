"""`steplog import`. The app imports this module at start, so the work is imported late."""

import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from steplog.cli.errors import FAILED, say


def import_(
    source: Annotated[str, Argument(metavar="SOURCE", help="A log file, or a folder of logs.")],
    dest: Annotated[
        str, Argument(metavar="DEST", help="A new folder. Several runs each get one below it.")
    ],
    step: Annotated[
        str | None, Option(metavar="NAME", help="The column or key that holds the step.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="A CSV file's decimal mark: . or ,")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print strict JSON.")] = False,
) -> None:
    """Convert TensorBoard, CSV, JSON Lines or Trainer logs."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    from steplog.cli.screen import Printer, as_json
    from steplog.importers import SourceError, convert, find_sources
    from steplog.importers.formats import TITLES

    if decimal not in (None, ".", ","):
        raise typer.BadParameter(f"expected . or , but got {decimal!r}.", param_hint="--decimal")
    if "://" in dest:
        raise ValueError(f"Cannot import to the URL {dest!r}. Pass a local folder.")
    sources = find_sources(os.path.expanduser(source))
    if not sources:
        raise ValueError(
            f"Found no {TITLES} in {source}. "
            "Name a file to be told what it lacks. steplog runs need no import."
        )
    screen, console = Printer(), Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    results: list[dict[str, Any]] = []
    for one in sources:
        result = {"source": str(one.path), "name": one.name, "kind": one.kind, "error": None}
        columns = label, BarColumn(), DownloadColumn(), TimeRemainingColumn()
        bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        task = bar.add_task(screen.fit(one.name, 30), total=None)
        try:
            with bar:
                advance = partial(_advance, bar, task)
                target = Path(dest, one.name if len(sources) > 1 else "").expanduser()
                done = convert(one, target, advance, step=step, decimal=decimal)
        except (SourceError, FileExistsError) as error:  # The other sources may be sound.
            say(f"error: {error}")
            results.append(result | {"error": str(error)})
            continue
        results.append(result | asdict(done) | {"dest": str(done.dest)})
        if not json:
            kinds = ("scalars", "histograms", "images", "texts", "attempts")
            counts = [(kind, getattr(done, kind)) for kind in kinds]
            counts = [(kind, n) for kind, n in counts if n > (kind == "attempts")]
            parts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in counts]
            print(screen.clean(f"{done.dest}: {done.series:,} series, {', '.join(parts)}"))
            for word, texts in (("skipped", done.skipped), ("note", done.notes)):
                for text in texts:
                    print(screen.clean(f"  {word}: {text}"))
    if json:
        print(as_json(results, indent=2))
    if any(result["error"] for result in results):
        raise typer.Exit(FAILED)


def _advance(bar: Any, task: int, done: int, total: int) -> None:
    bar.update(task, completed=done, total=total)
