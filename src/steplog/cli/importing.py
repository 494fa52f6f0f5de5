"""`steplog import`. The app imports this module at start, so the work is imported late."""

import os
from collections import defaultdict
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from steplog.cli.errors import FAILED, say

if TYPE_CHECKING:
    from steplog.importers.source import Imported, PassedOver, Source

_MOST_LISTED = 5
_OF_WHOLE_FILE = ("The file holds ", "The step is ")  # Notes that each of its runs has.


def import_(
    source: Annotated[str, Argument(metavar="SOURCE", help="A log file, or a folder of logs.")],
    dest: Annotated[
        str, Argument(metavar="DEST", help="A new folder. Several runs each get one below it.")
    ],
    step: Annotated[
        str | None, Option(metavar="NAME", help="The step's column or key, or row to count rows.")
    ] = None,
    decimal: Annotated[
        str | None, Option(metavar="MARK", help="A CSV file's decimal mark: . or ,")
    ] = None,
    json: Annotated[bool, Option("--json", help="Print strict JSON.")] = False,
) -> None:
    """Convert other tools' logs, such as TensorBoard's, W&B's, MLflow's or a CSV file."""
    from steplog.cli.screen import as_json
    from steplog.importers import SourceError
    from steplog.importers.formats import TITLES
    from steplog.importers.search import search
    from steplog.importers.source import EmptySourceError, PassedOver

    if decimal not in (None, ".", ","):
        raise typer.BadParameter(f"expected . or , but got {decimal!r}.", param_hint="--decimal")
    if "://" in dest:
        raise ValueError(f"Cannot import to the URL {dest!r}. Pass a local folder.")
    found = search(os.path.expanduser(source), step)
    results: list[dict[str, Any]] = [
        {"source": str(path), "name": path.name, "kind": None, "error": f"{path}: {reason}"}
        for path, reason, missed in found.passed_over
        if missed
    ]
    # A step that no log has is a mistake. One that some have is meant for those.
    own_step = {path for path, has in found.has_step.items() if not has}
    own_step = own_step if any(found.has_step.values()) else set()
    errors: set[str] = set()
    said: defaultdict[Path, set[str]] = defaultdict(set)
    empty: list[tuple[dict[str, Any], Path]] = []
    for one in found.sources:
        result = {"source": str(one.path), "name": one.name, "kind": one.kind, "error": None}
        target = Path(dest, one.name if len(found.sources) > 1 else "").expanduser()
        try:
            done = _convert(one, target, None if one.path in own_step else step, decimal)
        except EmptySourceError as error:
            empty.append((result | {"error": str(error)}, one.path))
        except (SourceError, FileExistsError) as error:  # The other sources may be sound.
            if str(error) not in errors:  # As for each run of one file, or a missing library.
                say(f"error: {error}")
            errors.add(str(error))
            results.append(result | {"error": str(error)})
        else:
            if one.path in own_step:
                done = replace(
                    done, notes=(f"It has no {step!r}, so it keeps its own step.", *done.notes)
                )
            results.append(result | asdict(done) | {"dest": str(done.dest)})
            if not json:
                _print(done, said[one.path])
    has_imported = any("dest" in result for result in results)
    for result, path in empty:
        if has_imported:
            reason = str(result["error"]).removeprefix(f"{path}: ")
            found.passed_over.append(PassedOver(path, reason[:1].upper() + reason[1:]))
        else:
            say(f"error: {result['error']}")
            results.append(result)
    _say_passed_over(found.passed_over)
    if not found.sources:
        raise ValueError(f"Found no {TITLES} in {source}. Name a file to be told what it lacks.")
    if json:
        print(as_json(results, indent=2))
    if any(result["error"] for result in results):
        raise typer.Exit(FAILED)


def _convert(one: "Source", target: Path, step: str | None, decimal: str | None) -> "Imported":
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    from steplog.cli.screen import Printer
    from steplog.importers import convert

    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    if not console.is_terminal:
        return convert(one, target, step=step, decimal=decimal)
    columns = label, BarColumn(), DownloadColumn(), TimeRemainingColumn()
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task(Printer().fit(one.name, 30), total=None)
    with bar:
        return convert(one, target, partial(_advance, bar, task), step=step, decimal=decimal)


def _print(done: "Imported", said: set[str]) -> None:
    """What was `said` of another run of the same file is not said again."""
    from steplog.cli.screen import Printer

    screen, kinds = Printer(), ("scalars", "histograms", "images", "texts", "attempts")
    counts = [(kind, n) for kind in kinds if (n := getattr(done, kind)) > (kind == "attempts")]
    parts = [f"{n:,} {kind[:-1] if n == 1 else kind}" for kind, n in counts]
    print(screen.clean(f"{done.dest}: {', '.join([f'{done.series:,} series', *parts])}"))
    for word, texts in (("skipped", done.skipped), ("note", done.notes)):
        for text in texts:
            if text not in said:
                print(screen.clean(f"  {word}: {text}"))
    said.update(note for note in done.notes if note.startswith(_OF_WHOLE_FILE))


def _say_passed_over(passed_over: "list[PassedOver]") -> None:
    """Each log that is missed, and of the rest a few for each reason."""
    by_reason: dict[str, list[Path]] = {}
    for path, reason, missed in passed_over:
        if missed:
            say(f"error: passed over {path}: {reason}")
        else:
            by_reason.setdefault(reason, []).append(path)
    for reason, paths in by_reason.items():
        for path in paths[:_MOST_LISTED]:
            say(f"passed over {path}: {reason}")
        if len(paths) > _MOST_LISTED:
            say(f"passed over {len(paths) - _MOST_LISTED:,} more for the same reason.")


def _advance(bar: Any, task: int, done: int, total: int) -> None:
    bar.update(task, completed=done, total=total)
