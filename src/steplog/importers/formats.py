"""The logs that can be imported. To add a kind of file, write its reader and give it a row here."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from steplog.importers.points import SourcePoints
from steplog.importers.source import ReadOptions, SearchScope, Sighting, Source
from steplog.importers.tensorboard.events import read_events
from steplog.importers.text import delimited, records


class LogFormat(NamedTuple):
    title: str  # What a message calls it.
    read: Callable[[Source, SourcePoints, ReadOptions], None]
    #: A file is of the first format that has its suffix and knows its first 64 KiB, given --step.
    suffixes: tuple[str, ...] = ()
    knows: Callable[[str, str | None], bool] = lambda start, step: False
    #: From all that a search saw of this format to its runs, where a file is not one run: it may
    #: split, join and rename. The viewer calls it every few seconds, so whatever it reads from a
    #: file goes through `remembered`. It raises nothing: `read` says what is wrong with a file.
    runs: Callable[[list[Sighting], SearchScope], list[Sighting]] = lambda seen, scope: seen


#: By `Source.kind`. The first two are found by name, in search.py.
FORMATS = {
    "tensorboard": LogFormat("TensorBoard event file", read_events),
    "trainer_state": LogFormat("trainer_state.json", records.read_trainer_state),
    "csv": LogFormat(
        "CSV with a step",
        delimited.read_csv,
        (".csv", ".tsv"),
        lambda start, step: delimited.is_log(start),
    ),
    "jsonl": LogFormat(
        "JSON Lines with a step",
        records.read_json_lines,
        (".jsonl", ".ndjson"),
        lambda start, step: records.is_log(start),
    ),
}
TITLES = " or ".join(", ".join(each.title for each in FORMATS.values()).rsplit(", ", 1))
