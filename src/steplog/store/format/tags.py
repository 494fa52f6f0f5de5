"""A run's tags and notes: what its attempts were given, under the edits made since.

An edit is a file of its own in the run's folder, so it needs no lock and changes no attempt.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from steplog._base.escaping import encodable
from steplog.store.format import roles

MOST_TAGS, LONGEST_TAG, LONGEST_NOTES = 100, 128, 65_536
EDIT_NAME = re.compile(r"tags-[0-9a-f]+\.json")


class TagEdit(msgspec.Struct, frozen=True, omit_defaults=True):
    time: float
    add: list[str] = []
    remove: list[str] = []
    notes: str | None = None  # None leaves them as they are, and "" removes them.


class Description(NamedTuple):
    tags: list[str]  # In the order added.
    notes: str | None
    changed: float  # The time of the last edit.


def described(manifests: roles.Manifests, edits: Iterable[TagEdit]) -> Description:
    tags: dict[str, None] = {}
    notes, changed = None, 0.0
    for edit in sorted([*_given(manifests), *edits], key=lambda edit: edit.time):
        tags = {tag: None for tag in [*tags, *edit.add] if tag not in edit.remove}
        notes, changed = notes if edit.notes is None else edit.notes, edit.time
    return Description([*tags], notes or None, changed)


def _given(manifests: roles.Manifests) -> Iterator[TagEdit]:
    """Only what differs from the trainer before counts, so a requeued job undoes no edit."""
    giving = [m for m in manifests if m.tags is not None or m.notes is not None]
    trainers = set(map(id, roles.trainers(manifests) if giving else ()))
    before: list[str] = []
    said: str | None = None
    from_side: set[str] = set()
    for m in giving:
        if id(m) not in trainers:  # A side job only adds.
            notes = m.notes if said is None else None
            yield TagEdit(m.created, [t for t in m.tags or () if t not in from_side], notes=notes)
            from_side.update(m.tags or ())
            said = m.notes if said is None else said
            continue
        now = before if m.tags is None else m.tags
        add, remove = [t for t in now if t not in before], [t for t in before if t not in now]
        yield TagEdit(m.created, add, remove, None if m.notes == said else m.notes)
        before, said = now, said if m.notes is None else m.notes


def new_edit(
    over: Description, add: list[str], remove: list[str], notes: str | None
) -> tuple[str, bytes]:
    """A file's name and content. It follows all of `over`, whatever this clock says."""
    edit = TagEdit(max(time.time(), over.changed + 0.001), add, remove, notes)
    return f"tags-{os.urandom(8).hex()}.json", msgspec.json.encode(edit)


def checked_tags(tags: object, call: str) -> list[str]:
    """Each once, in order. One str is one tag."""
    listed: list[Any] = (
        [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    )
    for tag in listed:
        if not isinstance(tag, str):
            raise TypeError(f'{call}: a tag must be a str, got {tag!r:.60}. Pass ["baseline"].')
        if not tag.strip() or len(tag) > LONGEST_TAG or not tag.isprintable():
            raise ValueError(
                f"{call}: a tag must be one line of 1 to {LONGEST_TAG} characters, got "
                f"{tag!r:.60}. Put longer text in the notes."
            )
    if len(found := dict.fromkeys(tag.strip() for tag in listed)) > MOST_TAGS:
        raise ValueError(f"{call}: got {len(found):,} tags. Pass at most {MOST_TAGS}.")
    return [*found]


def checked_notes(notes: object, call: str) -> str:
    if not isinstance(notes, str):
        raise TypeError(f"{call}: notes must be a str or None, got {notes!r:.60}.")
    if len(notes) > LONGEST_NOTES:
        raise ValueError(
            f"{call}: the notes have {len(notes):,} characters, and the limit is "
            f"{LONGEST_NOTES:,}. Store longer text with run.write."
        )
    return encodable(notes)
