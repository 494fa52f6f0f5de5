"""`steplog tag`."""

from __future__ import annotations

from pathlib import Path

from steplog._base.files import write_whole
from steplog.analysis.survey import survey
from steplog.cli.arguments import find_run, find_runs, none_passes, place
from steplog.cli.errors import say
from steplog.cli.screen import Printer
from steplog.store.format.tags import MOST_TAGS, checked_notes, checked_tags, new_edit
from steplog.store.read.snapshot import Snapshot


def tag_runs(
    paths: list[str], where: str, add: list[str], remove: list[str], note: str | None
) -> None:
    """Every run is checked before any is changed. With no change, it only prints."""
    add, remove = checked_tags(add, "--add"), checked_tags(remove, "--remove")
    note = None if note is None else checked_notes(note, "--note")
    if both := [tag for tag in add if tag in remove]:
        raise ValueError(f"The tag {both[0]!r} is both added and removed. Leave one out.")
    runs = _chosen(paths, where)
    for run in runs:
        if add and len({*run.tags, *add} - {*remove}) > MOST_TAGS:
            raise ValueError(f"{place(run.path)} would have over {MOST_TAGS} tags. Remove some.")
    for tag in remove:
        if not any(tag in run.tags for run in runs):
            say(f"there is no tag {tag!r} to remove")
    screen = Printer()
    for run in runs:
        new, old = [t for t in add if t not in run.tags], [t for t in remove if t in run.tags]
        if new or old or note not in (None, run.notes or ""):
            _write(run, *new_edit(run.description, new, old, note))
        now = run.run.snapshot()
        print(screen.clean(f"{place(run.path)}: {', '.join(now.tags) or '(no tags)'}"))
        for line in (now.notes or "").splitlines():
            print(screen.clean(f"  {line}"))


def _chosen(paths: list[str], where: str) -> list[Snapshot]:
    if not where:
        runs = (find_run(path, or_newest=False) for path in paths)
        return list({run.path: run for run in runs}.values())
    if not (passing := survey(found := find_runs(paths), series=False, where=where)):
        raise ValueError(none_passes(found, where))
    return [one.run for one in passing]


def _write(run: Snapshot, name: str, data: bytes) -> None:
    if "://" in run.path:
        from steplog.store.mirror.remote import Remote

        Remote(run.path).put(name, data)
    else:
        write_whole(Path(run.path, name), data)
