"""Restarts of a job that writes several event files at once, as `add_scalars` makes it do.

Its points are stored file after file. But a restart shows in the order in which they were written,
so its files are merged by time, and then count as one.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from steplog.importers.points import AttemptPlan, SourcePoints, order_by_time
from steplog.importers.restarts.splitting import split


def split_jobs(points: SourcePoints, quiet: bool = False) -> AttemptPlan:
    """As `split`, for any source."""
    jobs: dict[int, list[range]] = {}
    for job, span in zip(points.jobs, pairwise([*points.file_starts, len(points)]), strict=False):
        jobs.setdefault(job, []).append(range(*span))
    if len(jobs) == len(points.jobs):
        return split(points, quiet)
    parts = [_by_time(points.all()["time"], files) for files in jobs.values()]
    order = np.concatenate(parts)
    merged, places = points.rearranged(order), np.empty_like(order)
    places[order] = np.arange(len(order))
    merged.file_starts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
    starts = dict(zip((files[0].start for files in jobs.values()), merged.file_starts, strict=True))
    merged.declared = {
        starts[place] if place in starts else int(places[place]): step
        for place, step in points.declared.items()
        if place < len(points)
    }
    of, first_steps, steps = split(merged, quiet)
    return AttemptPlan(of[places], first_steps, None if steps is None else steps[places])


def _by_time(times: np.ndarray, files: list[range]) -> np.ndarray:
    """The places of these files' points, merged."""
    places = np.concatenate([np.arange(file.start, file.stop) for file in files])
    merged: np.ndarray = places[order_by_time(times[file.start : file.stop] for file in files)]
    return merged
