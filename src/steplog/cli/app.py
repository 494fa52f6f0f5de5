"""The commands and their options. Each imports what it needs only when it runs."""

import io
import sys
from collections.abc import Callable
from enum import Enum
from typing import Annotated

import typer
from typer import Argument, Option

import steplog
from steplog.cli.errors import guarded
from steplog.cli.importing import import_
from steplog.cli.syncing import sync
from steplog.store.format.paths import default_root

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


class Format(str, Enum):
    csv = "csv"
    jsonl = "jsonl"
    parquet = "parquet"


Paths = Annotated[
    list[str] | None,
    Argument(metavar="PATH", help="Folders or URLs with runs. [default: $STEPLOG_DIR, runs]"),
]
OneRun = Annotated[
    str | None,
    Argument(metavar="RUN", help="A run's folder or URL. Of several runs in it, the newest."),
]
Names = Annotated[
    list[str] | None,
    Option("--metric", "-m", metavar="NAME", help="A name, or a pattern like 'val/*'. Repeatable."),
]
Where = Annotated[
    list[str] | None,
    Option(
        "--where", "-w", metavar="FILTER", help="Only runs that pass, as in 'lr>1e-4 tag=best'."
    ),
]
Json = Annotated[bool, Option("--json", help="Print strict JSON.")]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]


def _or_default(paths: list[str] | None) -> list[str]:
    return paths or [default_root()]


def _one(path: str | None) -> str:
    return _or_default([path] if path else None)[0]


def _version(asked: bool) -> None:
    if asked:
        print(f"steplog {steplog.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Look at training runs, in folders or at fsspec URLs."""


def view(
    paths: Paths = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")
    ] = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any other than the default requires a token.")
    ] = "127.0.0.1",
) -> None:
    """Serve charts of runs to a browser."""
    from steplog.viewer import serve

    chosen = {} if port is None else {"port": port}
    serve(_or_default(paths), host=host, announce=lambda text: print(text, flush=True), **chosen)


def ls(
    paths: Paths = None,
    where: Where = None,
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric",
            "-m",
            metavar="NAME[:min|max|last]",
            help="Show the best value of this series. Repeatable.",
        ),
    ] = None,
    brief: Annotated[bool, Option("--brief", help="No best value: faster on many runs.")] = False,
    sort: Annotated[
        str,
        Option(
            "--sort",
            "-s",
            metavar="KEY",
            help="updated, run, status, step, best, a series or a config key.",
        ),
    ] = "updated",
    reverse: Annotated[bool, Option("--reverse", "-r", help="Reverse the order.")] = False,
    json: Json = False,
) -> None:
    """List runs: status, step, best value, differing config."""
    from steplog.cli.listing import list_them

    list_them(_or_default(paths), " ".join(where or []), metrics or [], brief, sort, reverse, json)


def show(
    run: OneRun = None,
    names: Names = None,
    ascii: Annotated[bool, Option("--ascii", help="Print only ASCII characters.")] = False,
    json: Json = False,
) -> None:
    """Summarize a run, with a sparkline for each series."""
    from steplog.cli.showing import show_run

    show_run(_one(run), names or [], ascii, json)


def check(
    run: Annotated[
        str | None,
        Argument(metavar="RUN", help="A run's folder or URL, or another tool's log."),
    ] = None,
    wait: Annotated[
        bool, Option("--wait", help="Wait until it has begun, and then ends or goes bad.")
    ] = False,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Wait, but for at most this long.")
    ] = None,
    json: Json = False,
) -> None:
    """Say whether a run is healthy, and what went wrong first. If not, exit with 3."""
    from steplog.cli.checking import check_run

    check_run(_one(run), wait, timeout, json)


def diff(
    first: Annotated[str, Argument(metavar="RUN", help="A run's folder or URL, called A.")],
    second: Annotated[str, Argument(metavar="RUN", help="The run to compare it with, called B.")],
    json: Json = False,
) -> None:
    """Compare two runs: config, arguments, code, packages, series."""
    from steplog.cli.diffing import diff_runs

    diff_runs(first, second, json)


def tail(
    run: OneRun = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Keep printing new messages.")] = False,
    lines: Annotated[
        int, Option("--lines", "-n", min=0, metavar="N", help="Start with the last N messages.")
    ] = 20,
    everything: Annotated[bool, Option("--all", "-a", help="Start with all messages.")] = False,
    level: Annotated[
        str | None, Option("--level", "-l", metavar="LEVEL", help="Only this level and above.")
    ] = None,
    ranks: Annotated[
        list[int] | None,
        Option("--rank", "-r", min=0, metavar="N", help="Only this rank. Repeatable."),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print a JSON object a line.")] = False,
) -> None:
    """Print a run's last text messages, and follow new ones."""
    from steplog.cli.tailing import tail_run

    tail_run(_one(run), follow, None if everything else lines, level, ranks or [], json)


def export(
    paths: Annotated[
        list[str], Argument(metavar="PATH", help="Runs, or folders or URLs with runs.")
    ],
    where: Where = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The file to write; - is stdout.")
    ] = "-",
    format: Annotated[
        Format | None, Option("--format", help="[default: by the file's suffix; csv on stdout]")
    ] = None,
    wide: Annotated[
        bool, Option("--wide/--long", help="A row for each step, or for each point.")
    ] = False,
    names: Names = None,
    force: Force = False,
) -> None:
    """Write the values of runs as one table: CSV, JSON Lines or Parquet."""
    from steplog.cli.exporting import export_runs

    kind = format.value if format else None
    export_runs(paths, output, kind, wide, names or [], force, where=" ".join(where or []))


def report(
    paths: Paths = None,
    output: Annotated[
        str, Option("--output", "-o", metavar="FILE", help="The file to write; - is stdout.")
    ] = "report.html",
    names: Names = None,
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    force: Force = False,
) -> None:
    """Write one HTML file of runs that works offline."""
    from steplog.cli.reporting import write_report

    write_report(_or_default(paths), output, names or [], title, force)


def tag(
    runs: Annotated[
        list[str], Argument(metavar="RUN", help="Runs, or with --where folders of them.")
    ],
    where: Where = None,
    add: Annotated[
        list[str] | None, Option("--add", "-a", metavar="TAG", help="Add a tag. Repeatable.")
    ] = None,
    remove: Annotated[
        list[str] | None, Option("--remove", metavar="TAG", help="Remove a tag. Repeatable.")
    ] = None,
    note: Annotated[
        str | None, Option("--note", metavar="TEXT", help="Replace the notes; '' removes them.")
    ] = None,
) -> None:
    """Change or print the tags and notes of runs."""
    from steplog.cli.tagging import tag_runs

    tag_runs(runs, " ".join(where or []), add or [], remove or [], note)


_COMMANDS: list[Callable[..., object]] = [
    view,
    ls,
    show,
    check,
    diff,
    tail,
    tag,
    export,
    report,
    import_,
    sync,
]
app.callback()(_options)
for _command in _COMMANDS:
    app.command(_command.__name__.rstrip("_"))(guarded(_command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="steplog")
