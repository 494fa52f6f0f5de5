"""A rank's side of merging: from the stream that `log_*` calls append to, to messages.

The stream is a list of entries, three numbers each:

| Entry          | First                    | Second     | Third                    |
|----------------|--------------------------|------------|--------------------------|
| a logged value | book x SLOTS + slot (>0) | the value  | its weight               |
| a step's end   | minus the step           | wall time  | the training clock in ns |
| an event       | 0                        | a ticket   | unused                   |

A *book* is where values go: 0 is the run, and each entry into a group opens another. A *slot* is
one declared meter of a book. Events are everything else, and come in a list beside the entries.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from msgspec.structs import replace

from steplog import meters
from steplog.merging.kernels import cells, dense, marks, objects
from steplog.merging.kernels.backlog import Backlog, Batch
from steplog.merging.kernels.cells import Cells, Floats, Indices
from steplog.merging.protocol.messages import (
    UNFINISHED,
    Ask,
    Closed,
    DenseSteps,
    GroupId,
    Left,
    Message,
    Note,
    Release,
    Restart,
    State,
    Text,
    Values,
    Write,
)
from steplog.merging.protocol.outputs import Warn
from steplog.merging.protocol.specs import Spec
from steplog.values import file_bytes, type_of
from steplog.values.layers import is_watched

SLOTS = 2**24
_MAX_TOLD = 100
#: Waiting bytes from which values with files are left out, well before the rank gives up.
_MAX_MEDIA = 384 * 2**20


class Open(msgspec.Struct):
    """A group was entered, and takes the values of `book`."""

    book: int
    group: GroupId


class Declare(msgspec.Struct):
    """The next slot of a book."""

    book: int
    spec: Spec


class Use(msgspec.Struct):
    """A call on the meter object that a slot has in this step."""

    code: int
    call: Callable[[meters.BaseMeter], object] | None = None
    #: The object, if the training thread made it; otherwise the reducer makes one.
    meter: meters.BaseMeter | None = None


Event: TypeAlias = Open | Declare | Use | Message


class Finished(NamedTuple):
    """Cells that each hold one whole step of this rank, with keys in ID."""

    cells: Cells
    specs: dict[int, Spec]
    #: Of a group's names; empty for the run's own.
    prefix: str
    #: For a group's unfinished step, which has no number: the step before it.
    left_at: int | None
    #: The keys that have had a NaN or an infinity, in the order in which those were logged.
    nonfinite: Iterable[float] = ()
    #: How often this rank has gone back to a checkpoint.
    era: int = 0


class _FoldedBook(msgspec.Struct):
    group: GroupId | None
    #: By slot. Slot 0 stays unused, since code 0 is an event.
    keys: list[int] = msgspec.field(default_factory=lambda: [0])
    kinds: list[int] = msgspec.field(default_factory=lambda: [0])
    table: Floats = msgspec.field(default_factory=lambda: np.zeros((2, 1)))
    specs: dict[int, Spec] = {}
    unsent: list[Spec] = []
    #: The unfinished step: cells with the slot in ID, and meter objects by slot.
    carry: Cells = msgspec.field(default_factory=cells.NO_CELLS.copy)
    live: dict[int, meters.BaseMeter] = {}
    finished: Backlog = msgspec.field(default_factory=Backlog)
    nonfinite: dict[float, None] = {}


class Reducer:
    """Folds one rank's stream. Holds finished steps until `take`, so they can be coalesced."""

    def __init__(
        self,
        rank: int,
        log_every: int,
        warn: Warn,
        world_size: int = 1,
        observer: Callable[[Finished], Iterable[Message]] | None = None,
    ) -> None:
        """`observer` sees all finished cells, and may add messages."""
        self.rank = rank
        self.passed = self._era = 0
        self._log_every = log_every
        self._warn = warn
        self._dense = world_size >= dense.MIN_WORLD_SIZE
        #: The training clock, in ns, at the end of step `passed`.
        self.clock = 0.0
        self._stepped = False
        self._layout = b""
        self._books = {0: _FoldedBook(None)}
        self._numbers: dict[GroupId, int] = {}
        #: For each group that is left in the part being folded, the last step that ended before.
        self._leaving: dict[GroupId | None, float] = {}
        self._outbox: list[Message] = []
        #: About how many bytes are ready for `take`, beyond `size`.
        self.waiting = 0
        self._observer = observer

    @property
    def size(self) -> int:
        """About how many bytes of finished steps are held."""
        return sum(book.finished.size for book in self._books.values())

    @property
    def has_messages(self) -> bool:
        """Whether `take` would return any."""
        return bool(self._outbox) or any(book.finished for book in list(self._books.values()))

    @property
    def is_clear(self) -> bool:
        """Whether it holds nothing: no message, no open group and no part of a step."""
        run = self._books[0]
        holds = self._outbox or run.finished or run.unsent or run.live or run.carry.size
        return not holds and len(self._books) == 1

    def spec_of(self, code: float) -> Spec:
        """Return the declaration behind a code of the run's book."""
        run = self._books[0]
        return run.specs[run.keys[int(code)]]

    def pass_over(self, step: int, clock: float) -> None:
        """Go on after a step that was not fed, which ended at `clock` on the training clock."""
        self.passed, self.clock, self._stepped = step, clock, True

    def feed(self, entries: Sequence[float], events: Sequence[Event]) -> None:
        """Fold the next part of the stream, given flat. `events` go with its event entries."""
        if entries:
            self._feed(np.fromiter(entries, np.float64, len(entries)).reshape(-1, 3), events)

    @np.errstate(all="ignore")
    def _feed(self, entries: Floats, events: Sequence[Event]) -> None:
        positions = np.flatnonzero(entries[:, 0] == 0).tolist() if events else []
        start = 0
        passing: list[tuple[int, Event]] = []
        for position, event in zip(positions, events, strict=True):
            if not isinstance(event, Ask | Restart | Closed):
                passing.append((position - start, event))
                continue
            # These speak of the steps so far, so nothing may be folded or sent across them.
            self._fold(entries[start:position], passing)
            start, passing = position + 1, []
            self._punctuate(event)
        self._fold(entries[start:], passing)

    def take(self) -> list[Message]:
        """Return all that is ready to be sent."""
        self._post_all()
        messages, self._outbox, self.waiting = self._outbox, [], 0
        return messages

    @np.errstate(all="ignore")
    def coalesce(self, factor: float) -> None:
        """Merge neighbouring held steps, about `factor` into one."""
        run, *groups = self._books.values()
        ends = run.finished.coalesce(factor, self._log_every, run.specs)
        for book in groups:
            book.finished.add(book.finished.pop().widened(ends, book.specs))

    def _punctuate(self, message: Ask | Restart | Closed) -> None:
        if isinstance(message, Closed) and message.cut_short:
            self._tell_unfinished(self._books[0], message.time)
        elif isinstance(message, Closed):
            self._end_unfinished(self._books[0], self.passed)
        elif isinstance(message, Restart) and self._stepped:
            for book in self._books.values():
                self._end_unfinished(book, self.passed)
        if isinstance(message, Closed):
            message = replace(message, elapsed=float(message.elapsed - self.clock) / 1e9)
        self._post_all()
        self._outbox.append(message)
        if isinstance(message, Restart):
            self.passed, self.clock, self._stepped = message.step, 0.0, False
            self._era += 1
            self._books[0].nonfinite = {}

    def _fold(self, entries: Floats, events: list[tuple[int, Event]]) -> None:
        if not len(entries):
            return
        codes = entries[:, 0]
        is_end = codes < 0
        ends = entries[is_end]
        steps = -ends[:, 0]
        # For each entry, how many steps ended before it: its index into `steps`.
        ordinals = is_end.cumsum()
        self._leaving = {
            event.group: steps[ordinals[position] - 1] if ordinals[position] else self.passed
            for position, event in reversed(events)
            if isinstance(event, Left)
        }
        left = self._handle(events, ordinals, steps)

        logged = codes > 0
        entries, ordinals = entries.compress(logged, axis=0), ordinals[logged]
        if len(self._books) == 1:
            self._fold_book(self._books[0], entries, ordinals, steps)
        else:
            numbers, entries[:, 0] = np.divmod(entries[:, 0], SLOTS)
            for number, book in self._books.items():
                mine = numbers == number
                own = steps[: steps.searchsorted(self._last_step(book), "right")]
                self._fold_book(book, entries.compress(mine, axis=0), ordinals[mine], own)
        if len(steps):
            self._add_marks(steps, ends[:, 1], ends[:, 2])
        for message in left:
            if isinstance(message, Left):
                book = self._books.pop(self._numbers.pop(message.group))
                self._end_unfinished(book, message.step)
                if not message.failed:
                    self._post(book)
            self._outbox.append(message)

    def _last_step(self, book: _FoldedBook) -> float:
        """Return the last step that can hold a book's values: none ends in a group once left."""
        return self._leaving.get(book.group, math.inf)

    def _handle(
        self, events: list[tuple[int, Event]], ordinals: Indices, steps: Floats
    ) -> list[Left | Release]:
        """Act on events in order; return those that must wait until their group is folded."""
        left: list[Left | Release] = []
        ended = 0
        for position, event in events:
            if (ordinal := int(ordinals[position])) > ended:
                self._end_objects(int(steps[ended]))
                ended = ordinal
            if isinstance(event, Use):
                self._use(event)
            elif isinstance(event, Declare):
                self._declare(self._books[event.book], event.spec)
            elif isinstance(event, Open):
                self._books[event.book] = _FoldedBook(event.group)
                self._numbers[event.group] = event.book
            elif isinstance(event, Left | Release):
                left.append(event)
            else:
                if isinstance(event, Write) and self.rank and self.waiting > _MAX_MEDIA:
                    self._shed(event)
                self._outbox.append(event)
                self.waiting += _size(event)
        if len(steps) > ended:
            self._end_objects(int(steps[ended]))
        return left

    def _shed(self, write: Write) -> None:
        for name in [name for name, value in write.values.items() if file_bytes(value)]:
            del write.values[name]
            self._warn(
                "media",
                f"Rank 0 is not taking this rank's values as fast as they come, so large ones such "
                f'as "{name}" are left out until it does. Numbers are kept.',
            )

    def _declare(self, book: _FoldedBook, spec: Spec) -> None:
        # Tables merge ranks before rank 0 could tell which replica counts.
        self._dense &= not (spec.replicas and book.group is None)
        key = spec.key()
        book.keys.append(key)
        book.kinds.append(spec.kind)
        book.specs[key] = spec
        book.unsent.append(spec)

    def _use(self, use: Use) -> None:
        number, slot = divmod(use.code, SLOTS)
        book = self._books[number]
        spec = book.specs[book.keys[slot]]
        try:
            if use.meter is not None:
                book.live[slot] = use.meter
            elif slot not in book.live:
                book.live[slot] = objects.new_meter(spec)
            if use.call is not None:
                use.call(book.live[slot])
        except Exception as error:
            self._report(spec, error)

    def _report(self, spec: Spec, error: Exception) -> None:
        self._warn(
            f"meter {spec.name}",
            f'The meter of "{spec.name}" raised {error!r}; its values may be missing.',
        )

    def _end_objects(self, step: int, *books: _FoldedBook) -> None:
        for book in books or (b for b in self._books.values() if step <= self._last_step(b)):
            states = []
            for slot, meter in book.live.items():
                key = book.keys[slot]
                try:
                    states.append(State(key, step, self.rank, meters.to_json(meter.state_dict())))
                except Exception as error:
                    self._report(book.specs[key], error)
            if book.live:
                book.live.clear()
                book.finished.add(Batch(states=states))

    def _fold_book(
        self, book: _FoldedBook, entries: Floats, ordinals: Indices, steps: Floats
    ) -> None:
        if not len(entries) and not (len(steps) and book.carry.size):
            return
        if book.table.shape[1] != len(book.keys):
            book.table = np.array([book.keys, book.kinds], np.float64)
        slots, values, weights = entries.T
        kinds = book.table[1][slots.astype(np.intp)]
        new = cells.from_entries(slots, kinds, ordinals, values, weights)
        if not (finite := np.isfinite(new[cells.A])).all():
            keys = book.table[0][new[cells.ID, ~finite].astype(np.intp)]
            book.nonfinite |= dict.fromkeys(keys.tolist())
        if book.carry.size:
            new = np.concatenate([book.carry, new], axis=1)
        new[cells.RANK] = self.rank
        new = cells.combine(new, new[cells.STEP] * len(book.keys) + new[cells.ID], over_time=True)

        cut = new[cells.STEP].searchsorted(len(steps))
        done, book.carry = new[:, :cut], new[:, cut:].copy()
        book.carry[cells.STEP] = 0
        done[cells.STEP] = steps[done[cells.STEP].astype(np.intp)]
        self._finish(book, done)

    def _finish(self, book: _FoldedBook, done: Cells, left_at: int | None = None) -> None:
        done[cells.ID] = book.table[0][done[cells.ID].astype(np.intp)]
        book.finished.add(Batch(cells.end_step(done)))
        self._show(book, done, left_at)

    def _show(self, book: _FoldedBook, done: Cells, left_at: int | None = None) -> None:
        if self._observer is not None and done.size:
            prefix = f"{book.group.path}/" if book.group else ""
            self._outbox += self._observer(
                Finished(done, book.specs, prefix, left_at, book.nonfinite, self._era)
            )

    def _end_unfinished(self, book: _FoldedBook, after: int) -> None:
        step = UNFINISHED if book.group else after + 1
        self._end_objects(step, book)
        done, book.carry = book.carry, cells.NO_CELLS
        done[cells.STEP] = step
        self._finish(book, done, after if book.group else None)

    def _tell_unfinished(self, book: _FoldedBook, time: float) -> None:
        """Keep a step that was cut short as text: its numbers would depend on where it was cut."""
        carry, book.carry = cells.end_step(book.carry.copy()), cells.NO_CELLS
        values, *_ = cells.evaluate(carry, np.full(carry.shape[1], np.nan))
        slots = [*carry[cells.ID].astype(np.intp).tolist(), *book.live]
        shown = [f"{value:.6g}" for value in values.tolist()] + ["..."] * len(book.live)
        book.live.clear()
        # A script may have raised because of a NaN, which must then be a finding.
        carry[cells.STEP] = self.passed + 1
        carry[cells.ID] = book.table[0][carry[cells.ID].astype(np.intp)]
        self._show(book, carry)
        named = zip((book.specs[book.keys[slot]].name for slot in slots), shown, strict=True)
        pairs = [f"{name}={text}" for name, text in named if not is_watched(name)]
        if told := ", ".join(pairs[:_MAX_TOLD]):
            more = f" and {len(pairs) - _MAX_TOLD} more" if len(pairs) > _MAX_TOLD else ""
            text = f"Step {self.passed + 1} was cut short and is not stored. It had {told}{more}."
            self._outbox.append(Text(time, self.passed, "WARNING", "steplog", text))

    def _add_marks(self, steps: Floats, times: Floats, clocks: Floats) -> None:
        new = np.zeros((marks.FIELDS, len(steps)))
        new[marks.STEP], new[marks.RANK], new[marks.TIME] = steps, self.rank, times
        new[marks.PREVIOUS] = np.append(self.passed, steps[:-1])
        new[marks.SECONDS] = np.diff(clocks, prepend=self.clock) / 1e9
        self.passed, self.clock, self._stepped = int(steps[-1]), float(clocks[-1]), True
        self._books[0].finished.add(Batch(marks=new))

    def _post_all(self) -> None:
        # The run's book goes last: once rank 0 sees a step passed, it has all values of that step.
        for book in reversed(self._books.values()):
            self._post(book)

    def _post(self, book: _FoldedBook) -> None:
        if not book.finished:
            return
        self.waiting += book.finished.size
        batch = book.finished.pop()
        specs, book.unsent = tuple(book.unsent), []
        if self._dense and (packed := dense.pack(batch)) is not None:
            layout, lines = packed
            layout, self._layout = b"" if layout == self._layout else layout, layout
            self._outbox.append(DenseSteps(self.passed, layout, lines, specs))
            return
        arrays = batch.cells.T.tobytes(), batch.marks.T.tobytes()
        states = tuple(batch.states)
        self._outbox.append(Values(book.group, batch.first(), self.passed, *arrays, specs, states))


def _size(message: Message) -> int:
    if isinstance(message, Write):
        values = message.values.values()
        return sum(kind.size(v) if (kind := type_of(v)) else 256 for v in values)
    if isinstance(message, Note):
        return 256 + len(message.payload)
    return 256 + (len(message.message) if isinstance(message, Text) else 0)
