"""The way of a drop-in's points to the store.

Such points name their own steps, in any order, and are not merged over ranks. So they pass the
reducer and the ledger by: the caller appends to a queue, and the worker makes rows of what has
gathered. A note in the stream calls the worker, which keeps them in order with `flush` and `close`.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from steplog.compat.deferred import Unmade
from steplog.compat.means import StepMeans
from steplog.devices import Pending
from steplog.merging.protocol.messages import Note
from steplog.runtime.names import check_name, quoted
from steplog.runtime.session import Session
from steplog.runtime.stream import Later
from steplog.runtime.worker.extensions import Extension
from steplog.store.format.rows import Rows
from steplog.values import type_of

#: Names with their values: numbers, text, or what is `Pending`, which may come to None.
Values = Sequence[tuple[str, Any]]
#: Bytes that may wait for the worker before the caller does, and what a point counts as.
_MAX_WAITING, _POINT_BYTES = 2**28, 2**12
#: Points of one step that are given within these seconds share a row.
_TOGETHER = 0.01
_NUMBER, _SOURCE = "number", "a drop-in"


class RowMaker:
    """Gathers points into `Rows`. A later point for a name and step replaces an earlier one."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._ids: dict[str, int] = {}
        #: Each row's step, time, values, and the low and high of those that are means.
        self._rows: list[tuple[int, float, dict[str, Any], dict[str, tuple[float, float]]]] = []

    def add(
        self, step: int, when: float, name: str, value: Any, span: tuple[float, float] | None
    ) -> None:
        rows = self._rows
        if not rows or rows[-1][0] != step or not 0 <= when - rows[-1][1] < _TOGETHER:
            rows.append((step, when, {}, {}))
        _, _, values, spans = rows[-1]
        values[name] = value
        if span is not None:
            spans[name] = span
        elif spans:
            spans.pop(name, None)

    def take(self) -> Rows | None:
        rows, self._rows = self._rows, []
        if not rows:
            return None
        points: list[tuple[float, ...]] = []
        offsets = [0]
        for _, _, values, spans in rows:
            for name, value in values.items():
                if type(value) is float or type(value) is int:
                    if (number := self._ids.setdefault(name, len(self._ids))) == len(self._names):
                        self._names.append(name)
                    span = spans.get(name)
                    points.append((number, value, *((*span, 0) if span else (value, value, -1))))
            offsets.append(len(points))
        ids, numbers, low, high, ranks = np.array(points, np.float64).reshape(-1, 5).T.copy()
        return Rows(
            steps=np.array([row[0] for row in rows], np.int64),
            times=np.array([row[1] for row in rows], np.float64),
            values=[row[2] for row in rows],
            names=self._names,
            offsets=np.array(offsets, np.int64),
            ids=ids.astype(np.intp),
            numbers=numbers,
            low=low,
            high=high,
            high_rank=ranks.astype(np.int32),
            source="write",
        )


