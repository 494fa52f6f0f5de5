"""Replays a stored run through a logger.

Nothing records what was sent. The logger is asked what it lacks, so a sync is right whoever sent
the rest, and wherever they were cut off.
"""

import heapq
from collections.abc import Iterator
from itertools import groupby, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from steplog._base.notices import warn
from steplog.loggers.base import Logger, declarer, refused_types
from steplog.reading import RunReader


def replay(reader: RunReader, logger: Logger, status: str, *, by_point: bool = False) -> int:
    """After `begin_sync`, send what the logger lacks, and `status`. Return how many points went.

    A step's points go in one row with the first one's time, or `by_point` with their own.
    """
    protocol, refused = declarer(logger), refused_types(logger)
    series = {}
    for name in reader.names():
        stored = reader.series(name)
        # Provisional points wait, unless nothing is left to replace them.
        kept = ~stored.provisional if status == "running" else np.ones(len(stored.steps), bool)
        if stored.values.dtype == object:
            is_taken = [not isinstance(value, refused) for value in stored.values]
            kept &= is_taken
            if not all(is_taken):
                warn(f"{name!r} has values of a type that this target does not take.")
        series[name] = stored.steps[kept], stored.values[kept], stored.times[kept]
    missing = protocol.find_missing(logger, {name: each[:2] for name, each in series.items()})
    lacking = {name: [column[missing[name]] for column in series.pop(name)] for name in missing}
    for step, when, row in _rows(lacking, by_point):
        protocol.log_row(logger, row, step, when)
    protocol.end_batch(logger)
    protocol.end_run(logger, status)
    logger.flush()
    return sum(len(steps) for steps, _, _ in lacking.values())


def _rows(
    series: dict[str, list[np.ndarray]], by_point: bool
) -> Iterator[tuple[int, float, dict[str, Any]]]:
    columns = [zip(map(int, s), t, repeat(name), v) for name, (s, v, t) in series.items()]
    merged = heapq.merge(*columns, key=itemgetter(0))
    for _, group in groupby(merged, key=itemgetter(0, 1) if by_point else itemgetter(0)):
        points = list(group)
        row = {name: float(x) if isinstance(x, np.floating) else x for _, _, name, x in points}
        yield points[0][0], float(points[0][1]), row
