"""One journal or segment of a parent, as a segment of its fork's history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from steplog.store.format.hiding import Horizon
from steplog.store.format.schema import PROVISIONAL
from steplog.store.read.attempt import Attempt
from steplog.store.read.parts import Deferred, Part
from steplog.store.read.series import StoredPoints
from steplog.store.write.columns import EXTREMES, OBJECT, ROW, WITH_EXTREMES, Columns
from steplog.values import Record
from steplog.values.text import TextRecord


def visible(
    attempt: Attempt, part: Part, horizon: Horizon, check: Callable[[], None]
) -> dict[str, StoredPoints]:
    """By name, in the order first written. `check` is called often, and may raise."""
    names = [name for name, first, _ in part.names() if first <= horizon.step]
    found = {}
    for name, points in part.everything() if names else ():
        check()
        points = points.within(horizon)
        if (doubtful := points.flagged(PROVISIONAL)) is not None:
            # What replaces them may be in a later file, or beyond the fork. The rest are final.
            every = attempt.points(name)
            left = every.steps[every.flags & PROVISIONAL > 0]
            points = points.take(~doubtful | np.isin(points.steps, left))
            points = points._replace(flags=points.flags & ~np.uint8(PROVISIONAL))
        if len(points.steps):
            found[name] = points
    return {name: found[name] for name in names if name in found}


def as_columns(
    named: dict[str, StoredPoints], usual_rank: int, adopt: Callable[[str], str]
) -> Columns:
    """A row for each point. `adopt` copies a value's file, and returns its new path."""
    columns = Columns()
    for number, points in enumerate(named.values()):
        rows = np.zeros(len(points.steps), ROW)
        rows["step"], rows["time"], rows["flags"] = points.steps, points.times, points.flags
        rows["size"], rows["lacks"] = 1, points.is_lacking()
        other = points.is_other()
        telling = points.high_rank != usual_rank
        for bound in (points.low, points.high):
            if bound is not points.numbers:
                telling |= (bound != points.numbers) & ~(np.isnan(bound) & np.isnan(points.numbers))
        telling &= ~other
        extremes = np.empty(np.count_nonzero(telling), EXTREMES)
        for field in ("low", "high", "high_rank"):
            extremes[field] = getattr(points, field)[telling]
        columns.rows += rows.tobytes()
        columns.missing += points.missing[rows["lacks"]].tolist()
        columns.ids += np.full(len(rows), number, np.int32).tobytes()
        columns.numbers += points.numbers.tobytes()
        columns.kinds += (WITH_EXTREMES * telling + OBJECT * other).astype(np.uint8).tobytes()
        columns.extremes += extremes.tobytes()
        for value in points.others[other]:
            is_text = not isinstance(value, Deferred)
            columns.objects.append(TextRecord(value) if is_text else _moved(value.record, adopt))
    return columns


def _moved(record: Record, adopt: Callable[[str], str]) -> Record:
    changes: dict[str, Any] = {}
    for field, value in msgspec.structs.asdict(record).items():
        if field == "path":
            changes[field] = adopt(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Record):
            changes[field] = tuple(_moved(each, adopt) for each in value)
    return msgspec.structs.replace(record, **changes)