class PointQueue(Extension):
    """Any thread may `put`, and takes no lock for it. All else runs on the worker."""

    topic = "points"

    def __init__(self, session: Session) -> None:
        super().__init__(session.stream)
        self._session, self._engine, self._warn = session, session.bind(), session.notices.say
        self._waiting: deque[tuple[Values, Any, float, bool, list[Pending], int]] = deque()
        #: About how many bytes have been put since the queue was last empty.
        self._load = 0
        self._is_called = False
        self._means, self._rows = StepMeans(self._warn), RowMaker()
        #: By given name and kind of value, the stored name.
        self._stored_as: dict[tuple[str, str], str] = {}
        self._media_steps: dict[str, int] = {}

    def put(self, values: Values, step: int | Pending, when: float, averaged: bool) -> None:
        """If `averaged`, a number joins those that its name already has at this step."""
        if self._stream.abandoned:
            return
        size = _POINT_BYTES * len(values)
        needs = [] if isinstance(step, int) else [step]
        for _, value in values:
            if type(value) is not float and isinstance(value, Pending):
                needs.append(value)
                size += value.size if isinstance(value, Unmade) else 0
            elif type(value) is str:
                size += len(value)
        self._waiting.append((values, step, when, averaged, needs, size))
        self._load += size
        if needs:
            self._stream.push(Later(values[0][0], needs, lambda: Note(self.topic, b"")))
            self._session.ship()
        elif not self._is_called:
            self._is_called = True
            self.send(b"")
        if self._load > _MAX_WAITING:
            self._let_the_worker_catch_up()

    def _let_the_worker_catch_up(self) -> None:
        """It waits for no disk, so this is short. The limit is for a caller that is the worker."""
        until = time.monotonic() + 1.0
        while self._load > _MAX_WAITING and time.monotonic() < until:
            if self._stream.awaits_device or self._stream.abandoned:
                return
            time.sleep(0.002)

    def receive(self, rank: int, payload: bytes, now: float) -> None:
        self._is_called = False
        self._store(impatient=False)

    def tick(self, now: float) -> None:
        if len(self._waiting) > self._session.plan.settings.max_entries:
            self._store(impatient=True)

    def finish(self, now: float) -> None:
        self._store(impatient=True)

    def _store(self, impatient: bool) -> None:
        """Store the points in order. Unless `impatient`, stop at one that is still on a device."""
        waiting = self._waiting
        for _ in range(len(waiting)):
            if not impatient and not _has_arrived(waiting[0][4]):
                break
            values, step, when, averaged, _, size = waiting.popleft()
            self._load -= size
            for name, value in values:
                try:
                    if (result := _result(value)) is not None:
                        self._add(name, result, int(_result(step)), when, averaged)
                except Exception as error:
                    self._warn(f"value {name}", f"A value of {quoted(name)} is left out: {error}")
        if not waiting:
            self._load = 0  # Threads may have raced over it.
        if (rows := self._rows.take()) is not None and (outlet := self._session.outlet) is not None:
            outlet.add_system(rows)
            self._engine.extensions.call("stored", rows)

    def _add(self, given: str, value: Any, step: int, when: float, averaged: bool) -> None:
        span = None
        if (kind := type_of(value)) is None:
            name = self._stored_as.get((given, _NUMBER)) or self._claim(given, _NUMBER)
            if type(value) is not float:
                value = (
                    int(value) if isinstance(value, int) and abs(value) < 2**63 else float(value)
                )
            if averaged and (tally := self._means.add(name, step, value)).values > 1:
                value, span = tally.total / tally.values, (tally.low, tally.high)
        else:
            value, word = kind.capture(value), kind.noun.split()[-1]
            name = self._stored_as.get((given, word)) or self._claim(given, word)
            if averaged and self._media_steps.get(name) == step:
                self._warn(
                    "media again",
                    f"{quoted(name)} got {kind.noun} twice at step {step:,}, and only the last "
                    "shows. Pass another step or another tag.",
                )
            self._media_steps[name] = step
        self._rows.add(step, when, name, value, span)

    def _claim(self, given: str, word: str) -> str:
        """A series holds one kind of value, so a name's second kind gets a series of its own."""
        claims, name = self._session.book.claims, check_name(given)
        if name in claims:
            name = check_name(f"{given}/{word}")
            self._warn(
                f"kind {given}",
                f"{quoted(given)} already holds another kind of value, so this {word} is stored "
                f"as {quoted(name)}.",
            )
        claims.check(name, _SOURCE, word)
        claims.claim(name, _SOURCE, word)
        self._stored_as[given, word] = name
        return name


def _has_arrived(needs: list[Pending]) -> bool:
    try:
        return not needs or all(need.ready() for need in needs)
    except Exception:  # A device in trouble. Taking the value reports it.
        return True


def _result(value: Any) -> Any:
    if type(value) is float or type(value) is int or not isinstance(value, Pending):
        return value
    if not value.ready():
        raise TimeoutError("its device has not delivered it.")
    return value.result()
