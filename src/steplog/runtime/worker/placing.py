"""Where the rows of an attach go: below its name, or else at the trainer's steps."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from steplog.merging.protocol.outputs import PlainRows
from steplog.store.format.rows import Rows
from steplog.store.format.schema import Attachment, Event


class Placing:
    """Leaves all as it is, as a run does that is no attach. Only the worker uses it."""

    def rows(self, rows: Rows) -> Rows:
        return rows

    def plain(self, rows: PlainRows) -> PlainRows:
        return rows

    def system(self, rows: Rows) -> Rows | None:
        """None if these `system/` series are not to be stored."""
        return rows

    def event(self, event: Event) -> Event:
        return event

    def note_move(self, *, rewound: bool) -> None:
        """The run has been rewound, or else has begun to step."""

    def marker(self, step: int) -> Rows | None:
        """An empty row, if the store would not otherwise know that `step` was reached."""
        return None


class BelowName(Placing):
    def __init__(self, name: str) -> None:
        self._name, self._prefix = name, f"{name}/"
        #: By source, the last table of names and its prefixed twin, which grow together.
        self._tables: dict[str, tuple[Sequence[str], list[str]]] = {}
        #: The step of the last write or group, until the run has passed it.
        self._written_at: int | None = None

    def rows(self, rows: Rows) -> Rows:
        if rows.source != "window":
            self._written_at = int(rows.steps[-1])
        return self.system(rows)

    def system(self, rows: Rows) -> Rows:
        prefix = self._prefix
        table, names = self._tables.get(rows.source, ((), []))
        if table is not rows.names:
            self._tables[rows.source] = rows.names, (names := [])
        names += [prefix + name for name in rows.names[len(names) :]]
        values = [{prefix + name: value for name, value in row.items()} for row in rows.values]
        return replace(rows, names=names, values=values)

    def plain(self, rows: PlainRows) -> PlainRows:
        names = tuple(self._prefix + name for name in rows.names)
        values = [dict(zip(names, row.values(), strict=True)) for row in rows.values]
        return rows._replace(names=names, values=values)

    def event(self, event: Event) -> Event:
        name, message = event.name and self._prefix + event.name, f"{self._name}: {event.message}"
        return structs.replace(event, name=name, message=message)

    def marker(self, step: int) -> Rows | None:
        """After `write` and then `step`, a successor must not write at the same step again."""
        if self._written_at is None or step <= self._written_at:
            return None
        self._written_at = None
        return Rows.single(step, time.time(), {})


class AtTrainersStep(Placing):
    """Its counter starts at 0, so that `step(to=...)` can name any of the trainer's steps."""

    def __init__(self, step: int) -> None:
        self._step = step
        self._has_moved = self._is_rewound = False

    def rows(self, rows: Rows) -> Rows:
        """Until it names a step, its groups and what it has logged at the end are the trainer's."""
        # A group that was left before the first step may be handed on after it.
        if rows.source == "write" or self._is_rewound or (self._has_moved and rows.steps[0]):
            return rows
        return replace(rows, steps=np.full_like(rows.steps, self._step))

    def system(self, rows: Rows) -> None:
        """They would mix with the trainer's."""

    def note_move(self, *, rewound: bool) -> None:
        self._has_moved, self._is_rewound = True, self._is_rewound or rewound


def placing_of(attached: Attachment | None) -> Placing:
    if attached is None:
        return Placing()
    return AtTrainersStep(attached.step) if attached.name is None else BelowName(attached.name)
